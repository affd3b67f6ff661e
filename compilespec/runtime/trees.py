"""The nesting of a model's arguments and results, in a form that can be cached and used without torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Literal

from compilespec.model.graph import name_outputs
from compilespec.runtime.records import Record


class Fields(Record):
    """Stands in for a result class that this process has not imported. Read it by key, name or position."""

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


@dataclass(frozen=True)
class Tree:
    kind: Literal["leaf", "tuple", "list", "dict", "object"]
    children: tuple[Tree, ...] = ()
    keys: tuple[Any, ...] = ()  # of a dict, or the fields of an object
    module: str = ""  # of an object's class
    name: str = ""
    is_tuple: bool = False  # an object that is a named tuple

    @property
    def is_portable(self) -> bool:
        """Whether it can be used without what a `LiveTree` adds."""
        has_keys = self.kind != "object" or len(self.keys) == len(self.children)
        plain_keys = all(isinstance(key, str | int) for key in self.keys)
        return has_keys and plain_keys and all(child.is_portable for child in self.children)

    @property
    def size(self) -> int:
        return 1 if self.kind == "leaf" else sum(child.size for child in self.children)

    @property
    def names(self) -> dict[str, Any]:
        """What a model that returns this calls its outputs."""
        parts = zip(self.keys, self.children, strict=False)
        keys = [str(key) for key, child in parts for _ in range(child.size)]
        return name_outputs(keys, all(child.kind == "leaf" for child in self.children), self.size)

    def flatten(self, value: Any) -> list[Any]:
        """Raises ValueError, with what was expected, for a value of another structure."""
        if self.kind == "leaf":
            return [value]
        pairs = zip(self.children, self._parts(value), strict=True)
        return [leaf for child, part in pairs for leaf in child.flatten(part)]

    def _parts(self, value: Any) -> list[Any]:
        if self.kind in ("tuple", "list"):
            if not isinstance(value, tuple | list) or len(value) != len(self.children):
                raise ValueError(f"a {self.kind} of length {len(self.children)}")
            return list(value)
        if isinstance(value, Mapping) and value.keys() == set(self.keys):
            return [value[key] for key in self.keys]
        if self.kind == "object" and all(hasattr(value, key) for key in self.keys):
            return [getattr(value, key) for key in self.keys]
        raise ValueError(f"a {self.name or 'dict'} with {', '.join(map(str, self.keys))}")

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        parts = [child.build(leaves) for child in self.children]
        if self.kind in ("tuple", "list"):
            return tuple(parts) if self.kind == "tuple" else parts
        return self._joined(parts)

    def _joined(self, parts: list[Any]) -> Any:
        fields = dict(zip(self.keys, parts, strict=True))
        if self.kind == "dict":
            return fields
        container = getattr(sys.modules.get(self.module), self.name, Fields)
        return container(**fields)

    def harmless(self) -> Tree:
        """Drops any class that is not a record, since a tree from a file could name any function to call."""
        named = getattr(sys.modules.get(self.module), self.name, None)
        is_record = isinstance(named, type) and (is_dataclass(named) or issubclass(named, tuple | dict))
        children = tuple(child.harmless() for child in self.children)
        return replace(self, children=children, module=self.module if is_record else "")


@dataclass(frozen=True, kw_only=True)
class LiveTree(Tree):
    """An object, with the ways to its parts and back that its framework has."""

    split: Callable[[Any], list[Any]] = field(compare=False)
    join: Callable[[list[Any]], Any] = field(compare=False)

    def _parts(self, value: Any) -> list[Any]:
        return super()._parts(value) if len(self.keys) == len(self.children) else self.split(value)

    def _joined(self, parts: list[Any]) -> Any:
        return self.join(parts)
