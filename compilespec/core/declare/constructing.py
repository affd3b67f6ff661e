"""Makes an object of an adopted class from plain data, by the class's own constructor."""

import functools
from collections.abc import Callable
from typing import Any, NotRequired, cast

import pydantic
from pydantic_core import core_schema
from typing_extensions import TypedDict

from compilespec.core.declare.classes import adapter_of
from compilespec.core.declare.forms import Section
from compilespec.core.text.parsed import BLANK


class Constructed:
    """An `Annotated` marker that makes pydantic build the section with the class's own constructor."""

    def __init__(self, section: Section) -> None:
        self._section = section

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_wrap_validator_function(
            functools.partial(construct, self._section), handler.generate_schema(_stand_in(self._section))
        )


def _copied(data: Any) -> Any:
    """A copy for the class to keep or change, without the keys that set nothing."""
    if type(data) is list:
        return [_copied(item) for item in data]
    if type(data) is dict:
        return {key: _copied(item) for key, item in data.items() if item is not BLANK}
    return data


def construct(
    section: Section, data: Any, check_fields: Callable[[Any], Any] = _copied, **options: Any
) -> Any:
    """Makes the section's object from data. An object that is passed from Python is taken as it is."""
    if isinstance(data, section.cls):
        return data
    try:
        if section.kind == "pydantic":
            # A file has no tuples or paths for a strict class, and our own rule is applied afterwards.
            options |= {"strict": False, "by_name": section.form.holds("nested aliases") or None}
            return adapter_of(section.cls).validate_python(_copied(data), **options)
        return section.cls(**check_fields(_copied(data)))
    except ValueError:
        raise
    except Exception as fault:  # A class may refuse its values with any exception.
        refusal = ValueError(str(fault) or type(fault).__name__)
        raise _placed(refusal, data, check_fields) if section.kind == "pydantic" else refusal from fault


def _placed(refusal: ValueError, data: Any, check_fields: Callable[[Any], Any]) -> ValueError:
    """Finds the section that raised the exception, which pydantic does not say, by making each one alone."""
    try:
        check_fields(_copied(data))
    except pydantic.ValidationError as failure:
        if same := [
            each for each in failure.errors() if str(each.get("ctx", {}).get("error")) == str(refusal)
        ]:
            return pydantic.ValidationError.from_exception_data(failure.title, cast(Any, same))
    return refusal


@functools.cache
def _stand_in(section: Section) -> Any:
    """Makes a TypedDict that checks the class's fields by our rules, so that the class is left alone."""
    fields = {
        key: field.form.annotation if field.is_required else NotRequired[field.form.annotation]
        for key, field in section.fields.items()
    }
    stand_in = cast(Any, TypedDict)(section.cls.__name__, fields)
    stand_in.__pydantic_config__ = pydantic.ConfigDict(
        extra="allow" if section.is_open else "forbid", arbitrary_types_allowed=True
    )
    stand_in.section = section
    return stand_in
