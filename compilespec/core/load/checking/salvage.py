"""Running the rules on what is left of an ill-typed document, so that one pass shows every fault."""

from collections.abc import Callable, Iterable
from typing import Any

from compilespec.core.diagnostics import Diagnostic, at
from compilespec.core.keypath import KeyPath, is_within, parse_path, value_at


def independent_faults(
    data: dict[str, Any], faults: list[Diagnostic], rules: Callable[[Any], Iterable[Diagnostic]]
) -> list[Diagnostic]:
    """Runs the rules without the ill-typed values, and drops the errors that removing those may cause.

    Warnings are left for the next pass: most say that a setting lacks another, which may be a faulty one.
    """
    removed = {_removable(parse_path(fault.path)) for fault in faults}
    disturbed = {
        path[:-1]
        for fault in faults
        if (path := parse_path(fault.path)) in removed
        and path[-1:] != ()
        and isinstance(path[-1], str)
        and (fault.code != "unknown-key" or len(path) > 1)
    }
    kept_indices: dict[KeyPath, list[int]] = {}
    found = []
    for diagnostic in rules(_without(data, (), removed, kept_indices)):
        path = _as_numbered_before(parse_path(diagnostic.path), kept_indices)
        is_given = not path or value_at(data, path) is not None
        follows = path[:-1] in disturbed or any(is_within(gone, path) for gone in removed if path)
        if diagnostic.severity == "error" and is_given and not follows:
            found.append(at(path, diagnostic))
    return found


def _removable(path: KeyPath) -> KeyPath:
    """Gives what to remove for a fault. In a list it is the whole entry, whose keys belong together."""
    first_index = next((depth for depth, step in enumerate(path) if isinstance(step, int)), len(path))
    return path[: first_index + 1]


def _without(value: Any, path: KeyPath, removed: set[KeyPath], kept_indices: dict[KeyPath, list[int]]) -> Any:
    if isinstance(value, dict):
        kept = (key for key in value if (*path, key) not in removed)
        return {key: _without(value[key], (*path, key), removed, kept_indices) for key in kept}
    if isinstance(value, list):
        kept_indices[path] = [index for index in range(len(value)) if (*path, index) not in removed]
        return [value[index] for index in kept_indices[path]]
    return value


def _as_numbered_before(path: KeyPath, kept_indices: dict[KeyPath, list[int]]) -> KeyPath:
    for depth, step in enumerate(path):
        if isinstance(step, int):
            before = value_at(kept_indices.get(path[:depth]), (step,), step)
            return (*path[:depth], before, *path[depth + 1 :])
    return path
