"""Declaring a setting."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast

from compilespec.core.diagnostics import Diagnostic

REQUIRED: Any = dataclasses.MISSING
_Function = TypeVar("_Function", bound=Callable[..., Any])


def setting(
    default: Any = REQUIRED,
    *,
    doc: str | None = None,
    fingerprint: bool = True,
    ordered: bool = True,
    **constraints: Any,
) -> Any:
    """Declare a field of a `Settings` class. Leave `default` out for a required one.

    `doc` becomes the description in the schema. `fingerprint=False` keeps the field out of the fingerprint,
    and `ordered=False` marks a list whose order and repeats carry no meaning. `constraints` are pydantic's:
    `ge`, `gt`, `le`, `lt`, `multiple_of`, `min_length`, `max_length` and `pattern`.
    """
    unknown = constraints.keys() - {
        "ge",
        "gt",
        "le",
        "lt",
        "multiple_of",
        "min_length",
        "max_length",
        "pattern",
    }
    if unknown:
        raise TypeError(f"setting() does not take {', '.join(sorted(unknown))}")
    metadata = {"description": doc, "fingerprint": fingerprint, "ordered": ordered, **constraints}
    if isinstance(default, Mapping | list | set):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Nesting:
    """As much of a type as is needed to walk its data."""

    kind: Literal["section", "list", "map", "text", "free", "scalar"]
    nullable: bool = False
    section: "type[Section] | None" = None
    item: "Nesting | None" = None

    def child(self, step: str | int) -> "Nesting | None":
        if self.section is not None:
            field = self.section._fields.get(step) if isinstance(step, str) else None
            return field.nesting if field else None
        if self.kind == "free":
            return self
        return self.item if isinstance(step, int if self.kind == "list" else str) else None

    @property
    def innermost_section(self) -> "type[Section] | None":
        return self.item.innermost_section if self.item else self.section


@dataclasses.dataclass(frozen=True)
class Field:
    """A declared setting, as the rest of the core sees it."""

    nesting: Nesting
    default: Any
    in_fingerprint: bool
    ordered: bool


class Section:
    """The base of `Settings`: what the modules below that class may ask of one."""

    if TYPE_CHECKING:
        bc_version: ClassVar[int | None]
        migrations: ClassVar[Mapping[int, Callable[[Any], Any]]]
        deprecated: ClassVar[Mapping[str, str]]
        known_as: ClassVar[Mapping[str, str]]
        shorthand: ClassVar[str | None]
        _fields: ClassVar[Mapping[str, Field]]

        def check(self) -> Iterable[Diagnostic]: ...
        def to_dynamic(self) -> dict[str, Any]: ...
        def __getstate__(self) -> dict[str, Any]: ...
        @classmethod
        def version_of(cls, data: Mapping[str, Any]) -> Any: ...
        @classmethod
        def _decode(cls, data: Any) -> tuple[Self | None, list[Diagnostic]]: ...


def per_class(function: _Function) -> _Function:
    """`functools.cache`, whose own signature makes mypy think that a class is not hashable."""
    return cast(_Function, functools.cache(function))
