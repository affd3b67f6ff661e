"""A forked child serves what its parent does, or says why not. It never hangs, in a call or at its exit."""

import json
import subprocess
import sys

import pytest

from support.onnx_models import floats, parsed, saved

# In a process of its own, as a fork copies all that the other tests have left. An alarm ends a hang.
START = """
import json, os, pickle, signal, sys, threading, numpy as np, compilespec
x = np.random.default_rng(0).standard_normal((512, 256), np.float32)

def spec(backend, **options):
    return compilespec.CompileSpec(backend=backend, backend_options=options)

def in_child(call, expected):
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            sys.exit(0 if np.allclose(call(), expected, atol=1e-3) else 1)
        except compilespec.SpecError as refusal:
            sys.exit(3 if refusal.diagnostics[0].code == "forked" else 1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: "works", 3: "refuses"}.get(status, status)

def under_load(call):
    stop, expected = threading.Event(), call()
    def load():
        while not stop.wait(0.0001):
            call()
    (thread := threading.Thread(target=load)).start()
    outcome = in_child(call, expected)
    stop.set()
    thread.join()
    return outcome
"""


@pytest.fixture
def outcomes(tmp_path):
    def run(script):
        for seed, name in enumerate(("old.onnx", "new.onnx")):
            text = "net (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }"
            saved(tmp_path / name, parsed(text, w=floats(256, 256, seed=seed)))
        command = [sys.executable, "-c", f"{START}found = []\n{script}\nprint(json.dumps(found))"]
        return json.loads(
            subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, timeout=200, check=True).stdout
        )

    return run


def test_onnx_runtime_serves_the_same_build_after_a_rebuild(outcomes):
    script = """
parallel = {"execution_mode": "ORT_PARALLEL", "intra_op_num_threads": 3}
for options in ({}, parallel, {"intra_op_num_threads": 1}):
    compilespec.build(spec("onnxruntime", **options), "old.onnx", "b")
    runners = [compilespec.launch("b", cache=cache) for cache in (True, False)]
    compilespec.build(spec("onnxruntime", **options), "new.onnx", "b")
    found.append([under_load(lambda: runner(x)["y"]) for runner in runners])
"""
    assert outcomes(script) == [["works", "refuses"], ["works", "refuses"], ["works", "works"]]


def test_openvino_works_on_the_calling_thread_and_compiles_nothing(outcomes):
    script = """
compilespec.build(spec("openvino"), "old.onnx", "b")
runner = compilespec.launch("b")
pickled, expected = pickle.dumps(runner), runner(x)["y"]
found.append(under_load(lambda: runner(x)["y"]))
def task():
    with pickle.loads(pickled) as twin:
        return twin(x)["y"]
found.append(in_child(lambda: (task(), task())[1], expected))
found.append(in_child(lambda: compilespec.launch("b")(x)["y"], expected))
for options in ({"NUM_STREAMS": 2}, {"CPU_DENORMALS_OPTIMIZATION": True}):
    runner = compilespec.launch(spec("openvino", **options), "old.onnx")
    found.append(under_load(lambda: runner(x)["y"]))
"""
    assert outcomes(script) == ["works", "works", "refuses", "refuses", "refuses"]


@pytest.mark.slow
def test_torch_gets_a_new_pool_and_a_fork_during_a_compile_says_so(outcomes):
    script = """
import torch
torch.set_num_threads(2)
program = torch.export.export(torch.nn.Linear(256, 256), (torch.from_numpy(x),))
runner = compilespec.launch(spec("eager"), program)
found.append(under_load(lambda: runner(x)))
found.append(in_child(lambda: compilespec.launch(spec("eager"), program)(x), runner(x)))
entered, leave = threading.Event(), threading.Event()
compilespec.register_backend("slow", lambda module, examples: (entered.set(), leave.wait(), module)[-1])
(thread := threading.Thread(target=compilespec.launch, args=(spec("slow"), program))).start()
entered.wait()
found.append(in_child(lambda: runner(x), runner(x)))
leave.set()
thread.join()
"""
    assert outcomes(script) == ["works", "works", "refuses"]
