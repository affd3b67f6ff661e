"""What comparing with the reference has found."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from compilespec.accuracy.samples import GIVEN


class Comparison(NamedTuple):
    """One batch against the reference."""

    name: str  # its file, or "batches[2]"
    error: float = 0.0
    output: str = (
        ""  # the output, or the written input or buffer, that is furthest off; "" if all was padding
    )
    device: str = ""
    built_in: float = 0.0  # the error by the spec's `metric`, where `error` is by a function
    relative: float = (
        0.0  # the relative L2 error, which still ranks two results where `top1` calls them equal
    )
    is_write: bool = False
    is_masked: bool = False  # the output's padding was left out


class Diagnosis(NamedTuple):
    """What is to blame for a wrong result."""

    hint: str | None = None
    is_excused: bool = False  # No setting would help, or the build's author has accepted the error.


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The errors on some batches, each the largest of any device, counted output and write."""

    batches: tuple[Comparison, ...] = field(default=(), repr=False)
    outputs: Mapping[str, Comparison] = field(default_factory=dict, repr=False)  # where each is furthest off
    metric: str = ""  # the spec's, or the name of a function
    tolerance: float | None = None
    met: bool = True  # With no tolerance, it says that no batch is far off.
    hint: str | None = None  # what to do, if it is not met
    # The rest is for the report of a launch.
    origin: str = GIVEN
    is_excused: bool = False  # as in a Diagnosis
    is_stored: bool = False  # The batches are those that a build holds.
    is_binding: bool = True  # If not, it only gives a first impression, and the first call decides.
    skipped: str = ""  # why nothing was compared

    @property
    def errors(self) -> list[float]:
        """One for each batch, in order."""
        return [each.error for each in self.batches]

    @property
    def mean(self) -> float:
        """Without the batches that were all padding."""
        errors = [each.error for each in self.batches if each.output]
        return sum(errors) / max(len(errors), 1)

    @property
    def worst(self) -> float:
        return max(self.errors, default=0.0)

    def __repr__(self) -> str:
        figures = f"mean={self.mean:.3g}, worst={self.worst:.3g}, tolerance={self.tolerance}, met={self.met}"
        return f"Evaluation(batches={len(self.batches)}, metric={self.metric!r}, {figures})"

    def to_dynamic(self) -> dict[str, Any]:
        batches = [
            {"name": each.name, "error": spelt(each.error), "output": each.output, "device": each.device}
            for each in self.batches
        ]
        outputs = {
            name: {"error": spelt(each.error), "batch": each.name} for name, each in self.outputs.items()
        }
        figures = {
            "mean": spelt(self.mean),
            "worst": spelt(self.worst),
            "errors": list(map(spelt, self.errors)),
        }
        verdict = {"metric": self.metric, "tolerance": self.tolerance, "met": self.met}
        return verdict | figures | {"outputs": outputs, "batches": batches}


def joined(first: Evaluation, others: Iterable[Evaluation]) -> Evaluation:
    """Adds more batches of the same origin, and keeps nothing else of them."""
    batches, outputs, hint, met = list(first.batches), dict(first.outputs), first.hint, first.met
    for other in others:
        batches += other.batches
        keep_worst(outputs, other.outputs.values())
        hint, met = hint or other.hint, met and other.met
    return replace(first, batches=tuple(batches), outputs=outputs, hint=hint, met=met)


def evaluation_from(data: Mapping[str, Any]) -> Evaluation:
    """Reads what `json` made of its fields."""
    batches = tuple(Comparison(*each) for each in data["batches"])
    outputs = {name: Comparison(*each) for name, each in data["outputs"].items()}
    return Evaluation(**{**data, "batches": batches, "outputs": outputs})


def spelt(error: float) -> float | str:
    """Gives an error as JSON can hold it, which has no infinity."""
    return "Infinity" if error == math.inf else error


def keep_worst(by_output: dict[str, Comparison], found: Iterable[Comparison]) -> None:
    for each in found:
        if each.output not in by_output or each.error > by_output[each.output].error:
            by_output[each.output] = each
