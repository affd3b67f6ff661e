"""Questions about one tensor."""

from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray


def is_dense(weight: Any) -> TypeGuard[torch.Tensor]:
    """Whether this is an ordinary tensor, and not a sparse one, a subclass or an object."""
    return type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout is torch.strided


def is_float32(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dtype is torch.float32


def as_bytes(weight: torch.Tensor) -> NDArray[np.uint8]:
    """Works for the types that NumPy lacks, and makes no copy of a contiguous weight."""
    flat = weight.detach().resolve_conj().contiguous().as_strided([weight.numel()], [1])
    return flat.view(torch.uint8).numpy()
