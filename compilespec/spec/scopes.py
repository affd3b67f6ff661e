"""Finding every place where a setting is written: at the top, and in the profiles that override it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from compilespec.core.keypath import KeyPath

if TYPE_CHECKING:
    from compilespec.core.load.origins import Origin
    from compilespec.spec.sections import Input, Profile


class Spec(Protocol):
    """`CompileSpec`, which imports the rules, as they see it."""

    @property
    def profiles(self) -> Sequence[Profile]: ...
    def path_in_force(self, index: int | None, *path: str) -> KeyPath: ...
    def value_in_force(self, index: int | None, *path: str) -> Any: ...
    def origin_of(self, path: KeyPath) -> Origin | None: ...
    def __getattribute__(self, setting: str, /) -> Any: ...


def scopes(spec: Spec) -> list[int | None]:
    return [None, *range(len(spec.profiles))]


def launched_scopes(spec: Spec) -> Sequence[int | None]:
    """Gives the index of each profile, or None alone if there is no profile."""
    return range(len(spec.profiles)) or [None]


def input_set_places(spec: Spec) -> Iterator[tuple[int | None, KeyPath, Sequence[Input] | None]]:
    """Each input set's profile, path and entries. With none written, the model's own signature stands in."""
    for index in launched_scopes(spec):
        path: KeyPath = ("profiles",) if index is None else ("profiles", index)
        listed = () if index is None else spec.profiles[index].input_sets
        if not listed:
            yield index, path, None
        yield from ((index, (*path, "input_sets", number), entries) for number, entries in enumerate(listed))


def written(spec: Spec, *path: str) -> Iterator[tuple[KeyPath, Any]]:
    yield path, spec.value_in_force(None, *path)
    for index, profile in enumerate(spec.profiles):
        if path in profile._overrides:
            yield ("profiles", index, *path), profile._overrides[path]


def options_to_check(spec: Spec) -> dict[KeyPath, Any]:
    """Each `backend_options` that is written or in force. An empty one may lack a required option."""
    in_force = {spec.path_in_force(index, "backend_options") for index in launched_scopes(spec)}
    return {
        path: options for path, options in written(spec, "backend_options") if options or path in in_force
    }


def scopes_that_set(spec: Spec, *paths: tuple[str, ...]) -> list[int | None]:
    """Gives None for the top, and the index of each profile that overrides one of these settings."""
    profiles = enumerate(spec.profiles)
    return [None, *(index for index, profile in profiles if not profile._overrides.keys().isdisjoint(paths))]
