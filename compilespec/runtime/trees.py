"""The nesting of a model's arguments and results, in a form that can be cached and used without torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


class Fields(dict[str, Any]):
    """Stands in for a result class that this process has not imported. Read it by key, name or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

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
    # From an object to its parts and back, as its framework does it. A tree from the cache has neither.
    split: Callable[[Any], list[Any]] | None = field(default=None, compare=False)
    join: Callable[[list[Any]], Any] | None = field(default=None, compare=False)
    is_tuple: bool = False  # an object that is a named tuple

    def to_dynamic(self) -> list[Any]:
        return [self.kind, [child.to_dynamic() for child in self.children], self.keys, self.module, self.name]

    @classmethod
    def from_dynamic(cls, data: list[Any]) -> Tree:
        kind, children, keys, module, name = data
        return cls(kind, tuple(map(cls.from_dynamic, children)), tuple(keys), module, name)

    @property
    def is_portable(self) -> bool:
        """Whether `from_dynamic` gives all that is needed to use it."""
        has_keys = self.kind != "object" or len(self.keys) == len(self.children)
        plain_keys = all(isinstance(key, str | int) for key in self.keys)
        return has_keys and plain_keys and all(child.is_portable for child in self.children)

    @property
    def size(self) -> int:
        return 1 if self.kind == "leaf" else sum(child.size for child in self.children)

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
        if self.split is not None and len(self.keys) != len(self.children):
            return self.split(value)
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
        if self.join is not None:
            return self.join(parts)
        fields = dict(zip(self.keys, parts, strict=True))
        if self.kind == "dict":
            return fields
        container = getattr(sys.modules.get(self.module), self.name, Fields)
        return container(**fields)
