"""Keeps a graph's assertions on values, which torch's exporter drops.

ONNX has no assertion, but a runtime refuses an index that is out of range. So a result is passed through a
lookup in a table of one entry, whose index is 1 if the assertion fails.
"""

from typing import Any

import torch
from torch import fx

from compilespec.graphs.torch.operators import asserts_on_values, infer, origin_of
from compilespec.model.uses import Use
from compilespec.runtime.torch.graph import results, value_of

aten = torch.ops.aten


def keep_assertions(graph: fx.Graph) -> dict[str, str]:
    """Gives the message of each, by its operator's address."""
    returned, messages = results(graph), {}
    tensors = [n for n, each in enumerate(returned) if isinstance(value_of(each), torch.Tensor)]
    for node in filter(asserts_on_values, list(graph.nodes) if tensors else ()):
        with graph.inserting_before(graph.output_node()):
            returned[tensors[-1]] = _unless_it_fails(node, returned[tensors[-1]])
        if origin := origin_of(node):
            messages[Use(origin.operator, origin.enclosing).address] = str([*node.args, "it is false"][1])
    if messages:
        graph.output_node().args = (tuple(returned),)
    return messages


def _unless_it_fails(assertion: fx.Node, result: fx.Node) -> fx.Node:
    def call(op: Any, *args: Any, value: Any = None, **named: Any) -> fx.Node:
        node = result.graph.call_function(op, args, named)
        node.meta = {**assertion.meta, "val": infer(node) if value is None else value}
        return node

    holds = assertion.all_input_nodes[0]
    if not isinstance(value_of(holds), torch.Tensor):
        truth = value_of(result).new_empty((), dtype=torch.bool)
        holds = call(aten.scalar_tensor.default, holds, dtype=torch.bool, value=truth)
    fails = call(aten._to_copy.default, call(aten.logical_not.default, holds), dtype=torch.int64)
    table, index = call(aten.unsqueeze.default, result, 0), call(aten.reshape.default, fails, [1])
    return call(aten.squeeze.dim, call(aten.index_select.default, table, 0, index), 0)
