"""Read a model file, or say what the file is instead. Nothing in it is executed or unpickled."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import Format, Model
from compilespec.model.readers.damage import reporting_damage
from compilespec.model.readers.pt2.archive import find_layout, read_archive
from compilespec.model.readers.pt2.container import Container
from compilespec.spec.file_names import is_build

SPEC_KEY = "compilespec.yaml"  # an extra file of a .pt2 archive, a metadata property of an ONNX model
_EXPORT = (
    'make one with torch.export.save(torch.export.export(module, example_inputs), "model.pt2"), '
    "or export it to ONNX"
)
_LOAD_AND_EXPORT = f"load the weights into their module, then {_EXPORT}"
# By the first bytes of the file: what it is, and what to do.
_FOREIGN_FILES = (
    (rb"\Z", "an empty file", _EXPORT),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    (rb"/annex/objects/", "a git-annex pointer", "fetch the real file with `git annex get`"),
    (rb'.{5}\0\0\0\{\s*"', "a safetensors file, which holds weights and no graph", _LOAD_AND_EXPORT),
    (rb"\x80[\x02-\x05]", "a pickle, such as a state dict from an old torch.save", _LOAD_AND_EXPORT),
    (rb".{4}ORTM", "a model in ONNX Runtime's own .ort format", "give the .onnx file that it was made from"),
    (rb"GGUF", "a GGUF model", _EXPORT),
    (rb"\x1f\x8b", "a gzip file", "unpack it first"),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "download the file itself, not the page that shows it"),
    (rb"[^\x00-\x08\x0e-\x1f]*\Z", "a text file", _EXPORT),
)
_ONNX_START = rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"  # the IR version, and the next field
# The same, by the names inside a zip.
_FOREIGN_ZIPS = (
    (r"/constants\.pkl$", "a TorchScript archive", f"from its source module, {_EXPORT}"),
    (r"/data/aotinductor/", "an AOTInductor package, which holds compiled code and no graph", _EXPORT),
    (r"/data\.pkl$", "a state dict or other checkpoint from torch.save", _LOAD_AND_EXPORT),
    (r"\.npy$", "a NumPy .npz file", _EXPORT),
    (r"\.pt2$", "a zip with a .pt2 file inside", "unpack it first"),
)


def read_model(path: str | os.PathLike[str]) -> Model:
    """Read a `.pt2` archive or an ONNX file. Weights stay on disk."""
    file = os.fspath(path)
    with ExitStack() as cleanup:
        stream = cleanup.enter_context(_open(file))
        if _format_of(stream, file) == "onnx":
            from compilespec.model.readers.onnx.file import read_onnx

            return read_onnx(stream, file)
        with reporting_damage(file, "its table of contents, so it is probably truncated"):
            archive = Container(stream, file)
        layout = find_layout(archive)
        if layout is None:
            raise _foreign(file, *_describe_zip(archive.names))
        model = read_archive(archive, layout)
        weakref.finalize(archive, cleanup.pop_all().close)  # Its weights are read through this stream.
        return model


def format_of(model: object) -> Format:
    """Says whether a model is torch's or ONNX. A file that cannot be read goes by its name."""
    if not isinstance(model, str | os.PathLike):
        return "torch"
    file = os.fspath(model)
    try:
        with _open(file) as stream:
            return _format_of(stream, file)
    except SpecError:
        return "onnx" if file.lower().endswith(".onnx") else "torch"


def read_embedded_spec(path: str | os.PathLike[str]) -> str:
    """The YAML text of the spec that `dump` put into this .pt2 or .onnx file."""
    from compilespec.model.readers.onnx.file import read_properties

    file = os.fspath(path)
    with _open(file) as stream:
        code = "damaged-model" if file.lower().endswith(".onnx") else "not-a-model"
        is_onnx = _format_of(stream, file, code) == "onnx"
        text = (read_properties(stream, file) if is_onnx else read_model(file).extra_files).get(SPEC_KEY)
    if text is None:
        message = "a spec belongs here, but this is a model with no spec in it; only `dump` puts one there"
        hint = (
            f"the spec comes first, as in `compilespec validate spec.yaml --model model{Path(file).suffix}`"
        )
        raise SpecError(error("no-embedded-spec", message, hint=hint, file=file))
    return text


def _open(file: str) -> IO[bytes]:
    if is_build(file):
        raise _foreign(file, "a build, which can only be served", "give the model that it was built from")
    if os.path.exists(file) and not os.path.isfile(file):  # noqa: PTH110, PTH113 - these never raise
        raise _foreign(file, "a folder or a pipe, not a regular file", _EXPORT)
    try:
        stream = Path(file).open("rb")  # noqa: SIM115
        stream.peek()
    except (OSError, ValueError) as fault:  # ValueError: a NUL in the path
        reason = getattr(fault, "strerror", None) or fault
        raise SpecError(error("unreadable-model", f"cannot read the model: {reason}", file=file)) from fault
    return stream


def _format_of(stream: IO[bytes], file: str, code: str = "not-a-model") -> Format:
    head = stream.read(256)
    if head.startswith(b"PK"):
        return "torch"
    if re.match(_ONNX_START, head):
        return "onnx"
    for pattern, what, hint in _FOREIGN_FILES:
        if re.match(pattern, head, re.DOTALL):
            raise _foreign(file, what, hint, code)
    if file.lower().endswith(".onnx"):  # Protobuf allows any order of fields.
        return "onnx"
    raise _foreign(file, "a file of an unknown kind", _EXPORT)


def _describe_zip(members: Iterable[str]) -> tuple[str, str]:
    listing = "\n".join(members)
    for pattern, what, hint in _FOREIGN_ZIPS:
        if re.search(pattern, listing, re.MULTILINE):
            return what, hint
    return "a zip with no exported program in it", _EXPORT


def _foreign(file: str, what: str, hint: str, code: str = "not-a-model") -> SpecError:
    message = f"neither a torch.export archive nor an ONNX model: this is {what}"
    return SpecError(error(code, message, hint=hint, file=file))
