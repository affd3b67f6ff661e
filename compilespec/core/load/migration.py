"""Bringing an older document up to date, while keeping track of where each value stood."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from compilespec.core.declare.fields import Nesting, Section, per_class
from compilespec.core.diagnostics import Diagnostic, SpecError, at, error, quoted, under, warning
from compilespec.core.keypath import KeyPath, format_path, has_step, parse_path, value_at
from compilespec.core.text.parsed import BLANK

_ABSENT: Any = object()
# Where each new path stood one step earlier; None for a value that a migration supplied.
_Moves = Mapping[KeyPath, KeyPath | None]


@dataclasses.dataclass(frozen=True)
class Document:
    """Plain data on its way through a migration. Each method returns a new document.

    A document may be one layer of several, so any key can be absent. Do not change `data` in place.
    """

    data: dict[str, Any]
    _history: tuple[_Moves, ...] = ()
    _warnings: tuple[Diagnostic, ...] = ()

    def move(self, old: str, new: str, convert: Callable[[Any], Any] | None = None) -> "Document":
        """Rename or move a value, if it is there. `convert` maps it, and may raise ValueError."""
        source, target = parse_path(old), parse_path(new)
        value = value_at(self.data, source, _ABSENT)
        if value is _ABSENT:
            return self
        if convert is not None and value is not None and value is not BLANK:
            try:
                value = convert(value)
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as fault:
                message = f"cannot convert {quoted(value)} for {new}: {fault}"
                raise SpecError(error("cannot-migrate", message, source)) from fault
        rest = _without(self.data, source)
        if not _is_free(rest, target):
            raise SpecError(error("cannot-migrate", f"this becomes {new}, which is given too", source))
        return self.replace(_with(rest, target, value), {target: source})

    def default(self, path: str, value: Any) -> "Document":
        """Keep an old default in force. It never beats a value that any layer gives."""
        target = parse_path(path)
        if not _is_free(self.data, target):
            return self
        return self.replace(_with(self.data, target, value), {target: None})

    def drop(self, path: str, reason: str) -> "Document":
        """Remove a setting that is gone, and tell the file's author why."""
        target = parse_path(path)
        if value_at(self.data, target, _ABSENT) is _ABSENT:
            return self
        gone = warning("removed-key", f"this setting no longer has any effect: {reason}", target)
        return self.replace(_without(self.data, target), {}, [gone])

    def replace(
        self,
        data: dict[str, Any],
        origins: Mapping[Any, str | KeyPath | None],
        warnings: Iterable[Diagnostic] = (),
    ) -> "Document":
        """Any other change. `origins` maps each path that is new in `data` to its path in this document."""
        moves = {parse_path(new): old and parse_path(old) for new, old in origins.items()}
        history = (*self._history, {new: None if old is None else tuple(old) for new, old in moves.items()})
        return Document(data, history, (*self._warnings, *map(self._as_written, warnings)))

    def _origin(self, path: KeyPath) -> KeyPath | None:
        """Where `path` stood before any migration, or None if a migration supplied it."""
        for moves in reversed(self._history):
            for length in range(len(path), -1, -1):
                if path[:length] in moves:
                    old = moves[path[:length]]
                    if old is None:
                        return None
                    path = old + path[length:]
                    break
        return path

    def _as_written(self, diagnostic: Diagnostic) -> Diagnostic:
        return at(self._origin(parse_path(diagnostic.path)) or (), diagnostic)


def upgrade(cls: type[Section], data: dict[str, Any]) -> Document:
    """The data in the current version, at every level. Faults carry the paths of the data as given."""
    document = Document(data)
    if cls.bc_version is not None:
        version = _readable_version(cls, data)
        document = Document({key: value for key, value in data.items() if key != "bc_version"})
        for step in range(version, cls.bc_version):
            document = _apply(cls.migrations[step], document)
    for old, new in cls.deprecated.items():
        if old in document.data:
            document = document.replace(document.data, {}, [deprecation((old,), new)])
            document = _apply(functools.partial(_move, old=old, new=new), document)
    return _apply(functools.partial(_upgrade_children, nesting=Nesting("section", section=cls)), document)


def deprecation(path: KeyPath, replacement: str) -> Diagnostic:
    new = format_path(path[:-1] + parse_path(replacement))
    return warning("deprecated-key", f"this key is deprecated: write {new} instead", path)


def check_declaration(cls: type[Section]) -> None:
    """Fail when a class is defined, and not when an old file first meets it."""
    version, steps = cls.bc_version, set(cls.migrations)
    if version is not None and (type(version) is not int or version < (0 if _is_foreign(cls) else 1)):
        raise TypeError(f"{cls.__name__}.bc_version must be an integer from 1")
    needed = set(range(min([1, *steps]), version or 0))
    if needed - steps:
        gap = min(needed - steps)
        raise TypeError(f"{cls.__name__}.migrations has no step from bc_version {gap} to {gap + 1}")
    if steps - needed:
        raise TypeError(f"{cls.__name__} migrates from {max(steps)}, but its bc_version is {version}")
    for old, new in cls.deprecated.items():
        nesting: Nesting | None = Nesting("section", section=cls)
        for step in parse_path(new):
            nesting = nesting and nesting.child(step)
        if old in cls._fields or nesting is None:
            raise TypeError(
                f"{cls.__name__}.deprecated must map a former key to a setting, not {old} to {new}"
            )


def _is_foreign(cls: type[Section]) -> bool:
    return sum("_decode" in vars(base) for base in cls.__mro__) > 1


def _readable_version(cls: type[Section], data: dict[str, Any]) -> int:
    version, current = cls.version_of(data), cls.bc_version or 0
    oldest = min(cls.migrations, default=current)
    hint = None
    if type(version) is not int:
        message = f"expected an integer, got {'nothing' if version is BLANK else quoted(version)}"
        hint = f"the current version is written `bc_version: {current}`"
    elif version > current:
        message = f"this is bc_version {quoted(version)}, and the newest that this program reads is {current}"
        hint = "upgrade the program"
    elif version < oldest:
        message = f"there is no bc_version {quoted(version)}; this program reads {oldest} to {current}"
    else:
        return version
    raise SpecError(error("unsupported-version", message, ("bc_version",), hint=hint))


def _apply(step: Callable[[Document], Document], document: Document) -> Document:
    try:
        result = step(document)
    except SpecError as refused:
        raise SpecError(map(document._as_written, refused.diagnostics)) from None
    except Exception as fault:  # A migration's author need not foresee every ill-typed file.
        message = f"the migration {getattr(step, '__name__', step)} failed: {fault!r}"
        raise SpecError(error("cannot-migrate", message)) from fault
    if not isinstance(result, Document):
        raise TypeError(f"a migration must return a Document, not {type(result).__name__}")
    return result


def _move(document: Document, old: str, new: str) -> Document:
    return document.move(format_path((old,)), new)


@per_class
def _can_be_outdated(cls: type[Section] | None) -> bool:
    return cls is not None and (
        cls.bc_version is not None
        or bool(cls.deprecated)
        or any(_can_be_outdated(field.nesting.innermost_section) for field in cls._fields.values())
    )


def _upgrade_children(document: Document, nesting: Nesting) -> Document:
    history: list[dict[KeyPath, KeyPath | None]] = []
    warnings: list[Diagnostic] = []
    faults: list[Diagnostic] = []

    def children(value: Any, parent: Nesting, path: KeyPath) -> Any:
        if isinstance(value, dict) and value is not BLANK:
            return {key: visit(item, parent.child(key), (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, parent.child(index), (*path, index)) for index, item in enumerate(value)]
        return value

    def visit(value: Any, nesting: Nesting | None, path: KeyPath) -> Any:
        if nesting is None or not _can_be_outdated(nesting.innermost_section):
            return value
        if nesting.section is None or not isinstance(value, dict) or value is BLANK:
            return children(value, nesting, path)
        try:
            inner = upgrade(nesting.section, value)
        except SpecError as refused:
            faults.extend(under(path, fault) for fault in refused.diagnostics)
            return value
        warnings.extend(under(path, each) for each in inner._warnings)
        # Siblings share no path, so their steps can share the entries of the history.
        history.extend({} for _ in range(len(inner._history) - len(history)))
        for shared, moves in zip(history, inner._history, strict=False):
            shared.update({path + new: None if old is None else path + old for new, old in moves.items()})
        return inner.data

    data = children(document.data, nesting, ())
    if faults:
        raise SpecError(faults)
    result = document.replace(data, {}, warnings) if warnings else document
    return Document(data, (*result._history, *history), result._warnings)


def _is_free(data: Any, path: KeyPath) -> bool:
    """Whether `path` has no value yet, and nothing but mappings stands in the way."""
    for step in path:
        if not has_step(data, step):
            return isinstance(data, dict)
        data = data[step]
    return data is BLANK


def _with(data: Any, path: KeyPath, value: Any) -> Any:
    if not path:
        return value
    copy = list(data) if isinstance(data, list | tuple) else dict(data)
    copy[path[0]] = _with(data[path[0]] if has_step(data, path[0]) else {}, path[1:], value)  # type: ignore[index]
    return copy


def _without(data: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    """The data less one key, and less the mappings that this leaves empty."""
    rest = {key: value for key, value in value_at(data, path[:-1]).items() if key != path[-1]}
    if not rest and len(path) > 1 and isinstance(path[-2], str):
        return _without(data, path[:-1])
    return dict(_with(data, path[:-1], rest))
