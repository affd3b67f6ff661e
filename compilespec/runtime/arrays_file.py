"""Reads and writes `.npz` files. Nothing in one is unpickled."""

import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import atomic_path

_HINT = 'make one with numpy.savez("inputs.npz", input_name=array)'


def read_arrays(path: str) -> dict[str, Any]:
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
        raise SpecError(error("unreadable-inputs", message, hint=_HINT, file=path)) from fault


def write_arrays(path: str, arrays: Mapping[str, Any]) -> None:
    # Not numpy.savez, which takes an array called `file` for its own argument.
    with atomic_path(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                storable = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                np.lib.format.write_array(member, storable, allow_pickle=False)
