"""Published ONNX files through `init`, `validate`, `run` and `build`, against each runtime used by hand.

python benchmarks/onnx_files.py [--folder FOLDER] [--models NAME ...] [--backends NAME ...]
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from launch import ONE_THREAD, call_ratio, hand_written  # first: it switches telemetry off

# isort: split
import numpy as np
from export_models import DEFAULT_FOLDER, PUBLISHED_ONNX, example_inputs, onnx_file

import compilespec
from compilespec.runtime.metrics import largest_error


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


def command(*arguments):
    line = [sys.executable, "-m", "compilespec", *map(str, arguments)]
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(name, backend, path, scratch):
    inputs = make_inputs(name)
    np.savez(batch := scratch / "inputs.npz", **inputs)
    (file := scratch / "spec.yaml").write_text(command("init", path).replace("onnxruntime", backend, 1))
    command("validate", file, "--model", path, "--strict")
    command("run", file, "--model", path, "--inputs", batch)
    command("build", file, "--model", path, "--inputs", batch, "-o", folder := scratch / "built")

    spec = dataclasses.replace(compilespec.load(file), backend_options=ONE_THREAD[backend])
    theirs = hand_written(backend, None, inputs, path)
    expected = theirs()[0]
    runners = [compilespec.launch(spec, source) for source in (path, folder)]
    errors = [f"{largest_error([runner(**inputs)[0]], [expected]):.2g}" for runner in runners]
    ratio, milliseconds = call_ratio(lambda: runners[1](**inputs), theirs)
    return [*errors, f"{milliseconds:.0f} ms", f"{ratio:.3f}", runners[1].report["tolerance"].note]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where the files are kept")
    parser.add_argument("--models", nargs="+", choices=PUBLISHED_ONNX, default=list(PUBLISHED_ONNX))
    parser.add_argument("--backends", nargs="+", choices=ONE_THREAD, default=list(ONE_THREAD))
    arguments = parser.parse_args()
    print(
        "| Model | Backend | Launched | Built | Call | Call / by hand | Its own check |\n" + "|---" * 7 + "|"
    )
    for name in arguments.models:
        for backend in arguments.backends:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["COMPILESPEC_CACHE_DIR"] = scratch
                row = measure(name, backend, onnx_file(name, arguments.folder), Path(scratch))
            print(f"| {' | '.join([name, backend, *row])} |", flush=True)


if __name__ == "__main__":
    main()
