"""The `quantize` stage: what it reads, and what it says of that. It rewrites ONNX, for either format."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from compilespec.core.report import Evidence, Outcome
from compilespec.model.graph import Model
from compilespec.model.uses import Use, kept_by, walk_uses, with_matrices
from compilespec.model.wording import count_of
from compilespec.runtime.jobs import Reads
from compilespec.runtime.steps import KINDS, list_kinds
from compilespec.spec.sections import Quantization

QUANTIZE = Reads(*(f"quantization.{name}" for name in Quantization._section.fields))
WEIGHTS, ACTIVATIONS, REDUCE_RANGE, CALIBRATION, KEEP_FLOAT = QUANTIZE.paths
MATMUL, CONVOLUTION, EMBEDDING = KINDS
KIND_OF_OP = {"MatMul": MATMUL, "Gemm": MATMUL, "Conv": CONVOLUTION, "Gather": EMBEDDING}
Ranges = Mapping[str, Sequence[float]]  # the lowest and the highest value of each activation, by its name
Quantize = Callable[[Any], Any]  # from an ONNX model in memory, which it uses up, to another
_NOTHING = "no MatMul, convolution or embedding has a float32 weight that is left to quantise"
_NO_SUMS = "no MatMul or convolution is left to quantise, and an embedding always has 8 bits"
_NO_ACTIVATIONS = "no MatMul or convolution is quantised"
_NO_RANGES = "no activation is left to calibrate"
_IDLE = "it selects no operator that would be quantised"


@dataclass
class Tally:
    """One graph, once it is rewritten. Operators go by their addresses."""

    int8: list[tuple[str, str]] = field(default_factory=list)  # each one's kind, and its activations
    changed: dict[str, int] = field(default_factory=dict)  # the size of each one's weight
    kept: dict[str, int] = field(default_factory=dict)
    calibrated: int = 0  # values
    summing: int = 0  # of those changed, the MatMuls and convolutions

    @property
    def integers(self) -> dict[str, int]:
        """How many of each kind should run as integers."""
        return dict(Counter(kind for kind, activations in self.int8 if activations != "float"))


def kept_operators(model: Model, quantization: Quantization) -> dict[str, set[int]]:
    """By its address, the entries of `keep_float` that select each."""
    uses = [use for _, use in walk_uses(model.graph)]
    entries = kept_by(quantization.keep_float, uses)
    return {use.address: entries[id(use.node)] for use in uses if id(use.node) in entries}


def is_lookup(use: Use) -> bool:
    """Whether its weight is an embedding, as far as the name of its op shows that."""
    return any(each in use.node.op.lower() for each in ("embedding", "gather"))


def outcomes_of(model: Model, quantization: Quantization, tallies: Sequence[Tally]) -> Iterator[Outcome]:
    int8 = [each for tally in tallies for each in tally.int8]
    changed = sum(sum(tally.changed.values()) for tally in tallies)
    selected = kept_operators(model, quantization)
    yield _of_keep_float(quantization, selected, [name for each in tallies for name in each.kept], "changed")
    if int8:
        note = list_kinds(Counter(kind for kind, _ in int8)) + ("" if changed else ", as the model had them")
        yield Outcome(WEIGHTS, "int8", "changed", note)
    else:
        yield Outcome(WEIGHTS, note=_NOTHING)

    modes = {activations for kind, activations in int8 if kind != EMBEDDING}
    if not modes:
        yield Outcome(ACTIVATIONS, note=_NO_ACTIVATIONS)
    else:
        found = quantization.activations if quantization.activations in modes else min(modes)
        note = "" if found == quantization.activations else "the model is quantised already"
        yield Outcome(ACTIVATIONS, found, "read-back", note)
    if any(tally.summing for tally in tallies):
        yield Outcome(REDUCE_RANGE, quantization.reduce_range, "changed")
    else:
        yield Outcome(REDUCE_RANGE, note=_NO_SUMS)
    if calibrated := sum(tally.calibrated for tally in tallies):
        yield Outcome(CALIBRATION, "applied", "measured", f"the ranges of {count_of(calibrated, 'value')}")
    else:
        yield Outcome(CALIBRATION, note=_NO_RANGES)


def foresee(model: Model, quantization: Quantization) -> Iterator[Outcome]:
    """What `quantize` will say, as far as the model's description shows it."""
    if not quantization.weights:
        return
    candidates, selected = with_matrices(model), kept_operators(model, quantization)
    yield _of_keep_float(quantization, selected, [use.address for use in candidates], "unfinished")
    left = [use for use in candidates if use.address not in selected]
    yield Outcome(WEIGHTS, None, "unfinished") if left else Outcome(WEIGHTS, note=_NOTHING)
    has_sums = not all(map(is_lookup, left))
    for path, idle in ((ACTIVATIONS, _NO_ACTIVATIONS), (REDUCE_RANGE, _NO_SUMS), (CALIBRATION, _NO_RANGES)):
        yield Outcome(path, None, "unfinished") if has_sums else Outcome(path, note=idle)


def _of_keep_float(
    quantization: Quantization,
    selected: Mapping[str, set[int]],
    candidates: Collection[str],
    evidence: Evidence,
) -> Outcome:
    kept = {name: selected[name] for name in candidates if name in selected}
    if not kept:
        return Outcome(KEEP_FLOAT, note=_IDLE, idle=_IDLE if quantization.keep_float else "")
    entries = [quantization.keep_float[entry] for entry in sorted(set().union(*kept.values()))]
    return Outcome(KEEP_FLOAT, entries, evidence, f"{count_of(len(kept), 'operator')} kept", _IDLE)
