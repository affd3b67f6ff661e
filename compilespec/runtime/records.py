"""Reads JSON data as objects, without pydantic, which would take a third of a server's start."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar

from compilespec.core.keypath import KeyPath, format_path

_Record = TypeVar("_Record")
_hints = functools.cache(typing.get_type_hints)


class Record(dict[str, Any]):
    """A dict that can also be read by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class MisfitError(ValueError):
    def __init__(self, path: KeyPath, why: str) -> None:
        super().__init__(f"{format_path(path)}: {why}" if path else why)


def read_record(cls: type[_Record], data: Any) -> _Record:
    """Raises MisfitError, with the place, for data of another type or shape."""
    record: _Record = _read(cls, data, ())
    return record


def _read(kind: Any, data: Any, path: KeyPath) -> Any:
    if kind is Any or kind is type(data) or (kind is float and type(data) is int):
        return data
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _read_union(parts, data, path)
    if origin is Literal and data in parts:
        return data
    if origin is dict and type(data) is dict:
        return {key: _read(parts[1], each, (*path, key)) for key, each in data.items()}
    if origin is list and type(data) is list:
        return _read_items(parts * len(data), data, path)
    if origin is tuple and type(data) is list:
        return tuple(_read_items(parts[:1] * len(data) if parts[-1] is ... else parts, data, path))
    if hasattr(kind, "_fields") and type(data) is list:  # a named tuple
        return kind(*_read_items(tuple(_hints(kind).values()), data, path))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(data) is dict:
        hints = _hints(kind)
        try:
            return kind(**{key: _read(hints.get(key, Any), each, (*path, key)) for key, each in data.items()})
        except TypeError:
            raise MisfitError(path, f"these are not the fields of a {kind.__name__}") from None
    raise MisfitError(path, "this value is of the wrong type")


def _read_items(kinds: tuple[Any, ...], data: list[Any], path: KeyPath) -> list[Any]:
    if len(kinds) != len(data):
        raise MisfitError(path, f"expected {len(kinds)} values")
    return [_read(kind, data[index], (*path, index)) for index, kind in enumerate(kinds)]


def _read_union(kinds: tuple[Any, ...], data: Any, path: KeyPath) -> Any:
    if type(data) in kinds:
        return data
    for kind in kinds[1:]:
        try:
            return _read(kind, data, path)
        except MisfitError:
            continue
    return _read(kinds[0], data, path)
