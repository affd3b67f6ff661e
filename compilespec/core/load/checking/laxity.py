"""Finds what pydantic's own rules let through: keys that a class ignores, and `true` read as a number."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pydantic

from compilespec.core.declare.constructing import construct
from compilespec.core.declare.dynamic import parts_of, same, unmasked, unrooted
from compilespec.core.declare.forms import FREE, REQUIRED, Form, Section
from compilespec.core.declare.spellings import boolean_word, scalar_in
from compilespec.core.declare.types import scalar_form
from compilespec.core.keypath import KeyPath, edited, entries


class Overlooked(NamedTuple):
    """A value that `form` refuses, or with no form, an unknown key."""

    path: KeyPath
    form: Form | None = None
    failure: pydantic.ValidationError | None = None


class _Reader(NamedTuple):
    """A section whose own validators see the data first, and may take what its fields do not."""

    section: Section
    data: dict[str, Any]
    depth: int

    def ignores(self, path: KeyPath, holder: Section) -> bool:
        inside, by_name = path[self.depth :], self.section.form.holds("nested aliases")
        if by_name and any(field.attribute == path[-1] for field in holder.fields.values()):
            return True  # Only `construct` has the class take this name.
        try:
            made = construct(self.section, self.data, extra="forbid")
        except pydantic.ValidationError as failure:
            extra = (
                each["loc"] for each in failure.errors() if each["type"].startswith(("extra", "unexpected"))
            )
            return any(loc[-1] == path[-1] for loc in extra)
        except ValueError:
            return False
        if holder.reads_keys:
            return False
        with contextlib.suppress(ValueError):  # A validator further out either moved it, or made the holder.
            other = construct(self.section, edited(self.data, {inside: object()}))
            return same(*(unmasked(each, "state", self.section.form) for each in (made, other)))
        return False


def overlooked_faults(
    form: Form, given: Any, made: Any, path: KeyPath = (), is_lax: bool = False, reader: _Reader | None = None
) -> Iterator[Overlooked]:
    """Yields the faults in `given` that pydantic accepted. `made` is its result, or REQUIRED if unknown."""
    if not is_lax and not form.holds("lax"):
        return
    form = form.of(given if made is REQUIRED else (made := unrooted(made)))
    section = form.section
    if section is None:
        is_lax |= "lax" in form.marks
    elif not (is_lax := section.is_lax):
        reader = None
    elif not isinstance(made, section.cls) and made is not REQUIRED:  # A union chose a map.
        return
    elif section.fields and section.has_reader and reader is None and isinstance(given, dict):
        reader = _Reader(section, given, len(path))
    if type(given) in (bool, int, float, str):
        is_described = reader is None and form is not FREE and "lax" not in form.marks
        yield from _refused(form if is_described else _coerced(given, made), given, path) if is_lax else ()
        return
    parts = parts_of(made, form)
    for step, entry in entries(given):
        key, here = form.key_for(step), (*path, step)
        child, field = form.child(key), form.field(key)
        if is_lax and form.entries is not None and child is None and reader is None:
            yield Overlooked(here)
        elif section is None or (step in field.keys if field else child is not None):
            result = parts.get(key, [REQUIRED])[0]
            yield from overlooked_faults(child or FREE, entry, result, here, is_lax, reader)
        elif is_lax and step not in section.nested_aliases and (not reader or reader.ignores(here, section)):
            yield Overlooked(here)


def _coerced(given: Any, made: Any) -> Form:
    """Gives the form of `made` if pydantic only converted `given` to that type, and otherwise FREE."""
    read = scalar_in(boolean_word(given.strip())) if isinstance(given, str) else given
    kind = next((each for each in (bool, int, float) if isinstance(made, each)), None)
    return scalar_form(kind) if kind and read == made else FREE


def _refused(form: Form, given: Any, path: KeyPath) -> Iterator[Overlooked]:
    try:
        if form.marks & {"number", "spelt"}:
            form.adapter.validate_python([given])
    except pydantic.ValidationError as failure:
        yield Overlooked(path, form, failure)
