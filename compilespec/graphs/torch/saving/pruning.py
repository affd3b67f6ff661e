"""Leaves out what no output needs, and keeps one copy of tied weights."""

from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from compilespec.graphs.torch.operators import asserts_on_values, op_name
from compilespec.graphs.torch.shapes import SYMBOLIC
from compilespec.runtime.torch.graph import Draft, is_dense, placeholders, storage_key, subgraphs, value_of

_SIZE_ASSERTIONS = ("aten::_assert_scalar", "aten::sym_constrain_range", "aten::sym_constrain_range_for_size")


def prune(draft: Draft) -> None:
    """Drops unused operators and weights. The inputs all stay, and so does a second name of a weight."""
    _prune_operators(draft.module)
    written = _written_weights(draft)
    carriers = [node for node in placeholders(draft.module.graph) if node.name in draft.weights]
    needed = {storage_key(draft.weights[node.name]) for node in carriers if node.users or node in written}
    for node in carriers:
        if storage_key(draft.weights[node.name]) not in needed:
            del draft.weights[node.name]
            draft.module.graph.erase_node(node)


def merge_tied_weights(draft: Draft) -> None:
    """Reads each group of tied weights through the first, also where one is the transpose of another."""
    graph = draft.module.graph
    written = _written_weights(draft)
    firsts: dict[tuple[Any, ...], fx.Node] = {}
    for node in placeholders(graph):
        weight = draft.weights.get(node.name)
        if node in written or not is_dense(weight):
            continue
        axes = _axes(weight)
        first = firsts.setdefault((weight.data_ptr(), weight.dtype, *sorted(axes)), node)
        first_axes = _axes(draft.weights[first.name])
        if first is node or not node.users:
            continue
        if axes == first_axes:
            node.replace_all_uses_with(first)
            continue
        positions = {axis: [i for i, other in enumerate(first_axes) if other == axis] for axis in axes}
        order = [positions[axis].pop(0) for axis in axes]
        with graph.inserting_after(placeholders(graph)[-1]):
            permuted = graph.call_function(torch.ops.aten.permute.default, (first, order))
        permuted.meta = {"val": value_of(node), "nn_module_stack": {}}
        node.replace_all_uses_with(permuted)


def _axes(weight: torch.Tensor) -> list[tuple[int, int]]:
    return list(zip(weight.shape, weight.stride(), strict=True))


def _written_weights(draft: Draft) -> set[fx.Node]:
    targets = {spec.target for spec in draft.output_specs if spec.kind is not OutputKind.USER_OUTPUT}
    carriers = (node for node in placeholders(draft.module.graph) if node.name in draft.weights)
    return {node for node in carriers if draft.input_specs[node.name].target in targets}


def _prune_operators(module: fx.GraphModule) -> None:
    graph = module.graph
    needed = {graph.output_node(), *placeholders(graph), *filter(asserts_on_values, graph.nodes)}
    _add_sources(graph, needed)
    # What the author asserted about sizes stays, as far as it is about values that stay: tracing needs it.
    computable = set(needed)
    for node in graph.nodes:
        is_assertion = op_name(node) in _SIZE_ASSERTIONS
        if (is_assertion or isinstance(value_of(node), SYMBOLIC)) and computable >= set(node.all_input_nodes):
            computable.add(node)
            if is_assertion:
                needed.add(node)
    _add_sources(graph, needed)

    for node in reversed(graph.nodes):
        if node not in needed:
            graph.erase_node(node)
    for inner in dict.fromkeys(inner for node in graph.nodes for inner in subgraphs(module, node)):
        _prune_operators(inner)
    module.delete_all_unused_submodules()


def _add_sources(graph: fx.Graph, needed: set[fx.Node]) -> None:
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
