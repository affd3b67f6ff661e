"""Writes a traced model as a static, device-neutral file. Importing this package loads no ML framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compilespec.core.files import StrPath
    from compilespec.runtime.report import Report
    from compilespec.spec.compile_spec import CompileSpec


def dump(
    spec: CompileSpec,
    model: Any,
    output: StrPath,
    *,
    profile: str | int | None = None,
    input_set: int = 0,
    prefer_traced_names: bool = False,
    output_names: Sequence[str] | None = None,
    randomize_weights: bool = False,
    strict: bool = False,
) -> Report:
    """Write `model` (a .pt2 file, an ExportedProgram or an nn.Module) to `output`, a .onnx or .pt2 file.

    `profile` is a name or a position, and the first by default. Under `strict`, a warning is an error, such
    as one about a setting that a file cannot carry, and nothing is written.
    """
    from compilespec.runtime.dump.request import Request
    from compilespec.runtime.dump.steps import run

    request = Request(
        spec=spec,
        output=output,
        profile=profile,
        input_set=input_set,
        prefer_traced_names=prefer_traced_names,
        output_names=output_names,
        randomize_weights=randomize_weights,
    )
    return run(request, model, strict)
