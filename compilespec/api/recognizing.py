"""Tells a spec from the other YAML and JSON files around it, and finds the files that it extends."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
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
from compilespec.core.text.parsed import BLANK
from compilespec.core.text.text_file import TextFile, is_json_name
from compilespec.spec.backend_names import BUILT_IN_BACKENDS, GLOW_BACKENDS
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_model_name
from compilespec.spec.plug_ins import plug_ins

_SPEC_NAME = re.compile(r"(^|[/\\._-])(compile)?spec\.(ya?ml|json)$", re.IGNORECASE)
_OF_ANY_CLASS = ("bc_version", "extends")
_MOST_KEYS = 200  # A file with more is data, such as a vocabulary, whichever words it has.
_FORGIVEN = 1  # With a clear sign, the other keys may outnumber the settings by this many.
_MOST_SCANNED = 2**16  # characters, of a file that does not parse


class _Outline(NamedTuple):
    is_like_a_spec: bool
    bases: Sequence[tuple[str, Form]] = ()  # each with the section that it is for
    is_parsed: bool = False


class Recognizer:
    """Says which files are specs, and what each extends. Each file is read once."""

    def __init__(self, cls: type) -> None:
        self._section = section_of(cls)
        self._root = self._section.form
        self._is_compile_spec = issubclass(cls, CompileSpec)
        self._outline = functools.cache(self._read_outline)
        self._setting_for = functools.cache(self._find_setting)
        self._bases = functools.cache(self._find_bases)

    def is_spec(self, name: str) -> bool:
        if not has_spec_suffix(name) and not self._outline(name, self._root).is_parsed:
            return False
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
            if (code := refusal.diagnostics[0].code) != "syntax":
                return _Outline(code != "over-limit")
            with Path(name).open("rb") as stream:  # It is not UTF-8, but its keys may be.
                file = TextFile(name, stream.read(_MOST_SCANNED).decode(errors="replace"))
        try:
            data, is_parsed = file.parse(any_keys=self._root.holds("keyed"))[0], True
        except SpecError:
            if (keys := _readable_keys(file)) is None:
                return _Outline(False)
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
        return _Outline(form is self._root and self._is_like_a_spec(name, data, is_parsed), bases, is_parsed)

    def _is_like_a_spec(self, name: str, data: dict[str, Any], is_parsed: bool) -> bool:
        """Weighs the keys that are settings against the rest. A clear sign makes up for a few of those."""
        if len(data) > _MOST_KEYS:
            return False
        try:
            current = migrated(self._section, data).data
        except SpecError as refusal:
            if refusal.diagnostics[0].code != "unsupported-version":
                return True
            current = data
        has_sign = self._is_compile_spec and bool(_SPEC_NAME.search(name))
        settings = others = 0
        for key in (key for key in data if key not in _OF_ANY_CLASS):
            own_key = self._setting_for(str(key))
            if {key, str(key).replace("-", "_")}.isdisjoint(current):  # A migration took it.
                settings += 1
            elif own_key is None:
                others += 1
            elif (field := self._section.fields.get(own_key)) and field.is_required:
                if "bc_version" in data:
                    return True
                if self._fits(own_key, data[key], is_parsed):  # If not, it may be a plug-in's name.
                    settings, has_sign = settings + 1, True
            elif self._fits(own_key, data[key], is_parsed):
                settings += 1
            else:
                others += 1
        is_bare = data.keys() == {"bc_version"}
        return is_bare or settings > others or (has_sign and others <= settings + _FORGIVEN)

    def _fits(self, key: str, value: Any, is_parsed: bool) -> bool:
        """Whether the value is roughly of the setting's kind. Many tools have a `backend` and a `model`."""
        if self._is_compile_spec and key in ("backend", "model"):
            text = value if is_parsed else next(iter(value), None)
            return isinstance(text, str) and (_is_backend if key == "backend" else _is_model)(text)
        field = self._section.fields.get(key)
        if field is None or value is None or value is BLANK or not is_parsed:
            return True
        kind = field.form.of(value).kind
        containers = {"section": dict, "map": dict, "list": list}
        return kind == "free" or (
            isinstance(value, containers[kind]) if kind in containers else not isinstance(value, dict)
        )

    def _find_setting(self, key: str) -> str | None:
        """The setting that a key names, or nearly does."""
        names = {**dict.fromkeys((*self._section.known_as, *_OF_ANY_CLASS), ""), **self._section.spellings}
        # The first letter keeps `services` apart from `devices`.
        near = (each for each in names if key[:1].lower() == each[0].lower() and is_near_miss(key, each))
        return names.get(key if key in names else next(near, key))


def _is_backend(name: str) -> bool:
    """Glow's CPU and OpenCL count only as Glow spells them, as other tools have those in lower case."""
    return (
        name in GLOW_BACKENDS
        or any(is_near_miss(name, each) for each in BUILT_IN_BACKENDS)
        or name in plug_ins()
    )


def _is_model(path: str) -> bool:
    return is_model_name(path) or path.startswith(".")  # A build has no suffix.


def _is_package(base: str, extender: str) -> bool:
    """tsconfig.json, .yamllint.yaml and their like extend packages and presets."""
    is_named_as_a_file = has_spec_suffix(base) and not (is_json_name(base) and is_json_name(extender))
    return not is_named_as_a_file and not os.path.exists(base)  # noqa: PTH110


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
