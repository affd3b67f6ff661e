"""Validators that take a value as people type it, and hand pydantic the spelling that it knows.

Most hand over a spelling and not the value, so that in a union a member that takes plain text still wins.
"""

import datetime
import enum
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from compilespec.core.diagnostics import MASK, quoted
from compilespec.core.text.parsed import NumberKey

BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6}
_SPAN = rf"([0-9]{{1,20}}(?:\.[0-9]{{1,20}})?) ?({'|'.join(_SECONDS)}) ?"


def boolean_word(value: Any) -> Any:
    return BOOLEAN_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def boolean_word_as_number(value: Any) -> int | None:
    word = boolean_word(value)
    return None if word is value else int(word)


def longhand(key: str) -> Callable[[Any], Any]:
    return lambda value: {key: value} if isinstance(value, str) else value


def written(member: Any) -> Any:
    """An enum's member as a file has it: its value if that is a scalar, and otherwise its name."""
    if not isinstance(member, enum.Enum):
        return member
    return member.value if isinstance(member.value, str | int | float) else member.name


def one_of(values: Mapping[Any, Any], names: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Makes a validator that takes these values or names in any letter case. A value wins over a name."""
    by_rank = [
        {text: each for text, each in side.items() if isinstance(text, str)} for side in (values, names)
    ]
    folded = [{text.lower(): each for text, each in side.items()} for side in by_rank]
    kinds = {type(choice) for choice in values}

    def spelt_as_declared(value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            for exact, loose in zip(by_rank, folded, strict=True):
                if value in exact or value.lower() in loose:
                    return exact[value] if value in exact else loose[value.lower()]
        elif type(value) in (bool, int, float) and value in values:
            if type(value) not in kinds:
                raise ValueError(f"expected one of {', '.join(map(quoted, values))}, got {quoted(value)}")
            return values[value]
        return value

    return spelt_as_declared


def duration(value: Any) -> Any:
    """Reads a duration such as `90s` or `1h30m`. A capital M could be a month, so pydantic refuses it."""
    if not isinstance(value, str) or not re.fullmatch(f"(?:{_SPAN}){{1,7}}", text := _units_folded(value)):
        return value
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, text))
    if seconds > datetime.timedelta.max.total_seconds() / 2:
        raise ValueError("this duration is too long")
    return to_jsonable_python(datetime.timedelta(seconds=seconds))


def _units_folded(text: str) -> str:
    return text.strip().translate(str.maketrans("WDHSU", "wdhsu"))


def no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected an amount, got {quoted(value)}")
    return value


def no_mask(value: Any) -> Any:
    if value == MASK:
        raise ValueError("this is the mask that stands for a secret, and not the secret")
    return value


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def typed_keys(entries: Any, validate: Callable[[Any], Any]) -> Any:
    """Validates a map, and refuses two keys that are read as the same value, such as `1` and `01`."""
    typed = validate(entries)
    if len(typed) < len(entries):
        raise ValueError("two of these keys are spellings of the same one")
    return typed


def scalar_in(key: Any) -> Any:
    from compilespec.core.text.yaml_reader import plain_scalar

    return plain_scalar(str(key)) if type(key) in (str, NumberKey) else key


def number_in(text: Any) -> int | float | None:
    """The number that this is the text of, if any."""
    number = scalar_in(text.strip()) if type(text) in (str, NumberKey) else None
    return number if type(number) in (int, float) else None
