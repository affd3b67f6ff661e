"""The values of weights, read a tensor at a time."""

from __future__ import annotations

import json
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

from compilespec.model.magnitudes import READABLE_DTYPES, numpy_dtype, values_of
from compilespec.model.readers.damage import reporting_damage
from compilespec.model.readers.pt2.container import Container, expect
from compilespec.model.readers.pt2.pickles import View, find_tensors
from compilespec.model.readers.pt2.values import Json, read_size

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STRIDED = 7


class WeightStore:
    """Loads an archive's weights. `tables` list them: as JSON from torch 2.9, and in a pickle before."""

    def __init__(self, archive: Container, tables: list[str]) -> None:
        self._archive, self._tables = archive, tables

    def load(self, name: str, dtype: str) -> NDArray[Any] | None:
        with reporting_damage(self._archive.file, f"the weight {name}"):
            if name not in self._places or dtype not in READABLE_DTYPES:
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

    stored = numpy_dtype(dtype)
    if 0 in view.sizes:
        return values_of(b"", dtype).reshape(view.sizes)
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
    flat = values_of(stream.read(span * stored.itemsize), dtype)
    strides = [stride * flat.itemsize if size > 1 else 0 for size, stride in axes]
    return np.ndarray(view.sizes, flat.dtype, flat, strides=strides)
