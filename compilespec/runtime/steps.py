"""The steps of a job: its groups, and how they are wired. It is plain data, so it needs no framework."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from compilespec.core.report import Outcome, plain
from compilespec.model.graph import Format
from compilespec.model.wording import count_of
from compilespec.runtime.records import read_record

WEIGHTS_FILE = "weights.bin"  # beside the graphs whose weights it holds
StoreWeight = Callable[[Any], int]  # puts these bytes into that file, and gives their offset
# The kinds of operator that can be quantised: the key that builds and plug-ins use, and the word for each.
KINDS = {
    "product": "MatMul",
    "convolution": "convolution",
    "table": "embedding",
    "recurrence": "recurrent layer",
}


def list_kinds(counts: Mapping[str, int], of: Mapping[str, int] | None = None) -> str:
    """Words them as "36 MatMuls, 2 embeddings", or as "30 of 36 MatMuls"."""
    totals = {
        kind: count_of(total, word) for kind, word in KINDS.items() if (total := (of or counts).get(kind))
    }
    return ", ".join(f"{counts.get(kind, 0):,} of {total}" if of else total for kind, total in totals.items())


@dataclass(frozen=True)
class GroupEntry:
    """One step of the plan: what it takes and gives."""

    compiled: bool  # by the spec's backend; if not, by the one that runs what is left out
    inputs: list[str]
    outputs: list[str]
    numbers: list[str]  # the outputs that are Python numbers, which a backend may return as arrays
    operators: list[str]  # their names in the plan
    float_types: list[str]  # the floating-point types that its operators compute in
    has_int8: bool = False
    activations: str | None = None  # of `quantization`, where that was applied
    integers: dict[str, int] = dataclasses.field(default_factory=dict)  # what should run so, by kind
    # With `axes`, each input's least, typical and largest shape, or nothing where those are not all known.
    shapes: list[list[list[int]]] = dataclasses.field(default_factory=list)


@dataclass(frozen=True)
class JobSteps:
    groups: list[GroupEntry]
    results: list[str]
    literals: dict[str, Any]  # the results that are constants
    format: Format = "torch"  # of the model, which decides what runs the steps that are left out
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    calibration: list[str] = dataclasses.field(default_factory=list)  # the SHA-256 of each file
    input_ranges: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # that those had, by name
    # With `padding.skip`, by the position of each output that gets zeros, where the mask's axes are in it.
    zeroed: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def dtypes(self) -> list[str]:
        """The types that it computes in."""
        return [each for group in self.groups for each in (["int8"] if group.has_int8 else group.float_types)]

    def to_json(self) -> str:
        return json.dumps(self, default=lambda part: vars(part) if type(part) in _PARTS else plain(part))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return read_record(cls, json.loads(text))

    def last_uses(self) -> list[list[str]]:
        """For each group, the values that nothing needs after it."""
        last = {name: index for index, group in enumerate(self.groups) for name in group.inputs}
        freed: list[list[str]] = [[] for _ in self.groups]
        for name in last.keys() - set(self.results):
            freed[last[name]].append(name)
        return freed


_PARTS = (JobSteps, GroupEntry, Outcome)
