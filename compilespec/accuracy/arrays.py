"""Values as NumPy arrays, in memory and in `.npz` files. NumPy is imported only when an array needs it."""

import sys
import zipfile
from collections.abc import Mapping
from typing import Any, TypeVar

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import atomic_path
from compilespec.model.magnitudes import numpy_dtype

_Key = TypeVar("_Key")


def imported(module: str, name: str) -> Any:
    """Gives a class for `isinstance`, or () if its module is not imported, as nothing can then be one."""
    return getattr(sys.modules.get(module), name, ())


def is_tensor(value: object) -> bool:
    return isinstance(value, imported("torch", "Tensor"))


def is_numpy(value: object) -> bool:
    return isinstance(value, imported("numpy", "ndarray"))


def is_array(value: object) -> bool:
    return is_numpy(value) or is_tensor(value)


def is_text(value: Any) -> bool:
    return is_numpy(value) and value.dtype.kind in "OSU"


def dtype_name(array: Any) -> str:
    if is_text(array):
        return "string"
    return str(array.dtype.name) if is_numpy(array) else str(array.dtype).removeprefix("torch.")


def to_numpy(value: Any) -> Any:
    """A C-contiguous array in the machine's byte order."""
    if type(value) is imported("numpy", "ndarray") and value.flags.c_contiguous and value.dtype.isnative:
        return value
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


def as_array(value: Any) -> Any:
    """Makes one array of an ONNX sequence or map, such as a classifier's scores, and leaves all else."""
    import numpy as np

    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    if not isinstance(value, list):
        return value.astype(str) if is_text(value) else value
    parts = list(map(as_array, value))
    is_even = len({np.shape(each) for each in parts}) < 2
    return np.array(parts) if is_even else np.concatenate(parts, axis=None)


def numeric(values: Mapping[_Key, Any]) -> dict[_Key, Any]:
    """Converts the arrays, sequences, maps and numbers to NumPy arrays, and drops the rest."""
    import numpy as np

    return {
        name: np.asarray(to_numpy(each))
        for name, each in zip(values, map(as_array, values.values()), strict=True)
        if is_array(each) or isinstance(each, int | float)
    }


def read_arrays(path: str) -> dict[str, Any]:
    """Reads an .npz file, without unpickling anything."""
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
