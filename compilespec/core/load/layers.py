"""Reading the layers of a settings object: files, environment variables and overrides."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compilespec.core import limits
from compilespec.core.declare.fields import Section
from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors, quoted
from compilespec.core.files import StrPath
from compilespec.core.keypath import KeyPath
from compilespec.core.load.building import Rules, S, build, run_rules, upgraded_layer
from compilespec.core.load.merging import Merger
from compilespec.core.load.origins import Layer
from compilespec.core.text.parsed import BLANK
from compilespec.core.text.text_file import TextFile


def read_settings(
    cls: type[S],
    file: StrPath | TextFile | None,
    *,
    overrides: Iterable[str] = (),
    env_prefix: str | None = None,
    rules: Rules[S] = run_rules,
    defer_rules: bool = False,
) -> tuple[S | None, list[Diagnostic]]:
    """The settings, if they can be built at all, and every diagnostic. Bad input raises nothing."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    files = _Files(cls)
    try:
        if file is not None:
            file = file if isinstance(file, TextFile) else TextFile.read(file)
        if cls.bc_version == 0:
            return _read_foreign(cls, file, is_layered=bool(overrides or env_prefix))
        if file is not None:
            files.add(file, chain=())
    except SpecError as refused:
        return None, files.diagnostics + refused.diagnostics

    merger, found = files.merger, files.diagnostics
    if overrides or env_prefix is not None:
        from compilespec.core.load.overrides import apply_environment, apply_flag

        if env_prefix is not None:
            found += apply_environment(merger, cls, env_prefix, os.environ)
        for text in overrides:
            found += apply_flag(merger, cls, text)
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


class _Files:
    """A file and those that it extends, merged lowest first."""

    def __init__(self, cls: type[Section]) -> None:
        self.merger = Merger(cls)
        self.diagnostics: list[Diagnostic] = []
        self._cls = cls
        self._seen: set[str] = set()

    def add(self, file: TextFile, chain: tuple[str, ...]) -> None:
        data, duplicates = file.parse()
        self.diagnostics += duplicates
        bases = data.pop("extends", None)
        layer, warnings = upgraded_layer(self._cls, data, file)
        self.diagnostics += warnings
        faults: list[Diagnostic] = []
        for path, base in _entries(bases):
            try:
                self._add_base(layer, path, base, (*chain, file.name))
            except SpecError as refused:
                faults += [each if each.file else layer.place(each, path) for each in refused.diagnostics]
                if faults[-1].code == "over-limit" or len(faults) > limits.MAX_FILES:
                    break
        if faults:
            raise SpecError(faults)
        self.merger.add(layer)

    def _add_base(self, layer: Layer, path: KeyPath, base: Any, chain: tuple[str, ...]) -> None:
        if not isinstance(base, str) or "\0" in base:
            raise SpecError(error("wrong-type", f"expected a file name, got {quoted(base)}", path))
        # A file written on Windows must still find its base elsewhere.
        target = Path(chain[-1]).parent / base.replace("\\", "/")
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
            file = TextFile.read(target)
        except SpecError as refused:
            if refused.diagnostics[0].code != "cannot-read":
                raise
            raise SpecError(
                error("cannot-read", f"{target}: {refused.diagnostics[0].message}", path)
            ) from None
        self.add(file, chain)


def _entries(bases: Any) -> list[tuple[KeyPath, Any]]:
    if bases is None or bases is BLANK:
        return []
    if isinstance(bases, list):
        return [(("extends", index), base) for index, base in enumerate(bases)]
    return [(("extends",), bases)]
