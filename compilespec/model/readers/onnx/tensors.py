"""The types of tensors, and the values of stored ones, which are read a tensor at a time."""

from __future__ import annotations

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.model.graph import ANY_SHAPE, UNKNOWN_SIZE, TensorType
from compilespec.model.magnitudes import READABLE_DTYPES, numpy_dtype, values_of
from compilespec.model.readers.damage import reporting_damage
from compilespec.model.readers.onnx.fields import SparseTensorProto, TensorProto, TensorShapeProto, TypeProto
from compilespec.model.readers.onnx.wire import Message
from compilespec.model.shapes.symbols import Expression, Size

if TYPE_CHECKING:
    from numpy.typing import NDArray

DTYPES = dict(
    enumerate(
        """
        unknown float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
        complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
        float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn
        """.split()  # noqa: SIM905
    )
)
FEW = 16  # values, as in a shape or the pads of one
_NO_NAME = ("", "?", "None", "-1")  # what producers write for an axis that they do not name
_FORMATS = {"float32": "f", "int32": "i", "int64": "q", "bool": "?"}
_VARINTS = (TensorProto.INT32_DATA, TensorProto.INT64_DATA, TensorProto.UINT64_DATA)


def read_type(kind: Message, owner: str | None = None) -> TensorType | None:
    """Reads a TypeProto. If it is that of the input `owner`, each unnamed axis gets a symbol."""
    for field, container in ((TypeProto.SEQUENCE_TYPE, "sequence"), (TypeProto.OPTIONAL_TYPE, "optional")):
        if field in kind:
            item = read_type(kind.message(field).message(TypeProto.ELEM_TYPE))
            return TensorType(f"{container}({item.dtype if item else 'unknown'})", ANY_SHAPE)
    if TypeProto.TENSOR_TYPE not in kind:
        return (
            TensorType("map" if TypeProto.MAP_TYPE in kind else "opaque", ANY_SHAPE) if kind.fields else None
        )
    tensor = kind.message(TypeProto.TENSOR_TYPE)
    if (dtype := DTYPES.get(tensor.integer(TypeProto.ELEM_TYPE), "unknown")) == "unknown":
        return None

    def size(axis: int, dimension: Message) -> Size:
        if TensorShapeProto.DIM_VALUE in dimension and dimension.integer(TensorShapeProto.DIM_VALUE) >= 0:
            return dimension.integer(TensorShapeProto.DIM_VALUE)
        # Even `past + 1` is only a name: files that are in use break such arithmetic.
        if (name := dimension.text(TensorShapeProto.DIM_PARAM).strip()) not in _NO_NAME:
            return Expression("Symbol", (name,))
        return UNKNOWN_SIZE if owner is None else Expression("Symbol", (f"{owner}[{axis}]",))

    dimensions = tensor.message(TypeProto.SHAPE).messages(TensorShapeProto.DIM)
    sizes = tuple(size(*each) for each in enumerate(dimensions))
    return TensorType(dtype, sizes if TypeProto.SHAPE in tensor else ANY_SHAPE)


@dataclass(frozen=True)
class Stored:
    """A tensor that the file holds."""

    name: str
    type: TensorType
    few: tuple[Any, ...] | None = None  # its values, if they are few and plain
    source: tuple[Store, slice] | None = None

    @property
    def size(self) -> int:
        return math.prod(each for each in self.type.shape if isinstance(each, int))

    def load(self) -> NDArray[Any] | None:
        if self.source is not None:
            return self.source[0].load(self, self.source[1])
        import numpy as np

        return None if self.few is None else np.array(self.few, self.type.dtype).reshape(self.type.shape)  # type: ignore[arg-type]


class Store:
    """The model's file, and the files of external data that it names."""

    def __init__(self, file: str) -> None:
        self._file, self._path = file, Path(file).absolute()
        self.data_files: dict[str, Path] = {}

    def describe(self, tensor: Message) -> Stored:
        name, shape = tensor.text(TensorProto.NAME), tuple(tensor.integers(TensorProto.DIMS))
        dtype = DTYPES.get(tensor.integer(TensorProto.DATA_TYPE), "unknown")
        if len(shape) > 64 or min(shape, default=0) < 0:
            raise ValueError(f"{name} has an impossible shape")
        few, count = None, math.prod(shape)
        if tensor.integer(TensorProto.DATA_LOCATION):
            self._locate(tensor)
        elif count <= FEW and dtype in _FORMATS:
            fixed = _fixed_width_data(tensor)
            few = struct.unpack(f"<{count}{_FORMATS[dtype]}", fixed) if fixed else tuple(_integers(tensor))
            if len(few) != count:
                raise ValueError(f"{name} lacks values")
        return Stored(name, TensorType(dtype, shape), few, (self, tensor.span))

    def describe_sparse(self, tensor: Message) -> Stored:
        values = self.describe(tensor.message(SparseTensorProto.VALUES))
        return Stored(
            values.name, TensorType(values.type.dtype, tuple(tensor.integers(SparseTensorProto.DIMS)))
        )

    def load(self, stored: Stored, span: slice) -> NDArray[Any] | None:
        import numpy as np

        if (dtype := stored.type.dtype) not in READABLE_DTYPES:
            return None
        with reporting_damage(self._file, f"the weight {stored.name}"):
            data, width = _read(self._path, span.start, span.stop - span.start), numpy_dtype(dtype).itemsize
            tensor = Message(data, slice(0, len(data)))
            if tensor.integer(TensorProto.DATA_LOCATION):
                raw = _read(*self._locate(tensor), stored.size * width)
            elif not (raw := _fixed_width_data(tensor)):
                raw = np.array(_integers(tensor), np.int64).astype(f"<u{min(width, 8)}").data
            return values_of(raw, dtype).reshape(stored.type.shape)  # type: ignore[arg-type]

    def _locate(self, tensor: Message) -> tuple[Path, int]:
        entries = tensor.pairs(TensorProto.EXTERNAL_DATA)
        location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
        if location not in self.data_files:
            self.data_files[location] = self._data_file(location)
        path, length = self.data_files[location], int(entries.get("length") or 0)
        if min(offset, length) < 0 or offset + length > path.stat().st_size:
            raise ValueError(
                f"{location} ends before {tensor.text(TensorProto.NAME)} does, so it is probably truncated"
            )
        return path, offset

    def _data_file(self, location: str) -> Path:
        path, written = Path(os.path.realpath(self._path.parent / location)), PureWindowsPath(location)
        # A model hub's cache links both files into one other folder.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        if written.anchor or ".." in written.parts or not any(path.is_relative_to(each) for each in folders):
            why, hint = "is outside the model's folder", "save the model again, with its data beside it"
        elif not path.is_file():
            why, hint = "is missing", "copy it too, into the model's folder"
        elif bytes(_read(path, 0, 23)) == b"version https://git-lfs":
            why, hint = "is a Git LFS pointer", "fetch the real file with `git lfs pull`"
        else:
            return path
        message = f"the model's weights are in {quoted(location)}, which {why}"
        raise SpecError(error("damaged-model", message, hint=hint, file=self._file))


def _fixed_width_data(tensor: Message) -> Any:
    data = tensor.bytes(TensorProto.RAW_DATA) or tensor.bytes(TensorProto.FLOAT_DATA)
    return data or tensor.bytes(TensorProto.DOUBLE_DATA)


def _integers(tensor: Message) -> list[int]:
    return [each for field in _VARINTS for each in tensor.integers(field)]


def _read(path: Path, offset: int, length: int) -> memoryview:
    with path.open("rb") as stream:
        stream.seek(offset)
        return memoryview(stream.read(min(length, path.stat().st_size)))
