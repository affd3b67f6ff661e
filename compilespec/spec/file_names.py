"""Telling a model's file from a spec's by its name."""

import os

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath


def is_model_name(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith((".pt2", ".onnx"))


def require_spec_name(path: StrPath) -> None:
    """A file named like a model is read as one, and is most likely one already."""
    if is_model_name(path):
        hint = "`compilespec dump` puts a spec inside a model"
        raise SpecError(
            error("cannot-write", "a spec cannot take a model's name", hint=hint, file=os.fspath(path))
        )
