"""Every file that a command reads. Each writer asks here, so that no output takes the place of one."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from compilespec.accuracy.batches import files_in
from compilespec.core.declare.dynamic import every_setting
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath
from compilespec.core.load.extending import is_file_name
from compilespec.core.load.provenance import source_of
from compilespec.model.readers.opening import format_of, read_model
from compilespec.runtime.builds.folder import Folder
from compilespec.spec.file_names import EMBEDDED, MANIFEST, is_build


def spec_files(spec: Any) -> list[str]:
    """Lists those that it was read from, with the one that was named last."""
    return [layer.file.name.removesuffix(EMBEDDED) for layer in source_of(spec).layers if layer.file]


def files_read(spec: Any, *given: Any, in_place: bool = False) -> Iterator[str]:
    """Lists the spec's files, all that it names, and all behind the models and batches that are `given`.

    With `in_place`, the spec's own file is left out, as it is the one to be edited.
    """
    yield from spec_files(spec)[: -1 if in_place else None]
    named = (
        value
        for *_, value in section_of(type(spec)).form.places(every_setting(spec), "path")
        if is_file_name(value)
    )
    for path in (*named, *(each for each in given if isinstance(each, str | os.PathLike))):
        yield os.fspath(path)
        with contextlib.suppress(SpecError):  # The stage that reads it says what is wrong.
            yield from _behind(path)


def _behind(path: StrPath) -> Iterable[str]:
    if is_build(path) and os.path.exists(os.path.join(path, MANIFEST)):  # noqa: PTH110, PTH118
        folder = Folder(path)
        return [str(folder.root / name) for name in (MANIFEST, *folder.manifest.files)]
    if not os.fspath(path).lower().endswith(".npz") and not os.path.isdir(path) and format_of(path) == "onnx":  # noqa: PTH112
        return map(str, read_model(path).data_files.values())
    return files_in(path)


def is_among(output: StrPath, files: Iterable[StrPath]) -> bool:
    """Whether the output is one of the files, under any name, symbolic and hard links included."""
    return _identity(output) in map(_identity, files)


def require_unread(output: StrPath, files: Iterable[StrPath]) -> None:
    if is_among(output, files):
        message = "this command reads that file, so it does not write over it"
        raise SpecError(error("cannot-write", message, hint="choose another name", file=os.fspath(output)))


def _identity(path: StrPath) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):  # ValueError: a NUL in the path
        return os.path.abspath(path)  # noqa: PTH100
    return status.st_dev, status.st_ino
