"""Published ONNX files through `init`, `validate`, `run` and `build`, against each runtime used by hand.

python benchmarks/onnx_files.py [--folder FOLDER] [--models NAME ...] [--backends NAME ...]
"""

import dataclasses

from harness import ONE_THREAD, call_ratio, command, command_line, hand_written, print_table

# isort: split
import numpy as np
from export_models import PUBLISHED_ONNX, example_inputs, onnx_file

import compilespec
from compilespec.accuracy.metrics import largest_error


def make_inputs(name):
    if name == "kokoro":  # Sixteen phonemes between the two pads, in a seeded voice.
        rng = np.random.default_rng(0)
        return {
            "input_ids": np.pad(rng.integers(43, 69, (1, 16)), [(0, 0), (1, 1)]),
            "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
            "speed": np.ones(1, np.float32),
        }
    ids, mask = (each.numpy() for each in example_inputs(name))
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def measure(name, backend, folder, scratch):
    path, inputs = onnx_file(name, folder), make_inputs(name)
    np.savez(batch := scratch / "inputs.npz", **inputs)
    (file := scratch / "spec.yaml").write_text(command("init", path)[0].replace("onnxruntime", backend, 1))
    command("validate", file, "--model", path, "--strict")
    command("run", file, "--model", path, "--inputs", batch)
    command("build", file, "--model", path, "--inputs", batch, "-o", folder := scratch / "built")

    spec = dataclasses.replace(compilespec.load(file), backend_options=ONE_THREAD[backend])
    theirs = hand_written(backend, None, inputs, path)
    expected = theirs()[0]
    runners = [compilespec.launch(spec, source) for source in (path, folder)]
    errors = [f"{largest_error([runner(**inputs)[0]], [expected]):.2g}" for runner in runners]
    ratio, milliseconds = call_ratio(lambda: runners[1](**inputs), theirs)
    yield [
        name,
        backend,
        *errors,
        f"{milliseconds:.0f} ms",
        f"{ratio:.3f}",
        runners[1].report["tolerance"].note,
    ]


def main():
    given = command_line(__doc__, PUBLISHED_ONNX, backends=["onnxruntime", "openvino"]).parse_args()
    cases = ((name, backend, given.folder) for name in given.models for backend in given.backends)
    headings = ["Model", "Backend", "Launched", "Built", "Call", "Call / by hand", "Its own check"]
    print_table(headings, cases, measure)


if __name__ == "__main__":
    main()
