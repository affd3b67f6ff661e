"""Names a set of operators with as few selectors as will do."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from compilespec.spec.selectors import Selector

T = TypeVar("T")


def fewest_selectors(
    wanted: Sequence[T], options: Mapping[Selector, Collection[T]]
) -> dict[Selector, list[T]]:
    """Covers `wanted` greedily, in its order. Of equal options it takes the narrowest, then the first."""
    chosen, left = {}, list(wanted)
    while left:
        selector = max(
            options, key=lambda each: (len(set(left).intersection(options[each])), -len(options[each]))
        )
        chosen[selector] = [each for each in left if each in options[selector]]
        left = [each for each in left if each not in options[selector]]
    return dict(sorted(chosen.items(), key=lambda item: wanted.index(item[1][0])))
