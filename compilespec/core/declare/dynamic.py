"""Settings as plain data: all of it, what a file needs, and what it means."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from compilespec.core.declare.fields import REQUIRED, Section

_Extent = Literal["all", "changed", "meaning"]
_SCALARS = frozenset({str, int, float, bool, type(None)})


def plain(value: Any, extent: _Extent = "all", default: Any = REQUIRED) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Section):
        if not value.shorthand:
            return _section(value, extent, default)
        data = _section(value, "changed" if extent == "all" else extent, default)
        return data[value.shorthand] if data.keys() == {value.shorthand} else data
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item, extent) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item, extent) for item in value]
    if isinstance(value, set | frozenset):
        return unordered([plain(item, extent) for item in value])
    return to_jsonable_python(value)


def every_setting(settings: Section) -> dict[str, Any]:
    return _section(settings, "all", REQUIRED)


def changed_settings(settings: Section) -> dict[str, Any]:
    """`bc_version`, and what differs from the defaults. Another tool's format is always written whole."""
    return settings.to_dynamic() if settings.bc_version == 0 else _section(settings, "changed", REQUIRED)


def fingerprint(settings: Section) -> str:
    import hashlib

    # Defaults are left out, so that a new optional field changes nothing. The version pins what they are.
    return hashlib.sha256(canonical(_section(settings, "meaning", REQUIRED)).encode()).hexdigest()


def canonical(data: Any) -> str:
    """Text that is equal only for equal data, where Python would have `1 == True`."""
    return json.dumps(data, sort_keys=True)


def unordered(items: list[Any]) -> list[Any]:
    by_text = {canonical(item): item for item in items}
    return [by_text[text] for text in sorted(by_text)]


def _section(settings: Section, extent: _Extent, default: Any) -> dict[str, Any]:
    data = {} if settings.bc_version is None else {"bc_version": settings.bc_version}
    for name, field in settings._fields.items():
        value = getattr(settings, name)
        if extent == "all":
            data[name] = plain(value)
            continue
        baseline = getattr(default, name) if isinstance(default, type(settings)) else field.default
        if value is baseline or (extent == "meaning" and not field.in_fingerprint):
            continue
        entry = plain(value, extent, baseline)
        usual = REQUIRED if baseline is REQUIRED else plain(baseline, extent, baseline)
        if extent == "meaning" and not field.ordered:
            entry, usual = (unordered(each) if isinstance(each, list) else each for each in (entry, usual))
        if entry != usual:
            data[name] = entry
    return data
