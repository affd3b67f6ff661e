"""Finds the operators that a backend gets wrong on a user's batches, and blocklists them."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compilespec.accuracy.batches import read_batches
from compilespec.accuracy.evaluator import TUNE, rounding_error
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.culprits import Guilty, compiled_operators, find_guilty
from compilespec.compiler.diagnosis import magnifies_rounding
from compilespec.compiler.reference import random_model, samples_of
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.settings import located
from compilespec.model.effects import draws_random_numbers
from compilespec.model.graph import Node
from compilespec.model.wording import FALLBACK_NAMES, any_layer, describe_node, is_writable
from compilespec.runtime.backends.compiling import on_each
from compilespec.runtime.reference import evaluator_of
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.selectors import Selector
from compilespec.tuning.result import EditedSpec
from compilespec.tuning.selectors import fewest_selectors
from compilespec.tuning.source import origin_of, source_line

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """An operator that the backend gets wrong, by itself or only when it also has `partner`."""

    node: str
    op: str
    module: str  # "" for the root
    source: str  # "model.py:12: y = x * x", or "" where the model records none
    error: float  # with no other operator on the backend; infinite if the backend fails
    partner: "Culprit | None" = None


@dataclass(frozen=True, kw_only=True)
class Bisection(EditedSpec):
    """The result of `bisect`. Its `spec` has `selectors` added to `fusion.blocklist`."""

    culprits: tuple[Culprit, ...]
    selectors: tuple[Selector, ...]
    tolerance: float
    error_before: float
    error_after: float
    launches: int


def bisect(spec: CompileSpec, model: Any, batches: Any) -> Bisection:
    with located(spec):
        search = _Search(spec, model, batches)
        before = search.error(search.operators)
        if before <= search.tolerance:
            search.require_sound_in_int8()
        else:
            search.require_sound_without_backend()
            search.require_steady_model()
        guilty = find_guilty(search.operators, lambda compiled: search.error(compiled) > search.tolerance)
        found = {each.node.name: _culprit(each, search.error(each.among)) for each in guilty}
        chosen = _selectors_for([each for each in search.operators if each.name in found], search.operators)
        # A wider cut may make a new fault.
        if search.error(_unselected(search.operators, chosen)) > search.tolerance:
            chosen = {Selector(node=each.name): [each] for each in search.operators if each.name in found}
        blocklist = (*spec.fusion.blocklist, *chosen)
        return Bisection(
            spec=dataclasses.replace(spec, fusion=dataclasses.replace(spec.fusion, blocklist=blocklist)),
            culprits=tuple(found.values()),
            selectors=tuple(chosen),
            tolerance=search.tolerance,
            error_before=before,
            error_after=search.error(_unselected(search.operators, chosen)),
            launches=len(search.errors),
            given=spec,
            reasons={
                ("fusion", "blocklist", n): (
                    f"{spec.backend} gets {describe_node(node)} wrong",
                    source_line(node),
                )
                for n, (node, *_) in enumerate(chosen.values(), len(spec.fusion.blocklist))
            },
        )


class _Search:
    def __init__(self, spec: CompileSpec, model: Any, batches: Any) -> None:
        given = list(read_batches(batches)) if batches is not None else []
        self._build = build = CachedBuild(spec, model, strict=False, use_cache=False)
        build.trace(*given)
        if draws_random_numbers(build.program.model):
            raise random_model()
        references = [build.reference(job) for job in build.jobs if job.program is build.program]
        self._jobs = samples_of(given, references)
        for reference in () if given else references:
            values, origin = reference.example()
            self._jobs[reference.sample(origin, origin, values)] = reference.job
        self.operators = compiled_operators(next(iter(self._jobs.values())).plan)
        self.tolerance = spec.tolerance or rounding_error(
            *(job.spec.precision.compute for job in self._jobs.values())
        )
        self.errors: dict[frozenset[str], float] = {}

    def error(self, compiled: Sequence[Node]) -> float:
        """Gives the error with only these operators on the backend."""
        names = frozenset(each.name for each in compiled)
        if names not in self.errors:
            counts = len(self.errors) + 1, len(names), len(self.operators)
            log.info("Launch %d: %d of %d operators on the backend", *counts)
            self.errors[names] = max(self._errors(names))
        return self.errors[names]

    def require_sound_without_backend(self) -> None:
        if (alone := self.error([])) <= self.tolerance:
            return
        message = (
            f"with every operator left to {FALLBACK_NAMES[self._build.program.model.format]} "
            f"the error is still {alone:.3g}, beyond {self.tolerance:g}"
        )
        job = next((job for job in self._jobs.values() if job.spec.precision.compute != "float32"), None)
        if job is None:
            raise SpecError(
                error("tolerance-exceeded", f"{message}, so the backend is not at fault", ("tolerance",))
            )
        message += f": {job.spec.precision.compute} is at fault, and not the backend"
        raise SpecError(error("tolerance-exceeded", message, ("precision", "compute"), hint=TUNE))

    def require_sound_in_int8(self) -> None:
        """Raises if int8 causes the error, which the search would miss, as it quantises nothing."""
        compiled = functools.cache(lambda job: on_each(self._build.compile(job, job.devices)))
        for sample, job in (each for each in self._jobs.items() if each[1].spec.quantization.weights):
            found = evaluator_of(job).compare(sample, compiled(job)(sample)).error
            if found > (job.spec.tolerance or rounding_error("int8")):
                message = f"the error is {found:.3g}: int8 is at fault, and not the backend"
                raise SpecError(error("tolerance-exceeded", message, ("quantization", "weights"), hint=TUNE))

    def require_steady_model(self) -> None:
        """Raises if the model magnifies rounding, as nearly every operator would then be blamed."""
        for sample, job in self._jobs.items():
            if why := magnifies_rounding(self._build.reference(job), sample, self.tolerance):
                hint = "give other inputs, a larger tolerance or another metric"
                raise SpecError(error("tolerance-exceeded", why, ("tolerance",), hint=hint))

    def _errors(self, compiled: Collection[str]) -> Iterator[float]:
        left_out = [each.name for each in self.operators if each.name not in compiled]
        run = functools.cache(lambda job: on_each(self._build.compile_without(job, left_out)))
        for sample, job in self._jobs.items():
            try:
                yield evaluator_of(job).compare(sample, run(job)(sample)).error
            except SpecError:
                if not compiled:
                    raise
                yield math.inf


def _culprit(guilty: Guilty, found: float) -> Culprit:
    def described(node: Node, partner: Culprit | None = None) -> Culprit:
        return Culprit(op=node.op, error=found, partner=partner, **origin_of(node))

    return described(guilty.node, described(guilty.among[0]) if guilty.among[1:] else None)


def _unselected(operators: Sequence[Node], selectors: Collection[Selector]) -> list[Node]:
    return [each for each in operators if not any(selector.matches(each) for selector in selectors)]


def _selectors_for(guilty: list[Node], operators: Sequence[Node]) -> dict[Selector, list[Node]]:
    """One for each op. Of those that cover its culprits, the one that takes the fewest others with it."""
    options = [Selector(op=each.op) for each in guilty]
    for node in (each for each in guilty if each.module and is_writable(each.module)):
        options += [
            Selector(op=node.op, module=any_layer(node.module)),
            Selector(op=node.op, module=node.module),
        ]
    options += [Selector(node=each.name) for each in guilty]
    selected = {option: {each.name for each in operators if option.matches(each)} for option in options}
    by_name = {each.name: each for each in guilty}
    return {
        selector: [by_name[name] for name in names]
        for selector, names in fewest_selectors(list(by_name), selected).items()
    }
