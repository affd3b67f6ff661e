"""What checking costs: a call under `verify.every`, and the memory of `evaluate`.

    python benchmarks/accuracy.py [--folder FOLDER] [--models NAME ...]

The peer of a checked call is the runner's own calls before it. That of `evaluate` is itself, on one batch.
Linux only.
"""

import dataclasses
import statistics
import time

from harness import ONE_THREAD, command_line, print_table, timed

# isort: split
import numpy as np
import torch
from export_models import HUB_NAMES, archive

import compilespec

EVERY, PERIODS, NEAR, BATCHES = 1000, 3, 10, 10_000
INT8 = compilespec.Quantization(weights="int8", activations="dynamic", reduce_range=True)
EVALUATE = """import sys, compilespec
compilespec.evaluate(sys.argv[1], batches=sys.argv[2])
print(*(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"""


def mean_call_ratio(runner, inputs):
    """Gives what a checked call, and those just after it, add to the mean of a period, and a usual call."""

    def call():
        start = time.process_time()
        runner(**inputs)
        return time.process_time() - start

    calls = [call() for _ in range(EVERY * PERIODS + NEAR)]
    assert runner.stats.verified == PERIODS + 1
    ratios = []
    for checked in range(EVERY, len(calls), EVERY):
        usual = statistics.mean(calls[checked - NEAR : checked])
        ratios.append(1 + (sum(calls[checked : checked + NEAR]) - NEAR * usual) / (EVERY * usual))
    return statistics.median(ratios), statistics.median(calls) * 1000


def measure(name, quantization, folder, scratch):
    program = torch.export.load(path := archive(name, folder))
    samples = zip(program.graph_signature.user_inputs, program.example_inputs[0], strict=True)
    inputs = {key: tensor.numpy() for key, tensor in samples}
    plain = compilespec.CompileSpec(
        backend="onnxruntime",
        backend_options=ONE_THREAD["onnxruntime"],
        quantization=quantization,
        tolerance=0.5,
    )
    checked = dataclasses.replace(plain, verify=compilespec.Verify(every=EVERY))
    for spec, built in ((plain, "plain"), (checked, "checked")):
        compilespec.build(spec, path, scratch / built, batches=[inputs])

    launched, _ = mean_call_ratio(compilespec.launch(checked, path), inputs)
    served, call = mean_call_ratio(compilespec.launch(scratch / "checked"), inputs)
    sizes = [
        sum(file.stat().st_size for file in (scratch / each).rglob("*")) for each in ("plain", "checked")
    ]
    (data := scratch / "data").mkdir()
    for number in range(BATCHES if quantization.weights else 0):
        np.savez(data / f"{number}.npz", **inputs)
    peaks = [
        f"{int(timed('-c', EVALUATE, scratch / 'checked', batches)[0]) / 1024:.0f}"
        for batches in ((data / "0.npz", data) if quantization.weights else ())
    ]
    row = (
        f"{call:.1f} ms",
        f"{launched:.3f}",
        f"{served:.3f}",
        " to ".join(f"{each / 2**20:.0f}" for each in sizes),
    )
    yield [name, quantization.weights or "float32", *row, " to ".join(peaks)]


def main():
    given = command_line(__doc__, HUB_NAMES, ["reranker"]).parse_args()
    cases = (
        (name, each, given.folder) for name in given.models for each in (compilespec.Quantization(), INT8)
    )
    headings = "A call", "Launch", "Build", "Build, MiB", f"`evaluate`, MiB: 1 batch to {BATCHES:,}"
    print_table(["Model", "Weights", *headings], cases, measure)


if __name__ == "__main__":
    main()
