"""Launching real models: accuracy, the cost of a call, and the time of a warm launch.

    python benchmarks/launch.py [--folder FOLDER] [--models NAME ...] [--backends NAME ...]

Each figure is set against a hand-written launcher for the same backend, in the same run.
"""

import argparse
import compileall
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")  # before either library is imported

import numpy as np
import torch
from export_models import DEFAULT_FOLDER, DEFAULT_MODELS, archive

import compilespec
from compilespec.runtime.metrics import largest_error

BACKENDS = ("eager", "inductor", "onnxruntime", "openvino", "executorch")
BLOCKED = {"minilm": "aten::gelu", "resnet50": "aten::max_pool2d", "t5-small": "aten::tanh"}
# Calls are timed on one thread, where they vary least.
ONE_THREAD = {
    "onnxruntime": {"intra_op_num_threads": 1},
    "openvino": {"INFERENCE_NUM_THREADS": 1},
    "executorch": {"threads": 1},
}
CALLS, WARM_LAUNCHES = 60, 5

# Whole processes. Their arguments are the archive, the inputs, and a scratch file or the spec.
EXPORT = """
import sys, numpy, torch
torch.onnx.export(torch.export.load(sys.argv[1]), verbose=False).save(sys.argv[3])
inputs = dict(numpy.load(sys.argv[2]))
"""
BY_HAND = {
    "onnxruntime": EXPORT + "import onnxruntime; onnxruntime.InferenceSession(sys.argv[3]).run(None, inputs)",
    "openvino": EXPORT
    + "import openvino\n"
    + "openvino.compile_model(sys.argv[3], 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})(inputs)",
}
WARM = """
import sys, numpy, compilespec
compilespec.launch(compilespec.load(sys.argv[3]), sys.argv[1])(**numpy.load(sys.argv[2]))
sys.exit("torch was imported" if "torch" in sys.modules else 0)
"""


def process_time(script, *arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def hand_written(backend, program, inputs, onnx_file):
    """A function of no arguments that makes one call."""
    if backend == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(onnx_file, options)
        return lambda: session.run(None, inputs)
    if backend == "openvino":
        import openvino

        model = openvino.compile_model(
            onnx_file, "CPU", {"INFERENCE_PRECISION_HINT": "f32", **ONE_THREAD[backend]}
        )
        return lambda: model(inputs)
    module, tensors = program.module(), [tensor.clone() for tensor in inputs.values()]
    if backend == "executorch":  # It takes the thread pool that the runner has sized.
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
        from executorch.runtime import Runtime

        config = EdgeCompileConfig(_check_ir_validity=False)  # as dynamic as the archive, like the runner
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=config)
        loaded = Runtime.get().load_program(edge.to_executorch().buffer)  # Its method needs it alive.
        return lambda: loaded.load_method("forward").execute(tensors)
    if backend == "inductor":
        module = torch.compile(module, fullgraph=True)
        traced = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
        for tensor, value in zip(tensors, traced, strict=True):  # as dynamic as the archive, like the runner
            torch._dynamo.maybe_mark_dynamic(
                tensor, [i for i, size in enumerate(value.shape) if type(size) is not int]
            )
    return torch.no_grad()(lambda: module(*tensors))


def call_ratio(ours, theirs):
    """The median of paired calls, in processor time, and the runner's median in milliseconds."""
    times = {ours: [], theirs: []}
    for turn in range(-3, CALLS):
        for call in (ours, theirs) if turn % 2 else (theirs, ours):
            start = time.process_time()
            call()
            if turn >= 0:
                times[call].append(time.process_time() - start)
    ratios = np.divide(times[ours], times[theirs])
    return statistics.median(ratios), statistics.median(times[ours]) * 1000


def measure(name, backend, path, scratch):
    program = torch.export.load(path)
    inputs = dict(zip(program.graph_signature.user_inputs, program.example_inputs[0], strict=True))
    with torch.no_grad():
        expected = program.module()(*inputs.values())
    if backend in BY_HAND:
        inputs = {key: tensor.numpy() for key, tensor in inputs.items()}

    settings = {"backend": backend, "backend_options": ONE_THREAD.get(backend, {})}
    spec = compilespec.CompileSpec.from_dynamic(settings)
    runner = compilespec.launch(spec, path, strict=True)
    blocked = compilespec.CompileSpec.from_dynamic({**settings, "fusion": {"blocklist": [BLOCKED[name]]}})
    errors = [
        f"{largest_error([each(**inputs)], [expected]):.1e}"
        for each in (runner, compilespec.launch(blocked, path, strict=True))
    ]

    launches = ["-"] * 4
    if backend in BY_HAND:
        np.savez(scratch / "inputs.npz", **inputs)
        compilespec.save(spec, scratch / "spec.yaml")
        common = (path, scratch / "inputs.npz")
        by_hand = process_time(BY_HAND[backend], *common, scratch / "model.onnx")
        warm = statistics.median(
            process_time(WARM, *common, scratch / "spec.yaml") for _ in range(WARM_LAUNCHES)
        )
        launches = [f"{by_hand:.1f} s", f"{warm:.2f} s", f"{by_hand / warm:.1f}"]
        # Settings that the cache has not seen, and that need no new export.
        threads = dict.fromkeys(ONE_THREAD[backend], 2)
        compilespec.save(
            dataclasses.replace(spec, backend_options=threads, replicas=2), scratch / "other.yaml"
        )
        launches.append(f"{process_time(WARM, *common, scratch / 'other.yaml') / warm:.2f}")

    theirs = hand_written(backend, program, inputs, scratch / "model.onnx")
    ratio, milliseconds = call_ratio(lambda: runner(**inputs), theirs)
    return [name, backend, *errors, f"{milliseconds:.1f} ms", f"{ratio:.3f}", *launches]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where the archives are kept")
    parser.add_argument("--models", nargs="+", choices=DEFAULT_MODELS, default=DEFAULT_MODELS)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    arguments = parser.parse_args()
    compileall.compile_dir(Path(compilespec.__file__).parent, quiet=1)  # as pip does for the others
    torch.set_num_threads(1)
    print(
        "| Model | Backend | Error | Blocked | Call | Call / by hand | By hand | Warm | By hand / warm ",
        end="",
    )
    print("| Other threads and replicas / warm |")
    print("|---" * 10 + "|")
    for name in arguments.models:
        for backend in arguments.backends:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["COMPILESPEC_CACHE_DIR"] = scratch
                row = measure(name, backend, archive(name, arguments.folder), Path(scratch))
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
