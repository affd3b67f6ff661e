"""`track`, and the report that it makes of a program's reads."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from compilespec.core.declare.classes import untracked
from compilespec.core.declare.dynamic import (
    canonical,
    differences,
    masked,
    parts_of,
    same,
    secrets_in,
    unmasked,
)
from compilespec.core.declare.forms import FREE
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.effective import leaves
from compilespec.core.keypath import (
    GONE,
    KeyPath,
    ancestors,
    edited,
    entries,
    format_path,
    is_within,
    overlaps,
    parse_path,
    value_at,
)
from compilespec.core.load.defaults import state_from
from compilespec.core.load.provenance import assigned, source_of
from compilespec.core.report import Outcome, Report, Request, make_report
from compilespec.core.save.saving import given_settings
from compilespec.core.suggest import did_you_mean
from compilespec.core.tracking.proxies import Recorder
from compilespec.core.tracking.reads import Usage

S = TypeVar("S")


def track(settings: S, *, strict: bool = False) -> "Tracker[S]":
    """Record which settings your program reads, and report those that the user set but it never read.

    Use it in a `with` block, and read from the result's `settings`. At the end, each unread setting is a
    warning, or under `strict` an error, with its file and line.
    """
    return Tracker(untracked(settings), strict)


class Tracker(Generic[S]):
    """Records the reads of a settings object. `track` returns one, and any thread may use it."""

    def __init__(self, settings: S, strict: bool) -> None:
        self._root, self._source = section_of(type(settings)).form, source_of(settings)
        self._strict, self._usage, self._confirmed = strict, Usage(), list[Outcome]()
        # The program may go on to change or remove values, so they are noted now.
        self._leaves = {
            path: leaf.unmasked
            for path, leaf in leaves(settings)
            if leaf.written_at == path and path[-1:] != ("bc_version",)
        }
        self._given, self._assigned = given_settings(settings), assigned(settings)
        self._tracked: S = Recorder(self._usage, form=self._root).wrap(settings)

    @property
    def settings(self) -> S:
        """A proxy for the settings, which records each value that is read from it."""
        return self._tracked

    def confirm(self, path: str | KeyPath, actual: Any, note: str = "") -> None:
        """Report the value really used for a setting: `confirmed` if it is as asked, else `substituted`.

        For a section or a map, `actual` is a mapping or an object with some or all of its keys.
        """
        path, actual = self._keys_of(parse_path(path)), untracked(actual)
        top = next((each for each in (*ancestors(path), path) if each in self._leaves), None)
        if top and (requested := value_at(self._leaves[top], path[len(top) :], GONE)) is not GONE:
            self._confirmed.append(_compared(path, requested, actual, note))
            Recorder(self._usage).fetch(*path)
        elif top or not any(is_within(each, path) for each in self._leaves):
            hint = did_you_mean(format_path(path), map(format_path, self._leaves))
            raise SpecError(error("unknown-key", "there is no such setting to confirm", path, hint=hint))
        elif parts := parts_of(actual, FREE):
            for step, (entry, _) in parts.items():
                self.confirm((*path, step), entry, note)
        else:
            message = "this has several settings: confirm each, or give a mapping of them"
            raise SpecError(error("wrong-type", message, path))

    def _keys_of(self, path: KeyPath) -> KeyPath:
        """Turns a path of attribute names into one of a file's keys, which may be aliases."""
        keys: KeyPath = ()
        for step in path:
            form = self._root.along(keys, self._given)[-1]
            fields = (item for each in (form.sections if form else ()) for item in each.fields.items())
            keys += (next((key for key, field in fields if field.attribute == step), step),)
        return keys

    @property
    def report(self) -> Report:
        """A row for each setting that was set or read so far."""
        return self._report()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        while self._usage.sources:  # Each may hold a runner.
            self._usage.outcomes += self._usage.sources.pop(0)()
        if kind is None:
            raise_or_warn(self._source.locate(self._report()[1]), self._strict)

    def _report(self) -> tuple[Report, list[Diagnostic]]:
        usage, by_path = self._usage, defaultdict[KeyPath, list[Outcome]](list)
        fetched = usage.fetched.copy()
        for outcome in (*usage.outcomes.copy(), *(each for one in usage.sources.copy() for each in one())):
            by_path[outcome.path].append(outcome)
        for outcome in self._confirmed.copy():  # The program knows better than a call that handed it over.
            known = (each for each in by_path[outcome.path] if each.evidence in ("measured", "read-back"))
            by_path[outcome.path] = [*known, outcome]
        for path, new in usage.overwritten.copy().items():
            for leaf in (each for each in self._leaves if is_within(each, path) and self._is_set(each)):
                actual = value_at(unmasked(new, "all", FREE), leaf[len(path) :])
                outcome = _compared(leaf, self._leaves[leaf], actual, "the program replaced it unread")
                by_path[leaf] += [outcome] if outcome.evidence == "read-back" else []
        return make_report(self._requests(fetched, by_path), lambda path: "nothing read it")

    def _requests(self, fetched: set[KeyPath], by_path: Mapping[KeyPath, list[Outcome]]) -> Iterator[Request]:
        inside = defaultdict[KeyPath, list[KeyPath]](list)
        for path in by_path:
            for above in ancestors(path):
                inside[above].append(path)
        for path, value in self._leaves.items():
            is_set = self._is_set(path)
            around = (each for above in ((), *ancestors(path)) for each in by_path.get(above, ()))
            found = [*(by_path.get(path) or (_of_part(each, path) for each in around))]
            is_whole = any(each.evidence for each in found)
            if not is_whole and (path in fetched or path in inside):
                found.append(Outcome(path, None, "handed-over", "read"))
            elif not is_whole and is_set and (user := self._derived_from(path, fetched)):
                found.append(Outcome(path, None, "handed-over", f"{format_path(user)} is derived from it"))
            if is_set or any(each.evidence for each in found):
                yield Request(path, masked(value), False, found)
            # Such as a selector that matched nothing, or one entry that was confirmed.
            for part in inside.get(path, ()):
                if (entry := value_at(value, part[len(path) :], GONE)) is not GONE and (
                    path not in fetched or part not in fetched or any(one.evidence for one in by_path[part])
                ):
                    yield Request(part, masked(entry), False, by_path[part])
            if path in fetched and not is_whole:
                unread = _unread(value, path, fetched)
                yield from (
                    Request(part, masked(entry), False, ()) for part, entry in unread if part not in by_path
                )

    def _is_set(self, path: KeyPath) -> bool:
        is_changed = value_at(self._given, path, GONE) is not GONE
        if not self._source.layers and not self._source.writers:
            return is_changed
        origin = self._source.origin(path)
        if origin is None:
            return overlaps(path, self._assigned)
        is_reset = value_at(self._source.data, self._source.prefix + path, GONE) is None
        return is_changed or not (is_reset or origin.bc_version == 0)  # Another tool's files have every key.

    def _derived_from(self, path: KeyPath, fetched: set[KeyPath]) -> KeyPath | None:
        """Finds a value that was read, and that the class would work out differently without this one."""
        if not self._root.holds("derives"):
            return None
        without = state_from(self._root, edited(self._given, {path: GONE}))
        changed = differences(state_from(self._root, self._given), without) if without else ()
        return next((each for each in changed if each != path and each in fetched), None)


def _of_part(outcome: Outcome, path: KeyPath) -> Outcome:
    return dataclasses.replace(outcome, path=path, actual=value_at(outcome.actual, path[len(outcome.path) :]))


def _unread(value: Any, path: KeyPath, fetched: set[KeyPath]) -> Iterator[tuple[KeyPath, Any]]:
    """Gives the parts of a value that the program has passed over."""
    parts = {(*path, step): entry for step, entry in entries(value) if step != "bc_version"}
    is_plain_list = isinstance(value, list) and not any(isinstance(each, dict) for each in value)
    if not is_plain_list or not fetched.isdisjoint(parts):
        for here, entry in parts.items():
            yield from _unread(entry, here, fetched) if here in fetched else [(here, entry)]


def _compared(path: KeyPath, requested: Any, actual: Any, note: str) -> Outcome:
    """Compares a value with the request. A library may return its own type, such as an enum or an array."""
    with contextlib.suppress(AttributeError, ValueError):
        actual = actual.tolist()
    spellings = [unmasked(each, "changed", FREE) for each in (actual, getattr(actual, "name", actual))]
    is_secret = bool(secrets_in(requested))
    if any(
        canonical(each) == canonical(requested) if is_secret else same(each, requested) for each in spellings
    ):
        return Outcome(path, masked(requested), "measured", note)
    return Outcome(path, "another value" if is_secret else masked(spellings[0]), "read-back", note)
