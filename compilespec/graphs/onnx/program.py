"""An ONNX file as a `Program`. Each member imports what it needs: opening needs only the base install."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from compilespec.accuracy.samples import Results
from compilespec.core.diagnostics import SpecError
from compilespec.core.report import Outcome
from compilespec.graphs.files import ModelFiles
from compilespec.graphs.lowering import Changes, outcomes_of, types_to_report
from compilespec.graphs.weights import Redrawn
from compilespec.model.graph import Model
from compilespec.model.magnitudes import numpy_dtype
from compilespec.model.plan import Plan
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.shapes.signature import example_symbols, tensor_inputs
from compilespec.model.shapes.symbols import evaluate
from compilespec.model.uses import Use, convertible, kept_by
from compilespec.runtime.calls import Interface, default_of
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.spec.sections import Precision

if TYPE_CHECKING:
    import onnx_ir as ir

    from compilespec.graphs.names import DumpFile
    from compilespec.graphs.onnx.running import Session
    from compilespec.graphs.statistics import ActivationStatistics
    from compilespec.runtime.steps import JobSteps

log = logging.getLogger(__name__)


class OnnxProgram:
    is_loaded = True  # as far as `interface` goes

    def __init__(self, model: Model, files: ModelFiles) -> None:
        self.model, self._files = model, files
        self.sizes: Mapping[str, int] = {}
        self.is_edited = self.is_lowered = False

    @cached_property
    def graph(self) -> ir.Model:
        from compilespec.graphs.onnx.loading import load_graph

        with self._editing("load", "model-not-loadable") as path:
            log.info("Loading %s", path.name)
            return load_graph(path, self.model)

    @cached_property
    def digest(self) -> str:
        return self._files.digest()

    @cached_property
    def interface(self) -> Interface:
        inputs, outputs = (
            [str(port.name) for port in side] for side in (self.model.inputs, self.model.outputs)
        )
        return Interface.flat(inputs, outputs)

    def weights(self) -> dict[str, Any]:
        """Gives none, as no call of an ONNX model changes a weight."""
        return {}

    def as_file(self, path: Path) -> Path:
        with self._files.unchanged() as own:
            return own

    def samples(self) -> list[Any]:
        return list(map(default_of, self.model.inputs))

    def run(self, inputs: Sequence[Any], state: Mapping[str, Any] | None = None) -> Results:
        return Results((self._as_edited if self.is_edited else self._as_given)(inputs), {})

    def reference(self, inputs: Sequence[Any], state: Mapping[str, Any] | None = None) -> Results:
        return Results(self._as_given(inputs), {})

    @cached_property
    def _as_given(self) -> Session:
        from compilespec.graphs.onnx.running import Session

        with self._files.unchanged() as path:
            return Session(
                path, optional=[str(each.name) for each in self.model.inputs if each.default is not None]
            )

    @cached_property
    def _as_edited(self) -> Session:
        from compilespec.graphs.onnx.running import Session

        return Session.of(self.graph.clone(), rounds=self.is_lowered)

    def lower(self, precision: Precision, input_set: InputSet | None = None) -> tuple[Self, list[Outcome]]:
        from compilespec.graphs.onnx.loading import fix_sizes
        from compilespec.graphs.onnx.precision import apply_precision

        lowered, changes, sizes = self._edited(), Changes(), input_set.sizes if input_set else {}
        with self._editing("apply the precision to", "model-not-loadable"):
            if precision.compute != "float32":
                kept, free = kept_by(precision.keep_fp32, self._convertible), self._convertible
                changes = apply_precision(lowered.graph, precision, {id(use.node) for use in free}, kept)
            fix_sizes(lowered.graph, self.model, sizes)
        lowered.sizes, lowered.is_lowered = sizes, bool(changes.lowered)
        types = () if changes.lowered else types_to_report(self.model, precision)
        return lowered, list(outcomes_of(precision, changes, types))

    def cut(self, plan: Plan, state: Collection[str]) -> tuple[JobSteps, Callable[[int], ir.Model]]:
        from compilespec.graphs.onnx.partition import Partition

        with quietly():
            partition = Partition(self.graph, plan, self.is_lowered, self._ones)
        return partition.manifest, quietly()(partition.program)

    def _ones(self) -> list[Any]:
        import numpy as np

        symbols = example_symbols(self.model) | dict(self.sizes)
        ones = [
            np.ones([evaluate(size, symbols) or 0 for size in kind.shape], numpy_dtype(kind.dtype))
            for kind in tensor_inputs(self.model).values()
        ]
        return [*ones, *self.samples()[len(ones) :]]

    def save_group(self, group: ir.Model, path: Path) -> None:
        from compilespec.graphs.onnx.pipeline import write_group

        with self._editing("write a group of", "model-not-loadable"):
            write_group(group.clone(), path, "file")

    def run_group(self, group: ir.Model, inputs: Sequence[Any]) -> list[Any]:
        from compilespec.graphs.onnx.running import Session

        return Session.of(group.clone(), rounds=False)(inputs)

    def pruned(self, randomize: bool) -> tuple[Self, Redrawn | None]:
        """Redraws the weights on request. Loading has pruned the graph already."""
        from compilespec.graphs.onnx import randomizing

        if not randomize:
            return self, None
        redrawn = self._edited()
        with self._editing("dump", "export-failed"):
            return redrawn, randomizing.randomize(redrawn.graph)

    def save(self, file: DumpFile) -> Path | None:
        from compilespec.graphs.onnx.dumping import build_dump
        from compilespec.graphs.onnx.saving import write_onnx

        with self._editing("dump", "export-failed"):
            return write_onnx(build_dump(self.graph.clone(), file), file)

    def statistics(self) -> ActivationStatistics:
        from compilespec.graphs.onnx.statistics import OnnxStatistics

        return OnnxStatistics(self.graph, self._convertible)

    @cached_property
    def _convertible(self) -> list[Use]:
        return convertible(self.model)

    def _edited(self) -> Self:
        edited = type(self)(self.model, self._files)
        edited.graph, edited.is_edited = self.graph.clone(), True
        return edited

    @contextlib.contextmanager
    def _editing(self, verb: str, code: str) -> Iterator[Path]:
        """External weights are read late, so the files must still be the same afterwards."""
        what, passing = f"cannot {verb} this model", (SpecError, OSError)
        with (
            self._files.unchanged() as path,
            failing_as(code, what, passing=passing, file=path.name),
            quietly(),
        ):
            yield path
