"""Runs the model with no backend, and with its values rounded to 16 bits after every operator."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence

from compilespec.model.wording import count_of
from compilespec.runtime import calls
from compilespec.runtime.compare import Batch
from compilespec.runtime.formats import Program
from compilespec.runtime.formats.readings import Shares
from compilespec.runtime.metrics import largest_error
from compilespec.runtime.noise import reason
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Precision
from compilespec.spec.selectors import Selector

log = logging.getLogger(__name__)


class Judge:
    """`added` is always on top of the `keep_fp32` that the spec has in force for a batch."""

    def __init__(self, program: Program, spec: CompileSpec) -> None:
        self._program = program
        self.survey = program.survey(largest_error)
        self.operators = list(self.survey.readings)
        self.trials = 0
        self._spec = spec
        self._errors: dict[tuple[frozenset[Selector], Batch], float] = {}
        self._failures: dict[frozenset[Selector], str] = {}
        self._latest: tuple[Precision, Program] | None = None  # only one, as each has its own weights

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
        """Why an earlier trial could not run at all."""
        return self._failures.get(frozenset(added))

    def shares(self, added: Sequence[Selector], batch: Batch) -> Shares:
        return self.survey.shares(self._lowered(self.precision(batch, added)))

    def _run(self, added: Sequence[Selector], batch: Batch) -> float:
        precision = self.precision(batch, added)
        lowered = self._lowered(precision)
        log.info("Trial %d: %s kept, on %s", self.trials, count_of(len(added), "place"), batch.name)
        try:
            outputs = lowered.run(calls.lowered(batch.input_set, batch.inputs))
        except Exception as exception:  # such as an op with no 16-bit kernel, or an index made from a NaN
            self._failures[frozenset(added)] = reason(exception)
            return math.inf
        return largest_error(outputs, batch.expected.outputs, self._spec.metric)

    def _lowered(self, precision: Precision) -> Program:
        if self._latest is None or self._latest[0] != precision:
            self._latest = None
            self.trials += 1
            self._latest = precision, self._program.lower(precision, {})[0]
        return self._latest[1]
