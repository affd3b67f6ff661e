"""Finds padding, and likely attention masks, in the batches of a search."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from compilespec.accuracy.arrays import is_array, to_numpy
from compilespec.accuracy.samples import Sample
from compilespec.core.diagnostics import Diagnostic, warning
from compilespec.model.outputs import MASK
from compilespec.spec.compile_spec import CompileSpec


def has_padding(spec: CompileSpec, samples: Sequence[Sample]) -> bool:
    return spec.padding.mask is not None and not all(
        to_numpy(each.inputs[spec.padding.mask]).all() for each in samples
    )


def unnamed_masks(spec: CompileSpec, samples: Sequence[Sample]) -> Iterator[Diagnostic]:
    """Warns of an input that looks like a mask. Skipping zeroes outputs, so only the user can choose it."""
    for name in samples[0].inputs if spec.padding.mask is None else ():
        if _looks_like_a_mask(name, [each.inputs[name] for each in samples]):
            message = (
                f"{name} looks like a mask; without it, padded positions count in the error and take time"
            )
            hint = f"if it is, set padding.mask to {name}, and search tries padding.skip too"
            yield warning("unnamed-mask", message, MASK, hint=hint)


def _looks_like_a_mask(name: str, batches: Sequence[Any]) -> bool:
    """Whether an input looks like an attention mask.

    Each row has a run of ones at one end. So have the segments of a pair, but never a full row.
    """
    if not all(is_array(each) and each.ndim == 2 and each.shape[1] for each in batches):
        return False
    rows = [row for each in batches for row in to_numpy(each)]
    are_runs = all(np.isin(row, (0, 1)).all() and np.count_nonzero(row[1:] != row[:-1]) <= 1 for row in rows)
    are_full = {bool(row.all()) for row in rows}
    return are_runs and False in are_full and (True in are_full or "mask" in name.lower())
