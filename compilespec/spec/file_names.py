"""Telling a spec, a model and a build apart, without reading any."""

import os

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import SPEC_SUFFIXES, StrPath

MANIFEST, PARTS = "manifest.json", "parts"  # in a build's folder
EMBEDDED = " (embedded spec)"  # after a dump's name


def is_build(model: object) -> bool:
    """Says whether this is the path of a build, even of a damaged one."""
    return isinstance(model, str | os.PathLike) and any(
        os.path.exists(os.path.join(model, name))  # noqa: PTH110, PTH118 (Path's versions raise)
        for name in (MANIFEST, PARTS)
    )


def is_model_name(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith((".pt2", ".onnx"))


def require_spec_name(path: StrPath) -> None:
    """Refuses a model's name for a spec: that file would be read as a model, and probably is one."""
    if is_model_name(path):
        hint = "`compilespec dump` puts a spec inside a model"
        raise SpecError(
            error("cannot-write", "a spec cannot take a model's name", hint=hint, file=os.fspath(path))
        )


def require_format_name(path: StrPath) -> None:
    """Refuses a name for a new settings file whose suffix promises another format."""
    require_spec_name(path)
    suffix = os.path.splitext(path)[1]  # noqa: PTH122
    if suffix.lower() not in ("", *SPEC_SUFFIXES):
        message = f"settings are written as YAML or JSON, and not as {suffix}"
        hint = "end the name in .yaml or .json"
        raise SpecError(error("cannot-write", message, hint=hint, file=os.fspath(path)))
