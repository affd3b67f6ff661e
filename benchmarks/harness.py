"""What the benchmarks share. Import it ahead of any backend: it switches their telemetry off."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import compilespec

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", CI="true", NNCF_CI="1")

DEFAULT_FOLDER = Path(__file__).parent / ".models"
CALLS = 60
# Calls are timed on one thread, where they vary least.
ONE_THREAD = {
    "onnxruntime": {"intra_op_num_threads": 1},
    "openvino": {"INFERENCE_NUM_THREADS": 1},
    "executorch": {"threads": 1},
}


def command_line(description, models, default=None, backends=()):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where the models are kept")
    parser.add_argument("--models", nargs="+", choices=models, default=list(default or models))
    if backends:
        parser.add_argument("--backends", nargs="+", choices=backends, default=list(backends))
    return parser


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_table(headings, cases, measure):
    """`measure` gives the rows of a case. It gets a scratch folder last, and an empty cache."""
    compileall.compile_dir(Path(compilespec.__file__).parent, quiet=1)  # as pip does for the peers
    print_row(*headings)
    print("|---" * len(headings) + "|")
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["COMPILESPEC_CACHE_DIR"] = str(Path(scratch, "cache"))
            for row in measure(*case, Path(scratch)):
                print_row(*row)


def timed(*arguments):
    """What a Python process prints, and the seconds that it takes."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return printed, time.perf_counter() - start


def command(*arguments):
    return timed("-m", "compilespec", *arguments)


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
    import torch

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
    ratios = (mine / other for mine, other in zip(times[ours], times[theirs], strict=True))
    return statistics.median(ratios), statistics.median(times[ours]) * 1000
