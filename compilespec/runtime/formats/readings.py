"""What a format's survey of ranges tells `tune`, in no framework's terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from compilespec.model.graph import Node
from compilespec.spec.selectors import Selector

Kind = Literal["overflow", "underflow", "reduction", "mask", "rounding", "unsupported"]
Distance = Callable[[Sequence[Any], Sequence[Any]], float]  # of outputs from those expected
LONG = 1024  # values added up for each result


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
    """Of two symptoms, the greater explains more."""

    is_cause: bool  # the trouble starts here, and is not handed on from a neighbour
    severity: float
    kind: Kind
    text: str  # follows the operator's name


@dataclass
class Reading:
    gives: float = 0.0
    reads: float = 0.0
    loss: float = 0.0  # the error of this operator alone, with its inputs and its result rounded
    length: int = 0  # of a reduction
    symptom: Symptom | None = None
    running_sum: Symptom | None = None  # torch's CPU kernels hide it, so no trial can show it

    def suspect(self, symptom: Symptom) -> None:
        self.symptom = max(symptom, self.symptom or symptom)

    @property
    def is_long_reduction(self) -> bool:
        return self.length >= LONG


@dataclass(frozen=True)
class Shares:
    """What is in 16 bits, out of all that was float32."""

    weights: float | None  # None for a model without any
    operators: float
    reduced: frozenset[Operator]


class Survey(Protocol):
    """Gathers readings over any number of batches. Infinities and masks are left out of all of them."""

    readings: dict[Operator, Reading]  # in the order that the operators run

    def add(self, inputs: Sequence[Any], compute: str) -> None: ...

    def shares(self, lowered: Any) -> Shares:
        """`lowered` is what `lower` made of the program that is surveyed."""
