"""Writes a program as a static, device-neutral file."""

from pathlib import Path

from torch.export import ExportedProgram

from compilespec.graphs.names import DumpFile
from compilespec.graphs.torch.describing import interface_of
from compilespec.graphs.torch.saving.metadata import clean_metadata
from compilespec.graphs.torch.saving.placement import remove_devices, without_autocast
from compilespec.graphs.torch.saving.pruning import merge_tied_weights, prune
from compilespec.graphs.torch.saving.pt2_file import compact_weights, write_pt2
from compilespec.graphs.torch.saving.randomizing import randomize
from compilespec.graphs.torch.saving.signature import with_signature
from compilespec.graphs.weights import Redrawn
from compilespec.runtime.torch.graph import Draft


def prune_program(program: ExportedProgram, redraw: bool) -> tuple[ExportedProgram, Redrawn | None]:
    draft = Draft(program)
    merge_tied_weights(draft)
    prune(draft)
    redrawn = randomize(draft) if redraw else None
    return draft.finish(), redrawn


def save_program(program: ExportedProgram, file: DumpFile) -> Path | None:
    if Path(file.path).suffix.lower() == ".onnx":
        from compilespec.graphs.onnx.saving import write_onnx
        from compilespec.graphs.torch.saving.as_onnx import build_onnx

        return write_onnx(build_onnx(program, file), file)
    draft = Draft(without_autocast(program))
    prune(draft)  # fixing the sizes leaves more operators without a use
    remove_devices(draft)
    compact_weights(draft)
    clean_metadata(draft, keep_traces=file.samples is not None)
    write_pt2(with_signature(draft, interface_of(program), file.names, file.samples), file)
    return None
