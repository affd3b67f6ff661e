"""Writes a program as a static, device-neutral file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from compilespec.core.files import StrPath
from compilespec.model.shapes.input_sets import InputSet
from compilespec.runtime.formats.int8 import Quantize
from compilespec.runtime.formats.names import Names
from compilespec.runtime.formats.torch.describing import interface_of
from compilespec.runtime.formats.torch.graph import Draft
from compilespec.runtime.formats.torch.saving.metadata import clean_metadata
from compilespec.runtime.formats.torch.saving.placement import remove_devices, without_autocast
from compilespec.runtime.formats.torch.saving.pruning import merge_tied_weights, prune
from compilespec.runtime.formats.torch.saving.pt2_file import compact_weights, write_pt2
from compilespec.runtime.formats.torch.saving.randomizing import randomize
from compilespec.runtime.formats.torch.saving.signature import with_signature
from compilespec.runtime.formats.weights import Redrawn


def prune_program(program: ExportedProgram, redraw: bool) -> tuple[ExportedProgram, Redrawn | None]:
    draft = Draft(program)
    merge_tied_weights(draft)
    prune(draft)
    redrawn = randomize(draft) if redraw else None
    return draft.finish(), redrawn


def save_program(
    program: ExportedProgram,
    path: StrPath,
    input_set: InputSet,
    names: Names,
    spec: str,
    samples: Sequence[Any] | None,
    verify: Callable[[Path], None],
    quantize: Quantize | None,
) -> Path | None:
    keep_traces = samples is not None
    if Path(path).suffix.lower() == ".onnx":
        from compilespec.runtime.formats.onnx.saving import write_onnx
        from compilespec.runtime.formats.torch.saving.as_onnx import build_onnx

        return write_onnx(build_onnx(program, input_set, names, keep_traces, quantize), spec, path, verify)
    draft = Draft(without_autocast(program))
    prune(draft)  # fixing the sizes leaves more operators without a use
    remove_devices(draft)
    compact_weights(draft)
    clean_metadata(draft, keep_traces)
    write_pt2(
        with_signature(draft, interface_of(program), names, samples),
        input_set.dimension_names,
        spec,
        path,
        verify,
    )
    return None
