"""What a loaded object remembers: its layers, and so which of its values a class or a program set."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import pydantic

from compilespec.core.declare.classes import untracked
from compilespec.core.declare.dynamic import CLASS_KEY, differences, same, unmasked
from compilespec.core.declare.forms import REQUIRED, Field, Form
from compilespec.core.declare.types import section_of
from compilespec.core.keypath import GONE, KeyPath, entries, value_at
from compilespec.core.load.origins import Source

S = TypeVar("S")
_MOST_HELD = 256
# By `id`, as an attribute would show in an adopted object's `vars`, equality and pickle.
_sources: dict[int, Source] = {}
_held: collections.deque[Any] = collections.deque()  # Those with slots, which no weak reference can watch.


def remember(settings: Any, source: Source, given: Any) -> None:
    """Attaches the source to an object that was just loaded. `given` is the data that it was made from."""
    section = section_of(type(settings))
    state = unmasked(settings, "state", section.form) if section.form.holds("adopted") else None
    source = dataclasses.replace(source, given=given, state=state)
    if section.is_own:
        object.__setattr__(settings, "_source", source)
        return
    _sources[id(settings)] = source
    try:
        weakref.finalize(settings, _sources.pop, id(settings), None)
    except TypeError:
        _held.append(settings)
        if len(_held) > _MOST_HELD:
            _sources.pop(id(_held.popleft()), None)


def rearranged(settings: Any, copy: S, moves: Mapping[KeyPath, KeyPath]) -> S:
    """Gives `copy` the origins of `settings`, and its tracker. `moves` has the path that each part had."""
    source = source_of(untracked(settings))
    parts = {new: dataclasses.replace(source, prefix=source.prefix + old) for new, old in moves.items()}
    if source.layers or source.writers:
        remember(copy, Source(source.layers, parts={(): source, **parts}), None)
    return (
        copy if untracked(settings) is settings else cast(S, settings.__tracked_at__.moved(moves).wrap(copy))
    )


def source_of(settings: Any) -> Source:
    """Gives the layers that an object was loaded from. There are none if it was not loaded, as for a copy."""
    source: Source | None = (
        settings._source if section_of(type(settings)).is_own else _sources.get(id(settings))
    )
    return source or Source(())


def assigned(settings: Any) -> list[KeyPath]:
    """The values that the program has changed since they were loaded."""
    loaded = source_of(settings).state
    form = section_of(type(settings)).form
    return [] if loaded is None else list(differences(loaded, unmasked(settings, "state", form)))


def derived(settings: Any) -> dict[KeyPath, Any]:
    """Finds the values that the class derived or changed, with what was given for each, or GONE."""
    source, form = source_of(settings), section_of(type(settings)).form
    if source.given is None or not form.holds_any("derives", "adopted"):
        return {}
    return dict(_derived(form, source.state or unmasked(settings, "state", form), source.given, REQUIRED, ()))


def _derived(
    form: Form, made: Any, given: Any, default: Any, path: KeyPath, may_derive: bool = False
) -> Iterator[tuple[KeyPath, Any]]:
    if not (may_derive or form.holds_any("derives", "adopted")):
        return
    member = form.of(made)
    section = member.section
    if section and value_at(made, (CLASS_KEY,)) not in (None, section.cls.__qualname__):
        section = None  # A validator chose a subclass.
    if section and isinstance(made, dict) and (isinstance(given, dict) or member.holds("varying")):
        for key, field in section.fields.items():
            usual = member.default_at(key, default if given is GONE else REQUIRED)
            if _is_judged(field, entry := value_at(given, (key,), GONE), given):
                inner = made.get(key, GONE), entry, usual, (*path, key)
                yield from _derived(field.form, *inner, may_derive or section.derives)
    elif member.kind in ("list", "map") and member.has_sections and _have_same_steps(made, given):
        for step, entry in entries(made):
            inner = entry, given[step], REQUIRED, (*path, step)
            yield from _derived(member.child(step) or member, *inner, may_derive)
    elif given is GONE:
        if made is not GONE and (default is REQUIRED or not same(made, unmasked(default, "state", form))):
            yield path, GONE
    elif not same(made, unmasked(typed := _typed(form, given), "state", form)):
        typed = given if member.sections else typed
        is_usual = default is not REQUIRED and same(*(unmasked(e, "state", form) for e in (typed, default)))
        yield path, GONE if is_usual else unmasked(typed, "changed", form)


def _is_judged(field: Field, entry: Any, given: Any) -> bool:
    """Whether the field's input is known. It is not for a factory's result, or in an object from Python."""
    return entry is not GONE or (not field.varies and (given is GONE or isinstance(given, dict)))


def _have_same_steps(one: Any, other: Any) -> bool:
    steps = [step for step, _ in entries(one)]
    return bool(steps) and steps == [step for step, _ in entries(other)]


def _typed(form: Form, given: Any) -> Any:
    with contextlib.suppress(pydantic.ValidationError):  # Only a validator of the class can read it.
        return form.adapter.validate_python([given])[0]
    return given
