"""Serving a build: the time and the memory to its first result, and the cost of a call.

    python benchmarks/serve.py [--folder FOLDER] [--models NAME ...] [--backends NAME ...] [--profiles]

The peer is a bare script for the same runtime. In float32 it reads the file that torch.onnx.export writes,
and in int8 the build's own graph, as `dump` writes it. Linux only.
"""

import contextlib
import dataclasses
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import ONE_THREAD, call_ratio, command, command_line, hand_written, print_table

# isort: split
import numpy as np
from export_models import HUB_NAMES, archive, example_inputs, onnx_file

import compilespec

ROUNDS = 15
# Whole processes. Their arguments are the ONNX file or the build, and the inputs. Each waits to be measured.
START = "import sys, numpy; inputs = dict(numpy.load(sys.argv[2]))\n"
END = "\nprint(flush=True); input()"
BARE = {
    "onnxruntime": "import onnxruntime\n"
    "model = onnxruntime.InferenceSession(sys.argv[1]); model.run(None, inputs)",
    "openvino": "import openvino\n"
    "model = openvino.compile_model(sys.argv[1], 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'}); model(inputs)",
}
OURS = "import compilespec; model = compilespec.launch(sys.argv[1]); model(**inputs)"
TWO_PROFILES = """
backend: onnxruntime
profiles:
  - name: prefill
    input_sets:
      - - {name: input_ids, dtype: int64, shape: [1, tokens]}
        - {name: position_ids, dtype: int64, shape: [1, tokens]}
        - {name: "past_*", dtype: float32, shape: [1, 3, 0, 64]}
  - name: decode
    input_sets:
      - - {name: input_ids, dtype: int64, shape: [1, 1]}
        - {name: position_ids, dtype: int64, shape: [1, 1]}
        - {name: "past_*", dtype: float32, shape: [1, 3, past, 64]}
"""
BOTH_STEPS = """
import compilespec; model = compilespec.launch(sys.argv[1])
tokens = numpy.arange(8)[None]
_, past = model(tokens, tokens, [(numpy.zeros((1, 3, 0, 64), "f"),) * 2] * 30)
model(tokens[:, :1], tokens[:, :1] + 8, past)
"""


@contextlib.contextmanager
def started(script, *arguments):
    line = [sys.executable, "-c", START + script + END, *arguments]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process
        process.communicate(b"\n")


def mebibytes(process, key):
    """`Anonymous` is its private memory. In `Pss`, a page counts once among all that map it."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:")) / 1024


def first_result(script, *arguments):
    """Seconds until it is there, and the private memory then."""
    start = time.perf_counter()
    with started(script, *arguments) as process:
        assert process.stdout.readline()
        return time.perf_counter() - start, mebibytes(process, "Anonymous")


def memory_of(workers, script, *arguments):
    with contextlib.ExitStack() as running:
        processes = []
        for _ in range(workers):
            processes.append(running.enter_context(started(script, *arguments)))
            assert processes[-1].stdout.readline()
        return sum(mebibytes(each, "Pss") for each in processes)


def same_graph(backend, weights, built, inputs, bare):
    """A hand-written call. On ONNX Runtime it has the build's own graph and options, which are faster."""
    if backend != "onnxruntime":
        return hand_written(backend, None, inputs, bare)
    import onnxruntime

    options = compilespec.native_options(
        compilespec.CompileSpec(backend=backend, backend_options=ONE_THREAD[backend])
    )
    options["disabled_optimizers"] += (
        ["MatMulAddFusion", "WeightBiasQuantization"] if weights == "int8" else []
    )
    session = onnxruntime.InferenceSession(built / "parts" / "0-0.onnx", **options)
    feed = {
        port.name: list(inputs.values())[int(port.name.partition(":")[2])] for port in session.get_inputs()
    }
    return lambda: session.run(None, feed)


def measure(name, weights, backend, folder, scratch):
    path, tensors = archive(name, folder), example_inputs(name)
    names = ["pixel_values"] if len(tensors) == 1 else ["input_ids", "attention_mask"]
    inputs = {key: tensor.numpy() for key, tensor in zip(names, tensors, strict=True)}
    np.savez(batch := scratch / "inputs.npz", **inputs)
    spec, bare = compilespec.CompileSpec(backend=backend, tolerance=1e-4), onnx_file(name, folder)
    if weights == "int8":
        static = {"weights": "int8", "activations": "static", "calibration": [batch]}
        spec = dataclasses.replace(spec, tolerance=0.5, quantization=static)
        compilespec.dump(spec, path, bare := scratch / "model.onnx", batches=[batch])
    compilespec.build(spec, path, built := scratch / "built", batches=[batch])
    # The same process with next to no weights, whose memory is taken off.
    examples = Path(__file__).parent.parent / "examples"
    compilespec.build(
        compilespec.CompileSpec(backend=backend), examples / "model.onnx", tiny := scratch / "tiny"
    )
    first_result(OURS, tiny, examples / "inputs.npz")

    first, _ = first_result(OURS, built, batch)
    rounds = [
        (first_result(OURS, built, batch), first_result(BARE[backend], bare, batch)) for _ in range(ROUNDS)
    ]
    seconds, private = np.median([theirs for _, theirs in rounds], axis=0)
    slower, larger = (statistics.median(ours[n] / theirs[n] for ours, theirs in rounds) for n in (0, 1))
    one, four = (
        memory_of(n, OURS, built, batch) - memory_of(n, OURS, tiny, examples / "inputs.npz") for n in (1, 4)
    )
    with compilespec.launch(dataclasses.replace(spec, backend_options=ONE_THREAD[backend]), built) as runner:
        call, _ = call_ratio(lambda: runner(**inputs), same_graph(backend, weights, built, inputs, bare))
    size = sum(each.stat().st_size for each in built.rglob("*")) / bare.stat().st_size
    ratios = (f"{each:.2f}" for each in (slower, first / seconds, larger, four / one))
    yield [
        name,
        weights,
        backend,
        f"{seconds:.2f} s, {private:.0f} MiB",
        *ratios,
        f"{call:.3f}",
        f"{size:.2f}",
    ]


def measure_profiles(folder, scratch):
    (spec := scratch / "spec.yaml").write_text(TWO_PROFILES)
    command("build", spec, "--model", archive("smollm2", folder), "-o", built := scratch / "built")
    np.savez(nothing := scratch / "nothing.npz")
    weights = (built / "parts" / "weights.bin").stat().st_size / 2**20
    for start in ("first", "later"):
        with started(BOTH_STEPS, built, nothing) as process:
            peak = 0
            while not select.select([process.stdout], [], [], 0.02)[0]:
                peak = max(peak, mebibytes(process, "Pss"))
            figures = max(peak, now := mebibytes(process, "Pss")), now, mebibytes(process, "Anonymous")
        yield [start, f"{weights:.0f} MiB", *(f"{each / weights:.2f}" for each in figures)]


def main():
    parser = command_line(__doc__, HUB_NAMES, ["reranker", "resnet50", "sst2"], BARE)
    parser.add_argument("--profiles", action="store_true", help="measure SmolLM2 with two profiles instead")
    given = parser.parse_args()
    if given.profiles:
        print_table(
            ["Start", "Weights", "Peak", "Afterwards", "Private"], [(given.folder,)], measure_profiles
        )
        return
    cases = (
        (name, weights, backend, given.folder)
        for backend in given.backends
        for name in given.models
        for weights in (("float32", "int8") if backend == "onnxruntime" else ("float32",))
    )
    headings = [
        "Model",
        "Weights",
        "Backend",
        "Bare script",
        "Time",
        "First start",
        "Private",
        "Four workers",
    ]
    print_table([*headings, "Call", "Size"], cases, measure)


if __name__ == "__main__":
    main()
