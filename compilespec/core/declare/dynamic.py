"""Settings as plain data: all of it, what a file needs, and what it means."""

import contextlib
import enum
import json
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from compilespec.core.declare.forms import FREE, REQUIRED, Form, Section
from compilespec.core.declare.spellings import written
from compilespec.core.diagnostics import MASK, SpecError, error, quoted

# "declared" is "changed", less what differs between processes.
_Extent = Literal["all", "changed", "declared", "meaning"]
_SCALARS = frozenset({str, int, float, bool, type(None)})
_UNKNOWN: Any = object()  # The default of the process that will read the file.


def plain(value: Any, extent: _Extent = "all", form: Form = FREE) -> Any:
    return masked(unmasked(value, extent, form))


def unmasked(value: Any, extent: _Extent, form: Form, default: Any = REQUIRED) -> Any:
    """Plain data in which secrets are still the objects that hide them."""
    if "custom" in form.marks and value is not None:
        return _as_pydantic_writes(value, extent, form, default)
    if type(value) in _SCALARS:
        return value
    member = form.of(value)
    if member is not form and "custom" in member.marks:
        return _as_pydantic_writes(value, extent, member, default)
    return _by_its_class(value, extent, member, default)


def masked(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: masked(item) for key, item in data.items()}
    if isinstance(data, list):
        return [masked(item) for item in data]
    return data if type(data) in _SCALARS or not _is_secret(data) else MASK


def revealed(data: Any) -> Any:
    return json.loads(json.dumps(data, default=_secret_value))


def _secret_value(secret: Any) -> Any:
    return plain(secret.get_secret_value())


def _is_secret(value: Any) -> bool:
    return hasattr(value, "get_secret_value")


def every_setting(settings: Section) -> dict[str, Any]:
    data = _section(settings, "all")
    return dict(masked(data)) if settings._form.holds("secret") else data


def changed_settings(settings: Section) -> dict[str, Any]:
    """`bc_version`, and what differs from the defaults. Another tool's format is always written whole."""
    return settings.to_dynamic() if settings.bc_version == 0 else _section(settings, "changed")


def fingerprint(settings: Section) -> str:
    import hashlib

    # Defaults are left out, so that a new optional field changes nothing. The version pins what they are.
    return hashlib.sha256(canonical(_section(settings, "meaning")).encode()).hexdigest()


def canonical(data: Any) -> str:
    """Text that is equal only for equal data, where Python would have `1 == True`. It shows secrets."""
    return json.dumps(data, sort_keys=True, default=_secret_value)


def same(one: Any, other: Any) -> bool:
    """Equality in which `true` is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def unordered(items: list[Any]) -> list[Any]:
    by_text = {canonical(item): item for item in items}
    return [by_text[text] for text in sorted(by_text)]


def key_text(key: Any) -> str:
    return key if type(key) is str else str(plain(key))


def _by_its_class(value: Any, extent: _Extent, form: Form, default: Any) -> Any:
    if isinstance(value, Section):
        tag = form.variants.tag if form.variants else None
        if not value.shorthand:
            return _section(value, extent, default, tag)
        data = _section(value, "changed" if extent == "all" else extent, default, tag)
        is_short = data.keys() == {value.shorthand} and isinstance(data[value.shorthand], str)
        return data[value.shorthand] if is_short and tag in (None, value.shorthand) else data
    if isinstance(value, Mapping):
        return {key_text(key): unmasked(item, extent, form.item or FREE) for key, item in value.items()}
    if isinstance(value, tuple | list | deque | set | frozenset) and not isinstance(value, enum.Enum):
        items = [unmasked(item, extent, form.item or form.child(i) or FREE) for i, item in enumerate(value)]
        return unordered(items) if isinstance(value, set | frozenset) else items
    if _is_secret(value):
        return value
    if hasattr(value, "model_dump") and form.holds("secret"):
        return unmasked(value.model_dump(by_alias=True), extent, FREE)
    if isinstance(value, enum.Enum) and (extent != "meaning" or not isinstance(value.value, tuple)):
        value = written(value)
    try:
        return to_jsonable_python(value)
    except ValueError:
        if isinstance(value, enum.Enum):
            return value.name
        raise SpecError(error("cannot-write", f"{quoted(value)} cannot be written as data")) from None


def _as_pydantic_writes(value: Any, extent: _Extent, form: Form, default: Any) -> Any:
    """A serializer is followed only if its result reads back, and a fingerprint does not depend on one."""
    if extent == "meaning" or form.holds("secret"):
        with contextlib.suppress(SpecError):
            return _by_its_class(value, extent, form.of(value), default)
    with contextlib.suppress(ValueError, TypeError):
        [data] = form.adapter.dump_python(
            (value,), mode="json", by_alias=True, round_trip=True, warnings=False
        )
        if form.adapter.validate_python([data]) == (value,):
            return data
    return _by_its_class(value, extent, form.of(value), default)


def _section(
    settings: Section, extent: _Extent, default: Any = REQUIRED, tag: str | None = None
) -> dict[str, Any]:
    data = {} if settings.bc_version is None else {"bc_version": settings.bc_version}
    for key, field in (settings._hashed if extent == "meaning" else settings._fields).items():
        value, form = getattr(settings, field.attribute), field.form
        if extent == "all":
            data[key] = unmasked(value, extent, form)
            continue
        if (extent == "meaning" and not field.in_fingerprint) or (extent == "declared" and field.varies):
            continue
        baseline = getattr(default, field.attribute) if isinstance(default, type(settings)) else field.default
        if field.varies or default is _UNKNOWN or key == tag:
            baseline = _UNKNOWN
        is_pinned = extent != "declared" and form.holds("varying")
        if value is baseline and not is_pinned:
            continue
        entry = unmasked(value, extent, form, baseline)
        is_unknown = baseline is REQUIRED or baseline is _UNKNOWN or (is_pinned and entry)
        usual = REQUIRED if is_unknown else unmasked(baseline, extent, form, baseline)
        if extent == "meaning" and not field.ordered:
            entry, usual = (unordered(each) if isinstance(each, list) else each for each in (entry, usual))
        if not same(entry, usual):
            data[field.attribute if extent == "meaning" else key] = entry
    return data
