"""Writes an ONNX model as a dump, and copies the file of a group into a build."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir

from compilespec.core.files import atomic_path
from compilespec.graphs.names import DumpFile
from compilespec.graphs.onnx.graph import is_stored_apart, to_proto
from compilespec.model.readers.opening import SPEC_KEY
from compilespec.runtime.steps import WEIGHTS_FILE, StoreWeight

MAX_FILE_BYTES = onnx.checker.MAXIMUM_PROTOBUF
_ALIGNMENT = 65536  # lets a runtime map each weight into memory, on Windows too
_ENTRY_BYTES = 64  # what a stored tensor takes beyond its name, its shape and its values
_DIGEST_LENGTH = 16


def copy_group(source: Path, target: Path, store: StoreWeight) -> None:
    """Copies a group's file into a folder whose graphs share one file of weights."""
    model = ir.load(source)
    for value in (each for graph in model.graphs() for each in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            offset = store(tensor.tobytes())
            value.const_value = ir.ExternalTensor(
                WEIGHTS_FILE, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=str(tensor.name)
            )
    ir.save(model, target)


def write_onnx(model: ir.Model, file: DumpFile) -> Path | None:
    """Writes a dump atomically. Gives the file of external data, if one file cannot hold the weights.

    That file is named after its content. So it never overwrites the data of an earlier dump, and replacing
    the model's own file switches from one whole dump to the next.
    """
    model.metadata_props[SPEC_KEY] = file.spec
    target = Path(os.path.realpath(file.path))
    large = {
        value: value.const_value
        for value in model.graph.initializers.values()
        if value.const_value is not None and is_stored_apart(value.const_value)
    }
    data_file = None
    with contextlib.ExitStack() as undo:
        with atomic_path(file.path) as temporary:
            if not _fits_one_file(model, large):
                data_file = target.with_name(f"{target.name}.{_digest(large)}.data")
                if not data_file.exists():
                    undo.callback(data_file.unlink, missing_ok=True)
                _move_out(large, data_file)
            temporary.write_bytes(to_proto(model).SerializeToString(deterministic=True))
            file.verify(temporary)
        undo.pop_all()
    _remove_earlier_data(target, [data_file, *file.input_set.model.data_files.values()])
    return data_file


def _fits_one_file(model: ir.Model, large: dict[ir.Value, ir.TensorProtocol]) -> bool:
    for value, tensor in large.items():
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            "", 0, tensor.nbytes, tensor.dtype, shape=shape, name=str(tensor.name)
        )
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
    stored = ir.external_data.convert_tensors_to_external(
        list(large.values()),
        data_file.parent,
        data_file.name,
        alignment=_ALIGNMENT,
        align_threshold=_ALIGNMENT,
    )
    for value, tensor in zip(large, stored, strict=True):
        value.const_value = tensor


def _remove_earlier_data(target: Path, needed: Collection[Path | None]) -> None:
    pattern = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.data")
    with contextlib.suppress(OSError):  # the dump is complete either way
        for sibling in target.parent.iterdir():
            if sibling not in needed and pattern.fullmatch(sibling.name):
                sibling.unlink()
