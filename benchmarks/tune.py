"""Tune real models for float16, and judge the result and two other ways to convert on unseen inputs.

    python benchmarks/tune.py [FOLDER] [--models NAME ...] [--parts PART ...]

FOLDER holds the archives that export_models.py makes. The `converter` part needs onnxconverter-common.
"""

import argparse
import contextlib
import dataclasses
import io
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import torch
import transformers
from export_models import DEFAULT_FOLDER, HUB_NAMES, archive, build_module
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import compilespec
from compilespec import dump
from compilespec.runtime.formats import open_program
from compilespec.runtime.metrics import largest_error

TUNING_BATCHES, UNSEEN_BATCHES, SENTENCES_IN_A_BATCH = 4, 20, 3
REFERENCE_BATCHES, REFERENCE_IMAGES = 5, 2  # onnx.reference is very slow at float16 products and convolutions
PADDED_LENGTH = 32
TOLERANCE = 0.01
PARTS = ("tune", "dump", "half", "converter")


def make_batches(name: str) -> list[dict[str, np.ndarray]]:
    count = TUNING_BATCHES + UNSEEN_BATCHES
    if name == "resnet50":
        return [{"pixel_values": crop} for crop in photo_crops(count)]
    sentences = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB_NAMES[name])
    starts = range(0, count * SENTENCES_IN_A_BATCH, SENTENCES_IN_A_BATCH)
    encoded = (tokenizer(sentences[start : start + SENTENCES_IN_A_BATCH], padding=True) for start in starts)
    return [{key: np.array(each[key]) for key in ("input_ids", "attention_mask")} for each in encoded]


def photo_crops(count: int) -> list[np.ndarray]:
    """Of the photograph that comes with matplotlib, normalised as for ImageNet."""
    from matplotlib import cbook, image

    photo = image.imread(cbook.get_sample_data("grace_hopper.jpg")) / 255
    photo = ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1).astype(np.float32)
    corners = np.random.default_rng(0).integers(np.array(photo.shape[1:]) - 224, size=(count, 2))
    return [photo[None, :, top : top + 224, left : left + 224].copy() for top, left in corners]


def run_module(module: torch.nn.Module, batch: dict[str, np.ndarray], dtype: torch.dtype) -> torch.Tensor:
    tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
    with torch.no_grad():
        return module(**{name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()})


class MatMul(OpRun):
    """Adds up in float32 and rounds once, as NumPy's own float16 product does, but through BLAS."""

    def _run(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray]:
        return (np.matmul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype),)


class Case:
    """One model, with its batches and what the source module gives for the unseen ones in float32."""

    def __init__(self, name: str, folder: Path, scratch: Path) -> None:
        self.name, self.archive, self.scratch = name, archive(name, folder), scratch
        batches = make_batches(name)
        self.seen, self.unseen = batches[:TUNING_BATCHES], batches[TUNING_BATCHES:]
        module = build_module(name)
        self.expected = [run_module(module, batch, torch.float32) for batch in self.unseen]
        self.tuned = scratch / "tuned.yaml"

    def report(self, method: str, run, notes: str = "", count: int = UNSEEN_BATCHES) -> None:
        with np.errstate(all="ignore"):
            pairs = zip(self.unseen[:count], self.expected, strict=False)
            errors = [largest_error([run(batch)], [expected]) for batch, expected in pairs]
        passed = sum(error <= TOLERANCE for error in errors)
        print(f"| {self.name} | {method} | {max(errors):.2g} | {passed} of {count} | {notes} |", flush=True)

    def tune(self) -> None:
        spec = self.scratch / "spec.yaml"
        spec.write_text("backend: eager\nprecision:\n  compute: float16\n")
        command = [
            sys.executable,
            "-m",
            "compilespec",
            "tune",
            spec,
            "--model",
            self.archive,
            "-o",
            self.tuned,
        ]
        for number, batch in enumerate(self.seen):
            np.savez(self.scratch / f"{number}.npz", **batch)
            command += ["--inputs", self.scratch / f"{number}.npz"]
        start, before = time.perf_counter(), os.times()
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds, after = time.perf_counter() - start, os.times()
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        print(printed, file=sys.stderr)

        tuned = compilespec.load(self.tuned)
        shares = next(line for line in printed.splitlines() if line.startswith("In float16: "))
        notes = f"{shares.removeprefix('In float16: ').rstrip('.')}; "
        notes += f"{len(tuned.precision.keep_fp32)} selectors; {seconds:.0f} s ({cpu:.0f} s of CPU)"
        runner = compilespec.launch(tuned, self.archive, cache=False)
        self.report("`tune`", lambda batch: runner(**batch), notes)

        # What storing these weights in float16 costs by itself, however the operators compute.
        program = open_program(self.archive)
        stored = program.lower(tuned.precision, {})[0].weights()
        rounded = {name: weight.float() for name, weight in stored.items() if weight.dtype is torch.float16}
        self.report(
            "the same weights, float32 arithmetic",
            lambda batch: program.run(list(map(torch.from_numpy, batch.values())), rounded)[0],
        )

    def half(self) -> None:
        module = build_module(self.name).half()
        self.report(
            "`.half()`", lambda batch: run_module(module, batch, torch.float16), "100% of the weights"
        )

    def converter(self) -> None:
        """It searches on one batch, in ONNX Runtime. What it approves is then run with true rounding."""
        from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

        def is_close(expected: list[np.ndarray], found: list[np.ndarray]) -> bool:
            return largest_error(found, expected) <= TOLERANCE

        # Its conversion of T5 with dynamic shapes does not load, so text is padded to one length.
        def padded(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {
                name: np.pad(array, ((0, 0), (0, PADDED_LENGTH - array.shape[1])))
                if array.ndim == 2
                else array
                for name, array in batch.items()
            }

        def run(batch: dict[str, np.ndarray]) -> np.ndarray:
            output = evaluator.run(None, padded(batch))[0]
            return output[:, : batch["input_ids"].shape[1]] if "input_ids" in batch else output

        sample = padded(self.seen[0])
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            arguments = tuple(map(torch.from_numpy, sample.values()))
            exported = torch.onnx.export(build_module(self.name), arguments).model_proto
            start = time.perf_counter()
            converted = auto_convert_mixed_precision(exported, sample, is_close, keep_io_types=True)
            seconds = time.perf_counter() - start
        evaluator = ReferenceEvaluator(converted, new_ops=[MatMul])
        notes = f"{share_in_float16(converted):.1%} of the weights; {seconds:.0f} s"
        count = REFERENCE_IMAGES if self.name == "resnet50" else UNSEEN_BATCHES
        self.report("`auto_convert_mixed_precision`", run, notes, count)

    def dump(self) -> None:
        """The tuned spec, and the same with nothing kept, in a runtime that shares no code with torch."""
        tuned = compilespec.load(self.tuned)
        inputs = [
            compilespec.Input(name=name, dtype="int64", shape=("batch", "length")) for name in self.seen[0]
        ]
        tuned = dataclasses.replace(tuned, profiles=(compilespec.Profile(input_sets=(tuple(inputs),)),))
        untuned = dataclasses.replace(tuned, precision=compilespec.Precision(compute="float16"))
        for label, spec, count in (("tuned", tuned, REFERENCE_BATCHES), ("untuned", untuned, 1)):
            dump(spec, self.archive, self.scratch / f"{label}.onnx")
            dumped = onnx.load(self.scratch / f"{label}.onnx")
            run = ReferenceEvaluator(dumped).run
            notes = f"{share_in_float16(dumped):.1%} of the weights"
            method = f"{label} `dump`, in `onnx.reference`"
            self.report(method, lambda batch, run=run: run(None, batch)[0], notes, count)


def share_in_float16(model: onnx.ModelProto) -> float:
    sizes = {onnx.TensorProto.FLOAT: 0, onnx.TensorProto.FLOAT16: 0}
    for weight in model.graph.initializer:
        if weight.data_type in sizes:
            sizes[weight.data_type] += int(np.prod(weight.dims))
    return sizes[onnx.TensorProto.FLOAT16] / sum(sizes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune real models for float16.")
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--models", nargs="+", choices=HUB_NAMES, default=list(HUB_NAMES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if "dump" in arguments.parts and "tune" not in arguments.parts:
        parser.error("the dump part needs the tune part")

    print("| Model | Method | Worst error | Within 0.01 | In float16; search |\n|---|---|---|---|---|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(name, arguments.folder, Path(scratch))
            for part in PARTS:
                if part in arguments.parts and (part != "dump" or name == "t5-small"):
                    getattr(case, part)()


if __name__ == "__main__":
    main()
