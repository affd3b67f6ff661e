"""The value in force for each setting, and how two settings objects differ."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from compilespec.core.declare.classes import untracked
from compilespec.core.declare.dynamic import (
    canonical,
    masked,
    parts_of,
    plain,
    same,
    section_for,
    unmasked,
    unordered,
    unrooted,
)
from compilespec.core.declare.forms import REQUIRED, Field, Form
from compilespec.core.declare.types import section_of
from compilespec.core.keypath import KeyPath, format_path, overlaps, value_at
from compilespec.core.load.origins import DEFAULTS, Source
from compilespec.core.load.provenance import assigned, derived, source_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Effective:
    """A value in force. `origin` is a file and line, a variable, a flag, a migration or `default`.

    It is `derived` for a value that the class worked out, and `Python` for one that the program set.
    """

    path: str
    value: Any
    origin: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """A setting that differs. A side is None where it has no value."""

    path: str
    old: Any
    new: Any


class Leaf(NamedTuple):
    unmasked: Any  # as plain data
    written_at: KeyPath
    ordered: bool
    default: Any  # REQUIRED where there is none
    form: Form
    varies: bool

    @property
    def value(self) -> Any:
        return masked(self.unmasked)


def leaves(settings: Any, *, whole_maps: bool = False) -> Iterator[tuple[KeyPath, Leaf]]:
    """Every setting in force, in the order of declaration. A map gives a leaf for each entry, or one."""
    return _leaves(settings, section_of(type(settings)).form, (), (), {}, whole_maps)


def show(settings: Any) -> list[Effective]:
    """Every setting, with the value in force and where that came from."""
    settings = untracked(settings)
    source, changed, made = source_of(settings), assigned(settings), derived(settings)
    unexplained = "derived" if source.given is not None else "Python"

    def origin(leaf: Leaf) -> str:
        path = leaf.written_at
        if overlaps(path, changed):
            return "Python"
        written = _origin(source, leaf, unexplained)
        is_derived = any(path[:depth] in made for depth in range(len(path) + 1))
        return f"derived from {written}" if is_derived and source.origin(path) else written

    return [
        Effective(path=format_path(path), value=leaf.value, origin=origin(leaf))
        for path, leaf in leaves(settings)
    ]


def diff(old: Any, new: Any) -> list[Difference]:
    """The settings whose values in force differ. Format, version, spelling and layering do not count."""
    old, new = untracked(old), untracked(new)
    before, after = dict(leaves(old)), dict(leaves(new))
    entries = [{entry for path in side for entry in _list_entries(path)} for side in (before, after)]
    found: dict[KeyPath, list[Any]] = {}
    for path in before | after:
        lone = next(
            (each for each in _list_entries(path) if each not in entries[0] or each not in entries[1]), None
        )
        if lone is not None:
            sides = zip((old, new), entries, strict=True)
            found[lone] = found.get(lone) or [
                _entry(side, lone) if lone in has else None for side, has in sides
            ]
            continue
        pair = before.get(path), after.get(path)
        meanings = [_meaning(leaf) for leaf in pair]
        # A change that is only inherited is reported where it is written.
        givers = {leaf.written_at for leaf in pair if leaf is not None}
        is_echo = path not in givers and any(
            meanings == [_meaning(before.get(giver)), _meaning(after.get(giver))] for giver in givers
        )
        is_emptied = len({leaf.unmasked is None for leaf in pair if leaf}) > 1 and path in givers
        if (meanings[0] != meanings[1] or is_emptied) and not is_echo:
            found[path] = [leaf and leaf.value for leaf in pair]
    return [Difference(path=format_path(path), old=was, new=now) for path, (was, now) in found.items()]


def meaning_of(settings: Any) -> str:
    """Text that is equal when `diff` finds nothing."""
    return canonical({format_path(path): _meaning(leaf) for path, leaf in leaves(settings)})


def _list_entries(path: KeyPath) -> Iterator[KeyPath]:
    return (path[: depth + 1] for depth, step in enumerate(path) if isinstance(step, int))


def _meaning(leaf: Leaf | None) -> str:
    if leaf is None or leaf.unmasked in ({}, []):  # An empty collection is told by the other side's entries.
        return canonical(None)
    is_set = isinstance(leaf.unmasked, list) and not leaf.ordered
    return canonical(unordered(leaf.unmasked) if is_set else leaf.unmasked)


def _origin(source: Source, leaf: Leaf, unexplained: str) -> str:
    whole = source.origin(leaf.written_at)
    if whole is None:
        layer = source.giver(leaf.written_at)
        is_usual = leaf.default is not REQUIRED and same(
            leaf.unmasked, unmasked(leaf.default, "changed", leaf.form)
        )
        if layer is DEFAULTS or is_usual or (layer is None and leaf.varies):
            return "default"
        return f"the migration of {layer.name or 'the data'} from an older version" if layer else unexplained
    indices = range(len(leaf.value)) if isinstance(leaf.value, list) else ()
    appended = (source.origin((*leaf.written_at, index)) for index in indices)
    others = (str(origin) for origin in appended if origin is not None and origin.name != whole.name)
    return ", ".join(dict.fromkeys([str(whole), *others]))


def _leaves(
    value: Any,
    form: Form,
    path: KeyPath,
    written_at: KeyPath,
    inherited: Mapping[KeyPath, tuple[KeyPath, Any]],
    whole_maps: bool,
    field: Field | None = None,
    default: Any = REQUIRED,
    varies: bool = False,
) -> Iterator[tuple[KeyPath, Leaf]]:
    written_at, (value, default) = inherited.get(path, (written_at, (value, default)))
    value, default = unrooted(value), unrooted(default)
    section, varies = section_for(value, form.of(value)), varies or bool(field and field.varies)
    if section and not section.shorthand:
        heirs = value.inherited() if section.is_own else {}
        own = {path + heir: (path + giver, _at(value, form, giver)[::2]) for heir, giver in heirs.items()}
        inherited = {**inherited, **own} if own else inherited
        lends = isinstance(default, section.cls) and (section.is_own or not section.is_blank(default))
        for key, (entry, child) in parts_of(value, form).items():
            field = section.fields.get(key)
            usual = REQUIRED if field is None else field.default_in(default) if lends else field.default
            yield from _leaves(
                entry, child, (*path, key), (*written_at, key), inherited, whole_maps, field, usual, varies
            )
    elif (isinstance(value, Mapping) and value and not whole_maps) or _has_rows(value, form):
        usuals = parts_of(default, form)
        for step, (entry, child) in parts_of(value, form).items():
            here, usual = ((*path, step), (*written_at, step)), value_at(usuals, (step, 0), REQUIRED)
            yield from _leaves(entry, child, *here, inherited, whole_maps, None, usual, varies)
    else:
        ordered = field is None or field.ordered
        yield path, Leaf(unmasked(value, "changed", form), written_at, ordered, default, form, varies)


def _has_rows(value: Any, form: Form) -> bool:
    """Whether a list is better shown an entry at a time."""
    parts = parts_of(value, form).values() if isinstance(value, tuple | list) else ()
    return any(isinstance(entry, tuple | list) or _has_sections(entry, child) for entry, child in parts)


def _has_sections(value: Any, form: Form) -> bool:
    section = section_for(value, form.of(value))
    fields = section.fields.values() if section and not section.shorthand else ()
    return any(field.form.has_sections for field in fields)


def _at(value: Any, form: Form, path: KeyPath) -> tuple[Any, Form, Any]:
    """The value at `path`, its form and its default."""
    default = REQUIRED
    for step in path:
        holder, (value, form) = form.of(value), parts_of(value, form)[step]
        default = holder.default_at(step, default)
    return value, form, default


def _entry(settings: Any, path: KeyPath) -> Any:
    value, form, _ = _at(settings, section_of(type(settings)).form, path)
    return plain(value, "changed", form)
