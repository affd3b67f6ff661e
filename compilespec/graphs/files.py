"""A model's files, which must stay as they were. Otherwise one model could be cached under another's name."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from compilespec.core.diagnostics import SpecError, error


class ModelFiles:
    def __init__(self, path: Path, data_files: Iterable[Path]) -> None:
        self._paths = [path.absolute(), *data_files]
        self._stamps = list(map(_stamp, self._paths))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[Path]:
        """Gives the model's own file."""
        try:
            yield self._paths[0]
        finally:
            if list(map(_stamp, self._paths)) != self._stamps:
                message = "the model's file was changed or removed after the launch began"
                raise SpecError(
                    error("model-not-loadable", message, hint="launch again", file=str(self._paths[0]))
                )

    def digest(self) -> str:
        with self.unchanged():
            return "".join(map(_digest, self._paths))


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
