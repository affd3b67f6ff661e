"""Finding every place where a setting is written: at the top, and in the profiles that override it."""

from collections.abc import Iterator
from typing import Any

from compilespec.core.keypath import KeyPath
from compilespec.spec.compile_spec import CompileSpec


def scopes(spec: CompileSpec) -> list[int | None]:
    return [None, *range(len(spec.profiles))]


def written(spec: CompileSpec, *path: str) -> Iterator[tuple[KeyPath, Any]]:
    for scope in scopes(spec):
        place = spec.path_in_force(scope, *path)
        if scope is None or place != path:
            yield place, spec.value_in_force(scope, *path)


def scopes_that_set(spec: CompileSpec, *paths: tuple[str, ...]) -> list[int | None]:
    """The top, and each profile that overrides one of these settings. The others only repeat the top."""
    return [
        scope
        for scope in scopes(spec)
        if scope is None or any(spec.path_in_force(scope, *path) != path for path in paths)
    ]
