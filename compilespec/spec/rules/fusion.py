"""Rules for the sizes and indices of `fusion`."""

from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, error
from compilespec.spec.scopes import Spec


def ranges(spec: Spec) -> Iterator[Diagnostic]:
    fusion = spec.fusion
    start, end, smallest = fusion.start_index or 0, fusion.end_index, fusion.min_group_size
    if end is not None and end <= start:
        message = f"no operator lies in [{start}, {end}), so nothing would be compiled"
        yield error("empty-index-range", message, ("fusion", "end_index"), hint="end_index is exclusive")
    if fusion.max_group_size is not None and smallest > fusion.max_group_size:
        message = f"{smallest} is above max_group_size, {fusion.max_group_size}, so no group could form"
        yield error("min-above-max", message, ("fusion", "min_group_size"))
