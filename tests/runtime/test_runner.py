"""A runner's life: its replicas under load, its end, and its pickle."""

import concurrent.futures
import copy
import multiprocessing
import operator
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import compilespec
from support.building import build, serve
from support.faults import refusal
from support.launching import export, launch
from support.onnx_models import floats, parsed, saved

X = floats(2, 256)


@pytest.fixture
def source(tmp_path):
    graph = parsed("net (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=floats(256, 256))
    return saved(tmp_path / "model.onnx", graph)


@pytest.fixture
def gate():
    """The backend `gated` stays in a call on a negative number until the gate is opened."""
    entered, opened = threading.Event(), threading.Event()

    def backend(module, examples):
        def run(x):
            if x.min() == -1:
                entered.set()
                assert opened.wait(30)
            return module(x)

        return run

    compilespec.register_backend("gated", backend)
    yield entered, opened
    opened.set()


def test_a_call_never_waits_behind_a_busy_replica_while_another_is_idle(gate):
    entered, opened = gate
    runner = launch(export(lambda self, x: x + 1, torch.ones(2)), "gated", replicas=2)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(runner, -torch.ones(2))
        assert entered.wait(30)
        assert [runner(torch.ones(2))[0] for _ in range(5)] == [2] * 5 and not slow.done()
        opened.set()
        assert slow.result()[0] == 0


def test_closing_waits_for_a_call_in_progress_and_keeps_the_figures(gate):
    entered, opened = gate
    runner = launch(export(lambda self, x: x + 1, torch.ones(2)), "gated")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        slow = pool.submit(runner, -torch.ones(2))
        assert entered.wait(30)
        closing = pool.submit(runner.close)
        assert not concurrent.futures.wait([closing], 0.05).done
        opened.set()
        assert slow.result()[0] == 0 and closing.result() is None
    runner.close()
    assert (runner.stats.calls, runner.report["backend"].status) == (1, "confirmed")
    assert [each.code for each in refusal(runner, torch.ones(2))] == ["runner-closed"]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("cache", [True, False])
def test_closing_lets_go_of_threads_and_files(tmp_path, source, monkeypatch, backend, cache):
    def held():
        opened = [str(each.resolve()) for each in Path("/proc/self/fd").iterdir()]
        files = [*opened, *Path("/proc/self/maps").read_text().split()]
        left = [*tmp_path.glob("compilespec-*"), *tmp_path.glob("cache/compilespec-lease-*")]
        return len(os.listdir("/proc/self/task")), [each for each in files if str(tmp_path) in each], left  # noqa: PTH208

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    settings = {"tolerance": 1e-3, "verify": {"every": 1}, "replicas": 2}
    folder = build(tmp_path / "b", source, backend, **settings)
    threads = held()[0]
    for start in (
        lambda: compilespec.launch(folder, cache=cache),
        lambda: launch(source, backend, cache=cache, **settings),
    ):
        with start() as runner:
            runner(x=X)
            kept = refusal(runner, x=X[0])
            assert held()[1]
        assert held()[0] <= threads and held()[1:] == ([], []) and kept


def test_runners_go_to_a_process_pool_which_launches_each_once(tmp_path, source, monkeypatch):
    build(tmp_path / "b", source)
    monkeypatch.chdir(tmp_path)
    runners, batches = [compilespec.launch("b") for _ in range(2)], [floats(rows, 256) for rows in (1, 2, 3)]
    monkeypatch.chdir("/")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for found, batch in zip(pool.map(runners[0], batches), batches, strict=True):
            np.testing.assert_array_equal(found["y"], runners[0](batch)["y"])
        pool.submit(runners[1], X).result()
        assert [pool.submit(operator.attrgetter("stats"), each).result().calls for each in runners] == [3, 1]


def test_a_copy_keeps_its_overrides_and_is_closed_alone(tmp_path, source):
    runner = serve(build(tmp_path / "b", source), "replicas=2")
    with copy.deepcopy(runner) as twin:
        expected = twin(X)["y"]
    assert (twin.report["replicas"].actual, twin.stats.calls, runner.stats.calls) == (2, 1, 0)
    np.testing.assert_array_equal(runner(X)["y"], expected)


def test_an_interrupt_at_any_moment_of_a_call_loses_no_replica(source):
    script = """
import signal, sys, threading, numpy, compilespec
runner = compilespec.launch(compilespec.CompileSpec(backend="onnxruntime"), sys.argv[1])
x = numpy.ones((1, 256), "f")
runner(x)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(2000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 5e-5 + turn % 97 * 1e-6)
        for _ in range(100):
            runner(x)
    except KeyboardInterrupt:
        pass
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.alarm(20)
runner(x)
threading.Thread(target=runner.close).start()
"""
    assert subprocess.run([sys.executable, "-c", script, source], timeout=100).returncode == 0


def test_a_copy_never_serves_another_build(tmp_path, source):
    pickled = pickle.dumps(compilespec.launch(build(tmp_path / "b", source)))
    build(tmp_path / "b", source, replicas=2)
    assert [each.code for each in refusal(pickle.loads(pickled), X)] == ["model-not-loadable"]
    with pytest.raises(TypeError, match="only the runner of a build"):
        pickle.dumps(launch(source, "onnxruntime"))


def test_a_copy_goes_on_from_the_state_that_calls_have_left(tmp_path):
    program = export(lambda self, x: self.total.add_(x) * 1, torch.ones(1), buffers={"total": torch.zeros(1)})
    runner, one = compilespec.launch(build(tmp_path / "b", program, "eager")), np.ones(1, "f")
    runner(one)
    twins = [copy.deepcopy(runner) for _ in range(2)]
    assert [each(one)[0] for each in (*twins, runner, runner)] == [2, 2, 2, 3]
