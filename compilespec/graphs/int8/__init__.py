"""The `quantize` stage's settings and outcomes. It rewrites ONNX, for either format."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from compilespec.core.report import Evidence, Outcome
from compilespec.model.graph import Model
from compilespec.model.uses import Use, UseTracer, kept_by, walk_uses, with_matrices
from compilespec.model.wording import count_of, describe_node
from compilespec.runtime.jobs import Reads
from compilespec.runtime.steps import KINDS, list_kinds
from compilespec.spec.sections import Quantization

QUANTIZE = Reads(*(f"quantization.{name}" for name in Quantization._section.fields))
WEIGHTS, ACTIVATIONS, REDUCE_RANGE, CALIBRATION, KEEP_FLOAT = QUANTIZE.paths
MATMUL, CONVOLUTION, EMBEDDING, RECURRENT = KINDS
KIND_OF_OP = {"MatMul": MATMUL, "Gemm": MATMUL, "Conv": CONVOLUTION, "Gather": EMBEDDING}
KIND_OF_OP |= dict.fromkeys(("LSTM", "GRU", "RNN"), RECURRENT)
Ranges = Mapping[str, Sequence[Sequence[float]]]  # by an activation's name, its lowest and its highest values
Quantize = Callable[[Any], Any]  # from an ONNX model in memory, which it uses up, to another
_NOTHING = "no MatMul, convolution or embedding has a float32 weight that is left to quantise"
_NO_SUMS = "no MatMul or convolution is left to quantise, and an embedding always has 8 bits"
_NO_ACTIVATIONS = "no MatMul or convolution is quantised"
_NO_RANGES = "no activation is left to calibrate"
_IDLE = "it selects no operator that would be quantised"


class Left(NamedTuple):
    """A weight that is still float32."""

    size: int
    address: str  # of an operator that reads it, if that is known
    name: str
    reason: str  # none for a bias or a norm's, which nobody expects in int8


@dataclass
class Tally:
    """One graph, once it is rewritten. Operators go by their addresses."""

    int8: list[tuple[str, str]] = field(default_factory=list)  # each one's kind, and its activations
    changed: dict[str, int] = field(default_factory=dict)  # the size of each one's weight
    kept: dict[str, int] = field(default_factory=dict)
    calibrated: int = 0  # values
    only_zero: int = 0  # values that calibration never saw otherwise
    summing: int = 0  # of those changed, all but the embeddings
    size: int = 0  # of the stored weights that became int8
    left: list[Left] = field(default_factory=list)

    @property
    def integers(self) -> dict[str, int]:
        """Counts the operators of each kind that should run as integers."""
        return dict(Counter(kind for kind, activations in self.int8 if activations != "float"))


def kept_operators(model: Model, quantization: Quantization) -> dict[str, set[int]]:
    """Gives the entries of `keep_float` that select each operator, by its address."""
    uses = [use for _, use in walk_uses(model.graph)]
    entries = kept_by(quantization.keep_float, uses)
    return {use.address: entries[id(use.node)] for use in uses if id(use.node) in entries}


def is_lookup(use: Use) -> bool:
    """Whether its weight is an embedding, as far as the name of its op shows that."""
    return any(each in use.node.op.lower() for each in ("embedding", "gather"))


def outcomes_of(
    model: Model, quantization: Quantization, tallies: Sequence[Tally], left_out: Collection[str]
) -> Iterator[Outcome]:
    int8 = [each for tally in tallies for each in tally.int8]
    changed = sum(sum(tally.changed.values()) for tally in tallies)
    selected = kept_operators(model, quantization)
    yield _of_keep_float(quantization, selected, [name for each in tallies for name in each.kept], "changed")
    if int8:
        note = list_kinds(Counter(kind for kind, _ in int8))
        note += f"; {_share(model, tallies, left_out)}" if changed else ", as the model had them"
        yield Outcome(WEIGHTS, "int8", "changed", note)
    else:
        yield Outcome(WEIGHTS, note=_NOTHING)

    modes = {activations for kind, activations in int8 if kind in (MATMUL, CONVOLUTION)}
    if not modes:
        yield Outcome(ACTIVATIONS, note=_NO_ACTIVATIONS)
    else:
        found = quantization.activations if quantization.activations in modes else min(modes)
        note = "" if found == quantization.activations else "the model is quantised already"
        if zeros := sum(tally.only_zero for tally in tallies):
            note = f"{count_of(zeros, 'value')} stayed in float, as calibration showed only zeros there"
        yield Outcome(ACTIVATIONS, found, "read-back", note)
    if any(tally.summing for tally in tallies):
        yield Outcome(REDUCE_RANGE, quantization.reduce_range, "changed")
    else:
        yield Outcome(REDUCE_RANGE, note=_NO_SUMS)
    if calibrated := sum(tally.calibrated for tally in tallies):
        yield Outcome(CALIBRATION, "applied", "measured", f"the ranges of {count_of(calibrated, 'value')}")
    else:
        yield Outcome(CALIBRATION, note=_NO_RANGES)


def _share(model: Model, tallies: Sequence[Tally], left_out: Collection[str]) -> str:
    """Says how much became int8, and why the largest weight that did not."""
    left, tracer = [Left(*each) for tally in tallies for each in tally.left], UseTracer(model.graph, ())
    operators = {use.address: use.node for _, use in walk_uses(model.graph)}
    counted = {address for tally in tallies for address in tally.kept}  # A dump has them all.
    for weight in (each for each in model.weights if each.type.dtype == "float32") if left_out else ():
        users = [use.address for use in tracer.uses_of(weight.input)]
        if users and all(each.split()[0] in left_out and each not in counted for each in users):
            why = "the plan leaves it out" if weight.type.shape[1:] else ""
            left.append(Left(math.prod(cast(list[int], weight.type.shape)), users[0], weight.name, why))
    size = sum(tally.size for tally in tallies)
    note = f"{math.floor(size / (size + sum(each.size for each in left) or 1) * 1000) / 10:g}% of the weights"
    if (largest := max((each for each in left if each.reason), default=None)) is None:
        return note
    node = operators.get(largest.address)
    name = f"the weight of {describe_node(node)}" if node else largest.name
    return f"{note}; the largest in float32 is {name} ({largest.size:,} values), as {largest.reason}"


def foresee(model: Model, quantization: Quantization) -> Iterator[Outcome]:
    """Predicts the outcomes of `quantize` from the model's description."""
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
