"""Attention masks in 16 bits.

In float32, a huge mask swallows the score that it is added to, so a row that is masked throughout comes out
uniform. At the float16 limit it does not, and a negative score takes it to minus infinity.
"""

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import fx

from compilespec.graphs.torch.operators import aten_name, infer, only_moves_data
from compilespec.runtime.torch.graph import is_float32, value_of

aten = torch.ops.aten
_ATTENTION = "scaled_dot_product_attention"
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax")


def applied_by(node: fx.Node) -> list[tuple[fx.Node, int]]:
    """Gives each operand that it adds to scores, if that is a mask, with the sign that it is added with."""
    first, second, _, fourth = [*node.args, None, None, None, None][:4]
    operands = {
        "add": [(first, 1), (second, 1)],
        "sub": [(first, 1), (second, -1)],
        "baddbmm": [(first, 1)],
        _ATTENTION: [(node.kwargs.get("attn_mask", fourth), 1)],
    }.get(aten_name(node), [])
    is_plain = node.kwargs.get("beta" if aten_name(node) == "baddbmm" else "alpha", 1) == 1
    return [(each, sign) for each, sign in operands if is_plain and isinstance(each, fx.Node)]


def given_masks(graph: fx.Graph, weights: Container[str]) -> Iterator[fx.Node]:
    """Finds the inputs, or views of them, that are added to what a softmax takes."""
    for node in graph.nodes:
        if aten_name(node) in (*_SOFTMAXES, _ATTENTION):
            adding = node if aten_name(node) == _ATTENTION else _behind_views(node.all_input_nodes[0])
            for operand, _ in applied_by(adding):
                source = _behind_views(operand)
                if (
                    source.op == "placeholder"
                    and source.name not in weights
                    and is_float32(value_of(operand))
                ):
                    yield operand


def _behind_views(node: fx.Node) -> fx.Node:
    while only_moves_data(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def swallow_scores(node: fx.Node, result: fx.Node, mask: fx.Node, sign: int) -> fx.Node:
    """Gives the node's result as it is where a mask at the limit leaves nothing of the scores."""
    graph, limit = node.graph, torch.finfo(torch.float16).max

    def call(op: Any, *args: Any) -> fx.Node:
        made = graph.call_function(op, args)
        made.meta = {**node.meta, "val": infer(made)}
        return made

    if aten_name(node) == _ATTENTION:  # A query of zeros gives equal scores.
        with graph.inserting_before(node):
            is_blind = call(aten.le.Scalar, call(aten.amax.default, mask, [-1], True), -limit)
            node.update_arg(0, call(aten.masked_fill.Scalar, node.args[0], is_blind, 0))
        return result
    with graph.inserting_before(max(result, mask).next):
        signed = mask if sign > 0 else call(aten.neg.default, mask)
        return call(aten.where.self, call(aten.le.Scalar, signed, -limit), signed, result)
