"""Moves values between NumPy and torch, without a copy where that can be done. Numbers pass unchanged."""

import sys
from typing import Any

import numpy as np


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def dtype_name(array: Any) -> str:
    return array.dtype.name if isinstance(array, np.ndarray) else str(array.dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (it teaches NumPy the name)

    return np.dtype(name)


def as_type(array: Any, dtype: str) -> Any:
    if is_tensor(array):
        return array.to(getattr(sys.modules["torch"], dtype))
    with np.errstate(over="ignore"):  # as in torch, a value beyond the range becomes infinite
        return array.astype(numpy_dtype(dtype), copy=False)


def to_numpy(value: Any) -> Any:
    """A C-contiguous array in the machine's byte order."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        if value.dtype is torch.bfloat16:
            value = value.detach().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        elif type(value) is not torch.Tensor and hasattr(value, "__tensor_flatten__"):
            raise TypeError(f"a {type(value).__name__} has no NumPy form")
        else:
            value = value.numpy(force=True)
    if not isinstance(value, np.ndarray):
        return value
    native = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
    return np.asarray(value, native, order="C")


def to_torch(value: Any, device: Any = "cpu") -> Any:
    if isinstance(value, np.ndarray):
        import torch

        value = to_numpy(value)
        if not value.flags.writeable or any(stride < 0 for stride in value.strides):  # torch takes neither
            value = value.copy()
        if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
            return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(value).to(device)
    return value.detach().to(device) if is_tensor(value) else value
