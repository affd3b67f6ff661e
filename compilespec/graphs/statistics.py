"""Activation statistics, which tell `tune` where 16 bits will not do, in no framework's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from compilespec.graphs.magnitudes import Magnitude
from compilespec.model.graph import Node
from compilespec.spec.selectors import Selector

Kind = Literal["overflow", "underflow", "reduction", "mask", "rounding", "unsupported"]
LONG = 1024  # values added up for each result
# A kernel for one of these holds a running sum, which is the result, to this power, times the length.
_AVERAGES = {"mean": 1, "nanmean": 1, "adaptive_avg_pool1d": 1, "adaptive_avg_pool2d": 1}
_AVERAGES |= {"adaptive_avg_pool3d": 1, "_adaptive_avg_pool2d": 1, "mse_loss": 1, "l1_loss": 1}
_AVERAGES |= {"var": 1, "std": 2}
SUMS = {"sum", "nansum", "logsumexp", "norm", "linalg_norm", "linalg_vector_norm", "dot", *_AVERAGES}


@dataclass(eq=False)
class Operator:
    """One of the author's operators that computes with float32 values."""

    node: Node
    enclosing: tuple[Node, ...]
    position: int
    calls: list[Any] = field(default_factory=list)  # the format's own nodes for it
    producers: list["Operator"] = field(default_factory=list)
    weights: int = 0  # elements of the matrices and kernels that it reads; vectors cost next to nothing

    def is_selected_by(self, selector: Selector) -> bool:
        return any(selector.matches(node) for node in (self.node, *self.enclosing))


@dataclass(frozen=True, order=True)
class Symptom:
    """A sign that an operator goes wrong in 16 bits. Of two, the greater explains more."""

    is_cause: bool  # the trouble starts here, and is not handed on from a neighbour
    severity: float
    kind: Kind
    text: str  # follows the operator's name


@dataclass
class OperatorStats:
    gives: float = 0.0
    reads: float = 0.0
    loss: float = 0.0  # the error of this operator alone, with its inputs and its result rounded
    length: int = 0  # of a reduction
    symptom: Symptom | None = None
    running_sum: Symptom | None = None  # CPU kernels hide it, so no trial can show it

    def suspect(self, symptom: Symptom) -> None:
        self.symptom = max(symptom, self.symptom or symptom)

    def record(
        self, op: str, magnitude: Magnitude, inputs: Sequence[Magnitude], length: int, limit: float
    ) -> bool:
        """Records one call of the operator, whose bare name is `op`.

        Says whether its ranges show a symptom.
        """
        peak, reads = magnitude.peak, max((each.peak for each in inputs), default=0.0)
        self.gives, self.reads = max(self.gives, peak), max(self.reads, reads)
        self.length = max(self.length, length)
        if (power := _AVERAGES.get(op)) and length >= LONG and (total := peak**power * length) > limit:
            text = f"adds up {length:,} values to {total:.2g}, which overflows on some accelerators"
            symptom = Symptom(True, total, "reduction", text)
            self.running_sum = max(symptom, self.running_sum or symptom)

        if reads <= limit < peak and length >= LONG:
            self.suspect(Symptom(True, peak, "reduction", f"adds up {length:,} values to {peak:.2g}"))
        elif peak > limit:
            self.suspect(Symptom(reads <= limit, peak, "overflow", f"reaches {peak:.2g}"))
        elif reads > limit:
            self.suspect(Symptom(False, reads, "overflow", f"reads values up to {reads:.2g}"))
        elif magnitude.has_masked_row:
            text = "holds a row that is masked throughout, where a saturated mask gives other results"
            self.suspect(Symptom(True, 0.0, "mask", text))
        else:
            return False
        return True

    @property
    def is_long_reduction(self) -> bool:
        return self.length >= LONG


@dataclass(frozen=True)
class Shares:
    """What is in 16 bits, out of all that was float32."""

    weights: float | None  # None for a model without any
    operators: float
    reduced: frozenset[Operator]


class ActivationStatistics(Protocol):
    """Gathers statistics over any number of batches. Infinities and masks are left out of all of them."""

    by_operator: dict[Operator, OperatorStats]  # in the order that the operators run

    def add(self, inputs: Sequence[Any], compute: str) -> None: ...

    def shares(self, lowered: Any) -> Shares:
        """Measures how much is in 16 bits in `lowered`, which `lower` made of the measured program."""
