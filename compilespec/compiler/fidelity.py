"""Checks that a backend computes the graph that it was given, whatever that graph's precision.

Made-up inputs will do for that. Whether the precision is good enough is another question, for real ones.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from compilespec.accuracy.evaluator import LIKE_ROUNDING, rounding_error
from compilespec.accuracy.samples import NoSamplesError, Sample
from compilespec.compiler.culprits import compiled_operators, find_guilty
from compilespec.compiler.cut import Cut
from compilespec.compiler.diagnosis import sensitivity
from compilespec.compiler.reference import ProgramReference, has_nan_in
from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import Node
from compilespec.model.wording import FALLBACK_NAMES, any_layer
from compilespec.runtime import calls
from compilespec.runtime.backends import FALLBACK_BACKENDS, find_backend
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.reference import evaluator_of
from compilespec.spec.backend_names import BUILT_IN_BACKENDS
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)

_LAST_BITS = 30  # A backend's roundings add up to about so many of the inputs' last bits.
_MOST_PLACES = 8  # Each takes several compiles, and a backend that is wrong in more is broken.
# Compiles with these operators left out, and quantises if it is told to.
CompileWithout = Callable[[Iterable[str], bool], Sequence[CompiledJob]]


class UnfaithfulError(Exception):
    """A backend is wrong, and leaving operators out does not help."""


class FidelityCheck:
    def __init__(self, reference: ProgramReference, cut: Callable[[], Cut]) -> None:
        """`cut` gives the graph as the backend gets it."""
        self._reference, self._cut, self._job = reference, cut, reference.job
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
        modes = {group.activations for group in copies[0].manifest.groups if group.activations}
        spec, limit = self._job.spec, evaluator_of(self._job.unrewritten(), copies[0]).far_off
        limit = max(limit, (spec.tolerance or 0) if spec.metric == "relative_l2" else 0)
        return all(
            found <= limit or found <= self._allowance(sample, bool(modes))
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
        # A plug-in that is wrong everywhere must not fall back in silence.
        if len(guilty) == len(operators) and backend not in BUILT_IN_BACKENDS:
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

    @functools.cached_property
    def _int8_alone(self) -> CompiledJob:
        """The quantised graph, on ONNX Runtime with no optimisation."""
        cut, (name, options) = self._cut(), FALLBACK_BACKENDS["onnx"]
        spec = CompileSpec(backend=name, backend_options=options, precision=self._job.spec.precision)
        parts = cut.files.interface, find_backend(name), cut.manifest, cut.group
        return CompiledJob(dataclasses.replace(self._job, spec=spec), *parts, "cpu", cut.cache.is_enabled)

    def _explained_error(self, sample: Sample, is_int8: bool) -> float:
        """What the precision, the export, or a model that magnifies any rounding accounts for."""
        try:
            if is_int8:
                found = self._int8_alone.call(sample.values, sample.state)
            else:
                values = calls.lowered(self._job.input_set, sample.values)
                found = self._cut().files.lowered[0].run(values, sample.state)
        except Exception:  # such as an op with no 16-bit kernel, which then leaves nothing to go by
            return sys.float_info.max if is_int8 else math.inf
        moved = sensitivity(self._reference, sample)
        alone = evaluator_of(self._job).compare(sample, [found]).relative
        return max(LIKE_ROUNDING * alone, _LAST_BITS * moved.relative if moved else 0)


def unfaithful(backend: str, how: str) -> SpecError:
    message = f"{backend} does not compute this model on made-up inputs: it is wrong, or fails, {how}"
    hint = "`compilespec evaluate` shows its error on your inputs; with a tolerance, those decide"
    return SpecError(error("wrong-result", message, ("backend",), hint=hint))
