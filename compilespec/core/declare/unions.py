"""Chooses between the sections of a union: by their tag, or else by their keys."""

import contextlib
import copy
import typing
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Discriminator, Tag
from pydantic.fields import FieldInfo

from compilespec.core.declare import spellings
from compilespec.core.declare.forms import Form, Section, Variants


def section_form(section: Section) -> Form:
    annotation = section.form.annotation
    if section.shorthand:
        annotation = Annotated[annotation, BeforeValidator(spellings.longhand(section.shorthand))]
    return Form("section", annotation, section=section)


def variants_form(members: list[Form], tag: str | None) -> Form:
    variants = Variants((each for form in members for each in form.sections), tag)

    def label(value: Any) -> str | None:
        section = variants.named_by(value) or (None if variants.tag else _first_to_fit(variants, value))
        if section is None:
            return None if variants.tag_in(value) is None else "unknown"
        return f"<{variants.sections.index(section)}>"

    given = {form.section: form.annotation for form in members}
    labelled = (
        Annotated[given.get(each) or section_form(each).annotation, Tag(f"<{index}>")]
        for index, each in enumerate(variants.sections)
    )
    annotation = Annotated[either(*labelled), Discriminator(label), _TaggedBy(variants)]  # type: ignore[valid-type]
    return Form("section", annotation, variants=variants)


def _first_to_fit(variants: Variants, data: Any) -> Section | None:
    if not isinstance(data, dict):
        return None
    ranked = variants.by_likelihood(data)
    for section in (each for each in ranked if data.keys() <= each.fields.keys()):
        with contextlib.suppress(pydantic.ValidationError):
            section.form.adapter.validate_python([data])
            return section
    return ranked[0]


class _TaggedBy:
    def __init__(self, variants: Variants) -> None:
        self._variants = variants

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        tag, members = self._variants.tag, handler(schema)["oneOf"]
        return {"anyOf": [{**each, "required": [tag], "x-tag": tag} if tag else each for each in members]}


def without_discriminator(extras: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Separates the discriminator from the other `Annotated` extras, as ours takes any letter case."""
    tag: Any = None
    rest = []
    for extra in extras:
        if isinstance(extra, Discriminator | FieldInfo) and extra.discriminator is not None:
            named: Any = getattr(extra.discriminator, "discriminator", extra.discriminator)
            tag = named if isinstance(named, str) else Discriminator(named)
            if isinstance(extra, Discriminator):
                continue
            extra = copy.copy(extra)
            extra.discriminator = None
            extra._attributes_set = {k: v for k, v in extra._attributes_set.items() if k != "discriminator"}
        rest.append(extra)
    return tag, tuple(rest)


def either(*annotations: Any) -> Any:
    return typing.Union[annotations]  # noqa: UP007
