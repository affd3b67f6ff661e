"""Runs the model as the eager backend would: on real 16-bit tensors, rounded after every operator."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence

from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.wording import count_of
from compilespec.runtime.accuracy import relative_error
from compilespec.runtime.noise import quietly, reason
from compilespec.runtime.precision import apply_precision
from compilespec.runtime.programs import run_flat
from compilespec.runtime.tune.batches import Batch
from compilespec.runtime.tune.operators import Shares, find_operators, measure_shares
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Precision
from compilespec.spec.selectors import Selector

log = logging.getLogger(__name__)


class Judge:
    """`added` is always on top of the `keep_fp32` that the spec has in force for a batch."""

    def __init__(self, program: ExportedProgram, spec: CompileSpec) -> None:
        self.program = program
        self.operators = find_operators(program)
        self.trials = 0
        self._spec = spec
        self._errors: dict[tuple[frozenset[Selector], Batch], float] = {}
        self._failures: dict[frozenset[Selector], str] = {}
        self._latest: tuple[Precision, ExportedProgram] | None = None  # only one, as each has its own weights

    def precision(self, batch: Batch, added: Iterable[Selector] = ()) -> Precision:
        given = self._spec.for_profile(batch.profile).precision
        return dataclasses.replace(given, keep_fp32=(*given.keep_fp32, *added))

    def error(self, added: Sequence[Selector], batches: Sequence[Batch], enough: float = math.inf) -> float:
        """The worst error, or the first one that is beyond `enough`."""
        worst = 0.0
        kept = frozenset(added)
        for batch in sorted(batches, key=lambda each: (kept, each) not in self._errors):
            if (kept, batch) not in self._errors:
                self._errors[kept, batch] = self._run(added, batch)
            worst = max(worst, self._errors[kept, batch])
            if worst > enough or worst == math.inf:
                break
        return worst

    def failure(self, added: Iterable[Selector]) -> str | None:
        """Why torch could not run an earlier trial at all."""
        return self._failures.get(frozenset(added))

    def shares(self, added: Sequence[Selector], batch: Batch) -> Shares:
        return measure_shares(self.program, self._lowered(self.precision(batch, added)), self.operators)

    def _run(self, added: Sequence[Selector], batch: Batch) -> float:
        precision = self.precision(batch, added)
        lowered = self._lowered(precision)
        log.info("Trial %d: %s kept, on %s", self.trials, count_of(len(added), "place"), batch.name)
        try:
            outputs = run_flat(lowered, batch.input_set.converted(batch.inputs, precision))
        except Exception as exception:  # such as an op with no 16-bit kernel, or an index made from a NaN
            self._failures[frozenset(added)] = reason(exception)
            return math.inf
        return relative_error(outputs, batch.expected)

    def _lowered(self, precision: Precision) -> ExportedProgram:
        if self._latest is None or self._latest[0] != precision:
            self._latest = None
            self.trials += 1
            try:
                with quietly():
                    self._latest = precision, apply_precision(self.program, precision)
            except Exception as exception:
                message = f"cannot convert this model to {precision.compute}: {reason(exception)}"
                raise SpecError(error("model-not-loadable", message)) from exception
        return self._latest[1]
