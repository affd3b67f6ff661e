"""Arrays: between NumPy and torch, without a copy where that can be done, and in `.npz` files.

Numbers pass unchanged. Neither library is imported until an array needs it, as checking a spec needs none.
"""

import sys
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import atomic_path
from compilespec.model.magnitudes import numpy_dtype as numpy_dtype


class Results(NamedTuple):
    """All that a call does."""

    outputs: list[Any]
    written: dict[str, Any]  # the new values of inputs and weights, by their names in the graph


def imported(module: str, name: str) -> Any:
    """A class for `isinstance`, or none at all: if its module is not imported, nothing can be one."""
    return getattr(sys.modules.get(module), name, ())


def is_tensor(value: object) -> bool:
    return isinstance(value, imported("torch", "Tensor"))


def is_numpy(value: object) -> bool:
    return isinstance(value, imported("numpy", "ndarray"))


def is_array(value: object) -> bool:
    return is_numpy(value) or is_tensor(value)


def dtype_name(array: Any) -> str:
    return str(array.dtype.name) if is_numpy(array) else str(array.dtype).removeprefix("torch.")


def as_type(array: Any, dtype: str) -> Any:
    if is_tensor(array):
        return array.to(getattr(sys.modules["torch"], dtype))
    with sys.modules["numpy"].errstate(over="ignore"):  # As in torch, what is too large becomes infinite.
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
    if not is_numpy(value):
        return value
    native = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
    return sys.modules["numpy"].asarray(value, native, order="C")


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
    return to_torch(value).clone() if is_tensor(value) else to_numpy(value).copy()


def next_float32(value: Any) -> Any:
    """With each fraction one step further from zero. Whole numbers stay, as they may be masks or counts."""
    if not is_array(value) or dtype_name(value) != "float32":
        return value
    np, array = sys.modules["numpy"], to_numpy(value)
    moved = np.where(array == np.trunc(array), array, np.nextafter(array, np.copysign(np.inf, array)))
    return to_torch(moved, value.device) if is_tensor(value) else moved


def are_equal(first: Any, second: Any) -> bool:
    return bool(sys.modules["numpy"].array_equal(to_numpy(first), to_numpy(second)))


def share_memory(first: Any, second: Any) -> bool:
    if not is_array(first) or not is_array(second):
        return False
    if any(is_tensor(each) and not each.is_cpu for each in (first, second)):
        storages = [each.untyped_storage().data_ptr() for each in (first, second) if is_tensor(each)]
        return len(storages) == 2 and storages[0] == storages[1]
    torch = sys.modules.get("torch")
    raw = (
        each.view(torch.int16) if torch and each.dtype is torch.bfloat16 else each for each in (first, second)
    )
    return bool(
        sys.modules["numpy"].shares_memory(
            *(each.numpy(force=True) if is_tensor(each) else each for each in raw)
        )
    )


def numeric(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are arrays or numbers, as NumPy arrays."""
    import numpy as np

    return {
        name: np.asarray(to_numpy(each))
        for name, each in values.items()
        if is_array(each) or isinstance(each, int | float)
    }


def read_arrays(path: str) -> dict[str, Any]:
    """Nothing in the file is unpickled."""
    import numpy as np

    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as fault:
        message = f"cannot read the inputs: {fault.strerror or fault}"
        raise SpecError(error("unreadable-inputs", message, file=path)) from fault
    except Exception as fault:  # zipfile, zlib and NumPy's header parser each have types of their own
        message = f"not an .npz file of numeric arrays: {fault}"
        hint = 'make one with numpy.savez("inputs.npz", input_name=array)'
        raise SpecError(error("unreadable-inputs", message, hint=hint, file=path)) from fault


def write_arrays(path: str, arrays: Mapping[str, Any]) -> None:
    import numpy as np

    # Not numpy.savez, which takes an array called `file` for its own argument.
    with atomic_path(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                storable = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                np.lib.format.write_array(member, storable, allow_pickle=False)
