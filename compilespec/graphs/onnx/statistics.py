"""A float32 run that shows how large each value gets. Those inside a branch or a loop cannot be seen."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir

from compilespec.accuracy.arrays import to_numpy
from compilespec.graphs.magnitudes import Magnitude, measure
from compilespec.graphs.onnx.graph import (
    FLOAT_TYPES,
    SIXTEEN_BIT,
    float_weights,
    is_float32,
    operator_of,
    with_inner,
)
from compilespec.graphs.onnx.precision import has_mask_scalar
from compilespec.graphs.onnx.rounding import as_float32, limits_of
from compilespec.graphs.onnx.running import Session
from compilespec.graphs.statistics import SUMS, Operator, OperatorStats, Shares, Symptom
from compilespec.model.checks.spans import short_name
from compilespec.model.effects import only_moves_data
from compilespec.model.uses import Use


class OnnxStatistics:
    def __init__(self, model: ir.Model, convertible: Sequence[Use]) -> None:
        self._model, self._operator_of = model, _find_operators(model.graph, convertible)
        self.by_operator = {operator: OperatorStats() for operator in self._operator_of.values()}
        results = (each for node in model.graph for each in node.outputs if is_float32(each))
        self._results = [each for each in results if each.uses() or each.is_graph_output()]
        self._of_weights: dict[float, dict[ir.Value | None, Magnitude]] = {}

    @cached_property
    def _session(self) -> Session:
        model = self._model.clone()
        by_name = {value.name: value for node in model.graph for value in node.outputs}
        model.graph.outputs.clear()
        model.graph.outputs.extend(by_name[each.name] for each in self._results)
        return Session.of(model, rounds=False)

    def add(self, inputs: Sequence[Any], compute: str) -> None:
        smallest, limit = limits_of(FLOAT_TYPES[compute])
        graph = self._model.graph
        given = [
            pair for pair in zip(graph.inputs, map(to_numpy, inputs), strict=True) if is_float32(pair[0])
        ]
        results = zip(self._results, self._session(inputs) if self._results else (), strict=True)
        arrays: dict[ir.Value | None, Any] = dict([*given, *results])
        magnitudes = self._weights(limit) | {value: measure([each], (), limit, None) for value, each in given}
        for node in graph:
            found = [arrays[each] for each in node.outputs if each in arrays]
            reads = [magnitudes[each] for each in node.inputs if each in magnitudes]
            magnitude = measure(found, reads, limit, lambda node=node: has_mask_scalar(node, limit))  # type: ignore[misc]
            magnitudes |= dict.fromkeys(node.outputs, magnitude)
            if operator := self._operator_of.get(node):
                op, stats = short_name(operator.node), self.by_operator[operator]
                length = _reduced_length(op, arrays.get(node.inputs[0]) if node.inputs else None, found)
                if not stats.record(op, magnitude, reads, length, limit) and 0 < magnitude.peak < smallest:
                    text = f"gives values no larger than {magnitude.peak:.2g}"
                    stats.suspect(Symptom(True, 1 / magnitude.peak, "underflow", text))

    def _weights(self, limit: float) -> dict[ir.Value | None, Magnitude]:
        """A lone number is a literal, which `precision` rounds only where that is harmless."""
        if limit not in self._of_weights:
            self._of_weights[limit] = {
                weight: measure([as_float32(tensor)], (), limit, None)
                for weight, tensor in float_weights(self._model.graph, 2).items()
            }
        return self._of_weights[limit]

    def shares(self, lowered: Any) -> Shares:
        graph: ir.Graph = lowered.graph.graph
        in_16_bits = {
            id(operator_of(node))
            for node in with_inner(graph)
            if any(each is not None and each.dtype in SIXTEEN_BIT for each in (*node.inputs, *node.outputs))
        }
        reduced = frozenset(each for each in self.by_operator if id(each.node) in in_16_bits)
        before, after = (
            sum(each.size for each in float_weights(one, 2).values()) for one in (self._model.graph, graph)
        )
        return Shares(
            1 - after / before if before else None, len(reduced) / (len(self.by_operator) or 1), reduced
        )


def _find_operators(graph: ir.Graph, convertible: Sequence[Use]) -> dict[ir.Node | None, Operator]:
    uses = {id(use.node): use for use in convertible if not use.node.subgraphs}
    weights = float_weights(graph, 2)
    found: dict[ir.Node | None, Operator] = {}
    for node in with_inner(graph):
        if (use := uses.get(id(operator_of(node)))) and not _passes_on(node):
            operator = Operator(use.node, use.enclosing, len(found), [node])
            for source in map(_source_of, filter(None, node.inputs)):
                if source in weights and sum(size > 1 for size in weights[source].shape.numpy()) > 1:
                    operator.weights += weights[source].size
                elif source.producer() in found:
                    operator.producers.append(found[source.producer()])
            found[node] = operator
    return found


def _passes_on(node: ir.Node) -> bool:
    operator = operator_of(node)
    return (not operator or only_moves_data(operator)) and all(
        map(is_float32, (node.inputs[0], node.outputs[0]))
    )


def _source_of(value: ir.Value) -> ir.Value:
    while (producer := value.producer()) and _passes_on(producer) and producer.inputs[0]:
        value = producer.inputs[0]
    return value


def _reduced_length(op: str, operand: Any, results: Sequence[Any]) -> int:
    if op not in SUMS or operand is None or not results:
        return 0
    return math.prod(operand.shape) // max(1, math.prod(results[0].shape))
