"""The value in force for each setting, and how two settings objects differ."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from compilespec.core.declare.dynamic import canonical, key_text, masked, plain, same, unmasked, unordered
from compilespec.core.declare.forms import FREE, REQUIRED, Form
from compilespec.core.keypath import KeyPath, format_path
from compilespec.core.load.origins import DEFAULTS
from compilespec.core.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Effective:
    """A value in force. `origin` is `default`, a file and line, a migration, a variable or a flag."""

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

    @property
    def value(self) -> Any:
        return masked(self.unmasked)


def leaves(settings: Settings, *, whole_maps: bool = False) -> Iterator[tuple[KeyPath, Leaf]]:
    """Every setting in force, in the order of declaration. A map gives a leaf for each entry, or one."""
    return _leaves(settings, settings._form, (), (), {}, whole_maps)


def show(settings: Settings) -> list[Effective]:
    """Every setting, with the value in force and where that came from."""
    return [
        Effective(path=format_path(path), value=leaf.value, origin=_origin(settings, leaf))
        for path, leaf in leaves(settings)
    ]


def diff(old: Settings, new: Settings) -> list[Difference]:
    """The settings whose values in force differ. Format, version, spelling and layering do not count."""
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
        if meanings[0] != meanings[1] and not is_echo:
            found[path] = [leaf and leaf.value for leaf in pair]
    return [Difference(path=format_path(path), old=was, new=now) for path, (was, now) in found.items()]


def meaning_of(settings: Settings) -> str:
    """Text that is equal when `diff` finds nothing."""
    return canonical({format_path(path): _meaning(leaf) for path, leaf in leaves(settings)})


def _list_entries(path: KeyPath) -> Iterator[KeyPath]:
    return (path[: depth + 1] for depth, step in enumerate(path) if isinstance(step, int))


def _meaning(leaf: Leaf | None) -> str:
    if leaf is None or leaf.unmasked in ({}, []):  # An empty collection is told by the other side's entries.
        return canonical(None)
    is_set = isinstance(leaf.unmasked, list) and not leaf.ordered
    return canonical(unordered(leaf.unmasked) if is_set else leaf.unmasked)


def _origin(settings: Settings, leaf: Leaf) -> str:
    whole = settings.origin_of(leaf.written_at)
    if whole is None:
        layer = settings._source.giver(leaf.written_at)
        is_usual = leaf.default is not REQUIRED and same(
            leaf.value, plain(leaf.default, "changed", leaf.form)
        )
        if layer is None or layer is DEFAULTS or is_usual:
            return "default"
        return f"the migration of {layer.name or 'the data'} from an older version"
    indices = range(len(leaf.value)) if isinstance(leaf.value, list) else ()
    appended = (settings.origin_of((*leaf.written_at, index)) for index in indices)
    others = (str(origin) for origin in appended if origin is not None and origin.name != whole.name)
    return ", ".join(dict.fromkeys([str(whole), *others]))


def _leaves(
    value: Any,
    form: Form,
    path: KeyPath,
    written_at: KeyPath,
    inherited: Mapping[KeyPath, tuple[KeyPath, Any]],
    whole_maps: bool,
    ordered: bool = True,
    default: Any = REQUIRED,
) -> Iterator[tuple[KeyPath, Leaf]]:
    written_at, value = inherited.get(path, (written_at, value))
    if _is_section(value):
        own = {path + heir: (path + giver, _at(value, giver)[0]) for heir, giver in value.inherited().items()}
        inherited = {**inherited, **own} if own else inherited
        for key, field in value._fields.items():
            usual = getattr(default, field.attribute) if isinstance(default, type(value)) else field.default
            inner = getattr(value, field.attribute), field.form, (*path, key), (*written_at, key)
            yield from _leaves(*inner, inherited, whole_maps, field.ordered, usual)
    elif (isinstance(value, Mapping) and value and not whole_maps) or _has_rows(value):
        for step, entry in _steps(value).items():
            inner = entry, form.of(value).child(step) or FREE, (*path, step), (*written_at, step)
            yield from _leaves(*inner, inherited, whole_maps)
    else:
        yield path, Leaf(unmasked(value, "changed", form), written_at, ordered, default, form)


def _steps(container: Any) -> dict[Any, Any]:
    if isinstance(container, Mapping):
        return {key_text(key): entry for key, entry in container.items()}
    return dict(enumerate(container))


def _is_section(value: Any) -> bool:
    return isinstance(value, Settings) and not value.shorthand


def _has_rows(value: Any) -> bool:
    """Whether a list is better shown an entry at a time."""
    if not isinstance(value, tuple | list):
        return False
    return any(
        isinstance(entry, tuple | list) or (_is_section(entry) and not _is_flat(entry)) for entry in value
    )


def _is_flat(section: Settings) -> bool:
    return not any(part.sections for field in section._fields.values() for part in field.form.parts())


def _at(value: Any, path: KeyPath) -> tuple[Any, Form]:
    form = value._form
    for step in path:
        if isinstance(value, Settings):
            value, form = getattr(value, value._fields[step].attribute), value._fields[step].form
        else:
            entry = _steps(value)[step] if isinstance(value, Mapping) else value[step]
            value, form = entry, form.of(value).child(step) or FREE
    return value, form


def _entry(settings: Settings, path: KeyPath) -> Any:
    value, form = _at(settings, path)
    return plain(value, "changed", form)
