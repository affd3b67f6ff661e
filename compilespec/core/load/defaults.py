"""What a section gets for the keys that its data leaves out, and which keys it can do without."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from compilespec.core.declare.dynamic import same, unmasked, unwrapped
from compilespec.core.declare.fields import has_fields
from compilespec.core.declare.forms import ANY, FREE, REQUIRED, Field, Form, Section
from compilespec.core.declare.spellings import scalar_in
from compilespec.core.keypath import GONE, KeyPath, edited, entries, value_at
from compilespec.core.load.checking.validation import validated
from compilespec.core.load.origins import Source
from compilespec.core.text.parsed import BLANK, NumberKey


def with_defaults(value: Any, form: Form, default: Any = REQUIRED) -> Any:
    """Drop the keys that are blank or reset, so that their defaults apply."""
    if form.members or form.variants:
        form = form.of(value, default)
    section, item = form.section, form.item
    if form is ANY or (item is ANY and form.kind == "map" and form.key is None):
        value = _with_number_keys(value)
    if section is not None and isinstance(value, dict):
        baseline = _values_from_default(section, form, default) if isinstance(default, section.cls) else {}
        result = baseline | value
        for key, entry in value.items():
            if entry is None or entry is BLANK:
                field = section.fields.get(key)
                if field is not None and (entry is BLANK or not field.form.nullable):
                    del result[key]
                    result.update({key: baseline[key]} if key in baseline else {})
        for key, field in _containers(section):
            if value.get(key) is not None and value[key] is not BLANK:
                usual = REQUIRED if section.is_lax else baseline.get(key, field.default)
                result[key] = with_defaults(value[key], field.form, usual)
        return result
    if form.kind == "map" and item is not None and isinstance(value, dict):
        keeps_nulls = "nulls" in form.marks
        given = (
            (k, entry)
            for k, entry in value.items()
            if entry is not BLANK and (entry is not None or keeps_nulls)
        )
        return {key: with_defaults(entry, item) for key, entry in given}
    if form.entries and isinstance(value, dict):
        return {
            key: with_defaults(entry, form.child(key) or FREE)
            for key, entry in value.items()
            if entry is not BLANK
        }
    if form.kind == "list" and isinstance(value, list | tuple):
        if item is not None:
            return [with_defaults(entry, item) for entry in value]
        return [*map(with_defaults, value, form.items), *value[len(form.items) :]]
    return value


def _with_number_keys(value: Any) -> Any:
    if type(value) is list:
        return list(map(_with_number_keys, value))
    if type(value) is not dict:
        return value
    return {scalar_in(k) if type(k) is NumberKey else k: _with_number_keys(each) for k, each in value.items()}


def _values_from_default(section: Section, form: Form, default: Any) -> dict[str, Any]:
    """Gives the values of a section's default object, which the keys that a file leaves out keep.

    A pydantic class does not keep them, and so neither do we for it.
    """
    lent = {key: getattr(default, field.attribute, REQUIRED) for key, field in section.fields.items()}
    if not section.is_own or section.derives:
        keys = {*(() if section.is_lax else own_values(form, default)), form.variants and form.variants.tag}
        lent = {key: value for key, value in lent.items() if key in keys}
    return {key: _copy(value) for key, value in lent.items()} if form.holds("adopted") else lent


def _copy(value: Any) -> Any:
    """Copies a default's containers and sections, so that the objects made from it do not share them."""
    return copy.deepcopy(value) if isinstance(value, list | dict | set) or has_fields(type(value)) else value


def own_values(form: Form, default: Any) -> dict[str, Any]:
    """The data that a section's default object was made from."""
    form = form.of(default)
    if form.section and not form.section.is_own and form.section.is_blank(default) and not form.variants:
        return {}
    data = without_derived(form, unmasked(default, "changed", form), unmasked(default, "state", form))
    return dict(unwrapped(without_versions(form, data))) if isinstance(data, dict) else {}


@functools.cache
def _containers(section: Section) -> list[tuple[str, Field]]:
    """The fields whose values can have keys somewhere inside."""
    fields = section.fields.items()
    return [
        (key, field)
        for key, field in fields
        if any(part.kind in ("section", "map") for part in field.form.parts())
    ]


def without_versions(form: Form, data: Any) -> Any:
    """Data of the current version, as a layer is by the time that it is merged."""
    versions = (
        (*path, "bc_version")
        for path, each, value in form.places(data, "versioned")
        if each.section and each.section.bc_version == value_at(value, ("bc_version",), 0)
    )
    return edited(data, dict.fromkeys(versions, GONE))


def state_from(form: Form, data: Any, default: Any = REQUIRED) -> Any:
    """The state of the object that saved data gives, or None if it gives none."""
    data = with_defaults(unwrapped(without_versions(form, data)), form, default)
    return unmasked(validated(form, data, Source(())).value, "state", form)


def without_derived(
    form: Form,
    data: Any,
    state: Any,
    is_set: Callable[[KeyPath], bool] = lambda path: False,
    default: Any = REQUIRED,
    path: KeyPath = (),
) -> Any:
    """Leaves out each key whose value the class gives by itself, unless somebody is known to have set it."""
    if not form.holds("derives"):
        return data
    form = form.of(data)
    section, inner = form.section, dict[KeyPath, Any]()
    for step, entry in entries(data):
        if child := form.child(step):
            usual = form.default_at(step, default) if section and not section.is_lax else REQUIRED
            here = (*path, step)
            inner[step,] = without_derived(child, entry, value_at(state, (step,)), is_set, usual, here)
    data = edited(data, inner)
    for each in _optional_keys(form, data) if section and section.derives else ():
        if not is_set(path + each) and value_at(data, each, GONE) is not GONE:
            fewer = edited(data, {each: GONE})
            data = fewer if same(state_from(form, fewer, default), state) else data
    return data


def _optional_keys(form: Form, data: Any) -> Iterator[KeyPath]:
    """Yields the optional keys, last first, as a value is usually derived from an earlier one."""
    form = form.of(data)
    for key in reversed(data) if form.section and isinstance(data, dict) else ():
        field = form.field(key)
        if field and not field.varies and key != (form.variants and form.variants.tag):
            yield from [] if field.is_required or field.form.holds("varying") else [(key,)]
            yield from ((key, *inner) for inner in _optional_keys(field.form, data[key]))
