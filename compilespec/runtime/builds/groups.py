"""Gives a backend the files of a build's groups.

A runtime maps its files, so overwriting one would change its results, or crash it. It therefore gets copies,
from the host's cache. With no cache it gets the build's own, and each call checks that they are unchanged.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from compilespec.accuracy.arrays import read_arrays
from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.backends.protocol import Target, Write, target_key
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.cache.entries import sharing
from compilespec.runtime.libraries import reason
from compilespec.runtime.steps import WEIGHTS_FILE
from compilespec.runtime.tensors import as_type, to_torch
from compilespec.spec.file_names import PARTS


def compiled_name(group: str, host: Sequence[str], target: Target, name: str) -> str:
    """Where a build has a backend's own file, if it has one for this host and target."""
    return f"{group}-{make_key(host, target_key(target) | {'use_cache': None}, name)[:16]}/{name}"


class StoredGroup:
    def __init__(
        self, folder: Folder, cache: Cache, name: str, host: Sequence[str], target: Target, is_served: bool
    ) -> None:
        """Unless it `is_served`, it is run only briefly, and nothing is kept on the host for its sake."""
        self._folder, self._cache, self._name, self._host, self._target = folder, cache, name, host, target
        self._is_served, self._is_compiling = is_served, False

    def program(self) -> Any:
        path = self._to_map(self._part("program.json"))
        from compilespec.runtime.torch.groups import read_group

        return read_group(path)

    def example_inputs(self) -> list[Any]:
        arrays = read_arrays(str(self._folder.file(self._part("examples.npz"))))
        kinds = ((key.partition(":")[2], array) for key, array in arrays.items())
        return [array.item() if kind == "number" else as_type(to_torch(array), kind) for kind, array in kinds]

    def onnx_file(self) -> Path:
        return self._to_map(self._part("onnx"))

    def cached_file(self, name: str, write: Write) -> Path:
        stored = compiled_name(self._name, self._host, self._target, name)
        if stored in self._folder.manifest.files:
            return self._to_map(stored)
        self._cache.use = "compiled again from the build, for this host or these options"
        return self._cache.file(self._key(stored), name, self._from_this_build(write))

    def host_file(self, name: str, write: Write) -> Path | None:
        if not self._is_served:
            return None
        key = self._key(compiled_name(self._name, self._host, self._target, name))
        why = "no cache can be written"
        try:
            file = self._cache.shared_file(key, name, sharing(self._from_this_build(write)))
        except SpecError:
            raise
        except Exception as failure:  # It is never remembered, as a disk may only be full for now.
            file, why = None, f"{name} could not be made ({reason(failure)})"
        if file is None:
            self._cache.use = f"from the build, with no weights shared, as {why}"
        return file

    def _key(self, name: str) -> str:
        return make_key(self._folder.manifest.checksum, name)

    def _from_this_build(self, write: Write) -> Write:
        """Wraps `write`, so that nothing made while the build was being replaced enters the cache."""

        def checked(path: Path) -> None:
            was_compiling, self._is_compiling = self._is_compiling, True
            try:
                write(path)
            finally:
                self._is_compiling = was_compiling
                self._folder.require_unchanged()

        return checked

    def _part(self, suffix: str) -> str:
        if (name := f"{self._name}.{suffix}") not in self._folder.manifest.files:
            message = f"the backend asks for a group's {suffix}, which it did not when this was built"
            raise SpecError(error("needs-new-build", message, ("backend",), hint="build it again"))
        return name

    def _to_map(self, name: str) -> Path:
        """Gives a file with those that it may refer to beside it: the weights, or a backend's other files."""
        folder, home = self._folder, PurePosixPath(name).parent
        if is_graph := str(home) == PARTS:  # They all share one copy of the weights.
            together = [each for each in folder.manifest.files if _is_graph_or_weights(each)]
        else:
            together = [each for each in folder.manifest.files if each.startswith(f"{home}/")]
        needed = [name, f"{PARTS}/{WEIGHTS_FILE}"] if is_graph else together

        def copy(path: Path) -> None:
            for each in together:
                target = path.parent / os.path.relpath(each, home)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder.file(each), target)

        parts = self._key(str(home)), PurePosixPath(name).name, self._from_this_build(copy)
        if self._is_served and not self._is_compiling and (copied := self._cache.shared_file(*parts)):
            return copied
        if any(folder.file(each).is_symlink() for each in needed):  # OpenVINO follows no link to its weights.
            return self._cache.file(*parts)
        if not self._is_compiling:
            folder.watch(needed)
        return folder.file(name)


def _is_graph_or_weights(name: str) -> bool:
    return str(PurePosixPath(name).parent) == PARTS and not name.endswith(".npz")
