"""Serves a build's folder. It needs the backend's runtime, and torch only where the manifest says so."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import platform
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compilespec import __version__
from compilespec.accuracy.batches import Batch
from compilespec.accuracy.evaluation import Diagnosis, Evaluation, evaluation_from
from compilespec.accuracy.evaluator import LIKE_ROUNDING
from compilespec.accuracy.samples import NoSamplesError, Results, Sample
from compilespec.core.diagnostics import Diagnostic, raise_or_warn
from compilespec.core.keypath import format_path
from compilespec.core.report import Outcome, Report, make_report, untold
from compilespec.model.shapes.input_sets import input_sets_of
from compilespec.runtime import calls
from compilespec.runtime.backends import compiles_for, find_backend, own_name
from compilespec.runtime.backends.compiling import COMPILE, CompiledJob
from compilespec.runtime.backends.protocol import Group, Target
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.groups import StoredGroup
from compilespec.runtime.builds.host import HostCheck
from compilespec.runtime.builds.manifest import Manifest, group_name, reference_of, sample_name
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.conclusions import STORED
from compilespec.runtime.jobs import SERVE, Job, as_written
from compilespec.runtime.plain_spec import PlainSpec, settings_of
from compilespec.runtime.reference import Reference, evaluator_of
from compilespec.runtime.requests import requests_of
from compilespec.runtime.steps import JobSteps

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec


class StoredBuild:
    def __init__(
        self,
        spec: CompileSpec,
        folder: Folder,
        strict: bool,
        use_cache: bool,
        told: Collection[Diagnostic] = (),
        *,
        is_served: bool = True,
    ) -> None:
        """The warnings that have been `told`, as to whoever has just built it, are not given.

        Unless it `is_served`, it is a draft or a trial, whose later starts are not worth making faster.
        """
        self._spec, self._folder, self._manifest, self._is_served = spec, folder, folder.manifest, is_served
        self._cache = Cache(use_cache, is_shared=use_cache)
        folder.verify(self._cache if is_served else None)
        self._checked = checked = _check_for(spec)(spec, folder, host=True)
        raise_or_warn(spec._source.locate(each for each in checked.diagnostics if each not in told), strict)
        self._backend = find_backend(spec.backend)
        self._host = functools.cache(functools.partial(_host_as_named_by, self._manifest, spec.backend))
        self.jobs = list(self._make_jobs())
        self._index = {job: index for index, job in enumerate(self.jobs)}
        self._unrewritten: dict[Job, CompiledJob] = {}

    def _make_jobs(self) -> Iterator[Job]:
        spec, in_force = self._spec, functools.cache(self._spec.for_profile)
        models = {job.path: self._manifest.signatures[job.signature].model for job in self._manifest.jobs}
        first = self._manifest.signatures[0].model
        by_path = {each.path: each for each in input_sets_of(spec, lambda path: models.get(path, first))}
        for stored in self._manifest.jobs:
            input_set = dataclasses.replace(by_path[stored.path], assumed=tuple(stored.assumed))
            profile = input_set.profile
            later = [*COMPILE.unfinished(spec, profile), *SERVE.unfinished(spec, profile)]
            expected = [*as_written(spec, profile, [*later, *stored.steps.outcomes])]
            job = Job(
                in_force(profile), input_set, self._checked.devices_of(stored), expected, self._manifest.share
            )
            job.loses_nan = stored.loses_nan
            expected.append(job.outcome("unfinished"))
            yield job

    def trace(self, *batches: Batch) -> Sequence[Job]:
        """Gives no new job, as all were traced when it was built."""
        return []

    def interface_of(self, job: Job) -> calls.Interface:
        stored = self._manifest.signatures[self._manifest.jobs[self._index[job]].signature].interface
        return dataclasses.replace(stored, result=stored.result.harmless())

    def state(self) -> Mapping[str, Any]:
        return self._folder.state

    def compile(self, job: Job, devices: Sequence[str]) -> list[CompiledJob]:
        index, needs, cache = self._index[job], self._manifest.needs, self._cache
        stored = self._manifest.jobs[index]
        copies = self._compile(job, self.interface_of(job), index, stored.steps, devices)
        causes = (f"serving needs {module}, as {cause}" for module in needs for cause in needs[module])
        job.notes = [cache.use or "from the build", *stored.notes, *causes]
        if self._spec.tolerance and self._spec.verify.every:  # now, as the folder may be replaced later
            self.load_reference(job)
        cache.finish()
        return copies

    def load_reference(self, job: Job) -> Reference:
        """Gives one that has the model, from the unrewritten graph."""
        index = self._index[job]
        if (steps := self._manifest.jobs[index].reference) is None:
            hint = "give the model that it was built from too, or build it with verify.every"
            raise self._folder.refusal("not-a-model", "this build holds no model to compare with", hint)
        if job not in self._unrewritten:
            parts = job.unrewritten(), self.interface_of(job), reference_of(index), steps
            [self._unrewritten[job]] = self._compile(*parts, ["cpu"])
        return self.reference(job)

    def _compile(
        self, job: Job, interface: calls.Interface, name: int | str, steps: JobSteps, devices: Sequence[str]
    ) -> list[CompiledJob]:
        folder, cache = self._folder, self._cache

        def group(step: int, target: Target) -> Group:
            return StoredGroup(folder, cache, group_name(name, step), self._host(), target, self._is_served)

        parts = job, interface, self._backend, steps, group
        try:
            return [
                CompiledJob(*parts, device, cache.is_enabled, folder.require_not_overwritten)
                for device in devices
            ]
        finally:
            folder.require_unchanged()

    def close(self) -> None:
        for copy in self._unrewritten.values():
            copy.close()
        self._folder.close()
        self._cache.close()

    def reference(self, job: Job) -> Reference:
        return StoredReference(self._folder, self._index[job], self._unrewritten.get(job))

    def check(self, job: Job, copies: Sequence[CompiledJob]) -> list[Evaluation]:
        """Runs the stored batches, unless this host has passed them with the same code and settings."""
        found: list[Evaluation] = []

        def write(path: Path) -> None:
            found.append(self._evaluate(job, copies))
            if not found[0].met:
                raise _FailedError
            path.write_text(json.dumps(vars(found[0])))

        if self._is_served and self._depends_only_on_cpu(job):
            settings = [each for each in settings_of(self._spec) if each.path != ("model",)]
            versions = __version__, platform.node(), self._host()
            key = make_key(self._manifest.checksum, self._index[job], settings, versions)
            with contextlib.suppress(_FailedError):
                if (verdict := self._cache.shared_file(key, "evaluation.json", write)) and not found:
                    return [evaluation_from(json.loads(verdict.read_text()))]
        return found or [self._evaluate(job, copies)]

    def _depends_only_on_cpu(self, job: Job) -> bool:
        """Says whether a check stays valid. A driver, torch or a plug-in may change under one name."""
        has_provider = "providers" in job.spec.backend_options
        is_alone = list(self._manifest.needs) == [self._spec.backend] and own_name(self._backend) != ""
        return is_alone and job.devices == ("cpu",) and not has_provider

    def _evaluate(self, job: Job, copies: Sequence[CompiledJob]) -> Evaluation:
        """Runs the stored batches. Their error must not be far beyond what it was when built."""
        reference, stored = self.reference(job), self._manifest.jobs[self._index[job]]
        try:
            found = reference.check(copies, reference.samples(), is_binding=True)
        finally:
            self._folder.require_unchanged()
        bound = max(evaluator_of(job, copies[0]).far_off, LIKE_ROUNDING * stored.error)
        if not job.spec.tolerance and any(each.relative > bound for each in found.batches):
            found = dataclasses.replace(found, met=False, is_excused=False, hint=_as_built(self._folder))
        return dataclasses.replace(found, is_stored=True)

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        notes = {row.path: row.note for row in self._manifest.report if row.status == "no-effect"}
        found = [*outcomes, *self._checked.outcomes()]
        report, warnings = make_report(
            requests_of(self._spec, found),
            lambda path: notes.get(format_path(path), "nothing in this build applies it"),
        )
        return report, untold(warnings, self._checked.diagnostics)


class _FailedError(Exception):
    """A failure is never remembered."""


def _host_as_named_by(manifest: Manifest, name: str) -> list[str]:
    """Names this host as the build's compiled files do. 0.2.0 took the processor's features from NumPy."""
    host = compiles_for(name, find_backend(name))
    if manifest.tools.get("compilespec") != "0.2.0":
        return host
    import numpy as np

    return [*host[:3], *np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", ())]


def _check_for(spec: CompileSpec) -> type[HostCheck]:
    if isinstance(spec, PlainSpec):
        return HostCheck
    from compilespec.runtime.builds.overrides import OverrideCheck

    return OverrideCheck


class StoredReference(Reference):
    def __init__(self, folder: Folder, index: int, unrewritten: CompiledJob | None = None) -> None:
        self._folder, self._index, self._stored = folder, index, folder.manifest.jobs[index]
        self._unrewritten, self.has_model = unrewritten, unrewritten is not None
        super().__init__(folder.manifest.signatures[self._stored.signature].model, folder.state)

    def run(self, values: Sequence[Any], state: Mapping[str, Any]) -> Results:
        assert self._unrewritten is not None
        return self._unrewritten.call(values, state)

    def samples(self) -> Iterator[Sample]:
        if not self._stored.samples:
            raise NoSamplesError(self._stored.origin)
        for number, name in enumerate(self._stored.samples):
            file = self._folder.file(sample_name(self._index, number))
            yield self.read_sample(file, name, self._stored.origin)

    def example(self) -> tuple[list[Any], str]:
        try:
            return next(self.samples()).values, STORED
        except NoSamplesError as why:
            message = f"this build stores no inputs, as {why}"
            raise self._folder.refusal("bad-batch", message, "give some with --inputs") from None

    def diagnose(self, sample: Sample, bound: float) -> Diagnosis:
        return Diagnosis(_as_built(self._folder), is_excused=self._stored.error > bound)


def _as_built(folder: Folder) -> str:
    tools = ", ".join(f"{name} {version}" for name, version in folder.manifest.tools.items())
    return f"where it was built, with {tools}: {Report(folder.manifest.report)['tolerance'].note}"
