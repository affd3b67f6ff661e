"""Copies into a build whatever a backend asks of its groups, and nothing else."""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compilespec.accuracy.arrays import dtype_name, is_array, numeric, write_arrays
from compilespec.compiler.cut import Cut
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.backends.protocol import Group, Target, Write
from compilespec.runtime.builds.groups import compiled_name
from compilespec.runtime.builds.manifest import group_name
from compilespec.runtime.steps import WEIGHTS_FILE
from compilespec.spec.file_names import PARTS

log = logging.getLogger(__name__)

_PAGE, _LINE = 65536, 64  # Large weights start on a page, so that a runtime can map them, on Windows too.


class Recorder:
    def __init__(self, draft: Path) -> None:
        self.draft, self._weights = draft, draft / PARTS / WEIGHTS_FILE
        self._offsets: dict[bytes, int] = {}
        self._size_before: dict[int | str, int] = {}  # of the weights, by job
        self._weights.touch()
        self.backend_uses_torch = False  # each time that it is served

    def compile(self, job: int | str, cut: Cut, devices: Sequence[str]) -> list[CompiledJob]:
        """Compiles a job into the draft, after deleting what an earlier attempt at it wrote."""
        files, groups = cut.files, {}
        size = self._size_before.setdefault(job, self._weights.stat().st_size)
        for path in self.draft.glob(f"{group_name(job, 0)[:-1]}*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        os.truncate(self._weights, size)
        self._offsets = {digest: offset for digest, offset in self._offsets.items() if offset < size}

        def group(index: int, target: Target) -> Group:
            groups[index] = _Recorded(
                self, cut.group(index, target), group_name(job, index), files.backend_key, target
            )
            return groups[index]

        log.info("Writing the groups of %s", files.job.input_set)
        copies = [cut.compile(device, group) for device in devices]
        for copy in copies:
            list(copy.outcomes(tuple(devices)))  # Reading back may ask for files too.
        compiled = (each for index, each in groups.items() if cut.manifest.groups[index].compiled)
        self.backend_uses_torch |= files.backend.arrays == "torch" or any(
            each.uses_torch for each in compiled
        )
        return copies

    def store(self, data: Any) -> int:
        """Appends a weight unless an equal one is there already, and gives its offset."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            with self._weights.open("ab") as stream:
                stream.write(bytes(-stream.tell() % (_PAGE if len(data) >= 16 * _PAGE else _LINE)))
                self._offsets[digest] = stream.tell()
                stream.write(data)
        return self._offsets[digest]


class _Recorded:
    def __init__(
        self, recorder: Recorder, source: Group, name: str, host: Sequence[str], target: Target
    ) -> None:
        self._recorder, self._source = recorder, source
        self._name, self._host, self._target = name, host, target
        self.uses_torch = False

    def program(self) -> Any:
        from compilespec.graphs.torch.saving.groups import write_group
        from compilespec.runtime.torch.groups import read_group

        self.uses_torch = True
        return read_group(
            self._part(
                "program.json", lambda path: write_group(self._source.program(), path, self._recorder.store)
            )
        )

    def example_inputs(self) -> Sequence[Any]:
        self.uses_torch, values = True, self._source.example_inputs()
        named = {
            f"{n}:{dtype_name(each) if is_array(each) else 'number'}": each for n, each in enumerate(values)
        }
        self._part("examples.npz", lambda path: write_arrays(str(path), numeric(named)))
        return values

    def onnx_file(self) -> Path:
        from compilespec.graphs.onnx.saving import copy_group

        return self._part(
            "onnx", lambda path: copy_group(self._source.onnx_file(), path, self._recorder.store)
        )

    def cached_file(self, name: str, write: Write) -> Path:
        """Writes the file into the build. The cache is bypassed, so that all that `write` reads is stored."""
        path = self._recorder.draft / compiled_name(self._name, self._host, self._target, name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            uses_torch = self.uses_torch
            write(path)
            self.uses_torch = uses_torch
        return path

    def host_file(self, name: str, write: Write) -> None:
        return None

    def _part(self, suffix: str, write: Write) -> Path:
        path = self._recorder.draft / f"{self._name}.{suffix}"
        if not path.exists():
            write(path)
        return path
