"""Reads a build's folder, and verifies its files."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import pydantic

from compilespec.accuracy.arrays import read_arrays
from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.files import StrPath, checksum, stamp_of
from compilespec.runtime.builds.manifest import (
    FORMAT,
    STATE,
    VERSION,
    Manifest,
    manifest_adapter,
    manifest_digest,
    migrated,
)
from compilespec.runtime.tensors import as_type
from compilespec.spec.file_names import MANIFEST, PARTS

MAX_MANIFEST_BYTES = 64 * 2**20
_REBUILD = "copy it again, whole, or build it again"


class Folder:
    """Opening reads the manifest. Any other file is given out only once it has been verified."""

    def __init__(self, path: StrPath) -> None:
        self.name, self.root = os.fspath(path), Path(os.path.realpath(path))
        self._stamp = stamp_of(self.root / MANIFEST)
        self.manifest = self._read_manifest()
        self._verified: set[str] = set()

    def file(self, name: str) -> Path:
        path = Path(os.path.realpath(self.root / name))
        if name not in self._verified:
            if name not in self.manifest.files:
                raise self.damaged(f"its manifest does not list {quoted(name)}")
            if not path.is_relative_to(self.root):
                raise self.damaged(f"{quoted(name)} is outside its folder")
            try:
                if not path.is_file():
                    raise self.damaged(f"{quoted(name)} is missing")
                if checksum(path) != self.manifest.files[name]:
                    raise self.damaged(f"{quoted(name)} is not as it was written")
            except OSError as fault:
                raise self._unreadable(name, fault) from fault
            self._verified.add(name)
        return path

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The first values of the weights that calls change."""
        types = {each.input: each.type.dtype for one in self.manifest.signatures for each in one.state}
        arrays = read_arrays(str(self.file(STATE))) if types else {}
        return {name: as_type(array, types[name]) for name, array in arrays.items()}

    def verify(self) -> None:
        for name in self.manifest.files:
            self.file(name)

    def require_unchanged(self) -> None:
        """Or one build's files could be served under another's manifest."""
        if stamp_of(self.root / MANIFEST) != self._stamp:
            message = "this build was replaced or removed after the launch began"
            raise SpecError(error("model-not-loadable", message, hint="launch again", file=self.name))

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
            manifest = manifest_adapter().validate_python(migrated(data))
        except (LookupError, TypeError):
            raise self.damaged(f"{MANIFEST} makes no sense") from None
        except pydantic.ValidationError as failure:
            fault = failure.errors()[0]
            raise self.damaged(f"in {MANIFEST}, {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        if any("\0" in name for name in manifest.files) or not manifest.jobs:
            raise self.damaged(f"{MANIFEST} makes no sense")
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
