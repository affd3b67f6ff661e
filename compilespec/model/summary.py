"""A model or a plan as plain data, fit for JSON."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from compilespec.core.keypath import format_path
from compilespec.model.graph import Graph, Model, Node, Port, Ref, TensorType, Value, Weight
from compilespec.model.magnitudes import largest_magnitude
from compilespec.model.plan import Plan


def summarize(model: Model) -> dict[str, Any]:
    """The top-level graph, with each weight's largest magnitude, for which every weight is read."""
    return {
        "producer": model.producer,
        "inputs": [_port(port) for port in model.inputs],
        "outputs": [_port(port) for port in model.outputs],
        "ops": dict(Counter(node.target for node in model.graph.operators)),
        "nodes": [_node(node) for node in model.graph.nodes],
        "metadata": {node.name: found for node in model.graph.operators if (found := _metadata(node))},
        "weights": {weight.name: _weight(weight) for weight in model.weights},
        "ranges": {key: list(bounds) for key, bounds in model.ranges.items()},
    }


def summarize_plan(plan: Plan) -> dict[str, Any]:
    operators, compiled = plan.graph.operators, plan.share.compiled
    left_out = [
        {
            "name": node.name,
            "index": index,
            "target": node.target,
            "module": node.module,
            "reason": reason.code,
            "message": reason.message,
            "path": format_path(reason.path) or None,
        }
        for index, node in enumerate(operators)
        if (reason := plan.left_out.get(node.name))
    ]
    return {
        "operators": len(operators),
        "compiled": compiled,
        "coverage": compiled / len(operators) if operators else 0.0,
        "groups": list(map(list, plan.groups)),
        "left_out": left_out,
        "steps": [{"compiled": step.compiled, "nodes": list(step.nodes)} for step in plan.steps],
    }


def _tensor(tensor: TensorType) -> dict[str, Any]:
    return {
        "dtype": tensor.dtype,
        "shape": [size if isinstance(size, int) else str(size) for size in tensor.shape],
    }


def _port(port: Port) -> dict[str, Any]:
    if isinstance(port.type, TensorType):
        return {"name": port.name, **_tensor(port.type)}
    content = {"value": _literal(port.value)} if port.type is None else {"symbolic": str(port.type)}
    return {"name": port.name, "dtype": None, "shape": None, **content}


def _node(node: Node) -> dict[str, Any]:
    inputs = dict.fromkeys(leaf.name for leaf in node.leaves if isinstance(leaf, Ref | Graph))
    return {"name": node.name, "target": node.target, "inputs": list(inputs)}


def _metadata(node: Node) -> dict[str, Any]:
    found = {
        "source_functions": [target for _, target in node.source_functions],
        "custom": dict(node.custom),
        "origin": node.origin,
        "tensors": list(node.tensors),
    }
    return {key: value for key, value in found.items() if value}


def _weight(weight: Weight) -> dict[str, Any]:
    values = weight.load()
    return {**_tensor(weight.type), "absmax": None if values is None else _literal(largest_magnitude(values))}


def _literal(value: Value) -> Any:
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if value is None or isinstance(value, int | float | str) else str(value)
