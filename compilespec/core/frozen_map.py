"""The values of `Mapping` and `Sequence` settings."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from compilespec.core import limits
from compilespec.core.diagnostics import quoted
from compilespec.core.text.parsed import BLANK


class FrozenMap(Mapping[str, Any]):
    """A mapping that can be hashed and pickled, which `MappingProxyType` cannot."""

    def __init__(self, entries: Mapping[str, Any], *, keeps_nulls: bool = False) -> None:
        # A file cannot hold a null entry, as null removes one. In a typed map, it may be a setting's value.
        self._entries = {
            key: value
            for key, value in entries.items()
            if (value is not None or keeps_nulls) and value is not BLANK
        }

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


class FrozenList(list[Any]):
    """A list that can be hashed, and that equals a tuple, as a `Sequence`'s default may be either."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


def freeze(value: Any, depth: int = 0, *, keeps_nulls: bool = False) -> Any:
    """A hashable copy of free-form data. Raises ValueError for what a file could not hold."""
    if depth > limits.MAX_DEPTH:
        raise ValueError(limits.TOO_DEEP.message)
    if value is None or value is BLANK:
        return None
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("every key must be text")
        return FrozenMap(
            {key: freeze(item, depth + 1, keeps_nulls=keeps_nulls) for key, item in value.items()},
            keeps_nulls=keeps_nulls,
        )
    if isinstance(value, list | tuple):
        return tuple(freeze(item, depth + 1, keeps_nulls=keeps_nulls) for item in value)
    if isinstance(value, str | int | pydantic.SecretStr | pydantic.Secret) or (
        isinstance(value, float) and math.isfinite(value)
    ):
        return value
    raise ValueError(f"expected text, a finite number, a boolean, a list or a mapping, got {quoted(value)}")
