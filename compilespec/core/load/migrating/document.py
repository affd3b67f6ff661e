"""What a migration works on: plain data that keeps track of where each value stood."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from compilespec.core.declare.spellings import number_in
from compilespec.core.diagnostics import Diagnostic, SpecError, at, error, quoted, warning
from compilespec.core.keypath import (
    GONE,
    KeyPath,
    ancestors,
    edited,
    entries,
    format_path,
    has_step,
    parse_path,
    value_at,
)
from compilespec.core.text.parsed import BLANK, is_template

_WILDCARD = re.compile(r"""\["(?:[^"\\]|\\.)*"\]|(?P<map>(?:^|\.)\*)|(?P<list>\[(?:([\w-]+)=([^\]]*))?\])""")
# Where each new path stood one step earlier; None for a value that a migration supplied.
Moves = Mapping[KeyPath, KeyPath | None]


class Note(NamedTuple):
    """What one layer cannot settle by itself, as it depends on the final class or on the other layers."""

    kind: Literal[
        "supplied",  # an old default
        "fallback",  # the old default, which a null here or above stood for
        "template",  # converted from text that OmegaConf would have resolved
        "cleared",  # what lower layers give here was reset
        "partial",  # joined from values of which this layer gave only some
        "vacated",  # a mapping that is or has become empty, or a null in place of one
    ]
    path: KeyPath
    value: Any = None


@dataclasses.dataclass(frozen=True)
class Document:
    """The data of an old file, as a migration gets it. Each method returns a new document.

    The file may extend others or be extended, so any key can be absent. Do not change `data` in place.
    In a path, `[]` is each entry of a list, `[kind=fuse]` each with that value, and `*` each entry of a map.
    """

    data: dict[str, Any]
    _history: tuple[Moves, ...] = ()
    _warnings: tuple[Diagnostic, ...] = ()
    _notes: tuple[Note, ...] = ()
    # From a setting's path to that of the data, where the class has several names for a key.
    _spelt: Callable[[Any, KeyPath], KeyPath] = dataclasses.field(
        default=lambda data, path: path, compare=False
    )

    def move(self, old: str, new: str, convert: Callable[[Any], Any] | None = None) -> "Document":
        """Rename or move a setting, if present. `convert` gives its new value, and may raise ValueError."""
        return self._carry([old], [new], lambda value: [convert(value) if convert else value])

    def split(self, old: str, new: Sequence[str], convert: Callable[[Any], Sequence[Any]]) -> "Document":
        """Split one setting into several. `convert` returns a value for each new path."""
        return self._carry([old], new, convert)

    def join(self, old: Sequence[str], new: str, convert: Callable[..., Any]) -> "Document":
        """Combine several settings into one. A file must give all or none, unless `default` gave the rest."""
        return self._carry(old, [new], lambda *values: [convert(*values)])

    def default(self, path: str, value: Any) -> "Document":
        """Keep a default that the new version changes. A value from any file or flag overrides it."""
        changes, notes = {}, []
        targets = [target for _, (target,) in self._expanded([path])]
        for target in targets:
            if is_free(self.data, target):
                changes[target] = value
            elif null_above(self.data, target) is not None:
                notes.append(Note("fallback", target, value))
        return self._supplied(changes)._step(None, {}, self._misdirected(targets), notes)

    def drop(self, path: str, reason: str) -> "Document":
        """Remove a setting. A file that gives it gets a warning with `reason`."""
        matches = [(entry, target) for entry, (target,) in self._expanded([path])]
        given = [(entry, target) for entry, target in matches if self._at(target) is not GONE]
        message = f"this setting no longer has any effect: {reason}"
        warnings = [warning("removed-key", message, target) for _, target in given]
        data, notes = _without(self.data, given)
        notes += (note for _, each in matches for note in _empty_above(self.data, each))
        gone, moves = {target for _, target in given}, {}
        for parent in {target[:-1] for target in gone if isinstance(target[-1], int)}:
            kept = [
                (*parent, index) for index, _ in entries(self._at(parent)) if (*parent, index) not in gone
            ]
            moves.update({(*parent, index): old for index, old in enumerate(kept)})
        return self._step(data, moves, [*warnings, *self._misdirected(each for _, each in matches)], notes)

    def replace(
        self,
        data: dict[str, Any],
        origins: Mapping[Any, str | KeyPath | None],
        warnings: Iterable[Diagnostic] = (),
    ) -> "Document":
        """Replace all the data. `origins` maps each new path to its old one, so errors keep their lines."""
        moves = {parse_path(new): None if old is None else parse_path(old) for new, old in origins.items()}
        return self._step(
            data, moves, warnings, [Note("supplied", new) for new in moves if moves[new] is None]
        )

    def _carry(
        self, old: Sequence[str], new: Sequence[str], convert: Callable[..., Sequence[Any]]
    ) -> "Document":
        fallbacks = {note.path: note.value for note in reversed(self._notes) if note.kind == "fallback"}
        cleared, kept = self._noted("cleared"), self._noted("vacated")
        taken: list[tuple[KeyPath, KeyPath]] = []
        arrivals: dict[KeyPath, tuple[KeyPath, Any]] = {}
        notes: list[Note] = []
        warnings: list[Diagnostic] = []
        onward: dict[KeyPath, list[KeyPath]] = {}
        for entry, paths in self._expanded([*old, *new]):
            sources, targets = paths[: len(old)], paths[len(old) :]
            onward.update(dict.fromkeys(sources, targets))
            values = [self._at(source) for source in sources]
            present = [source for source, value in zip(sources, values, strict=True) if value is not GONE]
            if all(source in fallbacks for source in sources):
                usual = _converted(convert, [fallbacks[source] for source in sources], sources[0], new)
                notes += (Note("fallback", *pair) for pair in zip(targets, usual, strict=True))
            if not present:
                null = null_above(self.data, sources[0])
                if null is not None or any(sources[0][:depth] in cleared for depth in range(len(sources[0]))):
                    notes += (Note("cleared", target) for target in targets)
                notes += _empty_above(self.data, sources[0])
                continue
            given = [source for source in present if self._written_at(source) is not None]
            if any(value is not None and value is not BLANK and value is not GONE for value in values):
                values = [fallbacks.get(s) if v is None else v for s, v in zip(sources, values, strict=True)]
                if any(value is None or value is BLANK or value is GONE for value in values):
                    message = f"{' and '.join(old)} become {new[0]}, so a file that gives one must give each"
                    raise SpecError(error("cannot-migrate", message, present[0]))
                notes += [Note("partial", targets[0])] if 0 < len(given) < len(sources) else []
            taken += ((entry, source) for source in present)
            values = [self._at(present[0])] if GONE in values else values
            results = _converted_as_meant(convert, values, present[0], new, warnings)
            if any(map(is_template, values)) and list(results) != values:
                notes += (Note("template", target) for target in targets)
            arrivals.update(
                {each: ((given or present)[0], value) for each, value in zip(targets, results, strict=True)}
            )

        # An entry that is itself moved keeps its place in the list.
        rest, vacated = _without(self.data, [(entry, source) for entry, source in taken if entry != source])
        rest = edited(rest, {source: BLANK for entry, source in taken if entry == source})
        # An old default gives way to a value that is given, whichever of the two is moving.
        for target in [each for each in arrivals if self._at(each) is not GONE and not is_free(rest, each)]:
            if self._written_at(target) is None:
                rest = edited(rest, {target: GONE})
            elif self._written_at(arrivals[target][0]) is None:
                del arrivals[target]
        kept |= {note.path for note in vacated}
        moves: dict[KeyPath, KeyPath | None] = {}
        for target, (source, _) in arrivals.items():
            if not is_free(rest, target):
                raise SpecError(
                    error("cannot-migrate", f"this becomes {format_path(target)}, which is given too", source)
                )
            moves.setdefault(_first_made(rest, target, kept), None)
            moves[target] = source
        data = edited(rest, {target: value for target, (_, value) in arrivals.items()})
        earlier = [note for note in self._notes if note.kind != "fallback" or note.path not in onward]
        moved = dataclasses.replace(self, _notes=tuple(earlier))
        return moved._step(data, moves, [*warnings, *self._misdirected(onward)], [*notes, *vacated], onward)

    def _supplied(self, values: Mapping[KeyPath, Any]) -> "Document":
        kept = self._noted("vacated")
        made = {each: None for path in values for each in (_first_made(self.data, path, kept), path)}
        return self._step(edited(self.data, values), made, (), [Note("supplied", path) for path in values])

    def _step(
        self,
        data: dict[str, Any] | None,
        moves: Moves,
        warnings: Iterable[Diagnostic] = (),
        notes: Iterable[Note] = (),
        onward: Mapping[KeyPath, Sequence[KeyPath]] | None = None,
    ) -> "Document":
        """Makes the next document. Earlier notes follow `onward`, which has the new paths of each old one."""
        onward = {old: [new] for new, old in moves.items() if old} if onward is None else onward

        def followed(note: Note) -> list[Note]:
            depth = next((n for n in range(len(note.path), 0, -1) if note.path[:n] in onward), None)
            if depth is None:
                return [note]
            return [note._replace(path=new + note.path[depth:]) for new in onward[note.path[:depth]]]

        return Document(
            self.data if data is None else data,
            (*self._history, moves) if moves else self._history,
            (*self._warnings, *map(self._as_written, warnings)),
            (*(each for note in self._notes for each in followed(note)), *notes),
            self._spelt,
        )

    def _expanded(self, patterns: Sequence[str]) -> Iterator[tuple[KeyPath, list[KeyPath]]]:
        """Yields each entry that the wildcards match, with the path of each pattern in it."""
        heads, tails = set(), []
        for pattern in patterns:
            end = max((found.end() for found in _WILDCARD.finditer(pattern) if found.lastgroup), default=0)
            heads.add(pattern[:end])
            tails.append(parse_path(pattern[end:]))
        if len(heads) > 1:
            raise ValueError(f"{' and '.join(patterns)} must be alike up to the last wildcard")
        head, start = heads.pop(), 0
        paths: list[KeyPath] = [()]
        for found in (each for each in _WILDCARD.finditer(head) if each.lastgroup):
            steps, start = parse_path(head[start : found.start()]), found.end()
            paths = [
                each for path in paths for each in self._matching(self._spelt(self.data, path + steps), found)
            ]
        return ((path, [self._spelt(self.data, path + tail) for tail in tails]) for path in paths)

    def _matching(self, path: KeyPath, wildcard: re.Match[str]) -> Iterator[KeyPath]:
        held, (key, wanted) = self._at(path), wildcard.group(3, 4)
        inner = [
            (*path, step) for step, _ in entries(held) if isinstance(step, int) == bool(wildcard["list"])
        ]
        for each in [path] if key and isinstance(held, dict) else inner:
            entry = self._at(each)
            if (
                entry is not None
                and entry is not BLANK
                and (not key or str(value_at(entry, (key,))).lower() == wanted.lower())
            ):
                yield each

    def _misdirected(self, paths: Iterable[KeyPath]) -> Iterator[Diagnostic]:
        for path in paths:
            for depth, step in enumerate(path):
                if isinstance(step, str) and isinstance(self._at(path[:depth]), list | tuple):
                    yield misdirected(path, depth)

    def _at(self, path: KeyPath) -> Any:
        return value_at(self.data, path, GONE)

    def _noted(self, kind: str) -> set[KeyPath]:
        return {note.path for note in self._notes if note.kind == kind}

    def _origin(self, path: KeyPath) -> KeyPath | None:
        """Where `path` stood before any migration, or None if a migration made it."""
        for moves in reversed(self._history):
            for length in range(len(path), -1, -1):
                if path[:length] in moves:
                    old = moves[path[:length]]
                    if old is None:
                        return None
                    path = old + path[length:]
                    break
        return path

    def _written_at(self, path: KeyPath) -> KeyPath | None:
        """Finds where `path` was written. A mapping that a migration made is placed at its first value."""
        origin = self._origin(path)
        if origin is None and isinstance(made := self._at(path), dict):
            return next(filter(None, (self._written_at((*path, key)) for key in made)), None)
        return origin

    def _as_written(self, diagnostic: Diagnostic) -> Diagnostic:
        return at(self._written_at(parse_path(diagnostic.path)) or (), diagnostic)


def misdirected(path: KeyPath, depth: int) -> Diagnostic:
    meant = f"{format_path(path[:depth])}[].{format_path(path[depth:])}"
    message = f"a migration's path {format_path(path)} does nothing, as this is a list"
    return warning("bad-migration", message, path[:depth], hint=f"the migration should say {meant}")


def is_free(data: Any, path: KeyPath) -> bool:
    """Whether `path` has no value yet, and nothing but mappings stands in the way."""
    for step in path:
        if not has_step(data, step):
            return isinstance(data, dict)
        data = data[step]
    return data is BLANK


def null_above(data: Any, path: KeyPath) -> KeyPath | None:
    """The path of the null that stands at `path`, or in place of what would hold it."""
    return next((path[:n] for n in range(1, len(path) + 1) if value_at(data, path[:n], GONE) is None), None)


def _empty_above(data: Any, path: KeyPath) -> list[Note]:
    """Notes a null or empty section above `path`, which the new version may no longer have."""
    return [Note("vacated", head) for head in ancestors(path) if value_at(data, head, GONE) in (None, {})][:1]


def _first_made(data: Any, path: KeyPath, kept: set[KeyPath]) -> KeyPath:
    absent = (head for head in ancestors(path) if value_at(data, head, BLANK) is BLANK)
    return next((head for head in absent if head not in kept), path)


def _converted_as_meant(
    convert: Callable[..., Sequence[Any]],
    values: list[Any],
    source: KeyPath,
    new: Sequence[str],
    warnings: list[Diagnostic],
) -> Sequence[Any]:
    """Converts the values, reading text as a number where the conversion needs one: `"4" * 2` is "44"."""
    numbers = [each if (number := number_in(each)) is None else number for each in values]
    outcomes: list[Any] = []
    for given in (values, numbers) if numbers != values else ():
        try:
            outcomes.append(_converted(convert, given, source, new))
        except SpecError:
            outcomes.append(None)
    of_text, of_numbers = outcomes or (None, None)
    if of_numbers is None or of_text in (of_numbers, values):
        return of_text or _converted(convert, values, source, new)
    is_number = of_text is None or any(
        isinstance(text, str) and text not in values and isinstance(number, int | float)
        for text, number in zip(of_text, of_numbers, strict=True)
    )
    message = f"this text spells a number, and is migrated as {'a number' if is_number else 'text'}"
    warnings.append(warning("wrong-type", message, source, hint="write a number without quotes"))
    return list(of_text if of_text and not is_number else of_numbers)


def _converted(
    convert: Callable[..., Sequence[Any]], values: list[Any], source: KeyPath, new: Sequence[str]
) -> Sequence[Any]:
    if values[0] is None or values[0] is BLANK:
        return [values[0]] * len(new)
    try:
        results = list(convert(*values))
        if len(results) != len(new):
            raise ValueError(f"expected {len(new)} parts, got {len(results)}")
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as fault:
        message = f"cannot convert {quoted(values[0])} for {' and '.join(new)}: {fault}"
        raise SpecError(error("cannot-migrate", message, source)) from fault
    return results


def _without(
    data: dict[str, Any], removed: list[tuple[KeyPath, KeyPath]]
) -> tuple[dict[str, Any], list[Note]]:
    """Removes the second path of each pair, and any mapping below the first that this leaves empty."""
    notes = []
    while removed:
        data = edited(data, {path: GONE for _, path in removed})
        parents = dict.fromkeys((entry, path[:-1]) for entry, path in removed if len(path) > len(entry) + 1)
        removed = [
            (entry, path)
            for entry, path in parents
            if isinstance(path[-1], str) and value_at(data, path) == {}
        ]
        notes += [Note("vacated", path) for _, path in removed]
    return data, notes
