"""The `skip` stage's settings and outcomes. It rewrites ONNX, for either format."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from compilespec.core.report import Outcome
from compilespec.model import outputs
from compilespec.model.wording import count_of
from compilespec.runtime.jobs import Reads

SKIP = Reads("padding.mask", "padding.skip")


class Skipped(NamedTuple):
    """How many of a graph's MatMuls with a weight skip padding, and the sizes of their weights."""

    matmuls: int = 0
    of_matmuls: int = 0
    size: int = 0
    of_size: int = 0


def outcomes_of(groups: Iterable[Skipped], mask: str) -> Iterator[Outcome]:
    total = Skipped(*map(sum, zip(*groups, strict=True)))
    if not total.matmuls:
        yield Outcome(outputs.SKIP, note=f"no compiled MatMul has a row for each position of {mask}")
        return
    share = f"{total.matmuls:,} of {count_of(total.of_matmuls, 'MatMul')}"
    note = f"{share}, with {total.size / total.of_size:.0%} of their weights, compute only real tokens"
    yield from (Outcome(outputs.SKIP, True, "changed", note), Outcome(outputs.MASK, mask, "changed"))
