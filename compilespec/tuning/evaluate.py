"""`evaluate`: compares a spec or a build with its source, one batch at a time."""

import dataclasses
import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from compilespec.accuracy.batches import (
    Batch,
    all_padding,
    gathering_faults,
    listed_batches,
    naming,
    nothing_but_padding,
    read_batches,
)
from compilespec.accuracy.evaluation import Comparison, Evaluation, joined
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.own_metric import MetricFunction, metric_faults
from compilespec.accuracy.samples import GIVEN
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.reference import inputs_by_name, non_finite_outputs, random_model, references_of
from compilespec.core.diagnostics import SpecError, error, raise_or_warn
from compilespec.core.settings import located
from compilespec.graphs import is_module
from compilespec.model.effects import draws_random_numbers
from compilespec.model.graph import Model
from compilespec.model.wording import count_of, list_some
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.stored import StoredBuild
from compilespec.runtime.dispatcher import Build
from compilespec.runtime.jobs import Job
from compilespec.runtime.reference import Reference
from compilespec.runtime.verifier import Verifier
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build
from compilespec.spec.rules.dependencies import unbounded_metric
from compilespec.tuning.tolerance import positive

log = logging.getLogger(__name__)

_TRACED_WITH = 32  # batches, for a module with no input set: an axis is dynamic if it differs among them
_QUIET = 2.0  # seconds, between two lines of progress


def evaluate(
    spec: CompileSpec,
    model: Any,
    given: Any,
    function: MetricFunction | None,
    tolerance: float | None,
    cache: bool,
) -> Evaluation:
    with located(spec):
        faults = [] if tolerance is None else positive("tolerance", tolerance, "evaluate")
        raise_or_warn([*faults, *metric_faults(function)])
        bound, batches = spec.tolerance if tolerance is None else float(tolerance), read_batches(given)
        first = list(itertools.islice(batches, _TRACED_WITH if is_module(model) else 1))
        build, reference_of = _open(spec, model, first, cache)
        verifier = Verifier(spec, build, strict=False, checks_samples=False)

        @functools.cache
        def judge_of(job: Job) -> tuple[Reference, Evaluator]:
            verifier.prepare([job])
            bounded, copy = dataclasses.replace(job.spec, tolerance=bound), verifier.dispatcher.copies(job)[0]
            return reference_of(job), Evaluator(
                bounded, job.input_set.model, function, dtypes=copy.manifest.dtypes
            )

        def bind(batch: Batch) -> tuple[str, Job, list[Any]]:
            with naming(batch.name):
                return batch.name, *verifier.dispatcher.bind(batch)

        def compare(name: str, job: Job, values: Sequence[Any]) -> Evaluation:
            (reference, evaluator), copies = judge_of(job), verifier.dispatcher.copies(job)
            by_name = inputs_by_name(job.input_set.model, values)
            with naming(name):
                sample = reference.sample(name, GIVEN, reference.ordered(by_name))
            if evaluator.is_padding(sample):
                raise_or_warn([all_padding(name)])
                return Evaluation(batches=(Comparison(name),), metric=evaluator.name, tolerance=bound)
            raise_or_warn(non_finite_outputs(sample))
            return evaluator.evaluate(
                [sample], lambda _: [each.call(values, sample.state) for each in copies]
            )

        calls = gathering_faults(bind, itertools.chain(first, batches))
        found = _with_progress(itertools.starmap(compare, calls), given)
        if not (result := joined(next(found), found)).outputs:
            raise nothing_but_padding()
        if result.hint and isinstance(build, StoredBuild) and not is_build(model):
            return dataclasses.replace(
                result, hint=f"if this is the model that it was built from, {result.hint}"
            )
        return result


def _open(
    spec: CompileSpec, model: Any, first: Sequence[Batch], cache: bool
) -> tuple[Build[Any], Callable[[Job], Reference]]:
    """Gives what is to be judged, and its reference. A model beside a build is that build's source."""
    told = list(unbounded_metric(spec))  # Here, `metric` has an effect with no tolerance.
    folder = next((each for each in (model, spec.model) if is_build(each)), None)
    if folder is None:
        compiled = CachedBuild(spec, model, False, cache, told)
        compiled.is_measured = True
        compiled.trace(*first)
        if draws_random_numbers(compiled.program.model):
            raise random_model()
        return compiled, compiled.reference  # type: ignore[return-value]
    stored = StoredBuild(spec, Folder(folder), False, cache, told)
    if is_build(model):
        return stored, stored.load_reference
    log.info("Reading the source model")
    sources = references_of(spec, model, first)
    if draws_random_numbers(sources[0].job.program.model):
        raise random_model()
    by_path = {each.job.input_set.path: each for each in sources}
    of_job = {job: by_path.get(job.input_set.path, sources[0]) for job in stored.jobs}
    for job, source in of_job.items():
        _require_same_ports(job.input_set.model, source.job.input_set.model, os.fspath(folder))
    return stored, of_job.__getitem__


def _require_same_ports(built: Model, source: Model, folder: str) -> None:
    inputs = [sorted(str(port.name) for port in each.inputs if port.type) for each in (built, source)]
    for side, (own, other) in (("inputs", inputs), ("outputs", (built.output_names, source.output_names))):
        if own != other:
            message = f"the {side} of this build are {list_some(own)}, and the model's {list_some(other)}"
            raise SpecError(
                error("not-a-model", message, hint="give the model that it was built from", file=folder)
            )


def _with_progress(found: Iterable[Evaluation], given: Any) -> Iterator[Evaluation]:
    is_listed = isinstance(given, list | tuple | str | os.PathLike)  # Anything else may be read only once.
    total = sum(1 for _ in listed_batches(given)) if is_listed else None
    due, worst = 0.0, -math.inf
    for count, each in enumerate(found, 1):
        worst = max(worst, each.worst)
        if time.monotonic() >= due or count == total:
            done = f"{count:,} of {count_of(total, 'batch')}" if total else count_of(count, "batch")
            log.info("Compared %s: the worst error is %.3g", done, worst)
            due = time.monotonic() + _QUIET
        yield each
