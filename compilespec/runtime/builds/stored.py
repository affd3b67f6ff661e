"""Serves a build's folder. It needs the backend's runtime, and torch only where the manifest says so."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.keypath import format_path
from compilespec.core.settings import locate
from compilespec.model.graph import Graph
from compilespec.model.plan import Plan
from compilespec.model.shapes.input_sets import input_sets_of
from compilespec.runtime import calls
from compilespec.runtime.arrays import as_type, read_arrays, to_torch
from compilespec.runtime.backends import compiles_for, find_backend
from compilespec.runtime.backends.compiling import COMPILE, CompiledJob
from compilespec.runtime.backends.protocol import Group, Target, Write
from compilespec.runtime.builds import samples
from compilespec.runtime.builds.folder import STATE, Folder, group_name, sample_name
from compilespec.runtime.builds.overriding import Overriding
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.jobs import Job, as_written
from compilespec.runtime.manifest import Share
from compilespec.runtime.report import Outcome, Report, make_report, untold
from compilespec.runtime.runner import SERVE, SampleCheck
from compilespec.spec.compile_spec import CompileSpec

_NO_PLAN = Plan(Graph(()), (), {})  # Its steps are all that is kept of it.


class StoredBuild:
    hold = None

    def __init__(
        self,
        spec: CompileSpec,
        folder: Folder,
        strict: bool,
        use_cache: bool,
        remedy: samples.Remedy | None = None,
    ) -> None:
        """`remedy` is given by the one who builds it, who has the model and has had its warnings."""
        self._spec, self.folder, self._manifest = spec, folder, folder.manifest
        self._remedy = remedy or self._as_built
        self._checked = checked = Overriding(spec, folder, host=True)
        told = self._manifest.warnings if remedy else []
        raise_or_warn(locate(spec, [each for each in checked.diagnostics if each not in told]), strict)
        self.backend = find_backend(spec.backend)
        self.cache = Cache(use_cache, is_shared=use_cache)  # for what does not suit this host
        self.later_faults: list[Diagnostic] = []
        self._index = {job: index for index, job in enumerate(self._make_jobs())}
        self.jobs: Sequence[Job] = list(self._index)
        self.state_names = sorted(
            {name for each in self._manifest.signatures for name in each.interface.state}
        )

    def _make_jobs(self) -> Iterator[Job]:
        spec, signatures = self._spec, self._manifest.signatures
        models = {job.path: signatures[job.signature].model for job in self._manifest.jobs}
        input_sets = input_sets_of(spec, lambda path: models.get(path, signatures[0].model))
        by_path, in_force = {each.path: each for each in input_sets}, functools.cache(spec.for_profile)
        for stored in self._manifest.jobs:
            input_set = dataclasses.replace(by_path[stored.path], assumed=tuple(stored.assumed))
            profile = input_set.profile
            later = [*COMPILE.unfinished(spec, profile), *SERVE.unfinished(spec, profile)]
            expected = [*as_written(spec, profile, [*later, *stored.steps.outcomes])]
            job = Job(
                in_force(profile), input_set, None, self._checked.devices_of(stored), _NO_PLAN, expected
            )
            expected.append(job.outcome("unfinished"))
            yield job

    @property
    def interface(self) -> calls.Interface:
        return self._interfaces[0]

    def interface_of(self, job: Job) -> calls.Interface:
        return self._interfaces[self._manifest.jobs[self._index[job]].signature]

    @functools.cached_property
    def _interfaces(self) -> list[calls.Interface]:
        stored = (each.interface for each in self._manifest.signatures)
        return [dataclasses.replace(each, result=each.result.harmless()) for each in stored]

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Every job was traced when it was built."""

    def share(self) -> Share:
        return self._manifest.share

    def notes(self, job: Job) -> list[str]:
        needs = self._manifest.needs
        causes = (f"serving needs {module}, as {cause}" for module in needs for cause in needs[module])
        return [*self._manifest.jobs[self._index[job]].notes, *causes]

    def state(self) -> dict[str, Any]:
        return dict(self._first_state)

    @functools.cached_property
    def _first_state(self) -> dict[str, Any]:
        arrays = read_arrays(str(self.folder.file(STATE))) if self.state_names else {}
        types = {each.input: each.type.dtype for one in self._manifest.signatures for each in one.state}
        return {name: as_type(array, types[name]) for name, array in arrays.items()}

    def compile(self, job: Job, device: str) -> CompiledJob:
        index, host = self._index[job], compiles_for(self._spec.backend, self.backend)

        def group(step: int, target: Target) -> Group:
            return StoredGroup(self.folder, self.cache, group_name(index, step), host, target)

        self.cache.use = self.cache.use or "from the build"
        steps = self._manifest.jobs[index].steps
        try:
            return CompiledJob(
                COMPILE.of(job.spec), self.backend, steps, group, device, self.cache.is_enabled
            )
        finally:
            self.folder.require_unchanged()

    def finish(self) -> None:
        self.cache.trim()

    def _samples(self, job: Job) -> Iterator[samples.Sample]:
        index, ports = self._index[job], job.input_set.model.inputs
        for number in range(self._manifest.jobs[index].samples):
            yield samples.read_sample(
                self.folder.file(sample_name(index, number)), ports, self.interface_of(job)
            )

    def inputs_for(self, job: Job) -> tuple[list[Any], str]:
        if (sample := next(self._samples(job), None)) is None:
            message = f"this build stores no inputs, as {self._manifest.jobs[self._index[job]].origin}"
            raise SpecError(
                error("bad-batch", message, hint="give some with --inputs", file=self.folder.name)
            )
        return sample.values, "the build's stored inputs"

    def check_on_samples(self, job: Job, copies: Sequence[CompiledJob]) -> SampleCheck:
        stored = self._manifest.jobs[self._index[job]]
        if not stored.samples:
            return samples.not_compared(stored.origin)
        return samples.check_samples(
            job,
            self.interface_of(job),
            copies,
            self._samples(job),
            self.state(),
            origin=stored.origin,
            tolerance=self._spec.tolerance,
            remedy=self._remedy,
        )

    def _as_built(self, job: Job, values: Sequence[Any], bound: float) -> str | None:
        note = Report(self._manifest.report)["tolerance"].note
        tools = self._manifest.tools
        return f"where it was built, with {self._spec.backend} {tools.get(self._spec.backend)}: {note}"

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        notes = {row.path: row.note for row in self._manifest.report if row.status == "no-effect"}
        found = [*outcomes, *self._checked.outcomes()]
        report, warnings = make_report(
            self._spec, found, lambda path: notes.get(format_path(path), "nothing in this build applies it")
        )
        return report, untold(warnings, self._checked.diagnostics)


def compiled_name(group: str, host: Sequence[str], target: Target, name: str) -> str:
    """Where a build has a backend's own file, if it has one for this host and target."""
    return f"{group}-{make_key(host, vars(target) | {'use_cache': None}, name)[:16]}/{name}"


@dataclass(frozen=True)
class StoredGroup:
    _folder: Folder
    _cache: Cache
    _name: str
    _host: Sequence[str]
    _target: Target

    def program(self) -> Any:
        path = self._part("program.json")
        from compilespec.runtime.formats.torch.saving.groups import read_group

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
