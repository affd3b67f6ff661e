"""Reading the layers of a settings object: files, environment variables and overrides."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from compilespec.core import limits
from compilespec.core.declare.forms import Section
from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors, quoted, warning
from compilespec.core.files import StrPath
from compilespec.core.keypath import KeyPath
from compilespec.core.load.building import Rules, S, build, migrated_layer, run_rules
from compilespec.core.load.merging import Merger
from compilespec.core.load.origins import Layer
from compilespec.core.text.parsed import BLANK
from compilespec.core.text.text_file import TextFile

Overrides = Iterable[str] | Mapping[str, Any]


def read_settings(
    cls: type[S],
    file: StrPath | TextFile | None,
    *,
    overrides: Overrides = (),
    env_prefix: str | None = None,
    rules: Rules[S] = run_rules,
    defer_rules: bool = False,
) -> tuple[S | None, list[Diagnostic]]:
    """The settings, if they can be built at all, and every diagnostic. Bad input raises nothing."""
    if not isinstance(overrides, Mapping):
        overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    files = Files(cls)
    try:
        if file is not None:
            file = file if isinstance(file, TextFile) else files.read(file)
        if cls.bc_version == 0:
            return _read_foreign(cls, file, is_layered=bool(overrides or env_prefix))
        if file is not None:
            files.add(file)
    except SpecError as refused:
        return None, files.diagnostics + refused.diagnostics

    merger, found = files.merger, files.diagnostics
    if overrides or env_prefix is not None:
        from compilespec.core.load.overrides import apply_environment, apply_overrides

        if env_prefix is not None:
            found += apply_environment(merger, cls, env_prefix, os.environ)
        found += apply_overrides(merger, cls, overrides)
    settings, faults = build(cls, merger.source(found), rules, defer_rules and not has_errors(found))
    if has_errors(found):
        return None, found + [fault for fault in faults if fault.severity == "error"]
    return settings, found + faults


def _read_foreign(cls: type[S], file: TextFile | None, is_layered: bool) -> tuple[S | None, list[Diagnostic]]:
    if file is None or is_layered:
        raise TypeError(f"{cls.__name__} is read from one file, with no overrides or variables")
    data, duplicates = file.parse()
    settings, found = cls._decode(data)
    return None if duplicates else settings, duplicates + Layer(file.name, file=file).place_all(found)


class Files:
    """A file and those that it extends, merged lowest first."""

    def __init__(self, cls: type[Section], in_place_of: Mapping[str, TextFile] | None = None) -> None:
        """`in_place_of` has texts to use for some real paths, instead of what the disk has."""
        self.merger = Merger(cls)
        self.diagnostics: list[Diagnostic] = []
        self._cls = cls
        self._in_place_of = in_place_of or {}
        self._seen: set[str] = set()

    def read(self, path: StrPath) -> TextFile:
        if self._in_place_of and (given := self._in_place_of.get(os.path.realpath(path))):
            return TextFile(os.fspath(path), given.text, given.encoding)
        return TextFile.read(path, self._public_words())

    def add(self, file: TextFile, chain: tuple[str, ...] = ()) -> Layer:
        file.public_words = self._public_words()
        data, duplicates = file.parse(any_keys=self._cls._form.holds("keyed"))
        self.diagnostics += duplicates
        bases = data.pop("extends", None)
        layer, warnings = migrated_layer(self._cls, data, file)
        self.diagnostics += warnings
        faults: list[Diagnostic] = []
        for path, base in base_entries(bases):
            try:
                self._add_base(layer, path, base, (*chain, file.name))
            except SpecError as refused:
                faults += [each if each.file else layer.place(each, path) for each in refused.diagnostics]
                if faults[-1].code == "over-limit" or len(faults) > limits.MAX_FILES:
                    break
        if faults:
            raise SpecError(faults)
        if bases and layer.document._history and layer.bc_version == 1 and "bc_version" not in data:
            self.diagnostics += self._assumed_version(layer)
        self.merger.add(layer)
        return layer

    def _assumed_version(self, layer: Layer) -> list[Diagnostic]:
        newest = max((each.bc_version or 0 for each in self.merger.source().layers), default=0)
        message = f"with no bc_version this file is of version 1, and has its defaults; a base is of {newest}"
        found = warning(
            "assumed-version",
            message,
            ("extends",),
            hint=f"write `bc_version: {newest}`, or 1 if you mean it",
        )
        return layer.place_all([found]) if newest > 1 else []

    def _public_words(self) -> set[str] | None:
        if not self._cls._form.holds("secret"):
            return None
        from compilespec.core.load.secrecy import public_words

        return public_words(self._cls)

    def _add_base(self, layer: Layer, path: KeyPath, base: Any, chain: tuple[str, ...]) -> None:
        if not is_file_name(base):
            raise SpecError(error("wrong-type", f"expected a file name, got {quoted(base)}", path))
        target = base_path(chain[-1], base)
        real = os.path.realpath(target)
        if real in map(os.path.realpath, chain):
            cycle = " -> ".join((*chain, str(target)))
            raise SpecError(error("extends-cycle", f"files extend each other: {cycle}", path))
        if real in self._seen:  # Applied again, a shared base would undo the files that came between.
            return
        self._seen.add(real)
        if len(self._seen) >= limits.MAX_FILES:
            raise SpecError(
                error("over-limit", f"more than {limits.MAX_FILES} files extend each other", path)
            )
        try:
            file = self.read(target)
        except SpecError as refused:
            if refused.diagnostics[0].code != "cannot-read":
                raise
            raise SpecError(
                error("cannot-read", f"{target}: {refused.diagnostics[0].message}", path)
            ) from None
        self.add(file, chain)


def is_file_name(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def base_path(extender: str, base: str) -> Path:
    # A file written on Windows must still find its base elsewhere.
    return Path(extender).parent / base.replace("\\", "/")


def base_entries(bases: Any) -> list[tuple[KeyPath, Any]]:
    if bases is None or bases is BLANK:
        return []
    if isinstance(bases, list):
        return [(("extends", index), base) for index, base in enumerate(bases)]
    return [(("extends",), bases)]
