"""Asks whether a backend computes the graph that it was given, whatever that graph's precision.

Made-up inputs will do for that. Whether the precision is good enough is another question, for real ones.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from compilespec.accuracy.evaluator import rounding_error
from compilespec.accuracy.samples import NoSamplesError, Sample
from compilespec.compiler.culprits import compiled_operators, find_guilty
from compilespec.compiler.diagnosis import sensitivity
from compilespec.compiler.reference import ProgramReference, has_nan_in
from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs import Program
from compilespec.model.graph import Node
from compilespec.model.wording import FALLBACK_NAMES, any_layer
from compilespec.runtime import calls
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.reference import evaluator_of
from compilespec.spec.backend_names import BUILT_IN_BACKENDS

log = logging.getLogger(__name__)

_LIKE_ROUNDING = 4  # times the error that the same graph has with no backend
_LAST_BITS = 30  # A backend's roundings add up to about so many of the inputs' last bits.
_MOST_PLACES = 8  # Each takes several compiles, and a backend that is wrong in more is broken.
# Compiles with these operators left out, and quantises if it is told to.
CompileWithout = Callable[[Iterable[str], bool], Sequence[CompiledJob]]


class UnfaithfulError(Exception):
    """A backend is wrong, and leaving operators out does not help."""


class FidelityCheck:
    def __init__(self, reference: ProgramReference, lowered: Callable[[], Program]) -> None:
        self._reference, self._lowered, self._job = reference, lowered, reference.job
        self._is_quantized = bool(self._job.spec.quantization.weights)
        self._failure = ""  # the first, to go on a message
        self._allowance = functools.cache(self._explained_error)

    @functools.cached_property
    def _samples(self) -> list[Sample]:
        """The larger comes second, as a runtime that has planned its memory may then go wrong."""
        found: list[Sample] = []
        for samples in (self._reference.samples, self._reference.other_samples):
            with contextlib.suppress(NoSamplesError):
                found += (each for each in samples() if not has_nan_in(each))
        return sorted(
            found, key=lambda each: sum(math.prod(getattr(one, "shape", ())) for one in each.values)
        )

    def is_faithful(self, copies: Sequence[CompiledJob]) -> bool:
        """Int8 is far off on inputs unlike its calibration, so of that it only asks for sound results."""
        is_int8 = any(group.activations for group in copies[0].manifest.groups)
        spec, limit = self._job.spec, evaluator_of(self._job.unrewritten(), copies[0]).far_off
        limit = max(limit, (spec.tolerance or 0) if spec.metric == "relative_l2" else 0)
        return all(
            found < math.inf if is_int8 else found <= limit or found <= self._allowance(sample)
            for sample, found in self._errors(copies)
        )

    def operators_to_leave_out(
        self, copies: Sequence[CompiledJob], compile_without: CompileWithout
    ) -> dict[str, str]:
        """Gives the reason for each, by its name. Raises UnfaithfulError where that would not help."""
        if self._is_quantized and any(found > rounding_error("int8") for _, found in self._errors(copies)):
            in_float = compile_without((), False)
            if not self.is_faithful(in_float):
                return self._search(lambda left_out: compile_without(left_out, False))
        if self.is_faithful(copies):
            return {}
        return self._search(lambda left_out: compile_without(left_out, self._is_quantized))

    def _search(self, compile_without: Callable[[Iterable[str]], Sequence[CompiledJob]]) -> dict[str, str]:
        backend, operators = self._job.spec.backend, compiled_operators(self._job.plan)
        log.info("Finding the operators that %s gets wrong", backend)

        @functools.cache
        def fails(compiled: frozenset[str]) -> bool:
            if len(compiled) == len(operators):
                return True
            try:
                return not self.is_faithful(
                    compile_without(each.name for each in operators if each.name not in compiled)
                )
            except SpecError:
                return True

        def is_wrong(compiled: Sequence[Node]) -> bool:
            return fails(frozenset(each.name for each in compiled))

        if is_wrong([]):
            rest = FALLBACK_NAMES[self._job.input_set.model.format]
            raise UnfaithfulError(f"even with every operator left to {rest}{self._failure}")
        guilty: list[Node] = []
        for found in find_guilty(operators, is_wrong):
            guilty.append(found.node)
            if len({(each.op, any_layer(each.module)) for each in guilty}) > _MOST_PLACES:
                raise UnfaithfulError(f"in more than {_MOST_PLACES} kinds of operator{self._failure}")
        if (
            len(guilty) == len(operators) and backend not in BUILT_IN_BACKENDS
        ):  # Its author must hear of that.
            raise UnfaithfulError(f"in every operator{self._failure}")
        return {each.name: f"{backend} gets it wrong, or fails, on made-up inputs" for each in guilty}

    def _errors(self, copies: Sequence[CompiledJob]) -> Iterator[tuple[Sample, float]]:
        evaluator = evaluator_of(self._job)
        for sample in self._samples:
            try:
                yield sample, evaluator.compare(sample, on_each(copies)(sample)).relative
            except SpecError as refusal:
                self._failure = self._failure or f"; {refusal.diagnostics[0].message}"
                yield sample, math.inf

    def _explained_error(self, sample: Sample) -> float:
        """What the precision, the export, or a model that magnifies any rounding accounts for."""
        try:
            found = self._lowered().run(calls.lowered(self._job.input_set, sample.values), sample.state)
        except Exception:  # such as an op with no 16-bit kernel, which then leaves nothing to go by
            return math.inf
        moved = sensitivity(self._reference, sample)
        alone = evaluator_of(self._job).compare(sample, [found]).relative
        return max(_LIKE_ROUNDING * alone, _LAST_BITS * moved.relative if moved else 0)


def unfaithful(backend: str, how: str) -> SpecError:
    message = f"{backend} does not compute this model on made-up inputs: it is wrong, or fails, {how}"
    hint = "`compilespec evaluate` shows its error on your inputs; with a tolerance, those decide"
    return SpecError(error("wrong-result", message, ("backend",), hint=hint))
