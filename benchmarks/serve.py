"""Serving a build: the time and the memory to its first result, and the cost of a call.

    python benchmarks/serve.py [--folder FOLDER] [--models NAME ...] [--backends NAME ...]

The peer is a bare script for the same runtime, on the file that torch.onnx.export writes. Linux only.
"""

import dataclasses
import statistics
import subprocess
import sys
import time

from harness import ONE_THREAD, call_ratio, command_line, hand_written, print_table

# isort: split
import numpy as np
import torch
from export_models import HUB_NAMES, archive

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


def measure(name, backend, folder, scratch):
    program = torch.export.load(path := archive(name, folder))
    samples = zip(program.graph_signature.user_inputs, program.example_inputs[0], strict=True)
    inputs = {key: tensor.numpy() for key, tensor in samples}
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
    ratios = f"{slower:.2f}", f"{larger:.2f}", f"{call:.3f}", f"{size:.2f}"
    yield [name, backend, f"{seconds:.2f} s, {peak:.0f} MiB", *ratios]


def main():
    given = command_line(__doc__, HUB_NAMES, ["reranker", "resnet50"], BARE).parse_args()
    cases = ((name, backend, given.folder) for name in given.models for backend in given.backends)
    print_table(["Model", "Backend", "Bare script", "Time", "Memory", "Call", "Size"], cases, measure)


if __name__ == "__main__":
    main()
