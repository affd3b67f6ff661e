"""From plain data to typed values, by one rule for every class.

What validation refuses is read again where we know another spelling: text that spells a number, and under a
pydantic class, an enum's name or a duration. So a value that is taken as it stands is never touched.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import pydantic

from compilespec.core import limits
from compilespec.core.declare.forms import REQUIRED, Form
from compilespec.core.declare.spellings import number_in
from compilespec.core.diagnostics import MASK, Diagnostic, quoted, under, warning
from compilespec.core.keypath import KeyPath, edited, format_path, value_at
from compilespec.core.load.origins import Source

if TYPE_CHECKING:
    from compilespec.core.load.checking.laxity import Overlooked

# Whether the data that pydantic is checking is ours, and so has been migrated and has its defaults.
IS_PREPARED: ContextVar[bool] = ContextVar("is_prepared", default=False)


class Validated(NamedTuple):
    value: Any  # None after an error
    diagnostics: list[Diagnostic]
    data: Any  # as it was read in the end


def validated(form: Form, data: Any, source: Source, make: Callable[[Any], Any] | None = None) -> Validated:
    """Validates data as the form's type. `make` is a quicker validator than the form's adapter, if any."""
    section, warnings = form.section, list[Diagnostic]()
    if make is None and section and section.is_own:
        make = vars(section.cls)["__pydantic_validator__"].validate_python
    tried: set[KeyPath] = set()
    while True:
        value, failure = _attempt(form, data, make)
        if failure is None and not form.holds("lax"):
            return Validated(value, warnings, data)
        from compilespec.core.load.checking.laxity import overlooked_faults
        from compilespec.core.load.checking.type_faults import refused_values

        skipped = 0 if make else 1
        missed = list(itertools.islice(overlooked_faults(form, data, value), limits.MAX_FAULTS_EXPLAINED))
        if failure is None and not missed:
            return Validated(value, warnings, data)
        refused = {fault.path: (fault.form, "value") for fault in missed if fault.form}
        is_hopeless = not form.holds("lax") and not _has_number_text(data)  # Listing the faults is slow.
        for path, part in refused_values(failure, form, data, skipped) if failure and not is_hopeless else ():
            refused.setdefault(path, (form.along(path, data)[-2 if part == "key" else -1], part))  # type: ignore[arg-type]
        refused = {path: each for path, each in refused.items() if path not in tried}
        tried |= refused.keys()
        is_foreign = section is not None and section.is_foreign  # Its own tool takes no other spellings.
        mended = data if is_foreign else _mended(data, refused, form.holds("lax"), warnings)
        if mended is data:
            break
        data = mended
    faults = _faults(form, data, source, failure, missed, skipped)
    at_fault = {each.path for each in faults}
    return Validated(None, [*(each for each in warnings if each.path not in at_fault), *faults], data)


def read_as_number(path: KeyPath, shown: str) -> Diagnostic:
    message = f"expected a number, got the text {shown}, which is read as one"
    return warning("wrong-type", message, path, hint="write it without quotes")


def _attempt(form: Form, data: Any, make: Any) -> tuple[Any, pydantic.ValidationError | None]:
    token = IS_PREPARED.set(True)
    try:
        return make(data) if make else form.adapter.validate_python([data])[0], None
    except pydantic.ValidationError as failure:
        return REQUIRED, failure
    finally:
        IS_PREPARED.reset(token)


def _has_number_text(data: Any) -> bool:
    if type(data) is str:
        return number_in(data) is not None
    inner = data.values() if type(data) is dict else data if type(data) in (list, tuple) else ()
    return any(map(_has_number_text, inner))


def _mended(data: Any, refused: dict[KeyPath, Any], is_lax: bool, warnings: list[Diagnostic]) -> Any:
    values: dict[KeyPath, Any] = {}
    keys: dict[KeyPath, dict[Any, Any]] = {}
    for path, (form, part) in refused.items():
        given = value_at(data, path)
        if part == "key":
            if is_lax and form and form.key and (key := _our_key(form.key, path[-1])) != path[-1]:
                keys.setdefault(path[:-1], {})[path[-1]] = key
        elif form and is_lax and part == "value" and (read := _our_reading(form, given)) is not given:
            values[path] = read
        elif form and "number" in form.marks and (number := number_in(given)) is not None:
            values[path] = number
            warnings.append(read_as_number(path, MASK if form.holds("secret") else quoted(given)))
    data = edited(data, values)
    for path in sorted(keys, key=len, reverse=True):
        entries = value_at(data, path)
        renamed = {keys[path].get(key, key): entry for key, entry in entries.items()}
        data = edited(data, {path: renamed}) if len(renamed) == len(entries) else data
    return data


def _our_key(form: Form, key: Any) -> Any:
    """Reads a map's key, which in a file is always text, as the declared type."""
    read = _our_reading(form, key)
    if read is key and "number" in form.marks and (number := number_in(key)) is not None:
        return number
    return read


def _our_reading(form: Form, given: Any) -> Any:
    with contextlib.suppress(pydantic.ValidationError):
        if "spelt" in form.marks and type(given) is str:
            [read] = form.adapter.validate_python([given])
            return given if type(read) is str and read == given else read
    return given


def _faults(
    root: Form,
    data: Any,
    source: Source,
    failure: pydantic.ValidationError | None,
    missed: "Iterable[Overlooked]",
    skipped_steps: int,
) -> list[Diagnostic]:
    from compilespec.core.load.checking.type_faults import explain, meant_key, unknown_key

    def explained(fault: "Overlooked") -> Iterator[Diagnostic]:
        if fault.form is None or fault.failure is None:
            yield unknown_key(root, data, fault.path)
            return
        here = dataclasses.replace(source, prefix=(*source.prefix, *fault.path))
        found = explain(fault.failure, fault.form, value_at(data, fault.path), here, skipped_steps=1)
        yield from (under(fault.path, each) for each in found)

    missed = list(itertools.islice(missed, limits.MAX_DIAGNOSTICS + 1))
    # What pydantic says of the same value, of a section around it or of a misspelt key follows from ours.
    told = {format_path(fault.path[:depth]) for fault in missed for depth in range(len(fault.path) + 1)}
    meant = {format_path(meant_key(root, data, fault.path)) for fault in missed if fault.form is None}
    theirs = explain(failure, root, data, source, skipped_steps) if failure else []
    others = (
        each
        for each in theirs
        if each.path not in told and (each.code != "missing-key" or each.path not in meant)
    )
    return [*(fault for each in missed for fault in explained(each)), *others]
