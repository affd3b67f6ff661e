"""One input set's pieces, made from the model or found in the cache."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compilespec.model.plan import Plan
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.input_sets import InputSet
from compilespec.runtime.interface import Interface
from compilespec.runtime.missing_weights import require_values
from compilespec.runtime.noise import quietly
from compilespec.runtime.source import Source
from compilespec.runtime.wiring import Wiring
from compilespec.spec.sections import Precision

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from compilespec.runtime.partition import Partition

log = logging.getLogger(__name__)


@dataclass
class Pieces:
    """Everything is made on demand: when the cache has all that a backend asks for, torch is not loaded."""

    source: Source
    interface: Interface
    input_set: InputSet
    precision: Precision
    plan: Plan
    cache: Cache
    key: str
    files_asked: int = 0
    files_made: int = 0

    @cached_property
    def wiring(self) -> Wiring:
        def write(path: Path) -> None:
            path.write_text(json.dumps(self._partition.wiring.to_dynamic()))

        path = self.cache.file(make_key(self.key, "wiring"), "wiring.json", write)
        return Wiring.from_dynamic(json.loads(path.read_text()))

    @cached_property
    def _partition(self) -> Partition:
        program = self.source.program
        require_values(self.source.model, program)
        from compilespec.runtime.partition import Partition
        from compilespec.runtime.precision import apply_precision
        from compilespec.runtime.shapes import specialise

        log.info("Applying the precision and the plan")
        with quietly():
            program = specialise(apply_precision(program, self.precision), self.input_set.sizes)
            return Partition(program, self.plan, self.interface.state)

    @cached_property
    def _programs(self) -> dict[int, ExportedProgram]:
        return {}

    def program(self, index: int) -> ExportedProgram:
        if index not in self._programs:
            partition = self._partition
            with quietly():
                self._programs[index] = partition.program(index)
        return self._programs[index]

    def example_inputs(self, index: int) -> list[Any]:
        """What reaches this piece when the model runs eagerly on sample inputs."""
        from compilespec.runtime.programs import run_flat

        values = self._example_values
        for earlier, piece in enumerate(self.wiring.pieces[:index]):
            if any(name not in values for name in piece.outputs):
                outputs = run_flat(self.program(earlier), [values[name] for name in piece.inputs])
                values.update(zip(piece.outputs, outputs, strict=True))
        return [values[name] for name in self.wiring.pieces[index].inputs]

    @cached_property
    def _example_values(self) -> dict[str, Any]:
        from compilespec.runtime.programs import weights_of
        from compilespec.runtime.samples import sample_inputs

        samples = sample_inputs(self.source.model, self.source.program, self.input_set.example_shapes)
        inputs = self.input_set.converted(samples.values, self.precision)
        return weights_of(self.source.program) | dict(zip(self.interface.inputs, inputs, strict=True))

    def file(self, parts: Sequence[object], name: str, write: Callable[[Path], object]) -> Path:
        def counted(path: Path) -> None:
            self.files_made += 1
            write(path)

        self.files_asked += 1
        return self.cache.file(make_key(self.key, *parts, name), name, counted)


@dataclass(frozen=True)
class PieceGroup:
    """A piece, as the `Group` that a backend is given."""

    pieces: Pieces
    index: int
    device: str

    def program(self) -> ExportedProgram:
        return self.pieces.program(self.index)

    def example_inputs(self) -> list[Any]:
        return self.pieces.example_inputs(self.index)

    def onnx_file(self) -> Path:
        def write(path: Path) -> None:
            program = self.program()
            from compilespec.runtime.onnx_groups import save_group

            log.info("Exporting to ONNX")
            save_group(program, path)

        return self.pieces.file((self.index,), "model.onnx", write)

    def cached_file(self, name: str, write: Callable[[Path], object]) -> Path:
        return self.pieces.file((self.index, self.device), name, write)
