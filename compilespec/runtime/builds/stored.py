"""Serves a build's folder. It needs the backend's runtime, and torch only where the manifest says so."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compilespec.accuracy.arrays import read_arrays
from compilespec.accuracy.batches import Batch
from compilespec.accuracy.evaluation import Diagnosis, Evaluation
from compilespec.accuracy.evaluator import LIKE_ROUNDING
from compilespec.accuracy.samples import NoSamplesError, Results, Sample
from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.keypath import format_path
from compilespec.core.report import Outcome, Report, make_report, untold
from compilespec.core.settings import locate
from compilespec.model.shapes.input_sets import input_sets_of
from compilespec.runtime import calls
from compilespec.runtime.backends import compiles_for, find_backend
from compilespec.runtime.backends.compiling import COMPILE, CompiledJob
from compilespec.runtime.backends.protocol import Group, Target, Write, target_key
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.manifest import group_name, reference_of, sample_name
from compilespec.runtime.builds.overrides import OverrideCheck
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.conclusions import STORED
from compilespec.runtime.jobs import SERVE, Job, as_written
from compilespec.runtime.reference import Reference, evaluator_of
from compilespec.runtime.requests import requests_of
from compilespec.runtime.steps import JobSteps
from compilespec.runtime.tensors import as_type, to_torch
from compilespec.spec.compile_spec import CompileSpec


class StoredBuild:
    def __init__(
        self,
        spec: CompileSpec,
        folder: Folder,
        strict: bool,
        use_cache: bool,
        told: Collection[Diagnostic] = (),
    ) -> None:
        """The warnings that have been `told`, as to whoever has just built it, are not given."""
        self._spec, self._folder, self._manifest = spec, folder, folder.manifest
        self._checked = checked = OverrideCheck(spec, folder, host=True)
        raise_or_warn(locate(spec, [each for each in checked.diagnostics if each not in told]), strict)
        self._backend = find_backend(spec.backend)
        self._cache = Cache(use_cache, is_shared=use_cache)  # for what does not suit this host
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
        """Every job was traced when it was built."""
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
        host = compiles_for(self._spec.backend, self._backend)

        def group(step: int, target: Target) -> Group:
            return StoredGroup(self._folder, self._cache, group_name(name, step), host, target)

        parts = job, interface, self._backend, steps, group
        try:
            return [CompiledJob(*parts, device, self._cache.is_enabled) for device in devices]
        finally:
            self._folder.require_unchanged()

    def reference(self, job: Job) -> Reference:
        return StoredReference(self._folder, self._index[job], self._unrewritten.get(job))

    def check(self, job: Job, copies: Sequence[CompiledJob]) -> list[Evaluation]:
        """Whatever the stored inputs are, the error on them must not be far beyond what it was when built."""
        reference, stored = self.reference(job), self._manifest.jobs[self._index[job]]
        found = reference.check(copies, reference.samples(), is_binding=True)
        bound = max(evaluator_of(job, copies[0]).far_off, LIKE_ROUNDING * stored.error)
        if not job.spec.tolerance and any(each.relative > bound for each in found.batches):
            found = dataclasses.replace(found, met=False, is_excused=False, hint=_as_built(self._folder))
        return [dataclasses.replace(found, is_stored=True)]

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        notes = {row.path: row.note for row in self._manifest.report if row.status == "no-effect"}
        found = [*outcomes, *self._checked.outcomes()]
        report, warnings = make_report(
            requests_of(self._spec, found),
            lambda path: notes.get(format_path(path), "nothing in this build applies it"),
        )
        return report, untold(warnings, self._checked.diagnostics)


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


def compiled_name(group: str, host: Sequence[str], target: Target, name: str) -> str:
    """Where a build has a backend's own file, if it has one for this host and target."""
    return f"{group}-{make_key(host, target_key(target) | {'use_cache': None}, name)[:16]}/{name}"


@dataclass(frozen=True)
class StoredGroup:
    _folder: Folder
    _cache: Cache
    _name: str
    _host: Sequence[str]
    _target: Target

    def program(self) -> Any:
        path = self._part("program.json")
        from compilespec.runtime.torch.groups import read_group

        return read_group(path)

    def example_inputs(self) -> list[Any]:
        arrays = read_arrays(str(self._part("examples.npz")))
        kinds = ((key.partition(":")[2], array) for key, array in arrays.items())
        return [array.item() if kind == "number" else as_type(to_torch(array), kind) for kind, array in kinds]

    def onnx_file(self) -> Path:
        return self._part("onnx")

    def cached_file(self, name: str, write: Write) -> Path:
        stored = compiled_name(self._name, self._host, self._target, name)
        if stored in self._folder.manifest.files:
            return self._folder.file(stored)
        self._cache.use = "compiled again from the build, for this host or these options"
        return self._cache.file(make_key(self._folder.manifest.checksum, stored), name, write)

    def _part(self, suffix: str) -> Path:
        if f"{self._name}.{suffix}" not in self._folder.manifest.files:
            message = f"the backend asks for a group's {suffix}, which it did not when this was built"
            raise SpecError(error("needs-new-build", message, ("backend",), hint="build it again"))
        return self._folder.file(f"{self._name}.{suffix}")
