"""How many values an operator adds up for each result, from shapes alone."""

from __future__ import annotations

import math
from collections.abc import Mapping

from compilespec.model.checks.spans import short_name
from compilespec.model.graph import Graph, Node, TensorType, Value, flatten
from compilespec.model.shapes.symbols import evaluate

# These work along their `dim`, or over everything when there is none.
_ALONG_DIM = {
    *("sum", "nansum", "cumsum", "mean", "nanmean", "var", "std", "var_mean", "std_mean", "logsumexp"),
    *("norm", "linalg_norm", "linalg_vector_norm", "softmax", "_softmax", "log_softmax", "_log_softmax"),
}


def reduced_length(node: Node, graph: Graph, symbols: Mapping[str, int]) -> int | None:
    """Counts the values summed for each result. None if it is no reduction, or a size depends on the data."""
    op = short_name(node)
    shape = _shape(graph, node.inputs[0], symbols) if node.inputs else None
    if not shape:
        return None
    if op in _ALONG_DIM:
        axes = _integers(node.argument("dim")) or range(len(shape))
        return math.prod(shape[axis % len(shape)] for axis in axes)
    if op in ("layer_norm", "native_layer_norm", "rms_norm"):
        return math.prod(shape[-len(list(flatten(node.argument("normalized_shape")))) :])
    if op in ("group_norm", "native_group_norm"):
        groups = _integers(node.argument("num_groups") or node.argument("group"))
        return math.prod(shape[1:]) // max([1, *groups])
    if op == "instance_norm":
        return math.prod(shape[2:])
    if "adaptive_avg_pool" in op or op in ("mse_loss", "l1_loss"):
        result = _shape(graph, node.name, symbols)
        return None if result is None else math.prod(shape) // max(1, math.prod(result))
    return None


def _shape(graph: Graph, name: str, symbols: Mapping[str, int]) -> list[int] | None:
    tensor = graph.types.get(name)
    if not isinstance(tensor, TensorType):
        return None
    sizes = [size for traced in tensor.shape if (size := evaluate(traced, symbols)) is not None]
    return sizes if len(sizes) == len(tensor.shape) else None


def _integers(value: Value) -> list[int]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, int)]
