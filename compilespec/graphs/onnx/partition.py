"""Cuts an ONNX graph into the steps of a plan. Each group is a model of its own."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.graphs.onnx.graph import (
    FLOAT,
    FLOAT_NAMES,
    cast,
    forget_shapes,
    infer_shapes,
    operator_of,
    read_by,
    with_inner,
)
from compilespec.graphs.onnx.rounding import use_cast_pairs
from compilespec.graphs.onnx.running import Session
from compilespec.model.effects import only_moves_data
from compilespec.model.plan import Plan
from compilespec.runtime.steps import GroupEntry, JobSteps


class Partition:
    def __init__(self, model: ir.Model, plan: Plan, rounds: bool, example: Callable[[], list[Any]]) -> None:
        """With `rounds`, a step that is left out has true 16-bit results. `example` gives inputs."""
        self._model, self._plan, self._rounds, self._example = model, plan, rounds, example
        graph = model.graph
        self._position = {node: index for index, node in enumerate(graph)}
        self._reads = {node: read_by(node) for node in graph}
        self._step_of = self._place_nodes()
        members: dict[int, list[ir.Node]] = {}
        for node, step in self._step_of.items():
            members.setdefault(step, []).append(node)
        self._members = {step: self._with_shared_nodes(members[step]) for step in sorted(members)}
        self._steps = list(self._members)
        self._inputs = {step: self._inputs_of(step) for step in self._steps}
        needed = set(graph.outputs).union(*self._inputs.values())
        self._outputs = {
            step: [value for node in members[step] for value in node.outputs if value in needed]
            for step in self._steps
        }
        self.manifest = JobSteps(list(map(self._describe, self._steps)), _names(graph.outputs), {}, "onnx")

    def _place_nodes(self) -> dict[ir.Node, int]:
        """A node that we added goes with the one that feeds it, and nowhere if there is none."""
        planned = {name: index for index, step in enumerate(self._plan.steps) for name in step.nodes}
        placed: dict[ir.Node, int] = {}
        for node, reads in self._reads.items():
            feeding = [placed[each] for value in reads if (each := value.producer()) in placed]
            if operator := operator_of(node):
                placed[node] = planned[operator.name]
            elif feeding:
                placed[node] = max(feeding)
        first = min(placed.values(), default=0)
        for producer in filter(None, (value.producer() for value in self._model.graph.outputs)):
            placed.setdefault(producer, first)
        return placed

    def _with_shared_nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """What has no step, such as an input's cast, is repeated wherever it is needed."""
        found, pending = set(nodes), list(nodes)
        while pending:
            for value in self._reads[pending.pop()]:
                if (producer := value.producer()) and producer not in found and producer not in self._step_of:
                    found.add(producer)
                    pending.append(producer)
        return sorted(found, key=self._position.__getitem__)

    def _inputs_of(self, step: int) -> list[ir.Value]:
        inside = set(self._members[step])
        reads = dict.fromkeys(value for node in self._members[step] for value in self._reads[node])
        return [value for value in reads if value.producer() not in inside and not value.is_initializer()]

    def _is_compiled(self, step: int) -> bool:
        return step >= len(self._plan.steps) or self._plan.steps[step].compiled

    def _describe(self, step: int) -> GroupEntry:
        nodes = self._members[step]
        computing = (
            node
            for node in with_inner(nodes)
            if (each := operator_of(node)) and not (each.on_sizes or each.subgraphs or only_moves_data(each))
        )
        types = {value.dtype for node in computing for value in node.outputs}
        return GroupEntry(
            compiled=self._is_compiled(step),
            inputs=_names(self._inputs[step]),
            outputs=_names(self._outputs[step]),
            numbers=[],
            operators=[operator.name for operator in map(operator_of, nodes) if operator],
            float_types=sorted(name for dtype, name in FLOAT_NAMES.items() if dtype in types),
            has_int8=any("Quantize" in node.op_type for node in nodes),
        )

    def program(self, group: int) -> ir.Model:
        step = self._steps[group]
        inputs, outputs = self._inputs[step], self._outputs[step]
        model = _extracted(self._model, inputs, outputs, self._members[step])
        graph = model.graph
        for value, copy in zip((*inputs, *outputs), (*graph.inputs, *graph.outputs), strict=True):
            if value in self._crossing:
                copy.type, copy.shape = self._crossing[value].type, self._crossing[value].shape
        # ONNX Runtime has no bfloat16 arrays, and float32 holds them exactly.
        wanted = [
            FLOAT if copy.dtype is ir.DataType.BFLOAT16 and value in self._crossing else copy.dtype
            for value, copy in zip((*inputs, *outputs), (*graph.inputs, *graph.outputs), strict=True)
        ]
        if self._rounds and not self._is_compiled(step):
            use_cast_pairs(model)
        _retype_ports(graph, wanted)
        return model

    @cached_property
    def _crossing(self) -> dict[ir.Value, ir.Value]:
        """Gives the type and shape of each value that only passes between steps, as a value that has them.

        The shapes that a file records are often stale, so they are inferred again, or else seen in a run.
        """
        taken = (value for values in self._inputs.values() for value in values)
        crossing = [each for each in dict.fromkeys(taken) if each.producer() and not each.is_graph_output()]
        if not crossing:
            return {}
        model = self._model.clone()
        forget_shapes(model)
        infer_shapes(model)
        by_name = {value.name: value for node in model.graph for value in node.outputs}
        found = {value: by_name[value.name] for value in crossing}
        unknown = [each for each in found.values() if each.shape is None or each.type is None]
        with contextlib.suppress(Exception):  # The backend may do without, and says so if it cannot.
            for value, seen in zip(unknown, self._observe(model, unknown), strict=True):
                if isinstance(seen, np.ndarray):
                    value.type = value.type or ir.TensorType(ir.DataType.from_numpy(seen.dtype))
                    value.shape = ir.Shape([None] * seen.ndim)
        for value, copy in found.items():
            if copy.shape is None and value.shape is not None:
                copy.shape = ir.Shape([None] * len(value.shape))
        return found

    def _observe(self, model: ir.Model, values: Sequence[ir.Value]) -> list[Any]:
        if not values:
            return []
        probe = _extracted(model, model.graph.inputs, values, model.graph)
        return Session.of(probe, rounds=self._rounds)(self._example())


def _extracted(
    model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], nodes: Any
) -> ir.Model:
    """The library sees only `nodes`, or each group would cost a walk of the whole graph."""
    view = ir.GraphView(inputs, outputs, nodes=nodes, opset_imports=model.opset_imports, name="group")
    graph = ir.convenience.extract(view, inputs, outputs)
    for name in sorted(graph.initializers):  # It gives them in any order, and a build's bytes must repeat.
        graph.register_initializer(graph.initializers.pop(name))
    return ir.Model(graph, ir_version=model.ir_version)


def _retype_ports(graph: ir.Graph, dtypes: Sequence[ir.DataType | None]) -> None:
    """Casts the inputs, and then the outputs, to these types."""
    for index, (value, dtype) in enumerate(zip(graph.inputs, dtypes, strict=False)):
        if dtype and value.dtype and value.dtype is not dtype:
            graph.inputs[index] = port = ir.val(value.name, dtype, value.shape)
            graph[0].prepend(node := cast(port, value.dtype))
            value.replace_all_uses_with(node.outputs[0])
    for index, (value, dtype) in enumerate(zip(graph.outputs, dtypes[len(graph.inputs) :], strict=True)):
        if dtype and value.dtype is not dtype:
            graph.append(node := cast(value, dtype))
            graph.outputs[index] = node.outputs[0]


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]
