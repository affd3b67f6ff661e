"""Converts, copies and compares values that may be NumPy arrays or torch tensors. Numbers pass unchanged."""

import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from compilespec.accuracy.arrays import is_array, is_numpy, is_tensor, to_numpy
from compilespec.model.magnitudes import numpy_dtype


def as_type(array: Any, dtype: str) -> Any:
    if is_tensor(array):
        return array.to(getattr(sys.modules["torch"], dtype))
    with sys.modules["numpy"].errstate(over="ignore"):  # As in torch, what is too large becomes infinite.
        return array.astype(numpy_dtype(dtype), copy=False)


def to_torch(value: Any, device: Any = "cpu") -> Any:
    if is_numpy(value):
        import torch

        value = to_numpy(value)
        if not value.flags.writeable or any(stride < 0 for stride in value.strides):  # torch takes neither
            value = value.copy()
        if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
            return torch.from_numpy(value.view("int16")).view(torch.bfloat16).to(device)
        return torch.from_numpy(value).to(device)
    return value.detach().to(device) if is_tensor(value) else value


def copied(value: Any) -> Any:
    return value.detach().clone() if is_tensor(value) else to_numpy(value).copy()


def has_nan(value: Any) -> bool:
    """Looks for a NaN by taking the maximum, which is one pass with no copy."""
    return 0 not in value.shape and math.isnan(value.detach().max() if is_tensor(value) else value.max())


def zeroed(value: Any, mask: Any, axes: Sequence[int]) -> Any:
    """Gives a copy with zeros where the mask, which has these axes of it, is 0."""
    result, is_padding = value.clone() if is_tensor(value) else value.copy(), to_numpy(mask) == 0
    if is_tensor(result):
        result.movedim(tuple(axes), (0, 1))[to_torch(is_padding, result.device)] = 0
    else:
        sys.modules["numpy"].moveaxis(result, axes, (0, 1))[is_padding] = 0
    return result


def are_equal(first: Any, second: Any) -> bool:
    return bool(sys.modules["numpy"].array_equal(to_numpy(first), to_numpy(second)))


def share_memory(first: Any, second: Any) -> bool:
    if not is_array(first) or not is_array(second):
        return False
    devices = {str(each.device) if is_tensor(each) else "cpu" for each in (first, second)}
    return len(devices) == 1 and bool(sys.modules["numpy"].shares_memory(*map(_addresses, (first, second))))


def _addresses(value: Any) -> Any:
    """Gives an array at a tensor's addresses, on any device. It must never be read."""
    if not is_tensor(value):
        return value
    width = value.element_size()
    interface = {
        "version": 3,
        "data": (value.data_ptr() or width, True),  # An empty tensor has no address.
        "typestr": f"|V{width}",
        "shape": tuple(value.shape),
        "strides": tuple(width * step for step in value.stride()),
    }
    return sys.modules["numpy"].asarray(SimpleNamespace(__array_interface__=interface))
