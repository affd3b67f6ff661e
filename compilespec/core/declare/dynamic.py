"""Settings as plain data: all of it, what a file needs, and what it means."""

import contextlib
import enum
import functools
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import pydantic
from pydantic_core import to_jsonable_python

from compilespec.core.declare.classes import Tracked, is_root_model, kind_of, untracked
from compilespec.core.declare.forms import ANY, FREE, REQUIRED, Form, Section
from compilespec.core.declare.objects import PythonObject
from compilespec.core.declare.spellings import written
from compilespec.core.declare.types import section_of, typed_maps_in
from compilespec.core.diagnostics import MASK
from compilespec.core.keypath import GONE, KeyPath, edited, entries
from compilespec.core.text.parsed import NumberKey

_Extent = Literal[
    "all",  # every setting
    "state",  # the same, and the class of each section that is not the declared one
    "changed",  # what differs from the defaults
    "declared",  # the same, without what differs between processes
    "meaning",  # what a fingerprint covers
]
_SCALARS = frozenset({str, int, float, bool, type(None)})
_UNKNOWN: Any = object()  # The default of the process that will read the file.
CLASS_KEY = "<class>"
_is_wrapper: Callable[[Any], bool] = functools.cache(
    lambda cls: issubclass(cls, Tracked) or is_root_model(cls)
)
_kind_of = functools.cache(kind_of)


def plain(value: Any, extent: _Extent = "all", form: Form = FREE) -> Any:
    return masked(unmasked(value, extent, form))


def unmasked(value: Any, extent: _Extent, form: Form, default: Any = REQUIRED) -> Any:
    """Plain data in which secrets are still the objects that hide them, and other objects are wrapped."""
    if type(value) not in _SCALARS and _is_wrapper(type(value)):
        value = unrooted(value)
    if "custom" in form.marks and value is not None:
        return _as_pydantic_writes(value, extent, form, default)
    if type(value) in _SCALARS:
        if "secret" in form.marks and form.kind == "text" and type(value) is str:
            return pydantic.SecretStr(value)  # An adopted class need not check a default or an assignment.
        return float(value) if extent == "meaning" and type(value) is int and "float" in form.marks else value
    member = form.of(value)
    if member is not form and "custom" in member.marks:
        return _as_pydantic_writes(value, extent, member, default)
    return _by_its_class(value, extent, member, default)


def unrooted(value: Any) -> Any:
    """What a `RootModel` or a tracker wraps, or else the value itself."""
    if not _is_wrapper(type(value)):
        return value
    return unrooted(value.root if untracked(value) is value else untracked(value))


def masked(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: masked(item) for key, item in data.items()}
    if isinstance(data, list):
        return [masked(item) for item in data]
    if type(data) in _SCALARS:
        return data
    return MASK if _is_secret(data) else str(data) if isinstance(data, PythonObject) else data


def unwrapped(data: Any) -> Any:
    """The data with its Python objects, as a class takes it."""
    if isinstance(data, dict):
        return {key: unwrapped(item) for key, item in data.items() if key != CLASS_KEY}
    if isinstance(data, list):
        return [unwrapped(item) for item in data]
    return data.value if isinstance(data, PythonObject) else data


def object_keys(data: Any) -> list[KeyPath]:
    """The keys whose values are, or list, Python objects."""
    return [key for key, _ in _found(data, lambda value: isinstance(value, PythonObject))]


def secrets_in(data: Any) -> list[tuple[KeyPath, Any]]:
    """Each secret, and the key whose value is or lists it."""
    return _found(data, _is_secret)


def _found(data: Any, is_wanted: Callable[[Any], bool], path: KeyPath = ()) -> list[tuple[KeyPath, Any]]:
    if is_wanted(data):
        return [
            (path[: max((n + 1 for n, step in enumerate(path) if isinstance(step, str)), default=0)], data)
        ]
    inner = ((step, entry) for step, entry in entries(data) if type(entry) not in _SCALARS)
    return [each for step, entry in inner for each in _found(entry, is_wanted, (*path, step))]


def revealed(data: Any) -> Any:
    return json.loads(json.dumps(data, default=_secret_value))


def _secret_value(secret: Any) -> Any:
    return secret.digest() if isinstance(secret, PythonObject) else plain(secret.get_secret_value())


def _is_secret(value: Any) -> bool:
    return hasattr(value, "get_secret_value")


def section_for(value: Any, form: Form = FREE) -> Section | None:
    """The description of this object's class, if it is a section where it stands."""
    cls, expected = type(value), form.section
    if expected is not None and expected.cls is cls:
        return expected
    kind = None if cls in _SCALARS or "object" in form.marks else _kind_of(cls)  # type: ignore[arg-type]
    if kind is None or (form is ANY and kind != "settings"):
        return None
    return section_of(cls, expected is not None and expected.is_lax)


def parts_of(value: Any, form: Form) -> dict[Any, tuple[Any, Form]]:
    """Each value that a section or a container holds, with its form, by its step in a path."""
    form = form.of(value := unrooted(value))
    if section := section_for(value, form):
        stored = ((key, field) for key, field in section.fields.items() if field.is_stored)
        parts = {key: (getattr(value, field.attribute, None), field.form) for key, field in stored}
        return parts | {key: (entry, ANY) for key, entry in _extras(value, section).items()}
    if isinstance(value, Mapping):
        return {key_text(key): (entry, form.child(key_text(key)) or FREE) for key, entry in value.items()}
    items = value if isinstance(value, tuple | list | deque) else ()
    return {index: (entry, form.child(index) or FREE) for index, entry in enumerate(items)}


def every_setting(settings: Any) -> dict[str, Any]:
    """Gives every setting as plain data, without the Python objects. Secrets stay wrapped."""
    section = section_of(type(settings))
    data = _section(settings, section, "all")
    if not section.form.holds_any("objects", "adopted", "lax"):
        return data
    places = section.form.places(data, "object")
    unset = (path for path, form, _ in places if "object" in form.marks and isinstance(path[-1], str))
    return dict(edited(data, dict.fromkeys([*object_keys(data), *unset], GONE)))


def masked_settings(settings: Any) -> dict[str, Any]:
    data, root = every_setting(settings), section_of(type(settings)).form
    return (
        dict(masked(data))
        if root.holds_any("secret", "objects", "adopted") or any(typed_maps_in(root, data))
        else data
    )


def changed_settings(settings: Any) -> dict[str, Any]:
    """Gives `bc_version` and what differs from the defaults. Another tool's format is written whole."""
    section = section_of(type(settings))
    return settings.to_dynamic() if section.is_foreign else _section(settings, section, "changed")


def fingerprint(value: Any) -> str:
    """Hashes the values of any settings object with SHA-256. The digest is the same in every process."""
    import hashlib

    # Defaults are left out, so that a new optional field changes nothing. The version pins what they are.
    meaning = _section(value := untracked(value), section_of(type(value)), "meaning")
    return hashlib.sha256(canonical(meaning).encode()).hexdigest()


def canonical(data: Any) -> str:
    """Text that is equal only for equal data, where Python would have `1 == True`. It shows secrets."""
    return json.dumps(data, sort_keys=True, default=_secret_value)


def same(one: Any, other: Any) -> bool:
    """Equality in which `true` is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    is_equal = bool(one == other) or (one != one and other != other)  # The second is for NaN.
    return is_equal and isinstance(one, bool) == isinstance(other, bool)


def differences(one: Any, other: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """Yields the deepest paths at which two documents differ. A list of scalars counts as one value."""
    if same(one, other):
        return
    if isinstance(one, dict) and isinstance(other, dict) and one.get(CLASS_KEY) == other.get(CLASS_KEY):
        for key in one | other:
            yield from differences(one.get(key, GONE), other.get(key, GONE), (*path, key))
    elif (
        isinstance(one, list) and isinstance(other, list) and len(one) == len(other) and type(one[0]) is dict
    ):
        for index, (mine, theirs) in enumerate(zip(one, other, strict=True)):
            yield from differences(mine, theirs, (*path, index))
    else:
        yield path


def unordered(items: list[Any]) -> list[Any]:
    by_text = {canonical(item): item for item in items}
    return [by_text[text] for text in sorted(by_text)]


def key_text(key: Any) -> str:
    return key if type(key) in (str, NumberKey) else str(plain(key))


def _by_its_class(value: Any, extent: _Extent, form: Form, default: Any) -> Any:
    if type(value) is not tuple and (section := section_for(value, form)):
        return _in_its_place(value, section, extent, form, default)
    if "object" in form.marks:
        return PythonObject(value)
    if isinstance(value, Mapping):
        keys = map(_free_key if (form.item is ANY and form.key is None) or form is ANY else key_text, value)
        pairs = zip(keys, value.values(), strict=True)
        return {key: unmasked(item, extent, form.item or form.child(key) or FREE) for key, item in pairs}
    if isinstance(value, tuple | list | deque | set | frozenset) and not isinstance(value, enum.Enum):
        items = [unmasked(item, extent, form.item or form.child(i) or FREE) for i, item in enumerate(value)]
        return unordered(items) if isinstance(value, set | frozenset) else items
    if _is_secret(value):
        return value
    if hasattr(value, "model_dump") and form.holds("secret"):
        return unmasked(value.model_dump(by_alias=True), extent, FREE)
    if isinstance(value, enum.Enum) and (extent != "meaning" or not isinstance(value.value, tuple)):
        value = written(value)
    if not isinstance(value, Iterator) and not kind_of(type(value)):  # Writing would use an iterator up.
        with contextlib.suppress(ValueError):
            return to_jsonable_python(value)
    return value.name if isinstance(value, enum.Enum) else PythonObject(value)


def _free_key(key: Any) -> str:
    return NumberKey(key) if type(key) is int else key_text(key)


def _in_its_place(value: Any, section: Section, extent: _Extent, form: Form, default: Any) -> Any:
    tag = form.variants.tag if form.variants else None
    if section.shorthand:
        data = _section(value, section, "changed" if extent in ("all", "state") else extent, default, tag)
        is_short = data.keys() == {section.shorthand} and isinstance(data[section.shorthand], str)
        return data[section.shorthand] if is_short and tag in (None, section.shorthand) else data
    is_untagged = form.variants is not None and tag is None  # Only its keys say which it is.
    data = _section(value, section, "all" if is_untagged and extent == "changed" else extent, default, tag)
    is_unexpected = is_untagged or (form.section is not None and form.section.cls is not section.cls)
    if is_unexpected and (extent == "state" or (extent == "meaning" and not section.is_own)):
        data[CLASS_KEY] = section.cls.__qualname__
    return data


def _as_pydantic_writes(value: Any, extent: _Extent, form: Form, default: Any) -> Any:
    """Dumps a value with its own serializer, if the result loads back equal. Fingerprints avoid it."""
    if extent == "meaning" or form.holds("secret"):
        data = _by_its_class(value, extent, form.of(value), default)
        if not object_keys(data):
            return data
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # The last, from comparing tensors.
        [data] = form.adapter.dump_python(
            (value,), mode="json", by_alias=True, round_trip=True, warnings=False
        )
        if form.adapter.validate_python([data]) == (value,):
            return data
    return _by_its_class(value, extent, form.of(value), default)


def _section(
    settings: Any, section: Section, extent: _Extent, default: Any = REQUIRED, tag: str | None = None
) -> dict[str, Any]:
    data: dict[str, Any] = {} if section.bc_version is None else {"bc_version": section.bc_version}
    # A default object lends its values, except under pydantic's rules. An adopted one may have derived some.
    lends = section.is_own or not (section.is_lax or extent == "meaning" or section.is_blank(default))
    lends, pinned = lends and isinstance(default, section.cls), _pinned(section, extent)
    for key, field in (section.all_fields if extent == "meaning" else section.fields).items():
        value, form = getattr(settings, field.attribute, REQUIRED), field.form
        if value is REQUIRED or not field.is_stored:
            continue
        if extent in ("all", "state"):
            data[key] = unmasked(value, extent, form)
            continue
        if (extent == "meaning" and not field.in_fingerprint) or (extent == "declared" and field.varies):
            continue
        baseline = field.default_in(default) if lends else field.default
        if field.varies or default is _UNKNOWN or key == tag:
            baseline = _UNKNOWN
        is_pinned = key in pinned
        if value is baseline and not is_pinned:
            continue
        lent = REQUIRED if section.is_lax and baseline is not _UNKNOWN else baseline
        entry = unmasked(value, extent, form, lent)
        if not field.is_argument and object_keys(entry):
            continue  # The class made it from the other fields.
        is_unknown = baseline is REQUIRED or baseline is _UNKNOWN or (is_pinned and entry)
        usual = REQUIRED if is_unknown else unmasked(baseline, extent, form, lent)
        if extent == "meaning" and not field.ordered:
            entry, usual = (unordered(each) if isinstance(each, list) else each for each in (entry, usual))
        if not same(entry, usual):
            data[field.attribute if extent == "meaning" else key] = entry
    if (
        extent == "meaning"
        and not section.is_own
        and not all(field.is_stored for field in section.fields.values())
    ):
        attributes = {field.attribute for field in section.all_fields.values() if field.is_stored}
        made = {
            name: each for name, each in getattr(settings, "__dict__", {}).items() if name not in attributes
        }
        data |= unmasked(made, extent, ANY)  # They are all that is left of an InitVar.
    if section.is_open:
        data |= unmasked(_extras(settings, section), extent, ANY)
    return data


@functools.cache
def _pinned(section: Section, extent: _Extent) -> set[str]:
    """The keys of sections whose defaults may differ between processes."""
    forms = {key: field.form for key, field in section.all_fields.items()}
    derived = (key for key, form in forms.items() if form.holds("adopted") and form.holds("derives"))
    varying = (key for key, form in forms.items() if form.holds("varying") and extent != "declared")
    return {*varying, *(derived if extent == "meaning" else ())}


def _extras(settings: Any, section: Section) -> dict[str, Any]:
    """What a pydantic class with `extra="allow"` was given beside its fields."""
    if not section.is_open:
        return {}
    if hasattr(settings, "model_extra"):
        return settings.model_extra or {}
    declared = {field.attribute for field in section.all_fields.values()}
    return {key: value for key, value in vars(settings).items() if key not in declared and key[0] != "_"}
