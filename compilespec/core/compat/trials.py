"""Tries a class's migrations on files of the old schema.

Nothing says what a migration should give. But files that meant the same must still mean the same, files
that differed must still differ, and all must load.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from compilespec.core.compat.changes import Change, Found, Location, is_nullable
from compilespec.core.compat.examples import Examples
from compilespec.core.compat.values import takes
from compilespec.core.declare.dynamic import canonical, plain, same
from compilespec.core.declare.forms import Section
from compilespec.core.declare.schema_reading import Schema, alternatives, replacement, required_keys
from compilespec.core.declare.spellings import boolean_word
from compilespec.core.diagnostics import SpecError
from compilespec.core.effective import meaning_of
from compilespec.core.keypath import GONE, edited, entries, parse_path, value_at
from compilespec.core.load.building import build_from_data
from compilespec.core.load.migrating.document import Document
from compilespec.core.load.migrating.migration import migrated
from compilespec.core.save.saving import given_settings
from compilespec.core.text.writing import flow_yaml

_MOST_EXAMPLES = 60
_Equivalents = tuple[dict[str, Any], dict[str, Any]]  # two old files that meant the same


@dataclasses.dataclass
class _Loaded:
    settings: Any
    fault: str | None = None  # With neither, a validator that no schema shows has refused the sample.
    has_warning: bool = False

    @functools.cached_property
    def meaning(self) -> str | None:
        """The values in force, as text. It is slow to compute, and most trials need only `fault`."""
        return None if self.settings is None else meaning_of(self.settings)

    def differs_from(self, other: "_Loaded") -> bool:
        if self.settings is None or other.settings is None:
            return False
        saved = {canonical(given_settings(each)) for each in (self.settings, other.settings)}
        return len(saved) > 1 and self.meaning != other.meaning


class _Failure(NamedTuple):
    example: dict[str, Any]
    reason: str


class Trials:
    """Decides whether the migrations cover each breaking change, by loading example files."""

    def __init__(self, section: Section, old_root: Schema, new_root: Schema) -> None:
        self._section, self._old_root, self._new_root = section, old_root, new_root
        self._examples = Examples(old_root)

    def with_coverage(self, found: list[Found]) -> Iterator[Change]:
        changes = [
            self._with_coverage(each, place) if each.breaking and place.route else each
            for each, place in found
        ]
        yield from changes
        if any(change.kind == "new-version" for change in changes):
            yield from self._side_effects([each for each in changes if each.breaking and not each.covered])

    def _side_effects(self, uncovered: list[Change]) -> Iterator[Change]:
        """Finds breaks that the schemas do not show: harm done by a migration, or a change in a moved key."""
        told = [each.path for each in uncovered]
        reasons = {each.message.rpartition("; ")[2] for each in uncovered}
        for place in self._examples.places(Location("", (), self._old_root, {}, True)):
            if any(place.path.startswith(path) or path.startswith(place.path) for path in told):
                continue
            values = itertools.islice(self._examples.of(place.old, depth=2), _MOST_EXAMPLES)
            files = (self._examples.file_with(place, value) for value in values)
            faults = (_Failure(file, fault) for file in files if (fault := self._load(file).fault))
            twins = itertools.chain(self._default_spellings(place), self._converted_spellings(place))
            touched = (pair for pair in twins if any(map(self._is_rewritten, pair)))
            failure = next(itertools.chain(faults, self._diverging(touched)), None)
            if failure is not None and failure.reason not in reasons:
                told.append(place.path)
                reasons.add(failure.reason)
                yield Change(
                    path=place.path,
                    kind="changed-meaning",
                    breaking=True,
                    message=failure.reason,
                    example=failure.example,
                )

    def _with_coverage(self, change: Change, place: Location) -> Change:
        values = list(itertools.islice(self._examples.of(place.old), _MOST_EXAMPLES))
        is_narrowed = change.kind.startswith("narrowed")
        if is_narrowed:  # Those that show the break come first.
            values.sort(key=lambda value: self._fits(place.new, value))
        files = [self._examples.file_with(place, value) for value in values]
        holder, step = place.route[-1]
        is_optional = "default" in place.old and step != holder.get("x-tag")
        if not values or is_optional or change.kind == "new-required-key":
            first = change.kind in ("changed-default", "new-required-key")
            files.insert(0 if first else len(files), self._examples.file_with(place, GONE))
        failure = next(self._failures(change, place, files), None)
        if failure is None and is_narrowed and all(self._fits(place.new, value) for value in values):
            failure = _Failure(
                files[0], "no file could be made that shows it: add `examples` to the old schema"
            )
        if failure is None:
            return dataclasses.replace(change, covered=place.is_migrated, example=files[0])
        message = f"{change.message}; {failure.reason}" if place.is_migrated else change.message
        return dataclasses.replace(change, message=message, example=failure.example)

    def _failures(self, change: Change, place: Location, files: list[dict[str, Any]]) -> Iterator[_Failure]:
        outcomes = [self._load(file) for file in files]
        yield from (
            _Failure(file, each.fault) for file, each in zip(files, outcomes, strict=True) if each.fault
        )
        loaded = [(canonical(file), each) for file, each in zip(files, outcomes, strict=True) if each.meaning]
        if not loaded:
            yield _Failure(files[0], "no file could be made that loads: add `examples` to the old schema")
        pairs = [*self._default_spellings(place), *self._other_spellings(place)]
        yield from self._diverging(pairs)
        is_ignored = len({each.meaning for _, each in loaded}) == 1 and not any(
            e.has_warning for _, e in loaded
        )
        if change.kind in ("removed-key", "renamed-key") and is_ignored and len(dict(loaded)) > 2:
            yield _Failure(files[-1], "its value is lost without a warning: move or drop it")
        if change.kind == "changed-meaning" and not any(
            map(self._is_rewritten, files + [a for a, _ in pairs])
        ):
            yield _Failure(files[0], "no migration touches it")

    def _default_spellings(self, place: Location) -> Iterator[_Equivalents]:
        """Pairs a file that gives the default with one that leaves it out, and with one that resets it."""
        if "default" not in place.old or place.old.get("writeOnly") or self._has_other_default(place):
            return
        default, choices = place.old["default"], alternatives(place.old, self._old_root)
        if not isinstance(default, dict | list) and not any(takes(each, default) for each in choices):
            return  # An adopted class does not check its defaults, as with `size: int = None`.
        explicit = self._examples.file_with(place, default)
        yield self._examples.file_with(place, GONE), explicit
        if not is_nullable(place.old, self._old_root) and place.route[-1][1] != place.route[-1][0].get(
            "x-tag"
        ):
            yield self._examples.file_with(place, None), explicit

    def _has_other_default(self, place: Location) -> bool:
        """Whether the section's tag, or its default object, supplies this setting's default."""
        holder, step = place.route[-1]
        return step == holder.get("x-tag") or (
            isinstance(holder.get("default"), dict) and step in holder["default"]
        )

    def _other_spellings(self, place: Location) -> Iterator[_Equivalents]:
        takes_text = _takes_text(alternatives(place.new, self._new_root))
        yield from (self._files_with(place, pair) for pair in self._synonyms(place, any_case=takes_text))
        yield from self._converted_spellings(place)
        if target := replacement(place.old):
            holder = place._replace(route=place.route[:-1])
            least = self._examples.file_with(Location("", place.route[-1:], {}, {}, False), GONE)
            for value in itertools.islice(self._examples.of(place.old), 3):
                spelt_out = edited(least, {parse_path(target): value})
                yield self._examples.file_with(place, value), self._examples.file_with(holder, spelt_out)

    def _converted_spellings(self, place: Location) -> Iterator[_Equivalents]:
        """Pairs the spellings of a value that a migration's `convert` changes, as it may know only one."""
        for pair in self._synonyms(place, any_case=True):
            twins = self._files_with(place, pair)
            one, other = (getattr(self._migrated(file), "data", None) for file in twins)
            if not _differ_only_by(one, other, pair):
                yield twins

    def _synonyms(self, place: Location, any_case: bool) -> Iterator[tuple[Any, Any]]:
        choices = alternatives(place.old, self._old_root)
        listed = [value for each in choices for value in each.get("enum", ())]
        for each in choices:
            yield from ((value, name) for name, value in each.get("x-members", {}).items() if name in listed)
            if (reads := each.get("x-reads", "")).startswith("short for "):
                yield "a", {reads.removeprefix("short for "): "a"}
        if _takes_text(choices):
            return
        if any(each["type"] == "boolean" for each in choices):
            yield from ((word, boolean_word(word)) for word in ("on", "no"))
        texts = (value for value in listed if any_case and isinstance(value, str))
        yield from ((text.swapcase(), text) for text in texts if text.swapcase() not in listed)

    def _files_with(self, place: Location, values: tuple[Any, Any]) -> _Equivalents:
        return self._examples.file_with(place, values[0]), self._examples.file_with(place, values[1])

    def _diverging(self, pairs: Iterable[_Equivalents]) -> Iterator[_Failure]:
        for one, other in pairs:
            first, second = self._load(one), self._load(other)
            if second.settings is not None and first.fault:
                yield _Failure(one, first.fault)
            elif first.settings is not None and second.fault:
                yield _Failure(other, second.fault)
            elif first.differs_from(second):
                yield _Failure(
                    one, f"{flow_yaml(one)} meant the same as {flow_yaml(other)}, and no longer does"
                )

    def _load(self, file: dict[str, Any]) -> _Loaded:
        try:
            settings, found = build_from_data(self._section, file)
        except SpecError as refused:
            settings, found = None, refused.diagnostics
        if settings is not None:
            return _Loaded(settings, has_warning=bool(found))
        first = next(each for each in found if each.severity == "error")
        if first.code != "cannot-migrate" and self._is_valid_by_schema(file):
            return _Loaded(None)
        if first.path.rpartition(".")[2] in self._examples.lacking:
            return _Loaded(
                None, f"no value could be made for {first.path}: add `examples` to it in the old schema"
            )
        return _Loaded(None, f"{first.path or 'the file'}: {first.message}")

    def _migrated(self, file: dict[str, Any]) -> Document | None:
        try:
            return migrated(self._section, file)
        except SpecError:
            return None

    def _is_valid_by_schema(self, file: dict[str, Any]) -> bool:
        try:
            return self._fits(self._new_root, plain(migrated(self._section, file).data))
        except SpecError:
            return False

    def _is_rewritten(self, file: dict[str, Any]) -> bool:
        if (document := self._migrated(file)) is None:
            return False
        unversioned = {"bc_version": 0}
        return bool(document._history) or not same(unversioned | document.data, file | unversioned)

    def _fits(self, schema: Any, value: Any) -> bool:
        """Validates a value against the schema, including the bounds that JSON Schema cannot express."""
        from jsonschema import Draft202012Validator

        choices = alternatives(schema, self._new_root)
        if not isinstance(value, dict | list):
            return any(takes(each, value) for each in choices)
        validator = Draft202012Validator(self._new_root)
        return any(
            validator.evolve(schema=each).is_valid(value)
            and required_keys(each) <= set(value if isinstance(value, dict) else ())
            and all(entry is None or self._fits(_inner(each, step), entry) for step, entry in entries(value))
            for each in choices
            if each["type"] in ("object", "array")
        ) or any(each["type"] == "value" for each in choices)


def _takes_text(choices: list[Schema]) -> bool:
    return any(each["type"] in ("string", "value") for each in choices)


def _differ_only_by(one: Any, other: Any, pair: tuple[Any, Any]) -> bool:
    if same(one, other) or same([one, other], list(pair)):
        return True
    first, second = dict(entries(one)), dict(entries(other))
    return (
        bool(first)
        and first.keys() == second.keys()
        and all(_differ_only_by(first[step], second[step], pair) for step in first)
    )


def _inner(holder: Schema, step: str | int) -> Any:
    if isinstance(step, int):
        return value_at(holder, ("prefixItems", step), holder.get("items", True))
    return value_at(holder, ("properties", step), holder.get("additionalProperties") or True)
