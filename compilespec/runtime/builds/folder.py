"""Reads a build's folder, and verifies its files."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import weakref
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from compilespec import __version__
from compilespec.accuracy.arrays import read_arrays
from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.files import Stamp, StrPath, has_checksum, stamp, stamp_of
from compilespec.runtime.builds.manifest import (
    FORMAT,
    SPEC,
    STATE,
    VERSION,
    Manifest,
    manifest_digest,
    migrated,
)
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.cache.stamps import settled_stamps
from compilespec.runtime.plain_spec import plain_spec
from compilespec.runtime.records import MisfitError, read_record
from compilespec.runtime.tensors import as_type
from compilespec.spec.file_names import MANIFEST, PARTS

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

MAX_MANIFEST_BYTES = 64 * 2**20
_REBUILD = "copy it again, whole, or build it again"


class Folder:
    """Opening reads the manifest. Any other file is given out only once it has been verified."""

    def __init__(self, path: StrPath) -> None:
        self.name, self.root = os.fspath(path), Path(os.path.realpath(path))
        self._verified: dict[str, Stamp] = {}
        self._watched: dict[str, tuple[int, Stamp]] = {}
        self._held = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._held.close)
        self._stamp = stamp_of(self.root / MANIFEST)
        self.manifest = self._read_manifest()

    def file(self, name: str) -> Path:
        """Verifies a file and gives its path. It may be a link, as in a model hub's cache."""
        path = self.root / name
        if name not in self._verified:
            if name not in self.manifest.files:
                raise self.damaged(f"its manifest does not list {quoted(name)}")
            try:
                if not path.is_file():
                    raise self.damaged(f"{quoted(name)} is missing")
                found = stamp(path)
                if not has_checksum(path, self.manifest.files[name]):
                    raise self.damaged(f"{quoted(name)} is not as it was written")
            except OSError as fault:
                raise self._unreadable(name, fault) from fault
            self._verified[name] = found
        return path

    def spec(self) -> CompileSpec:
        """Gives the build's own. Only another release's is read from its YAML, which may need migrating."""
        stored = self.manifest.spec
        if stored is None or self.manifest.tools.get("compilespec") != __version__:
            return self.loaded_spec
        return plain_spec(stored, str(self.root), self._spec_name, self.file(SPEC).read_text("utf-8"))

    @property
    def _spec_name(self) -> str:
        return os.path.join(self.name, SPEC)  # noqa: PTH118 (as the user spelt it)

    @functools.cached_property
    def loaded_spec(self) -> CompileSpec:
        """The build's own spec, as it is read from its YAML."""
        from compilespec.core.load.layers import read_settings
        from compilespec.spec.compile_spec import CompileSpec

        self.file(SPEC)
        spec, faults = read_settings(CompileSpec, self._spec_name, defer_rules=True)
        if spec is None:
            raise SpecError(faults)
        return spec

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The first values of the weights that calls change."""
        types = {each.input: each.type.dtype for one in self.manifest.signatures for each in one.state}
        arrays = read_arrays(str(self.file(STATE))) if types else {}
        return {name: as_type(array, types[name]) for name, array in arrays.items()}

    def verify(self, cache: Cache | None = None) -> None:
        """Files that the `cache` has seen verified, and that nothing has touched since, are not read."""
        names = list(self.manifest.files)

        def read_all(receipt: Path) -> None:
            self.verify()
            self.require_unchanged()
            receipt.touch()

        stamps = cache and settled_stamps(self.root / name for name in names)
        if (
            cache
            and stamps
            and cache.shared_file(make_key(self.manifest.checksum, stamps), "verified", read_all)
        ):
            self._verified = dict(zip(names, stamps, strict=True))
        for name in names:
            self.file(name)

    def require_unchanged(self) -> None:
        """Raises if the build has been replaced, lest one's files be served under another's manifest."""
        try:
            is_same = stamp_of(self.root / MANIFEST) == self._stamp
            for name, known in list(self._verified.items()) if is_same else ():
                self._verified[name] = self._same_as(known, name, self.root / name)
        except OSError:
            is_same = False
        if not is_same:
            message = "this build was replaced or removed after the launch began"
            raise self.refusal("model-not-loadable", message, "launch again")

    def watch(self, names: Iterable[str]) -> None:
        """Notes files that a runtime maps. They are held open, as a new build may take their names."""
        for name in (each for each in names if each not in self._watched):
            descriptor = os.open(self.file(name), os.O_RDONLY)
            self._held.callback(os.close, descriptor)
            self._watched[name] = descriptor, self._verified[name]

    def require_not_overwritten(self) -> None:
        try:
            for name, (descriptor, known) in self._watched.copy().items():
                self._watched[name] = descriptor, self._same_as(known, name, descriptor)
        except OSError:
            message = f"{name} was overwritten while this build was being served"
            hint = "launch again; to replace a live build, rename a new folder into its place"
            raise self.refusal("model-not-loadable", message, hint) from None

    def _same_as(self, known: Stamp, name: str, file: Path | int) -> Stamp:
        """Gives the file's stamp now, or raises OSError if its content is not what it was."""
        if (found := stamp(file)) != known and (
            found._replace(changed=known.changed) != known
            or not has_checksum(file, self.manifest.files[name])
        ):
            raise OSError(name)
        return found

    def damaged(self, why: str) -> SpecError:
        return self.refusal("damaged-build", f"this build is damaged: {why}", _REBUILD)

    def _unreadable(self, name: str, fault: OSError) -> SpecError:
        return self.refusal("cannot-read", f"cannot read {name}: {fault.strerror or fault}")

    def _no_build(self, why: str) -> SpecError:
        return self.refusal(
            "cannot-read", f"this folder is not a build: {why}", "`compilespec build` makes one"
        )

    def refusal(self, code: str, message: str, hint: str | None = None) -> SpecError:
        return SpecError(error(code, message, hint=hint, file=self.name))

    def _read_manifest(self) -> Manifest:
        data = self._read_json()
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise self._no_build(f"its {MANIFEST} is something else's")
        if isinstance(version := data.get("version"), int) and version > VERSION:
            message = f"this build is of format {quoted(version)}, and this compilespec reads up to {VERSION}"
            raise SpecError(error("newer-build", message, hint="upgrade compilespec", file=self.name))
        if data.get("checksum") != manifest_digest(data):
            raise self.damaged(f"{MANIFEST} is not as it was written")
        try:
            manifest = read_record(Manifest, migrated(data))
        except MisfitError as fault:
            raise self.damaged(f"in {MANIFEST}, {fault}") from None
        except (LookupError, TypeError, RecursionError):
            raise self.damaged(f"{MANIFEST} makes no sense") from None
        if any("\0" in name for name in manifest.files) or not manifest.jobs:
            raise self.damaged(f"{MANIFEST} makes no sense")
        for name in manifest.files:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:  # It knows both slashes.
                raise self.damaged(f"{quoted(name)} is outside its folder")
        return manifest

    def _read_json(self) -> Any:
        path = self.root / MANIFEST
        if not os.path.isfile(path):  # noqa: PTH113 (Path's version raises)
            if os.path.isdir(self.root / PARTS):  # noqa: PTH112
                raise self.damaged(f"{MANIFEST} is missing")
            raise self._no_build(f"it has no {MANIFEST}")
        try:
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise self.damaged(f"{MANIFEST} is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
            return json.loads(path.read_bytes())
        except OSError as fault:
            raise self._unreadable(MANIFEST, fault) from fault
        except (ValueError, RecursionError):
            raise self.damaged(f"{MANIFEST} is not JSON") from None
