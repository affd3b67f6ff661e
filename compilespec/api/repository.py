"""Checks many specs together. A fragment is checked through the specs that extend it."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.api.recognizing import Recognizer
from compilespec.api.walking import Listing, deleted_files, is_repository, listing_of, walk, working_tree
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.files import has_spec_suffix
from compilespec.core.keypath import parse_path
from compilespec.core.load.building import resolved
from compilespec.core.load.extending import is_file_name
from compilespec.core.load.layers import LoadOptions, read_settings
from compilespec.core.load.provenance import source_of
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import MANIFEST

Check = Callable[[str], tuple[Any, list[Diagnostic]]]
_real = os.path.realpath


class CheckedFile(NamedTuple):
    name: str
    diagnostics: list[Diagnostic]  # One that several specs share is equal in each.
    through: int = 0  # for a fragment, the number of specs that it was checked through


class Repository:
    def __init__(self, cls: type) -> None:
        self.skipped: dict[str, str] = {}  # why, by name
        self.is_searched = False  # some files were found, and not named
        self._cls, self._files = cls, Recognizer(cls)
        self._names: list[str] = []
        self._found: set[str] = set()  # Only these can be fragments.
        self._places: set[tuple[str, str]] = set()
        self._refusals: list[Diagnostic] = []
        self._reported: dict[object, Diagnostic] = {}

    def add(self, paths: Sequence[str]) -> None:
        """Adds files and folders. A file that is named is checked as a whole spec, whatever extends it."""
        self._places.update(map(_place, paths))
        for path in paths:
            if not is_repository(path):
                self._names.append(path)
                continue
            try:
                listing = walk(path)
            except SpecError as refusal:
                self._refusals += refusal.diagnostics
                continue
            self._refusals += listing.faults
            self.skipped |= listing.skipped
            if not self._add_found(listing) and not listing.faults:
                message = "this folder is not a build, and holds no spec"
                self._refusals.append(error("cannot-read", message, file=path))

    def add_changed(self, paths: Sequence[str], options: LoadOptions, model: str | None) -> None:
        """Adds the specs under the working folder that are, extend or name a changed or deleted file."""
        self.add(list(filter(is_repository, paths)))
        self.skipped |= {each: "deleted" for each in paths if not os.path.lexists(each)}
        # pre-commit passes no deleted file.
        if not (names := [each for each in (*paths, *deleted_files()) if not is_repository(each)]):
            return
        given, tree = listing_of(names), working_tree()
        changed = {_real(each) for each in (*given.files, *given.builds)}
        present = filter(os.path.lexists, given.files)
        texts = [each for each in present if has_spec_suffix(each) or self._files.is_spec(each)]
        others = changed - {_real(each) for each in texts if self._files.is_spec(each)}
        # A spec may name a folder: of batches, or a build, which may be gone as a whole.
        in_folders = (each for each in others if each.lower().endswith(".npz") or Path(each).name == MANIFEST)
        touched = others | {str(Path(each).parent) for each in in_folders}

        def is_affected(name: str) -> bool:
            if not changed.isdisjoint(self._files.bases(name)):
                return self._files.is_spec(name)
            if not others or not self._files.is_spec(name):
                return False
            return not touched.isdisjoint(
                map(_real, [*self._named_by(name, options), *filter(None, [model])])
            )

        affected = [*texts, *filter(is_affected, tree.files)]
        reals = set(map(_real, affected))
        extenders = [each for each in tree.files if not reals.isdisjoint(self._files.bases(each))]
        self._add_found(Listing([*affected, *filter(self._files.is_spec, extenders)], given.builds))

    def _named_by(self, name: str, options: LoadOptions) -> list[str]:
        section = section_of(self._cls)
        settings = read_settings(self._cls, name, defer_rules=True, **options)[0]
        data = None if settings is None else resolved(section, source_of(settings))
        return [value for _, _, value in section.form.places(data, "path") if is_file_name(value)]

    def _add_found(self, listing: Listing) -> bool:
        """Adds the specs in a listing, and says whether there were any."""
        self.is_searched = True
        specs = set(filter(self._files.is_spec, listing.files))
        if issubclass(self._cls, CompileSpec):
            specs.update(listing.builds)
        for name in sorted((*listing.files, *listing.builds), key=lambda each: Path(each).parts):
            if _place(name) in self._places:
                continue
            self._places.add(_place(name))
            if name in specs:
                self._names.append(name)
                self._found.add(name)
            else:
                self.skipped[name] = "a build" if name in listing.builds else "not a spec"
        return bool(specs)

    def verdicts(self, check: Check) -> Iterator[CheckedFile]:
        """Checks everything: first the folders that cannot be searched, then specs, then fragments."""
        extenders = self._fragments() if self.is_searched else {}
        for refusal in self._refusals:
            yield CheckedFile(refusal.file or "", [refusal])
        checked = {}
        for name in (each for each in self._names if each not in extenders):
            settings, found = checked[name] = check(name)
            yield CheckedFile(name, self._each_once(found))
        for name, specs in extenders.items():
            is_section = any(_real(name) in self._files.section_bases(each) for each in specs)
            settings, alone = (None, []) if is_section else check(name)
            # With a backend and a model, it can be launched by itself too.
            is_whole = isinstance(settings, CompileSpec) and settings.model is not None
            found = [each for spec in specs for each in checked[spec][1] if _is_in(each, name)]
            found += (
                each
                for each in alone
                if (is_whole and each.severity == "error")
                or _is_overridden(each, name, (checked[spec][0] for spec in specs))
            )
            yield CheckedFile(name, self._each_once(found), len(specs))

    def _fragments(self) -> dict[str, list[str]]:
        """Maps each fragment to the specs that extend it. Files that only extend each other are all specs."""
        bases = {name: self._files.bases(name) for name in self._names if name != "-"}
        above: dict[str, list[str]] = defaultdict(list)
        for name in bases:
            for base in bases[name]:
                above[base].append(name)
        self.skipped = {name: why for name, why in self.skipped.items() if _real(name) not in above}
        extended = {
            name for name in self._found if any(_real(each) not in bases[name] for each in above[_real(name)])
        }
        through = {
            name: [each for each in above[_real(name)] if each not in extended]
            for name in self._names
            if name in extended
        }
        return {name: specs for name, specs in through.items() if specs}

    def _each_once(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        return list(dict.fromkeys(map(self._as_first_reported, diagnostics)))

    def _as_first_reported(self, fault: Diagnostic) -> Diagnostic:
        """Gives one diagnostic for a base, though each spec has its own path to it, like `a/../base.yaml`."""
        if fault.file is None or fault.line is None:
            return fault
        message = "" if fault.path.startswith("extends") else fault.message  # It has that path too.
        key = dataclasses.replace(fault, file=_real(fault.file), message=message)
        if self.is_searched and _real(shorter := os.path.normpath(fault.file)) == key.file:
            fault = dataclasses.replace(fault, file=shorter)
        return self._reported.setdefault(key, fault)


def _place(name: str) -> tuple[str, str]:
    """A link to a spec is another spec, as its paths start from where the link is."""
    return _real(Path(name).parent), Path(name).name


def _is_in(fault: Diagnostic, name: str) -> bool:
    return fault.file is not None and fault.line is not None and _real(fault.file) == _real(name)


def _is_overridden(fault: Diagnostic, fragment: str, specs: Iterable[Any]) -> bool:
    """Whether it is about a value of the fragment that is in force in none of these, and so is unchecked."""

    def lacks_it(spec: Any) -> bool:
        layer = None if spec is None else source_of(spec).giver(parse_path(fault.path))
        return spec is not None and not (layer and layer.file and _real(layer.file.name) == _real(fragment))

    return fault.code != "missing-key" and _is_in(fault, fragment) and all(map(lacks_it, specs))
