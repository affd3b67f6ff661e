"""A model's files, which must stay as they were. Otherwise one model could be cached under another's name."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import sha256_of, stamp_of


class ModelFiles:
    def __init__(self, path: Path, data_files: Iterable[Path]) -> None:
        self._paths = [path.absolute(), *data_files]
        self._stamps = list(map(stamp_of, self._paths))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[Path]:
        """Gives the model's own file."""
        try:
            yield self._paths[0]
        finally:
            if list(map(stamp_of, self._paths)) != self._stamps:
                message = "the model's file was changed or removed after the launch began"
                raise SpecError(
                    error("model-not-loadable", message, hint="launch again", file=str(self._paths[0]))
                )

    def digest(self) -> str:
        with self.unchanged():
            return "".join(map(sha256_of, self._paths))
