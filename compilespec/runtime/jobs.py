"""A job, and what a stage may read of its settings."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from compilespec.core.report import Evidence, Outcome
from compilespec.model.graph import Share
from compilespec.model.shapes.input_sets import InputSet
from compilespec.runtime import calls
from compilespec.runtime.plain_spec import at_defaults

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec


class Reads:
    """The settings that one stage reads. It is given no others, so they are all that its cache key needs."""

    def __init__(self, *paths: str) -> None:
        self.paths = [tuple(path.split(".")) for path in paths]

    def of(self, spec: CompileSpec) -> CompileSpec:
        """The spec with these settings alone. To read another is an AttributeError."""
        view = SimpleNamespace()
        for path in self.paths:
            section = view
            for name in path[:-1]:
                section = vars(section).setdefault(name, SimpleNamespace())
            setattr(section, path[-1], spec.value_in_force(None, *path))
        return cast("CompileSpec", view)

    def key(self, spec: CompileSpec) -> dict[str, Any]:
        from compilespec.core.declare.dynamic import plain, unordered

        found = {}
        for *sections, name in self.paths:
            section = functools.reduce(getattr, sections, spec)
            value = plain(getattr(section, name))
            found[".".join((*sections, name))] = (
                value if section._section.fields[name].ordered else unordered(value)
            )
        return found

    def unfinished(self, spec: CompileSpec, profile: int | None) -> Iterator[Outcome]:
        """The outcomes of a stage that has yet to run."""
        for path in self.paths:
            value = spec.value_in_force(profile, *path)
            entries = [(*path, key) for key in value] if isinstance(value, Mapping) else []
            yield from (Outcome(each, None, "unfinished") for each in entries or [path])


COMPARED_BY = ("tolerance", "metric", "verify.outputs", "padding.mask")
SERVE = Reads("replicas", "lazy", "verify.every", *COMPARED_BY)


@dataclass(eq=False)
class Job:
    """One input set, with the settings and the devices that are in force for it."""

    spec: CompileSpec  # with its profile's overrides applied
    input_set: InputSet
    devices: tuple[str, ...]  # with `any` resolved, where the host was checked
    expected: list[Outcome]  # what can be said before it is built, at the paths where they are written
    share: Share
    notes: list[str] = field(default_factory=list)  # for the report's `backend` row, once it is compiled
    loses_nan: Mapping[str, str] = field(default_factory=dict)  # by input, the operator that would

    def unrewritten(self) -> Self:
        """Gives the job of the same input set with no setting applied, as its reference runs."""
        input_set = replace(self.input_set, float_type="float32")
        return replace(
            self,
            spec=at_defaults(self.spec),
            input_set=input_set,
            devices=("cpu",),
            loses_nan={},
        )

    def outcome(self, evidence: Evidence | None, note: str = "") -> Outcome:
        """Makes the outcome of the input set itself."""
        input_set, names = self.input_set, [profile.name for profile in self.spec.profiles]
        notes = [f"profile {name}" for name in names if name]
        notes += [] if input_set.entries else ["the model's own signature"]
        request = (str(input_set) if input_set.entries else None,)
        actual = None if evidence is None else str(input_set)
        return Outcome(input_set.path, actual, evidence, note or ", ".join(notes), request=request)


_Job = TypeVar("_Job", bound=Job)


def job_for(jobs: Sequence[_Job], values: Sequence[Any]) -> _Job:
    """Finds the one that a call with these values goes to."""
    by_input_set = {job.input_set: job for job in jobs}
    return by_input_set[calls.choose(list(by_input_set), values)]


def as_written(spec: CompileSpec, profile: int | None, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """A stage's outcomes for one profile, each at the path where its setting is written."""
    for outcome in outcomes:
        path = cast(tuple[str, ...], outcome.path)
        written = spec.path_in_force(profile, *path)
        yield replace(outcome, path=written)
        if written != path:  # A value that the profile merely repeats is in force as much as the repeat is.
            setting = path[:1] if spec.path_in_force(profile, path[0]) != path[:1] else path[:2]
            if spec.value_in_force(profile, *setting) == spec.value_in_force(None, *setting):
                yield outcome
