"""Launching real models: accuracy, the cost of a call, and the time of a warm launch.

    python benchmarks/launch.py [--folder FOLDER] [--models NAME ...] [--backends NAME ...]

Each figure is set against a hand-written launcher for the same backend, in the same run.
"""

import dataclasses
import statistics

from harness import ONE_THREAD, call_ratio, command_line, hand_written, print_table, timed

# isort: split
import numpy as np
import torch
from export_models import DEFAULT_MODELS, archive

import compilespec
from compilespec.accuracy.metrics import largest_error

BACKENDS = ("eager", "inductor", "onnxruntime", "openvino", "executorch")
BLOCKED = {"minilm": "aten::gelu", "resnet50": "aten::max_pool2d", "t5-small": "aten::tanh"}
WARM_LAUNCHES = 5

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
    return timed("-c", script, *arguments)[1]


def measure(name, backend, folder, scratch):
    path = archive(name, folder)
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
    yield [name, backend, *errors, f"{milliseconds:.1f} ms", f"{ratio:.3f}", *launches]


def main():
    given = command_line(__doc__, DEFAULT_MODELS, backends=BACKENDS).parse_args()
    torch.set_num_threads(1)
    headings = ["Model", "Backend", "Error", "Blocked", "Call", "Call / by hand", "By hand", "Warm"]
    cases = ((name, backend, given.folder) for name in given.models for backend in given.backends)
    print_table([*headings, "By hand / warm", "Other threads and replicas / warm"], cases, measure)


if __name__ == "__main__":
    main()
