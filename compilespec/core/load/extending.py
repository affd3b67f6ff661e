"""A file and those that it extends, at its top or in a section."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from compilespec.core import limits
from compilespec.core.declare.forms import Form, Section
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, warning
from compilespec.core.files import StrPath, has_spec_suffix
from compilespec.core.keypath import GONE, KeyPath, ancestors, edited, entries, is_within, value_at
from compilespec.core.load.building import migrated_layer
from compilespec.core.load.merging import Merger
from compilespec.core.load.origins import Layer, Mount
from compilespec.core.text.parsed import BLANK
from compilespec.core.text.text_file import TextFile


class Files:
    """Reads and merges a file and its bases. A section's base is read as if written in that section."""

    def __init__(
        self, section: Section, in_place_of: Mapping[str, TextFile] | None = None, interpolate: bool = False
    ) -> None:
        """`in_place_of` has texts to use for some real paths, instead of what the disk has."""
        self.merger = Merger(section, interpolate)
        self.diagnostics: list[Diagnostic] = []
        self._section = section
        self._in_place_of = in_place_of or {}
        self._seen: set[tuple[str, KeyPath]] = set()

    def read(self, path: StrPath) -> TextFile:
        if self._in_place_of and (given := self._in_place_of.get(os.path.realpath(path))):
            return TextFile(os.fspath(path), given.text, given.encoding)
        return TextFile.read(path, self._public_words())

    def add(self, file: TextFile, mount: Mount | None = None, chain: tuple[str, ...] = ()) -> Layer:
        root, top = self._section.form, mount.path if mount else ()
        file.public_words = self._public_words()
        data, duplicates = file.parse(any_keys=root.holds("keyed"))
        self.diagnostics += duplicates
        form = (mount and root.along(top, _nested(None, top, data))[-1]) or root
        bases = {top: data.pop("extends")} if "extends" in data and not form.field("extends") else {}
        own = mount and _with_own_version(mount, data, root)
        whole = _nested(own.around, own.written, data) if own else data
        layer, warnings = migrated_layer(self._section, whole, file, own)
        self.diagnostics += warnings
        if file.text.count("extends") > len(bases):
            bases |= {path: each for path, _, each in section_bases(root, layer.document.data) if path != top}
        layer = _trimmed(dataclasses.replace(layer, bases=bases), form, data) if bases or mount else layer
        faults: list[Diagnostic] = []
        for path, named in bases.items():
            below = mount if path == top else _mount(root, layer, path, whole)
            written = (own.written if own else ()) if path == top or not below else below.written
            for steps, base in base_entries(named):
                try:
                    self._add_base((*path, *steps), base, below, (*chain, file.name))
                except SpecError as refused:
                    placed = (
                        each if each.file else layer.place(each, written + steps)
                        for each in refused.diagnostics
                    )
                    faults += placed
                    if faults[-1].code == "over-limit" or len(faults) > limits.MAX_FILES:
                        raise SpecError(faults) from None
            if named and not faults:
                self.diagnostics += self._assumed_version(layer, path, written, value_at(whole, written))
        if faults:
            raise SpecError(faults)
        self.merger.add(layer)
        return layer

    def _assumed_version(self, layer: Layer, path: KeyPath, written: KeyPath, data: Any) -> list[Diagnostic]:
        form = self._section.form.along(path, layer.document.data)[-1]
        section = form and form.section
        if not section or not section.bc_version or not layer.document._history:
            return []
        if "bc_version" in data or section.version_of(data) != 1 or (path and data.keys() <= {"extends"}):
            return []
        bases = (
            each for each in self.merger.source().layers if (each.mount.path if each.mount else ()) == path
        )
        newest = max((each.bc_version or 0 for each in bases), default=0)
        if newest <= 1:
            return []
        message = f"this has no bc_version, so it gets version 1's defaults, but its base is version {newest}"
        hint = f"write `bc_version: {newest}`, or 1 if you mean it"
        return layer.place_all([warning("assumed-version", message, (*written, "extends"), hint=hint)])

    def _public_words(self) -> set[str] | None:
        if not self._section.form.holds("secret"):
            return None
        from compilespec.core.load.secrecy import public_words

        return public_words(self._section)

    def _add_base(self, path: KeyPath, base: Any, mount: Mount | None, chain: tuple[str, ...]) -> None:
        if not base or not is_file_name(base):
            raise SpecError(error("wrong-type", f"expected a file name, got {quoted(base)}", path))
        target = base_path(chain[-1], base)
        real = os.path.realpath(target)
        if real in map(os.path.realpath, chain):
            cycle = " -> ".join((*chain, str(target)))
            raise SpecError(error("extends-cycle", f"files extend each other: {cycle}", path))
        use = real, mount.path if mount else ()
        if use in self._seen:  # Applied again, a shared base would undo the files that came between.
            return
        self._seen.add(use)
        if len(dict(self._seen)) >= limits.MAX_FILES:
            raise SpecError(
                error("over-limit", f"more than {limits.MAX_FILES} files extend each other", path)
            )
        if len(self._seen) > limits.MAX_BASES:
            raise SpecError(
                error("over-limit", f"files are extended more than {limits.MAX_BASES} times", path)
            )
        try:
            file = self.read(target)
        except SpecError as refused:
            if refused.diagnostics[0].code != "cannot-read":
                raise
            message = f"{target}: {refused.diagnostics[0].message}"
            raise SpecError(error("cannot-read", message, path, hint=_similar_file(target))) from None
        self.add(file, mount, chain)


def _similar_file(missing: Path) -> str | None:
    with contextlib.suppress(OSError):
        names = [each.name for each in missing.parent.iterdir() if has_spec_suffix(each.name)]
        same_stem = (name for name in names if Path(name).stem.lower() == missing.stem.lower())
        if missing.name not in names and (meant := next(same_stem, None)):
            return f"did you mean {meant!r}?"
    return None


def section_bases(form: Form, data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Form, Any]]:
    """Each section that has `extends`, outermost first: its path, its form and what it names."""
    member = form.of(data)
    if (
        member.kind == "section"
        and isinstance(data, dict)
        and "extends" in data
        and not member.field("extends")
    ):
        yield path, form if form.kind == "section" else member, data["extends"]
    for step, entry in entries(data):
        child = member.child(member.key_for(step)) if type(entry) in (dict, list) else None
        if child and child.has_sections:
            yield from section_bases(child, entry, (*path, step))


def _mount(root: Form, extender: Layer, path: KeyPath, around: Any) -> Mount:
    document = extender.document
    forms = root.along(path, document.data)
    depths = [n for n, form in enumerate(forms) if form and any(each.bc_version for each in form.sections)]
    holder = path[: depths[-1]] if depths and depths[-1] < len(path) else None
    written = document._origin((*path, "extends")) or (*path, "extends")
    versioned = None if holder is None else (holder, document._origin(holder) or ())
    supplied = {
        each: value_at(document.data, each) for each in document._noted("supplied") if is_within(each, path)
    }
    return Mount(path, written[:-1], around, versioned, supplied)


def _with_own_version(mount: Mount, data: dict[str, Any], root: Form) -> Mount:
    """Applies the `bc_version` that a section's base states. With none, it has its extender's version."""
    if mount.versioned is None or "bc_version" not in data:
        return mount
    (holder, written), version = mount.versioned, data.pop("bc_version")
    form = root.along(holder, None)[-1]
    is_current = form is not None and any(
        each.bc_version == each.version_of({"bc_version": version}) for each in form.sections
    )
    return mount._replace(
        written=written + mount.path[len(holder) :] if is_current else mount.written,
        around=edited(mount.around, {(*written, "bc_version"): version}),
    )


def as_written(layer: Layer) -> dict[str, Any]:
    """The data of the layer's file, in its section if it is mounted."""
    data, mount = layer.file.parse(any_keys=True)[0] if layer.file else {}, layer.mount
    return dict(_nested(mount.around, mount.written, data)) if mount else data


def _nested(around: Any, path: KeyPath, data: Any) -> Any:
    """Nests the data at `path`, keeping only the `bc_version` keys of the document around it."""
    if not path:
        return data
    step, inner = path[0], _nested(value_at(around, path[:1]), path[1:], data)
    if isinstance(step, int):
        return [*[BLANK] * step, inner]
    return {**{key: each for key, each in entries(around) if key == "bc_version"}, step: inner}


def _trimmed(layer: Layer, form: Form, written: dict[str, Any]) -> Layer:
    """Removes a layer's `extends` keys and, from a section's base, the old defaults that its extender has."""
    document, mount, version = layer.document, layer.mount, layer.bc_version
    gone = [
        (*path, "extends")
        for path in layer.bases
        if value_at(document.data, (*path, "extends"), GONE) is not GONE
    ]
    if mount is not None:
        for path in document._noted("supplied"):
            is_own_default = mount.supplied.get(path, GONE) != value_at(document.data, path)
            if is_within(path, mount.path) and is_own_default:
                continue
            made = (
                each
                for each in (*ancestors(path), path)
                if not is_within(mount.path, each) and document._written_at(each) is None
            )
            gone += [each for each in made if value_at(document.data, each, GONE) is not GONE][:1]
        if form.section and form.section.bc_version:
            version = form.section.version_of(written)
    data = edited(document.data, dict.fromkeys(gone, GONE))
    return dataclasses.replace(layer, document=dataclasses.replace(document, data=data), bc_version=version)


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
