"""Keys as people also write them: with hyphens for underscores, or by another of a field's aliases."""

from collections.abc import Iterator, Mapping
from typing import Any

from compilespec.core.declare.forms import Form
from compilespec.core.diagnostics import error, quoted
from compilespec.core.keypath import KeyPath, edited, entries, value_at
from compilespec.core.load.migrating.document import Document


def respellings(
    form: Form | None, data: Any, guess: int = 0, path: KeyPath = ()
) -> Iterator[tuple[KeyPath, str]]:
    """Yields the path of each key that is spelt another way, and its declared key. Maps are left alone.

    An unknown key may be a former version's. To a depth of `guess` among those, hyphens become underscores.
    """
    form = form and form.of(data)
    for step, entry in entries(data):
        key = form.key_for(step) if form else step
        child = form and form.child(key)
        is_unknown = child is None and isinstance(step, str) and (form is None or bool(form.sections))
        if (
            is_unknown
            and guess
            and key == step
            and not (form and any(step in s.deprecated for s in form.sections))
        ):
            key = step.replace("-", "_")
        if key != step:
            yield (*path, step), str(key)
        if type(entry) not in (dict, list):
            continue
        if child and child.has_sections:
            yield from respellings(child, entry, guess, (*path, step))
        elif (is_unknown or form is None) and guess > 1 and key == step:
            yield from respellings(None, entry, guess - 1, (*path, step))


def respelt(document: Document, keys: Mapping[KeyPath, str]) -> Document:
    """Renames these keys. If two spell the same setting, the second is dropped and reported as an error."""
    holders = {path[:depth] for path in keys for depth in range(len(path))}
    moves, faults = {}, []

    def renamed(value: Any, old: KeyPath, new: KeyPath) -> Any:
        if old not in holders:
            return value
        kept: dict[Any, Any] = {}
        spelt: dict[Any, Any] = {}
        for step, entry in entries(value):
            key = keys.get((*old, step), step)
            if spelt.setdefault(key, step) != step:
                message = f"this key is given twice, also as {quoted(spelt[key])}"
                faults.append(error("duplicate-key", message, (*old, step)))
                continue
            moves.update({(*new, key): (*old, step)} if key != step else {})
            kept[key] = renamed(entry, (*old, step), (*new, key))
        return kept if isinstance(value, dict) else list(kept.values())

    return document._step(renamed(document.data, (), ()), moves, faults)


def as_typed(form: Form | None, data: Any, written: Any) -> Any:
    """The data with the keys that its author chose in `written`, where they differ only in spelling."""
    form = form and form.of(data)
    if form is None:
        return data
    typed = {form.key_for(step): step for step, _ in entries(written)}
    inner: dict[KeyPath, Any] = {
        (step,): as_typed(form.child(step), entry, value_at(written, (typed[step],)))
        for step, entry in entries(data)
        if step in typed and type(entry) in (dict, list)
    }
    data = edited(data, inner)
    return {typed.get(key, key): entry for key, entry in data.items()} if type(data) is dict else data


def own_path(root: Form, data: Any, path: KeyPath) -> KeyPath:
    """The path with the settings' own keys."""
    own: KeyPath = ()
    for step in path:
        form = root.along(own, data)[-1]
        own += (form.key_for(step) if form else step,)
    return own


def typed_path(root: Form, written: Any, path: KeyPath) -> KeyPath:
    """The inverse of `own_path`, for data with its author's keys."""
    typed: KeyPath = ()
    for step in path:
        keys = (key for key, _ in entries(value_at(written, typed)))
        typed += (next((key for key in keys if own_path(root, None, (*typed, key))[-1] == step), step),)
    return typed
