"""What a field's annotation means: which values it takes, and how they nest."""

import dataclasses
import enum
import functools
import operator
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Strict

from compilespec.core.declare.fields import Nesting, Section
from compilespec.core.diagnostics import quoted
from compilespec.core.frozen_map import FrozenMap, freeze

_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def nesting_of(annotation: Any) -> Nesting:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return nesting_of(arguments[0])
    if origin in (typing.Union, types.UnionType):
        members = [nesting_of(member) for member in arguments if member is not types.NoneType]
        containers = [member for member in members if member.kind not in ("text", "scalar")]
        if len(containers) > 1 and any(member.innermost_section for member in containers):
            # A saved file leaves defaults out, and with them whatever told the members apart.
            raise TypeError("a union cannot hold a section beside another container: give each its own field")
        candidates = containers or members
        chosen = candidates[0] if len(candidates) == 1 else Nesting("scalar")
        return dataclasses.replace(chosen, nullable=types.NoneType in arguments)
    if _is_section(origin):
        return Nesting("section", section=origin)
    if origin in (tuple, list, set, frozenset):
        is_uniform = len(arguments) == 1 or arguments[-1:] == (...,)
        return Nesting("list", item=nesting_of(arguments[0] if is_uniform else Any))
    if origin in (Mapping, dict):
        return Nesting("map", item=nesting_of(arguments[1] if arguments else Any))
    if hasattr(origin, "get_secret_value"):
        raise TypeError("a secret cannot be saved, compared or shown: let the setting name where it is kept")
    is_text = origin is str or (isinstance(origin, type) and issubclass(origin, os.PathLike))
    return Nesting("text" if is_text else "free" if origin is Any else "scalar")


def strict(annotation: Any) -> Any:
    """The annotation as pydantic should check it: no coercion, but the spellings that people type.

    pydantic's own strict mode will not do, as it also refuses a list for a tuple and a dict for a section.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is bool:
        return Annotated[bool, Strict(), BeforeValidator(_boolean_word)]
    if annotation in (int, float, str):
        return Annotated[annotation, Strict()]
    if annotation is Any:
        return Annotated[Any, AfterValidator(freeze)]
    if origin is Annotated:
        is_strict = any(isinstance(extra, Strict) for extra in arguments[1:])
        # A literal with a validator of its own has chosen its spellings.
        is_spelt = typing.get_origin(arguments[0]) is Literal and isinstance(arguments[1], BeforeValidator)
        return annotation if is_strict or is_spelt else Annotated[strict(arguments[0]), *arguments[1:]]
    if origin is Literal:
        return Annotated[annotation, _any_letter_case(arguments)]
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(strict, arguments))
    if origin in (Mapping, dict):
        entries: Any = types.GenericAlias(dict, tuple(map(strict, arguments)))
        return Annotated[entries, AfterValidator(FrozenMap)] if origin is Mapping else entries
    if origin in (tuple, list, set, frozenset):
        return types.GenericAlias(origin, tuple(map(strict, arguments)))
    if isinstance(annotation, enum.EnumType):
        members: list[enum.Enum] = list(annotation)
        return Annotated[annotation, _any_letter_case(tuple(member.value for member in members))]
    if _is_section(annotation) and annotation.shorthand:
        return Annotated[annotation, BeforeValidator(functools.partial(_longhand, annotation.shorthand))]
    return annotation


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _boolean_word(value: Any) -> Any:
    return _BOOLEAN_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _longhand(key: str, value: Any) -> Any:
    return {key: value} if isinstance(value, str) else value


def _any_letter_case(choices: tuple[Any, ...]) -> BeforeValidator:
    folded = {choice.lower(): choice for choice in choices if isinstance(choice, str)}
    kinds = {type(choice) for choice in choices}

    def spelt_as_declared(value: Any) -> Any:
        if isinstance(value, str) and value not in choices:
            return folded.get(value.lower(), value)
        if type(value) in (bool, int, float) and type(value) not in kinds and value in choices:
            raise ValueError(f"expected one of {', '.join(map(quoted, choices))}, got {quoted(value)}")
        return value

    return BeforeValidator(spelt_as_declared)
