"""Read a model file, or say what the file is instead. Nothing in it is executed or unpickled."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import Model
from compilespec.model.pt2.archive import find_layout, read_archive
from compilespec.model.pt2.container import Container, reporting_damage
from compilespec.spec.file_names import is_build

SPEC_KEY = "compilespec.yaml"  # an extra file of a .pt2 archive, a metadata property of an ONNX model
_EXPORT = 'make one with torch.export.save(torch.export.export(module, example_inputs), "model.pt2")'
_LOAD_AND_EXPORT = f"load the weights into their module, then {_EXPORT}"
# By the first bytes of the file: what it is, and what to do.
_FOREIGN_FILES = (
    (rb"\Z", "an empty file", _EXPORT),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    (rb"/annex/objects/", "a git-annex pointer", "fetch the real file with `git annex get`"),
    (rb'.{5}\0\0\0\{\s*"', "a safetensors file, which holds weights and no graph", _LOAD_AND_EXPORT),
    (rb"\x80[\x02-\x05]", "a pickle, such as a state dict from an old torch.save", _LOAD_AND_EXPORT),
    (
        rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
        "an ONNX model",
        f"from its source module, {_EXPORT}",
    ),
    (rb"GGUF", "a GGUF model", _EXPORT),
    (rb"\x1f\x8b", "a gzip file", "unpack it first"),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "download the file itself, not the page that shows it"),
    (rb"[^\x00-\x08\x0e-\x1f]*\Z", "a text file", _EXPORT),
    (rb"", "a file of an unknown kind", _EXPORT),
)
# The same, by the names inside a zip.
_FOREIGN_ZIPS = (
    (r"/constants\.pkl$", "a TorchScript archive", f"from its source module, {_EXPORT}"),
    (r"/data/aotinductor/", "an AOTInductor package, which holds compiled code and no graph", _EXPORT),
    (r"/data\.pkl$", "a state dict or other checkpoint from torch.save", _LOAD_AND_EXPORT),
    (r"\.npy$", "a NumPy .npz file", _EXPORT),
    (r"\.pt2$", "a zip with a .pt2 file inside", "unpack it first"),
)


def read_model(path: str | os.PathLike[str]) -> Model:
    """Read a `.pt2` archive. Weights stay on disk, and the file open, for as long as the model is in use."""
    file = os.fspath(path)
    with ExitStack() as cleanup:
        if is_build(file):
            raise _foreign(file, "a build, which can only be served", "give the model that it was built from")
        if os.path.exists(file) and not os.path.isfile(file):  # noqa: PTH110, PTH113 - these never raise
            raise _foreign(file, "a folder or a pipe, not a regular file", _EXPORT)
        try:
            stream = cleanup.enter_context(Path(file).open("rb"))
            head = stream.read(256)
        except (OSError, ValueError) as fault:  # ValueError: a NUL in the path
            reason = getattr(fault, "strerror", None) or fault
            raise SpecError(
                error("unreadable-model", f"cannot read the model: {reason}", file=file)
            ) from fault
        if not head.startswith(b"PK"):
            what, hint = next(row[1:] for row in _FOREIGN_FILES if re.match(row[0], head, re.DOTALL))
            raise _foreign(file, what, hint)

        with reporting_damage(file, "its table of contents, so it is probably truncated"):
            archive = Container(stream, file)
        layout = find_layout(archive)
        if layout is None:
            raise _foreign(file, *_describe_zip(archive.names))
        model = read_archive(archive, layout)
        weakref.finalize(archive, cleanup.pop_all().close)
        return model


def read_embedded_spec(path: str | os.PathLike[str]) -> str:
    """The YAML text of the spec that `dump` put into this .pt2 or .onnx file."""
    file = os.fspath(path)
    is_onnx = file.lower().endswith(".onnx")
    text = _read_from_onnx(file) if is_onnx else read_model(file).extra_files.get(SPEC_KEY)
    if text is None:
        message = "a spec belongs here, but this is a model with no spec in it; only `dump` puts one there"
        hint = "the spec comes first, as in `compilespec validate spec.yaml --model model.pt2`"
        raise SpecError(error("no-embedded-spec", message, hint=hint, file=file))
    return text


def _read_from_onnx(file: str) -> str | None:
    try:
        import onnx
    except ImportError as fault:
        message = "reading the spec in an ONNX file takes the onnx package"
        raise SpecError(error("missing-package", message, hint="pip install onnx", file=file)) from fault
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        if Path(file).exists() and not Path(file).is_file():
            raise OSError("it is not a regular file")
        if Path(file).stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise DecodeError
        model = onnx.load(file, format="protobuf", load_external_data=False)
        if not model.HasField("graph"):
            raise DecodeError
    except (OSError, ValueError) as fault:  # ValueError: a NUL in the path
        message = f"cannot read the model: {getattr(fault, 'strerror', None) or fault}"
        raise SpecError(error("unreadable-model", message, file=file)) from fault
    except DecodeError as fault:
        raise SpecError(
            error("damaged-model", "this is not an ONNX model, or it is damaged", file=file)
        ) from fault
    # protobuf gives bytes for text that is not UTF-8.
    texts = (entry.value for entry in model.metadata_props if entry.key == SPEC_KEY)
    return next((text for text in texts if isinstance(text, str)), None)


def _describe_zip(members: Iterable[str]) -> tuple[str, str]:
    listing = "\n".join(members)
    for pattern, what, hint in _FOREIGN_ZIPS:
        if re.search(pattern, listing, re.MULTILINE):
            return what, hint
    return "a zip with no exported program in it", _EXPORT


def _foreign(file: str, what: str, hint: str) -> SpecError:
    return SpecError(
        error("not-a-model", f"not a torch.export archive: this is {what}", hint=hint, file=file)
    )
