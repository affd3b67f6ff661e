"""Questions about one weight."""

from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray


def is_dense(weight: Any) -> TypeGuard[torch.Tensor]:
    """Whether this is an ordinary tensor, and not a sparse one, a subclass or an object."""
    return type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout is torch.strided


def as_bytes(weight: torch.Tensor) -> NDArray[np.uint8]:
    """Works for the types that NumPy lacks, and makes no copy of a contiguous weight."""
    flat = weight.detach().resolve_conj().contiguous().as_strided([weight.numel()], [1])
    return flat.view(torch.uint8).numpy()
