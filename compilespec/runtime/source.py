"""The model that the user gave, described without torch and loaded only when that is needed."""

from __future__ import annotations

import hashlib
import importlib
import logging
import os
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import Model
from compilespec.model.reader import read_model

if TYPE_CHECKING:
    from torch.export import ExportedProgram

log = logging.getLogger(__name__)


def is_module(model: object) -> bool:
    """Whether this is a `torch.nn.Module`, which `tracing.trace` must export first."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_exported(model: object) -> TypeGuard[ExportedProgram]:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].export.ExportedProgram)


def open_source(model: object) -> Source:
    """`model` is the path of a `.pt2` archive, or an ExportedProgram."""
    if isinstance(model, str | os.PathLike):
        return _Archive(Path(model))
    if is_exported(model):
        return _InMemory(model)
    message = f"a model is a path, an ExportedProgram or an nn.Module, not a {type(model).__name__}"
    raise SpecError(error("not-a-model", message))


def _start_torch() -> None:
    """torch's loader would import this too, swallow the fault, and then fail for a reason that misleads."""
    try:
        importlib.import_module("torch._dynamo")
    except OSError as fault:
        hint = "set TORCHINDUCTOR_CACHE_DIR to a folder that can be written"
        raise SpecError(error("cannot-write", f"torch cannot start: {fault}", hint=hint)) from fault


class Source:
    model: Model
    program: ExportedProgram  # as `preparing.prepare` returns it
    digest: str | None  # of the content; None if it cannot be had

    @property
    def is_loaded(self) -> bool:
        return "program" in vars(self)


class _Archive(Source):
    def __init__(self, path: Path) -> None:
        self.model = read_model(path)
        self._path = path.absolute()
        self._stamp = self._read_stamp()

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        self._require_unchanged()
        with self._path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    @cached_property
    def program(self) -> ExportedProgram:  # type: ignore[override]
        log.info("Loading %s", self._path.name)
        _start_torch()
        from compilespec.runtime.loading import load_archive
        from compilespec.runtime.preparing import prepare

        try:
            loaded = load_archive(self._path, self.model.producer)
        finally:
            self._require_unchanged()
        return prepare(loaded, self.model)

    def _read_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        # Otherwise one model could be compiled, and cached, under the name of another.
        if self._read_stamp() != self._stamp:
            message = "the model's file was changed or removed after the launch began"
            raise SpecError(error("model-not-loadable", message, hint="launch again", file=str(self._path)))


class _InMemory(Source):
    def __init__(self, exported: ExportedProgram) -> None:
        from compilespec.runtime.preparing import prepare
        from compilespec.runtime.tracing import describe, snapshot

        self.model = describe(exported)
        self.program = snapshot(prepare(exported, self.model))

    @cached_property
    def digest(self) -> str | None:  # type: ignore[override]
        # Not of the saved archive, which holds object ids that differ from one process to the next.
        model = self.model
        content = hashlib.sha256(repr((model.graph, model.inputs, model.weights, model.ranges)).encode())
        content.update(str(self.program.graph_signature).encode())
        for weight in model.weights:
            values = weight.load()
            if values is None:
                return None
            content.update(values.tobytes())
        return content.hexdigest()
