"""Tells a spec from the other YAML and JSON files around it, and finds the files that it extends."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import yaml

from compilespec.core import limits
from compilespec.core.declare.forms import Form
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import SpecError
from compilespec.core.files import has_spec_suffix
from compilespec.core.load.extending import base_entries, base_path, is_file_name, section_bases
from compilespec.core.load.migrating.migration import migrated
from compilespec.core.suggest import is_near_miss
from compilespec.core.text.text_file import TextFile, is_json_name
from compilespec.spec.compile_spec import CompileSpec

_SPEC_NAME = re.compile(r"(^|[/\\._-])(compile)?spec\.(ya?ml|json)$", re.IGNORECASE)
_OF_ANY_CLASS = ("bc_version", "extends")
_MOST_KEYS = 200  # A file with more is data, such as a vocabulary, whichever words it has.
_MOST_SCANNED = 2**16  # characters, of a file that does not parse


class _Outline(NamedTuple):
    is_like_a_spec: bool
    bases: Sequence[tuple[str, Form]] = ()  # each with the section that it is for
    is_parsed: bool = False


class Recognizer:
    """Each file is read once. In doubt it is a spec, so that its faults are reported."""

    def __init__(self, cls: type) -> None:
        self._section = section_of(cls)
        self._root = self._section.form
        self._outline = functools.cache(self._read_outline)
        self._is_setting = functools.cache(self._names_setting)
        self._bases = functools.cache(self._find_bases)

    def is_spec(self, name: str) -> bool:
        if not has_spec_suffix(name) and not self._outline(name, self._root).is_parsed:
            return False
        if issubclass(self._section.cls, CompileSpec) and _SPEC_NAME.search(name):
            return True
        # tsconfig.json, and its like, extend packages.
        whole = (each for each, form in self._bases(name).values() if form is self._root)
        bases = (each for each in whole if not _is_package(each, name))
        return any(self._outline(each, self._root).is_like_a_spec for each in (name, *bases))

    def bases(self, name: str) -> Collection[str]:
        """The real path of each file that it extends, at any remove."""
        return self._bases(name).keys()

    def section_bases(self, name: str) -> set[str]:
        """Those of them that are a section's, and so no specs of this class."""
        return {real for real, (_, form) in self._bases(name).items() if form is not self._root}

    def _find_bases(self, name: str) -> dict[str, tuple[str, Form]]:
        found: dict[str, tuple[str, Form]] = {}
        pending = [(name, self._root)]
        while pending and len(found) <= limits.MAX_FILES:
            for base in self._outline(*pending.pop()).bases:
                if (real := os.path.realpath(base[0])) not in found:
                    found[real] = base
                    pending.append(base)
        return found

    def _read_outline(self, name: str, form: Form) -> _Outline:
        if not os.path.isfile(name):  # noqa: PTH113 (Path's version raises)
            return _Outline(True)
        try:
            file = TextFile.read(name)
        except SpecError as refusal:
            return _Outline(refusal.diagnostics[0].code != "over-limit")
        try:
            data, is_parsed = file.parse(any_keys=self._root.holds("keyed"))[0], True
        except SpecError:
            if not (keys := _readable_keys(file)):
                return _Outline(keys is not None)
            data, is_parsed = keys, False
        current = data
        if file.text.count("extends") > ("extends" in data) and form.section:
            with contextlib.suppress(SpecError):  # An older version may have the section elsewhere.
                current = migrated(form.section, data).data
        bases = [
            (str(base_path(name, each)), section)
            for _, section, named in (section_bases(form, current) if "extends" in file.text else ())
            for _, each in base_entries(named)
            if is_file_name(each)
        ]
        return _Outline(form is self._root and self._is_like_a_spec(data), bases, is_parsed)

    def _is_like_a_spec(self, data: dict[str, Any]) -> bool:
        section, keys = self._section, [key for key in data if key not in _OF_ANY_CLASS]
        if len(keys) > _MOST_KEYS:
            return False
        if not keys:
            return bool(data) and not (isinstance(data.get("extends"), str | list) and data["extends"])
        for key, field in section.fields.items():
            is_misfit = isinstance(data.get(key), dict) and field.form.kind in ("text", "scalar")
            if field.is_required and key in data and not is_misfit:
                return True
        try:
            left = migrated(section, data).data  # What a migration takes was a setting once.
        except SpecError as refusal:
            if refusal.diagnostics[0].code != "unsupported-version":
                return True
            left = data
        return 2 * sum(
            self._is_setting(str(key)) or {key, str(key).replace("-", "_")}.isdisjoint(left) for key in keys
        ) > len(keys)

    def _names_setting(self, key: str) -> bool:
        names = (*self._section.spellings, *self._section.known_as, *_OF_ANY_CLASS)
        # The first letter keeps `services` apart from `devices`.
        return any(key[:1].lower() == each[0].lower() and is_near_miss(key, each) for each in names)


def _is_package(base: str, extender: str) -> bool:
    return is_json_name(extender) and not os.path.exists(base)  # noqa: PTH110


def _readable_keys(file: TextFile) -> dict[str, Any] | None:
    """Scans a broken file line by line, for its keys and the texts under each. A list has none."""
    keys: dict[str, list[str]] = {}
    values, before = list[str](), None
    for line in file.text[:_MOST_SCANNED].splitlines():
        with contextlib.suppress(yaml.YAMLError):
            for token in yaml.scan(line.strip()):
                if isinstance(token, yaml.BlockEntryToken | yaml.FlowSequenceStartToken) and not keys:
                    return None
                if isinstance(token, yaml.ScalarToken) and not isinstance(before, yaml.KeyToken):
                    values.append(token.value)
                elif isinstance(token, yaml.ScalarToken) and (file.is_json or not line.startswith(" ")):
                    values = keys.setdefault(token.value, [])
                before = token
    return keys
