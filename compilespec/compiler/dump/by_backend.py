"""A dump in a backend's own format: the `.pt2` dump, compiled as one group."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compilespec.core.files import StrPath, atomic_path
from compilespec.core.report import Outcome
from compilespec.graphs import Program, open_program
from compilespec.runtime.backends import options_for
from compilespec.runtime.backends.compiling import describe_placement
from compilespec.runtime.backends.protocol import Backend, Compiled, Target, Write
from compilespec.runtime.jobs import Job
from compilespec.runtime.libraries import failing_as
from compilespec.runtime.tensors import to_torch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _WholeModel:
    _program: Any
    _examples: Sequence[Any]
    _folder: Path

    def program(self) -> Any:
        return self._program.exported

    def example_inputs(self) -> Sequence[Any]:
        return list(map(to_torch, self._examples))

    def onnx_file(self) -> Path:
        raise TypeError("a dump gives a backend only the program")

    def cached_file(self, name: str, write: Write) -> Path:
        if not (path := self._folder / name).exists():
            write(path)
        return path

    def host_file(self, name: str, write: Write) -> None:
        return None


class BackendFile:
    def __init__(self, backend: Backend, job: Job, examples: Sequence[Any]) -> None:
        self._backend, self._job, self._examples = backend, job, examples
        self._compiled: Compiled | None = None

    def write(self, output: StrPath, save: Write, verify: Callable[[Compiled], None]) -> None:
        """Writes the file.

        `save` writes the archive, and `verify` may refuse the result before it is renamed.
        """
        with atomic_path(output) as temporary, tempfile.TemporaryDirectory(dir=temporary.parent) as scratch:
            save(archive := Path(scratch) / "dump.pt2")
            self._compiled = self._compile(open_program(archive), Path(scratch))
            verify(self._compiled)
            [file] = Path(scratch).glob(f"*{Path(output).suffix.lower()}")
            shutil.copyfile(file, temporary)

    def _compile(self, program: Program, folder: Path) -> Compiled:
        spec = self._job.spec
        compute = spec.precision.compute
        keeps = spec.precision.keep_fp32
        options = options_for(self._backend, spec.backend_options)
        target = Target(device="cpu", precision=compute, keeps_float32=bool(keeps), options=options)
        log.info("Compiling it with %s", spec.backend)
        with failing_as("compile-failed", f"{spec.backend} cannot compile the whole model", ("backend",)):
            return self._backend.compile(_WholeModel(program, self._examples, folder), target)

    def outcomes(self) -> Iterator[Outcome]:
        spec, compiled = self._job.spec, self._compiled
        note = describe_placement([compiled]) if compiled else ""
        yield Outcome(("backend",), spec.backend, "changed" if compiled else "unfinished", note)
        for name in spec.backend_options:
            if compiled is None or name not in compiled.options:  # What is read back belongs to this process.
                yield Outcome(("backend_options", name), None, "handed-over")
            else:
                yield Outcome(("backend_options", name), note="it is set where the file is run")
