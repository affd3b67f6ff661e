"""Writes an ONNX model atomically, with its weights in a second file if one cannot hold them."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

import onnx
import onnx_ir as ir

from compilespec.core.files import StrPath, atomic_path
from compilespec.runtime.dump.embedded import SPEC_KEY

MAX_FILE_BYTES = onnx.checker.MAXIMUM_PROTOBUF
_LARGEST_INLINE_BYTES = 1024  # shape inference must be able to read sizes and axes
_ALIGNMENT = 65536  # lets a runtime map each weight into memory, on Windows too
_ENTRY_BYTES = 64  # what a stored tensor takes beyond its name, its shape and its values
_DIGEST_LENGTH = 16


def write_onnx(model: ir.Model, spec: str, path: StrPath) -> Path | None:
    """Returns the file of external data, if there is one.

    That file is named after its content. So it never overwrites the data of an earlier dump, and replacing
    the model's own file switches from one whole dump to the next.
    """
    model.metadata_props[SPEC_KEY] = spec
    target = Path(os.path.realpath(path))
    large = {
        value: value.const_value
        for value in model.graph.initializers.values()
        if value.const_value is not None and value.const_value.nbytes > _LARGEST_INLINE_BYTES
    }
    data_file = None
    with contextlib.ExitStack() as undo:
        with atomic_path(path) as temporary:
            if not _fits_one_file(model, large):
                data_file = target.with_name(f"{target.name}.{_digest(large)}.data")
                if not data_file.exists():
                    undo.callback(data_file.unlink, missing_ok=True)
                _move_out(large, data_file)
            temporary.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))
        undo.pop_all()
    _remove_earlier_data(target, data_file)
    return data_file


def _fits_one_file(model: ir.Model, large: dict[ir.Value, ir.TensorProtocol]) -> bool:
    for value, tensor in large.items():
        value.const_value = _external(tensor, "", 0)
    graph_bytes: int = ir.to_proto(model).ByteSize()
    for value, tensor in large.items():
        value.const_value = tensor
    return graph_bytes + sum(tensor.nbytes + _ENTRY_BYTES for tensor in large.values()) < MAX_FILE_BYTES


def _digest(large: dict[ir.Value, ir.TensorProtocol]) -> str:
    digest = hashlib.sha256()
    for tensor in large.values():
        digest.update(tensor.nbytes.to_bytes(8))
        digest.update(tensor.tobytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _move_out(large: dict[ir.Value, ir.TensorProtocol], data_file: Path) -> None:
    with atomic_path(data_file) as temporary, temporary.open("wb") as stream:
        for value, tensor in large.items():
            if tensor.nbytes > _ALIGNMENT:
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
            value.const_value = _external(tensor, data_file.name, stream.tell())
            stream.write(tensor.tobytes())


def _external(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(tensor.name)
    )


def _remove_earlier_data(target: Path, current: Path | None) -> None:
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.data")
    with contextlib.suppress(OSError):  # the dump is complete either way
        for sibling in target.parent.iterdir():
            if sibling != current and pattern.fullmatch(sibling.name):
                sibling.unlink()
