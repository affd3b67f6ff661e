"""One fault that repeats over many inputs, as one diagnostic."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic, quoted

if TYPE_CHECKING:
    from compilespec.spec.sections import Input

InputFault = tuple[str, Diagnostic]  # with the input's name, as the message has it
_FEW = 2  # faults in different places, which are worth a line each


def folded(faults: Iterable[InputFault]) -> Iterator[Diagnostic]:
    """Merges the faults that share a path, as a glob's do, or that differ only in the input's name."""
    found = list(faults)
    in_place = Counter((fault.code, fault.path) for _, fault in found if fault.path)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, (name, fault) in enumerate(found):
        is_shared = in_place[fault.code, fault.path] > 1
        kind = fault.path if is_shared else f" {fault.message}".replace(f" {name}", "", 1)
        groups[fault.severity, fault.code, kind].append(index)
    kept: dict[int, Diagnostic] = {}
    for first, *rest in groups.values():
        fault = found[first][1]
        if len(rest) >= _FEW or (rest and in_place[fault.code, fault.path] > 1):
            others = _span([found[index][0] for index in rest])
            kept[first] = dataclasses.replace(fault, message=f"{fault.message}; likewise for {others}")
        else:
            kept |= {index: found[index][1] for index in (first, *rest)}
    return (kept[index] for index in sorted(kept))


def label_of(entry: Input, position: int) -> str:
    return f"entry {position}" if entry.name is None else quoted(entry.name)


def _span(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= _FEW else f"{len(names):,} more, {names[0]} to {names[-1]}"
