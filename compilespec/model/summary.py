"""A model as plain data, fit for JSON."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from compilespec.model.graph import Graph, Model, Node, Port, Ref, TensorType, Value, Weight
from compilespec.model.magnitudes import largest_magnitude


def summarize(model: Model) -> dict[str, Any]:
    """The top-level graph, with each weight's largest magnitude, for which every weight is read."""
    return {
        "producer": model.producer,
        "inputs": [_port(port) for port in model.inputs],
        "outputs": [_port(port) for port in model.outputs],
        "ops": dict(Counter(node.target for node in model.graph.operators)),
        "nodes": [_node(node) for node in model.graph.nodes],
        "weights": {weight.name: _weight(weight) for weight in model.weights},
        "ranges": {key: list(bounds) for key, bounds in model.ranges.items()},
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


def _weight(weight: Weight) -> dict[str, Any]:
    values = weight.load()
    return {**_tensor(weight.type), "absmax": None if values is None else _literal(largest_magnitude(values))}


def _literal(value: Value) -> Any:
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if value is None or isinstance(value, int | float | str) else str(value)
