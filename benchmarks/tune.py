"""Tune real models for float16, and judge the result and two other ways to convert on unseen inputs.

    python benchmarks/tune.py [--folder FOLDER] [--models NAME ...] [--parts PART ...]

The `modelopt` part needs NVIDIA's ModelOpt.
"""

import dataclasses
import sys
from pathlib import Path

from harness import command, command_line, print_row, print_table, timed

# isort: split
import numpy as np
import onnx
import torch
import transformers
from export_models import HUB_NAMES, archive, build_module, onnx_file
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import compilespec
from compilespec import dump
from compilespec.accuracy.metrics import largest_error
from compilespec.graphs import open_program

TUNING_BATCHES, UNSEEN_BATCHES, SENTENCES_IN_A_BATCH = 4, 20, 3
REFERENCE_IMAGES = 2  # onnx.reference is very slow at float16 convolutions
PARTS = ("tune", "dump", "of_onnx", "half", "modelopt")
# A whole process. Its arguments are the model, one batch, and the file to write.
MODELOPT = """
import logging, sys, onnx
logging.disable()
from modelopt.onnx.autocast import convert_to_mixed_precision
model, batch, output = sys.argv[1:]
onnx.save(convert_to_mixed_precision(model, keep_io_types=True, calibration_data=batch), output)
"""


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
        self.tuned, self.files = scratch / "tuned.yaml", [scratch / f"{n}.npz" for n in range(TUNING_BATCHES)]
        for file, batch in zip(self.files, self.seen, strict=True):
            np.savez(file, **batch)

    def report(self, method: str, run, notes: str = "", count: int = UNSEEN_BATCHES) -> None:
        with np.errstate(all="ignore"):
            pairs = zip(self.unseen[:count], self.expected, strict=False)
            errors = [largest_error([run(batch)], [expected]) for batch, expected in pairs]
        cells = [
            f"{np.median(errors):.2g}",
            f"{max(errors):.2g}",
            f"{sum(e <= 0.005 for e in errors)} of {count}",
        ]
        print_row(self.name, method, *cells, notes)

    def report_file(self, method: str, path: Path, notes: str = "", count: int = UNSEEN_BATCHES) -> None:
        """In a runtime that shares no code with torch or with us."""
        model = onnx.load(path)
        run = ReferenceEvaluator(model, new_ops=[MatMul]).run
        notes = f"{share_in_float16(model):.1%} of the weights; {notes}"
        count = REFERENCE_IMAGES if self.name == "resnet50" else count
        self.report(method, lambda batch: run(None, batch)[0], notes, count)

    def search(self, model: Path, backend: str, output: Path) -> tuple[compilespec.CompileSpec, str]:
        spec = self.scratch / "spec.yaml"
        spec.write_text(f"backend: {backend}\nprecision:\n  compute: float16\n")
        inputs = (each for file in self.files for each in ("--inputs", file))
        printed, seconds = command("tune", spec, "--model", model, "-o", output, *inputs)
        print(printed, file=sys.stderr)
        tuned = compilespec.load(output)
        shares = next(line for line in printed.splitlines() if line.startswith("In float16: "))
        notes = shares.removeprefix("In float16: ").rstrip(".")
        return tuned, f"{notes}; {len(tuned.precision.keep_fp32)} selectors; {seconds:.1f} s"

    def of_onnx(self) -> None:
        model = onnx_file(self.name, self.archive.parent)
        tuned, notes = self.search(model, "onnxruntime", self.scratch / "of-onnx.yaml")
        dump(tuned, model, self.scratch / "of-onnx.onnx")
        self.report_file("`tune`, of the ONNX file", self.scratch / "of-onnx.onnx", notes)

    def modelopt(self) -> None:
        model, converted = onnx_file(self.name, self.archive.parent), self.scratch / "modelopt.onnx"
        seconds = timed("-c", MODELOPT, model, self.files[0], converted)[1]
        self.report_file("ModelOpt", converted, f"{seconds:.1f} s")

    def tune(self) -> None:
        tuned, notes = self.search(self.archive, "eager", self.tuned)
        runner = compilespec.launch(tuned, self.archive, cache=False)
        self.report("`tune`", lambda batch: runner(**batch), notes)

        # What storing these weights in float16 costs by itself, however the operators compute.
        program = open_program(self.archive)
        stored = program.lower(tuned.precision, {})[0].weights()
        rounded = {name: weight.float() for name, weight in stored.items() if weight.dtype is torch.float16}
        self.report(
            "the same weights, float32 arithmetic",
            lambda batch: program.run(list(map(torch.from_numpy, batch.values())), rounded).outputs[0],
        )

    def half(self) -> None:
        module = build_module(self.name).half()
        self.report(
            "`.half()`", lambda batch: run_module(module, batch, torch.float16), "100% of the weights"
        )

    def dump(self) -> None:
        """The tuned spec, and the same with nothing kept."""
        tuned = compilespec.load(self.tuned)
        inputs = [
            compilespec.Input(name=name, dtype="int64", shape=("batch", "length")) for name in self.seen[0]
        ]
        tuned = dataclasses.replace(tuned, profiles=(compilespec.Profile(input_sets=(tuple(inputs),)),))
        untuned = dataclasses.replace(tuned, precision=compilespec.Precision(compute="float16"))
        for label, spec, count in (("tuned", tuned, UNSEEN_BATCHES), ("untuned", untuned, 1)):
            dump(spec, self.archive, self.scratch / f"{label}.onnx")
            self.report_file(f"{label} `dump`", self.scratch / f"{label}.onnx", count=count)


def share_in_float16(model: onnx.ModelProto) -> float:
    sizes = {onnx.TensorProto.FLOAT: 0, onnx.TensorProto.FLOAT16: 0}
    for weight in model.graph.initializer:
        if weight.data_type in sizes:
            sizes[weight.data_type] += int(np.prod(weight.dims))
    return sizes[onnx.TensorProto.FLOAT16] / sum(sizes.values())


def measure(name, folder, parts, scratch):
    """Each part prints its rows as it ends."""
    case = Case(name, folder, scratch)
    for part in (each for each in PARTS if each in parts and (each != "dump" or name == "t5-small")):
        getattr(case, part)()
    return ()


def main() -> None:
    parser = command_line(__doc__, HUB_NAMES, ["t5-small", "t5-base", "minilm", "resnet50"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    if "dump" in given.parts and "tune" not in given.parts:
        parser.error("the dump part needs the tune part")
    headings = ["Model", "Method", "Median error", "Worst", "Within 0.005", "In float16; search"]
    print_table(headings, ((name, given.folder, given.parts) for name in given.models), measure)


if __name__ == "__main__":
    main()
