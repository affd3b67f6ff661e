"""What float16 would do to the model's weights and constants, and to its long sums."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from compilespec.core.diagnostics import Diagnostic, error, warning
from compilespec.core.keypath import KeyPath
from compilespec.model.checks.inputs import largest_symbols
from compilespec.model.checks.reductions import reduced_length
from compilespec.model.checks.spans import Spans, short_name
from compilespec.model.effects import only_moves_data
from compilespec.model.graph import Graph, Model, Node, Ref, TensorType, Weight
from compilespec.model.magnitudes import FP16_MAX, FP16_OVERFLOW, FP16_UNDERFLOW, Fp16Fit
from compilespec.model.masks import APPLYING, SCALING, Mask, constant_as_mask, stored_as_mask
from compilespec.model.plan import Plan
from compilespec.model.shapes.symbols import Expression, evaluate
from compilespec.model.uses import Use, UseTracer, walk_uses
from compilespec.model.wording import any_layer, describe_node, list_selectors, selectors_for
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import launched_scopes
from compilespec.spec.sections import Precision
from compilespec.spec.selectors import matcher

MAX_REPORTS = 10  # of each kind
_MOST_SELECTORS = 24  # in a hint
_EXACT_INTEGERS = 2048
_SCANNED_DTYPES = ("float32", "bfloat16", "float64")
# Where an integer is a tensor element, and not a size or an index.
_ELEMENT_ARGUMENTS = ("self", "other", "value", "fill_value", "alpha", "s")


@dataclass(frozen=True)
class _Finding:
    kind: Literal["overflow", "underflow", "reduction", "integers"]
    subject: str  # findings with the same one are reported together
    message: str
    uses: tuple[Use, ...]
    size: float = 1.0  # of the value that is out of range
    is_certain: bool = False  # a value will be wrong, whatever the inputs


@except_for(plan="skip", tune="skip")  # tuning measures what this can only predict
def ranges(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    checker = Fp16Checker(model)
    for index in launched_scopes(spec):
        if spec.value_in_force(index, "precision", "compute") == "float16":
            input_sets = () if index is None else spec.profiles[index].input_sets
            sizes = [largest_symbols(entries, model) for entries in input_sets or [()]]
            path = spec.path_in_force(index, "precision", "compute")
            yield from checker.check(spec.for_profile(index).precision, sizes, path)


class Fp16Checker:
    """Predicts what float16 would break. It reads a weight at most once, and not if `keep_fp32` covers it."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def check(
        self, precision: Precision, symbol_values: Sequence[Mapping[str, int]], path: KeyPath
    ) -> Iterator[Diagnostic]:
        matching = matcher(precision.keep_fp32)

        def exposed(uses: Iterable[Use]) -> tuple[Use, ...]:
            return tuple(use for use in uses if not any(map(matching, (use.node, *use.enclosing))))

        def spanned(finding: _Finding, source: str | None = None) -> Iterator[_Finding]:
            """Keeps a finding unless `keep_fp32` covers every operator at which the value is out of range."""
            span = (each for use in finding.uses for each in self._spans.of(use, finding.size, source))
            if uses := exposed(span):
                yield replace(
                    finding, uses=uses, is_certain=finding.is_certain and bool(exposed(finding.uses))
                )

        findings: list[_Finding] = []
        for weight, uses in self._weight_uses:
            # A kept weight is read only if what is computed from it goes on in float16.
            onward = (each for use in uses for each in self._spans.of(use, math.inf, weight.input))
            if exposed(uses) or exposed(onward):
                for found in _judge_weight(weight, tuple(uses)):
                    findings += spanned(found, weight.input)
        for graph, use in walk_uses(self._model.graph):
            if not _works_in_float32(use.node, graph) or use.is_under_autocast:
                continue
            for found in (*_judge_scalars(use), *_judge_reduction(use, graph, symbol_values)):
                findings += spanned(found, use.node.name if found.kind == "reduction" else None)
            if _may_be_large_integers(use.node, graph, symbol_values):
                chain = (each for each in self._spans.into_periodic(use) if not each.is_under_autocast)
                rounded = exposed(each for each in chain if each is not use or not only_moves_data(use.node))
                findings += _judge_integers(use, rounded)
        return _report(findings, precision.clip, path)

    @cached_property
    def _spans(self) -> Spans:
        return Spans(self._model)

    @cached_property
    def _weight_uses(self) -> list[tuple[Weight, list[Use]]]:
        tracer = UseTracer(self._model.graph, ())
        weights = (weight for weight in self._model.weights if weight.type.dtype in _SCANNED_DTYPES)
        return [(weight, tracer.uses_of(weight.input)) for weight in weights]


def _judge_weight(weight: Weight, uses: tuple[Use, ...]) -> Iterator[_Finding]:
    if (fit := weight.fp16_fit) is None:
        return
    subject, name = any_layer(weight.name), f"{weight.name}, used by {describe_node(uses[0].node)},"
    if fit.overflowing and not _is_mask(fit, uses):
        largest = max(fit.extremes, key=abs)
        message = f"{name} holds {largest:g}, beyond float16's {FP16_MAX:g}"
        yield _Finding("overflow", subject, message, uses, abs(largest), weight.type.dtype != "float64")
    # A trained weight has some values this small, and loses nothing by it.
    if fit.flushed and fit.flushed * 2 >= fit.nonzero:
        message = f"{name} has {fit.flushed} of its {fit.nonzero} non-zero values flush to zero in float16"
        yield _Finding("underflow", subject, message, uses, FP16_UNDERFLOW)


def _is_mask(fit: Fp16Fit, uses: Sequence[Use]) -> bool:
    value, highest = fit.extremes
    is_applied = all(short_name(use.node) in APPLYING for use in uses)
    found = stored_as_mask(
        value, fit.overflowing, nonzero=fit.nonzero, zeros=fit.zeros, is_applied=is_applied
    )
    return value == highest and found is Mask.SURELY


def _judge_scalars(use: Use) -> Iterator[_Finding]:
    node, op = use.node, short_name(use.node)
    for argument in node.arguments:
        value = argument.value
        is_element = isinstance(value, float) or argument.name in _ELEMENT_ARGUMENTS
        if not is_element or not isinstance(value, int | float) or not math.isfinite(value):
            continue
        subject, start = f"{node.op} {value}", f"the constant {value:g} in {describe_node(node)}"
        if abs(value) >= FP16_OVERFLOW:
            if constant_as_mask(value, op) is not Mask.SURELY:
                message = f"{start} is beyond float16's {FP16_MAX:g}"
                yield _Finding("overflow", subject, message, (use,), abs(value), is_certain=op not in SCALING)
        # A fused norm adds its eps in float32.
        elif 0 < abs(value) <= FP16_UNDERFLOW and not (argument.name == "eps" and "norm" in op):
            yield _Finding("underflow", subject, f"{start} flushes to zero in float16", (use,), abs(value))


def _judge_reduction(
    use: Use, graph: Graph, symbol_values: Sequence[Mapping[str, int]]
) -> Iterator[_Finding]:
    length = max(reduced_length(use.node, graph, values) or 0 for values in symbol_values)
    if length > FP16_MAX:
        message = f"{describe_node(use.node)} adds up {length:,} values, which can overflow in float16"
        yield _Finding("reduction", f"{use.node.op} {any_layer(use.node.module)}", message, (use,), length)


def _judge_integers(use: Use, rounded: tuple[Use, ...]) -> Iterator[_Finding]:
    if rounded:
        way = f"{describe_node(use.node)} may pass such integers to {describe_node(rounded[-1].node)}"
        yield _Finding("integers", use.node.op, f"float16 rounds integers past 2,048; {way}", rounded)


def _may_be_large_integers(node: Node, graph: Graph, symbol_values: Sequence[Mapping[str, int]]) -> bool:
    """Whether it makes floats of integers, other than a short range."""
    if short_name(node) == "arange":
        return not _is_short_range(node, graph, symbol_values)
    types = (graph.types.get(name) for name in node.inputs)
    if not any(isinstance(each, TensorType) and each.dtype in ("int32", "int64") for each in types):
        return False
    if not only_moves_data(node) and short_name(node) not in ("type_as", "mul", "div", "outer", "sin", "cos"):
        return False
    made_by = graph.by_name
    name = next(each for each in node.inputs if getattr(graph.types.get(each), "dtype", "").startswith("int"))
    while name in made_by and only_moves_data(made_by[name]):
        name = made_by[name].inputs[0]
    return not (name in made_by and _is_short_range(made_by[name], graph, symbol_values))


def _is_short_range(node: Node, graph: Graph, symbol_values: Sequence[Mapping[str, int]]) -> bool:
    end: Any = node.argument("end") if short_name(node) == "arange" else None
    end = graph.types.get(end.name) if isinstance(end, Ref) else end
    ends = [evaluate(end, values) if isinstance(end, Expression) else end for values in symbol_values]
    return all(isinstance(each, int | float) and each <= _EXACT_INTEGERS for each in ends)


def _works_in_float32(node: Node, graph: Graph) -> bool:
    types = (graph.types.get(name) for name in (node.name, *node.inputs))
    return not node.is_bookkeeping and any(isinstance(t, TensorType) and t.dtype == "float32" for t in types)


def _report(findings: Sequence[_Finding], clip: bool, path: KeyPath) -> Iterator[Diagnostic]:
    by_kind: dict[tuple[str, bool], dict[str, list[_Finding]]] = defaultdict(dict)
    for finding in findings:
        by_kind[finding.kind, finding.is_certain].setdefault(finding.subject, []).append(finding)
    for (kind, is_certain), by_subject in by_kind.items():
        batches = list(by_subject.values())
        overflow = [finding for batch in batches[MAX_REPORTS - 1 :] for finding in batch]
        for batch in filter(None, [*batches[: MAX_REPORTS - 1], overflow]):
            message = batch[0].message + (f" (and {len(batch) - 1} more like it)" if len(batch) > 1 else "")
            selectors = selectors_for(use.node for finding in batch for use in finding.uses)
            hint = f"add {list_selectors(selectors)} to keep_fp32"
            if len(selectors) > _MOST_SELECTORS:
                hint = "it reaches many operators; `compilespec tune` finds those to keep in float32"
            if kind == "reduction":
                yield warning("fp16-long-reduction", message, path, hint=hint)
            elif kind == "integers":
                yield warning("fp16-large-integers", message, path, hint=hint)
            elif kind == "underflow":
                yield warning("fp16-underflow", message, path, hint=hint)
            elif is_certain and not clip:
                yield error("fp16-overflow", message, path, hint=hint)
            else:
                yield warning("fp16-overflow", message, path, hint=hint)
