"""Declaring a setting."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from compilespec.core.field_types import Nesting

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
class Field:
    """A declared setting, as the rest of the core sees it."""

    nesting: Nesting
    default: Any
    in_fingerprint: bool
    ordered: bool


def per_class(function: _Function) -> _Function:
    """`functools.cache`, whose own signature makes mypy think that a class is not hashable."""
    return cast(_Function, functools.cache(function))
