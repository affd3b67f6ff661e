"""One copy of the model on one device: its pieces compiled, and run in order."""

from __future__ import annotations

import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from compilespec.core.declare.dynamic import plain
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.model.wording import list_some
from compilespec.runtime.arrays import is_array, to_numpy, to_torch
from compilespec.runtime.backends import find_backend
from compilespec.runtime.noise import reason
from compilespec.runtime.pieces import PieceGroup, Pieces
from compilespec.runtime.protocol import Backend, Compiled, Target
from compilespec.runtime.wiring import Piece
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    piece: Piece
    target: Target
    compiled: Compiled
    convert: Callable[[Any], Any]  # to the kind of array that it takes
    freed: list[str]


class Replica:
    def __init__(
        self, spec: CompileSpec, backend: Backend, pieces: Pieces, device: str, use_cache: bool
    ) -> None:
        self.device = device
        self._backend_name = spec.backend
        self._wiring = pieces.wiring
        self._lock = threading.Lock()
        self.stages: list[Stage] = []
        eager, eager_device = find_backend("eager"), device if backend.arrays == "torch" else "cpu"
        groups = [piece for piece in self._wiring.pieces if piece.compiled]
        for index, (piece, freed) in enumerate(
            zip(self._wiring.pieces, self._wiring.last_uses(), strict=True)
        ):
            compute = spec.precision.compute
            is_lowered = compute != "float32" and compute in piece.float_types
            target = Target(
                device=device if piece.compiled else eager_device,
                precision=compute if is_lowered else "float32",
                keeps_float32=is_lowered and "float32" in piece.float_types,
                options=plain(spec.backend_options) if piece.compiled else {},
                shares_threads=len(self._wiring.pieces) > 1,
                use_cache=use_cache,
            )
            runs_on = backend if piece.compiled else eager
            if piece.compiled:
                log.info("Compiling group %d of %d for %s", groups.index(piece) + 1, len(groups), device)
            try:
                compiled = runs_on.compile(PieceGroup(pieces, index, target.device), target)
            except Exception as exception:
                raise SpecError(self._compile_fault(piece, exception)) from exception
            convert = (
                to_numpy if runs_on.arrays == "numpy" else functools.partial(to_torch, device=target.device)
            )
            self.stages.append(Stage(piece, target, compiled, convert, freed))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The model's results, mutations first, each as whichever kind of array produced it."""
        values = {**self._wiring.literals, **inputs}
        with self._lock:
            for stage in self.stages:
                piece = stage.piece
                try:
                    outputs = stage.compiled.run([stage.convert(values[name]) for name in piece.inputs])
                    values.update(zip(piece.outputs, outputs, strict=True))
                except Exception as exception:
                    raise SpecError(self._call_fault(stage, exception)) from exception
                for name in piece.numbers:
                    if is_array(values[name]):
                        values[name] = values[name].item()
                for name in stage.freed:
                    del values[name]
        return [values[name] for name in self._wiring.results]

    def _compile_fault(self, piece: Piece, exception: Exception) -> list[Diagnostic]:
        hint = "add the operator that it names to fusion.blocklist, to have torch run it"
        if isinstance(exception, SpecError):
            return [
                dataclasses.replace(fault, path="backend", hint=hint)
                if fault.code == "export-failed"
                else fault
                for fault in exception.diagnostics
            ]
        message = f"{self._describe(piece)} cannot compile {list_some(piece.operators)}: {reason(exception)}"
        return [error("compile-failed", message, ("backend",), hint=hint)]

    def _call_fault(self, stage: Stage, exception: Exception) -> Diagnostic:
        why = reason(exception)
        lacks_kernel = stage.target.precision != "float32" and ("Half" in why or "BFloat16" in why)
        hint = "add that operator to precision.keep_fp32" if lacks_kernel else None
        operators = stage.piece.operators
        where = (
            f"somewhere from {operators[0]} to {operators[-1]}"
            if len(operators) > 1
            else list_some(operators)
        )
        message = f"{self._describe(stage.piece)} failed ({where}): {why}"
        return error("call-failed", message, ("backend",), hint=hint)

    def _describe(self, piece: Piece) -> str:
        return self._backend_name if piece.compiled else "torch"
