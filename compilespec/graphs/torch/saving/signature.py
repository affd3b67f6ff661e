"""Gives a program the chosen names, and a call that stock torch can load without the model's own classes."""

import dataclasses
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallSignature
from torch.export.graph_signature import OutputKind

from compilespec.graphs.names import Names, make_unique
from compilespec.runtime.calls import Interface
from compilespec.runtime.tensors import to_torch
from compilespec.runtime.torch.graph import Draft, placeholders, results, value_of
from compilespec.runtime.torch.private import guards_of, pytree, set_guards
from compilespec.runtime.trees import Tree


def with_signature(
    draft: Draft, interface: Interface, names: Names, samples: Sequence[Any] | None
) -> ExportedProgram:
    """Finishes the draft. `samples` has a value for each input, to be stored as the sample inputs."""
    _name_nodes(draft, names)
    positional_count = draft.call.in_spec.child(0).num_children
    parameter_names = _parameter_names(interface, names)

    def call_with(leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = iter(leaves)
        values = [_plain(tree, remaining) for tree in interface.parameters.values()]
        keywords = zip(parameter_names[positional_count:], values[positional_count:], strict=True)
        return tuple(values[:positional_count]), dict(keywords)

    in_spec = pytree.tree_structure(call_with(names.inputs))
    out_spec = pytree.tree_structure(_plain(interface.result, iter(range(interface.result.size))))
    draft.call = ModuleCallSignature([], [], in_spec, out_spec, parameter_names)
    draft.example_inputs = None if samples is None else call_with(list(map(to_torch, samples)))
    program = draft.finish()
    set_guards(program, _renamed_guards(guards_of(program), interface, parameter_names))
    return program


def _parameter_names(interface: Interface, names: Names) -> list[str]:
    """A parameter that is one input takes that input's name. A container keeps its own."""
    containers = [name for name, tree in interface.parameters.items() if tree.kind != "leaf"]
    container_names = iter(make_unique(containers, taken=names.inputs, suffix="_{}"))
    chosen, start = [], 0
    for tree in interface.parameters.values():
        chosen.append(names.inputs[start] if tree.kind == "leaf" else next(container_names))
        start += tree.size
    return chosen


def _plain(tree: Tree, leaves: Iterator[Any]) -> Any:
    """An object of a library's class becomes a dict of its fields, and a named tuple a tuple."""
    if tree.kind == "leaf":
        return next(leaves)
    parts = [_plain(child, leaves) for child in tree.children]
    if tree.kind == "dict" or (tree.keys and not tree.is_tuple):
        return dict(zip(tree.keys, parts, strict=True))
    return parts if tree.kind == "list" else tuple(parts)


def _renamed_guards(guards: list[str], interface: Interface, parameter_names: list[str]) -> list[str]:
    """Guards are Python code that reaches each input by its path, such as `L['batch'].ids.size()[0]`."""
    paths = {}
    for (old_name, tree), new_name in zip(interface.parameters.items(), parameter_names, strict=True):
        old = pytree.tree_leaves_with_path({old_name: tree.build(iter(range(tree.size)))})
        new = pytree.tree_leaves_with_path({new_name: _plain(tree, iter(range(tree.size)))})
        for (old_path, _), (new_path, _) in zip(old, new, strict=True):
            paths["L" + pytree.keystr(old_path)] = "L" + pytree.keystr(new_path)
    if not paths:
        return guards
    pattern = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return [re.sub(pattern, lambda found: paths[found[0]], guard) for guard in guards]


def _name_nodes(draft: Draft, names: Names) -> None:
    graph = draft.module.graph
    inputs = [node for node in placeholders(graph) if node.name not in draft.weights]
    chosen = dict(zip(inputs, names.inputs, strict=True))
    returned = results(graph)
    positions = [i for i, spec in enumerate(draft.output_specs) if spec.kind is OutputKind.USER_OUTPUT]
    for position, name in zip(positions, names.outputs, strict=True):
        value = returned[position]
        if name is None:
            continue
        if value in chosen or value.op == "placeholder":
            value = returned[position] = _alias(value)
        chosen[value] = name
    graph.output_node().args = (tuple(returned),)

    others = [node for node in graph.nodes if node not in chosen]
    other_names = make_unique([node.name for node in others], taken=chosen.values(), suffix="_{}")
    chosen.update(zip(others, other_names, strict=True))
    renamed = {node.name: name for node, name in chosen.items()}
    for node, name in chosen.items():
        node.name = name
        if node.op == "placeholder":
            node.target = name

    draft.weights = {renamed[name]: weight for name, weight in draft.weights.items()}
    draft.input_specs = {
        renamed[name]: dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=renamed[name]))
        for name, spec in draft.input_specs.items()
        if name in renamed
    }
    draft.output_specs = [
        dataclasses.replace(spec, target=renamed[str(spec.target)])
        if spec.kind is OutputKind.USER_INPUT_MUTATION
        else spec
        for spec in draft.output_specs
    ]


def _alias(node: fx.Node) -> fx.Node:
    """The same value from a node of its own, which can bear another name."""
    graph, value = node.graph, value_of(node)
    with graph.inserting_before(graph.output_node()):
        if isinstance(value, torch.Tensor):
            alias = graph.call_function(torch.ops.aten.alias.default, (node,))
        else:
            alias = graph.call_function(
                operator.and_ if isinstance(value, torch.SymBool) else torch.sym_max, (node, node)
            )
    alias.meta = {"val": value, "nn_module_stack": {}}
    return alias
