"""The operators whose precision a spec can choose, and how much of a program is left in 16 bits."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from compilespec.graphs.statistics import Operator, Shares
from compilespec.graphs.torch.operators import is_getitem, only_moves_data, origin_of
from compilespec.runtime.torch.graph import (
    graph_modules,
    is_float32,
    placeholders,
    storage_key,
    subgraphs,
    value_of,
    weights_of,
)
from compilespec.runtime.torch.private import pytree


def find_operators(program: ExportedProgram) -> list[Operator]:
    """Lists the operators that compute in float32, in the order that they run."""
    found: dict[int, Operator] = {}
    weights = weights_of(program)

    def visit(module: fx.GraphModule, carried: dict[fx.Node, Any]) -> None:
        for call in module.graph.nodes:
            origin = origin_of(call)
            inner_modules = subgraphs(module, call)
            for inner in inner_modules:
                # A call's last arguments are its subgraphs' inputs.
                operands = [each for each in pytree.tree_leaves(call.args) if isinstance(each, fx.Node)]
                pairs = zip(reversed(placeholders(inner.graph)), reversed(operands), strict=False)
                visit(inner, {inside: carried.get(source_of(outside)) for inside, outside in pairs})
            if origin is None or inner_modules or origin.operator.is_bookkeeping or not _computes(call):
                continue
            operator = found.setdefault(
                id(origin.operator), Operator(origin.operator, origin.enclosing, len(found))
            )
            operator.calls.append(call)
            for source in map(source_of, call.all_input_nodes):
                if is_float32(weight := carried.get(source)) and sum(size > 1 for size in weight.shape) > 1:
                    operator.weights += weight.numel()
                if (made_by := origin_of(source)) and id(made_by.operator) in found:
                    operator.producers.append(found[id(made_by.operator)])

    visit(program.graph_module, {node: weights.get(node.name) for node in placeholders(program.graph)})
    return list(found.values())


def source_of(node: fx.Node) -> fx.Node:
    """Finds the input, weight or computation whose values this node holds."""
    while is_getitem(node) or _passes_on(node):
        node = node.all_input_nodes[0]
    return node


def _passes_on(call: fx.Node) -> bool:
    return only_moves_data(call) and _dtypes(call) == _dtypes(*call.all_input_nodes[:1])


def _computes(call: fx.Node) -> bool:
    is_float = torch.float32 in _dtypes(call, *call.all_input_nodes)
    return is_float and not is_getitem(call) and not _passes_on(call)


def _dtypes(*nodes: fx.Node) -> set[torch.dtype]:
    values = pytree.tree_leaves([value_of(node) for node in nodes])
    return {value.dtype for value in values if isinstance(value, torch.Tensor)}


def measure_shares(program: ExportedProgram, lowered: ExportedProgram, operators: list[Operator]) -> Shares:
    """Measures how much is in 16 bits in `lowered`, which also keeps autocast regions and tied weights."""
    is_reduced = {}
    for module in graph_modules(lowered.graph_module):
        for call in module.graph.nodes:
            if origin := origin_of(call):
                dtypes = _dtypes(call, *call.all_input_nodes)
                is_reduced[id(origin.operator), call.name] = torch.float32 not in dtypes
    reduced = frozenset(
        operator
        for operator in operators
        if any(is_reduced.get((id(operator.node), call.name)) for call in operator.calls)
    )
    after = weights_of(lowered)
    sizes = {
        storage_key(weight): (weight.numel(), not is_float32(after[name]))
        for name, weight in weights_of(program).items()
        if is_float32(weight)
    }
    total = sum(size for size, _ in sizes.values())
    in_16_bits = sum(size for size, is_cast in sizes.values() if is_cast)
    return Shares(in_16_bits / total if total else None, len(reduced) / (len(operators) or 1), reduced)
