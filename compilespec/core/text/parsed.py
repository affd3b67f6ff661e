"""What the YAML and JSON readers have in common."""

import dataclasses
from typing import Any, NamedTuple, TypeGuard

from compilespec.core.diagnostics import Diagnostic, SpecError
from compilespec.core.keypath import KeyPath


class Blank(dict[str, Any]):
    """The value of a YAML key with nothing after it. It sets nothing, where `null` resets."""


BLANK = Blank()
MISSING = "???"  # OmegaConf's mark for a value that must be given


def is_mapping(value: Any) -> TypeGuard[dict[Any, Any]]:
    """Whether this is a mapping that was written. `BLANK` is a dict too."""
    return isinstance(value, dict) and value is not BLANK


def is_template(value: Any) -> bool:
    """Whether OmegaConf would resolve this value."""
    return type(value) is str and (value == MISSING or "}" in value.partition("${")[2])


class NumberKey(str):
    """A key that YAML has as a number. It is text in a path, as JSON has no other keys."""


class Position(NamedTuple):
    line: int
    column: int
    spelling: str | None = None  # An unquoted scalar, as it was typed.


class Duplicate(NamedTuple):
    path: KeyPath
    position: Position


class Parsed(NamedTuple):
    data: Any
    duplicates: list[Duplicate]


def refusal(fault: Diagnostic, position: Position) -> SpecError:
    return SpecError(dataclasses.replace(fault, line=position.line, column=position.column))


def position_of(text: str, offset: int) -> Position:
    return Position(text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))
