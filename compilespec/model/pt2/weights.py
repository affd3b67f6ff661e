"""The values of weights, read a tensor at a time."""

from __future__ import annotations

import json
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

from compilespec.model.pt2.container import Container, expect, reporting_damage
from compilespec.model.pt2.pickles import View, find_tensors
from compilespec.model.pt2.values import Json, read_size

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STRIDED = 7
# Exponent bits, bias and the bit patterns that are NaN, for the 8-bit floats that NumPy lacks.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (4, 8, [0x80]),
    "float8_e5m2": (5, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "float8_e5m2fnuz": (5, 16, [0x80]),
}
_NUMPY_DTYPES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_STORED_AS = {
    "bfloat16": "uint16",
    **dict.fromkeys(_FLOAT8, "uint8"),
    **{name: name for name in _NUMPY_DTYPES},
}


class WeightStore:
    """`tables` are the members that list weights: JSON from torch 2.9, a zip with a pickle before."""

    def __init__(self, archive: Container, tables: list[str]) -> None:
        self._archive, self._tables = archive, tables

    def load(self, name: str, dtype: str) -> NDArray[Any] | None:
        with reporting_damage(self._archive.file, f"the weight {name}"):
            if name not in self._places or dtype not in _STORED_AS:
                return None
            return _read_tensor(*self._places[name], dtype)

    @cached_property
    def _places(self) -> dict[str, tuple[Container, str, View]]:
        places = {}
        for table in self._tables:
            if table.endswith(".json"):
                container, folder = self._archive, table.rpartition("/")[0]
                entries = json.loads(container.read(table))["config"]
                views = {name: _raw_view(entry) for name, entry in entries.items() if _is_raw(entry)}
            elif self._archive.size(table):
                container = Container(self._archive.open(table), self._archive.file)
                (pickle,) = (member for member in container.names if member.endswith("/data.pkl"))
                folder, views = pickle.removesuffix(".pkl"), find_tensors(container.read(pickle))
            else:
                continue
            places.update(
                {name: (container, f"{folder}/{view.storage}", view) for name, view in views.items()}
            )
        return places


def _is_raw(entry: Json) -> bool:
    return not entry["use_pickle"] and entry["tensor_meta"]["layout"] == _STRIDED


def _raw_view(entry: Json) -> View:
    def integers(sizes: list[Json]) -> tuple[int, ...]:
        return tuple(expect(int, read_size(size)) for size in sizes)

    meta = entry["tensor_meta"]
    (offset,) = integers([meta["storage_offset"]])
    return View(expect(str, entry["path_name"]), offset, integers(meta["sizes"]), integers(meta["strides"]))


def _read_tensor(container: Container, member: str, view: View, dtype: str) -> NDArray[Any] | None:
    import numpy as np

    stored = np.dtype(_STORED_AS[dtype]).newbyteorder("<")
    if 0 in view.sizes:
        return _widen(np.zeros(0, stored), dtype).reshape(view.sizes)
    if container.size(member) == 0:
        return None  # exported with fake or meta tensors, which have no values
    if min((view.offset, *view.sizes, *view.strides)) < 0:
        raise ValueError("a size or stride is negative")
    axes = list(zip(view.sizes, view.strides, strict=True))
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    if (view.offset + span) * stored.itemsize > container.size(member):
        raise EOFError(f"{member} is shorter than the tensor")
    if math.prod(size for size, stride in axes if stride) > max(span, 2**24):
        return None  # windows that overlap so much that a scan might never end

    stream = container.open(member)
    stream.seek(view.offset * stored.itemsize)
    flat = _widen(np.frombuffer(stream.read(span * stored.itemsize), stored, span), dtype)
    strides = [stride * flat.itemsize if size > 1 else 0 for size, stride in axes]
    return np.ndarray(view.sizes, flat.dtype, flat, strides=strides)


def _widen(stored: NDArray[Any], dtype: str) -> NDArray[Any]:
    import numpy as np

    if dtype == "bfloat16":  # the upper half of a float32
        return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
    if dtype not in _FLOAT8:
        return stored
    exponent_bits, bias, not_numbers = _FLOAT8[dtype]
    steps = 2 ** (7 - exponent_bits)
    exponent, fraction = np.divmod(np.arange(128), steps)
    positive = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    table = np.concatenate([positive, -positive]).astype(np.float32)
    table[not_numbers] = np.nan
    if dtype == "float8_e5m2":
        table[[0x7C, 0xFC]] = np.inf, -np.inf
    widened: NDArray[Any] = table[stored]
    return widened
