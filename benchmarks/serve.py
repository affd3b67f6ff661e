"""Serving a build: the time and the memory to its first result, and the cost of a call.

    python benchmarks/serve.py [--folder FOLDER] [--models NAME ...] [--backends NAME ...]

The peer is a bare script for the same runtime, on the file that torch.onnx.export writes. Linux only.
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

from launch import ONE_THREAD, call_ratio, hand_written  # first: it switches telemetry off

# isort: split
import numpy as np
import torch
from export_models import DEFAULT_FOLDER, HUB_NAMES, archive

import compilespec

ROUNDS = 15
# Whole processes. Their arguments are the ONNX file or the build, and the inputs.
START = "import sys, numpy; inputs = dict(numpy.load(sys.argv[2]))\n"
PEAK = "\nprint(*(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
BARE = {
    "onnxruntime": "import onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)",
    "openvino": "import openvino\n"
    "openvino.compile_model(sys.argv[1], 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})(inputs)",
}
OURS = "import compilespec; compilespec.launch(sys.argv[1])(**inputs); assert 'torch' not in sys.modules"


def first_result(script, *arguments):
    """Seconds until it is there, and the peak in MiB."""
    start = time.perf_counter()
    command = [sys.executable, "-u", "-c", START + script + PEAK, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak = int(process.stdout.readline()) / 1024
        return time.perf_counter() - start, peak


def measure(backend, path, scratch):
    program = torch.export.load(path)
    samples = zip(program.graph_signature.user_inputs, program.example_inputs[0], strict=True)
    inputs = {name: tensor.numpy() for name, tensor in samples}
    np.savez(batch := scratch / "inputs.npz", **inputs)
    torch.onnx.export(program, verbose=False).save(bare := scratch / "model.onnx")
    spec = compilespec.CompileSpec(backend=backend, tolerance=1e-4)
    compilespec.build(spec, path, folder := scratch / "built", batches=[batch], strict=True)

    rounds = [
        (first_result(OURS, folder, batch), first_result(BARE[backend], bare, batch)) for _ in range(ROUNDS)
    ]
    seconds, peak = np.median([theirs for _, theirs in rounds], axis=0)
    slower, larger = (statistics.median(ours[n] / theirs[n] for ours, theirs in rounds) for n in (0, 1))
    runner = compilespec.launch(dataclasses.replace(spec, backend_options=ONE_THREAD[backend]), folder)
    call, _ = call_ratio(lambda: runner(**inputs), hand_written(backend, program, inputs, bare))
    size = sum(each.stat().st_size for each in folder.rglob("*")) / bare.stat().st_size
    return [
        f"{seconds:.2f} s, {peak:.0f} MiB",
        f"{slower:.2f}",
        f"{larger:.2f}",
        f"{call:.3f}",
        f"{size:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where the archives are kept")
    parser.add_argument("--models", nargs="+", choices=HUB_NAMES, default=["reranker", "resnet50"])
    parser.add_argument("--backends", nargs="+", choices=BARE, default=list(BARE))
    arguments = parser.parse_args()
    compileall.compile_dir(Path(compilespec.__file__).parent, quiet=1)  # as pip does for the others
    print("| Model | Backend | Bare script | Time | Memory | Call | Size |\n" + "|---" * 7 + "|")
    for name in arguments.models:
        for backend in arguments.backends:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["COMPILESPEC_CACHE_DIR"] = scratch
                row = measure(backend, archive(name, arguments.folder), Path(scratch))
            print(f"| {' | '.join([name, backend, *row])} |", flush=True)


if __name__ == "__main__":
    main()
