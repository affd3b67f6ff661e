"""What float16 would do to the model's weights and constants, and to its long sums."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from compilespec.core.diagnostics import Diagnostic, error, warning
from compilespec.core.keypath import KeyPath
from compilespec.model.checks.inputs import largest_symbols
from compilespec.model.checks.reductions import reduced_length
from compilespec.model.checks.uses import Use, UseTracer, walk_uses
from compilespec.model.graph import Graph, Model, Node, TensorType, Weight
from compilespec.model.magnitudes import FP16_MAX, FP16_OVERFLOW, FP16_UNDERFLOW, Fp16Fit, fit_to_fp16
from compilespec.model.masks import APPLYING, SCALING, Mask, constant_as_mask, stored_as_mask
from compilespec.model.plan import Plan
from compilespec.model.wording import any_layer, describe_node, list_selectors, selectors_for
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.rules.scopes import launched_scopes
from compilespec.spec.sections import Precision
from compilespec.spec.selectors import matcher

MAX_REPORTS = 10  # of each kind
_SCANNED_DTYPES = ("float32", "bfloat16", "float64")
# Where an integer is a tensor element, and not a size or an index.
_ELEMENT_ARGUMENTS = ("self", "other", "value", "fill_value", "alpha", "s")


@dataclass(frozen=True)
class _Finding:
    kind: Literal["overflow", "underflow", "reduction"]
    subject: str  # findings with the same one are reported together
    message: str
    uses: tuple[Use, ...]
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
    """Reads each weight at most once, however many profiles there are, and never one that is kept."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._fits: dict[str, Fp16Fit | None] = {}

    def check(
        self, precision: Precision, symbol_values: Sequence[Mapping[str, int]], path: KeyPath
    ) -> Iterator[Diagnostic]:
        matching = matcher(precision.keep_fp32)

        def exposed(uses: Sequence[Use]) -> tuple[Use, ...]:
            return tuple(use for use in uses if not any(map(matching, (use.node, *use.enclosing))))

        findings: list[_Finding] = []
        for weight, uses in self._weight_uses:
            if converted := exposed(uses):
                findings += self._judge_weight(weight, converted)
        for graph, use in walk_uses(self._model.graph):
            if _works_in_float32(use.node, graph) and exposed([use]):
                findings += _judge_scalars(use)
                findings += _judge_reduction(use, graph, symbol_values)
        return _report(findings, precision.clip, path)

    @cached_property
    def _weight_uses(self) -> list[tuple[Weight, list[Use]]]:
        tracer = UseTracer(self._model.graph, ())
        weights = (weight for weight in self._model.weights if weight.type.dtype in _SCANNED_DTYPES)
        return [(weight, tracer.uses_of(weight.input)) for weight in weights]

    def _judge_weight(self, weight: Weight, uses: tuple[Use, ...]) -> Iterator[_Finding]:
        if weight.name not in self._fits:
            values = weight.load()
            self._fits[weight.name] = None if values is None else fit_to_fp16(values)
        fit = self._fits[weight.name]
        if fit is None:
            return
        subject = any_layer(weight.name)
        name = f"{weight.name}, used by {describe_node(uses[0].node)},"
        if fit.overflowing and not _is_mask(fit, uses):
            message = f"{name} holds {max(fit.extremes, key=abs):g}, beyond float16's {FP16_MAX:g}"
            yield _Finding("overflow", subject, message, uses, is_certain=weight.type.dtype != "float64")
        # A trained weight has some values this small, and loses nothing by it.
        if fit.flushed and fit.flushed * 2 >= fit.nonzero:
            message = (
                f"{name} has {fit.flushed} of its {fit.nonzero} non-zero values flush to zero in float16"
            )
            yield _Finding("underflow", subject, message, uses)


def _short_name(node: Node) -> str:
    return node.op.removeprefix("aten::").rstrip("_")


def _is_mask(fit: Fp16Fit, uses: Sequence[Use]) -> bool:
    value, highest = fit.extremes
    is_applied = all(_short_name(use.node) in APPLYING for use in uses)
    found = stored_as_mask(
        value, fit.overflowing, nonzero=fit.nonzero, zeros=fit.zeros, is_applied=is_applied
    )
    return value == highest and found is Mask.SURELY


def _judge_scalars(use: Use) -> Iterator[_Finding]:
    node, op = use.node, _short_name(use.node)
    for argument in node.arguments:
        value = argument.value
        is_element = isinstance(value, float) or argument.name in _ELEMENT_ARGUMENTS
        if not is_element or not isinstance(value, int | float) or not math.isfinite(value):
            continue
        subject, start = f"{node.op} {value}", f"the constant {value:g} in {describe_node(node)}"
        if abs(value) >= FP16_OVERFLOW:
            if constant_as_mask(value, op) is not Mask.SURELY:
                message = f"{start} is beyond float16's {FP16_MAX:g}"
                yield _Finding("overflow", subject, message, (use,), is_certain=op not in SCALING)
        # A fused norm adds its eps in float32.
        elif 0 < abs(value) <= FP16_UNDERFLOW and not (argument.name == "eps" and "norm" in op):
            yield _Finding("underflow", subject, f"{start} flushes to zero in float16", (use,))


def _judge_reduction(
    use: Use, graph: Graph, symbol_values: Sequence[Mapping[str, int]]
) -> Iterator[_Finding]:
    length = max(reduced_length(use.node, graph, values) or 0 for values in symbol_values)
    if length > FP16_MAX:
        message = f"{describe_node(use.node)} adds up {length:,} values, which can overflow in float16"
        yield _Finding("reduction", f"{use.node.op} {any_layer(use.node.module)}", message, (use,))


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
            if kind == "reduction":
                yield warning("fp16-long-reduction", message, path, hint=hint)
            elif kind == "underflow":
                yield warning("fp16-underflow", message, path, hint=hint)
            elif is_certain and not clip:
                yield error("fp16-overflow", message, path, hint=hint)
            else:
                yield warning("fp16-overflow", message, path, hint=hint)
