"""Makes a loaded program ready for the other passes: free of mutation, and labelled with its origins."""

import torch
from torch import fx
from torch.export import ExportedProgram

from compilespec.graphs.torch.operators import (
    ORIGIN,
    Origin,
    infer,
    is_getitem,
    is_mutation,
    is_view,
    may_alias,
    op_name,
    replace_with,
)
from compilespec.graphs.torch.shapes import renew_sizes
from compilespec.model.graph import Graph, Model, Node
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.torch.graph import (
    Draft,
    all_nodes,
    graph_modules,
    placeholders,
    results,
    subgraphs,
    value_of,
)
from compilespec.runtime.torch.private import OpOverload, composite_of, pytree, schema_of

_UNSAFE_VIEWS: dict[object, OpOverload] = {
    torch.ops.aten._unsafe_view.default: torch.ops.aten.view.default,
    torch.ops.aten.unsafe_split.Tensor: torch.ops.aten.split.Tensor,
    torch.ops.aten.unsafe_split_with_sizes.default: torch.ops.aten.split_with_sizes.default,
}


def prepare(program: ExportedProgram, model: Model) -> ExportedProgram:
    """Makes a copy in which no op writes into a tensor, and `origin_of` knows every op.

    `model` describes the same program. What it did to its buffers and inputs becomes extra results, which
    the signature declares as mutations. Casting or cutting a graph is only safe in this form: a cast or a
    backend's result is a copy, and a write into a copy would be lost.
    """
    with failing_as("model-not-loadable", f"torch {torch.__version__} cannot prepare this model"), quietly():
        draft = Draft(program)
        _label(draft.module, model.graph, ())
        _inline_grad_regions(draft.module)
        for module in graph_modules(draft.module):
            if any(map(is_mutation, module.graph.nodes)):
                _declare_views(module.graph)
                _replace_unobserved_mutations(module.graph)
        mutates = any(is_mutation(node) for node in all_nodes(draft.module))
        prepared = _functionalise(draft) if mutates else draft.finish()
        if prepared.graph_signature.input_tokens:
            raise NotImplementedError("it has ops with ordered side effects, such as printing")
        return prepared


def _label(module: fx.GraphModule, graph: Graph, enclosing: tuple[Node, ...]) -> None:
    # By position: an older archive stores no name for some nodes, and each torch invents its own.
    calls = [node for node in module.graph.nodes if node.op == "call_function" and not is_getitem(node)]
    for node, operator in zip(calls, graph.operators, strict=True):
        if op_name(node) not in ("", operator.op):
            raise ValueError(f"it loads {op_name(node)} where the archive has {operator.op}")
        node.meta[ORIGIN] = Origin(operator, enclosing)
        for inner, inner_graph in zip(subgraphs(module, node), operator.subgraphs, strict=True):
            _label(inner, inner_graph, (*enclosing, operator))
    _label_getitems(module.graph)


def _label_getitems(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if is_getitem(node):
            node.meta[ORIGIN] = node.all_input_nodes[0].meta.get(ORIGIN)


def _inline_grad_regions(module: fx.GraphModule) -> None:
    """`no_grad` means nothing in inference, and hides the ops inside it from the other passes."""
    graph = module.graph
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            _inline_grad_regions(child)
    region_op = torch.ops.higher_order.wrap_with_set_grad_enabled
    for region in graph.find_nodes(op="call_function", target=region_op):
        _, attribute, *operands = region.args
        body = getattr(module, attribute.target)
        copies = dict(zip(placeholders(body.graph), operands, strict=True))
        with graph.inserting_before(region):
            graph.graph_copy(body.graph, copies)
        for inner in body.graph.find_nodes(op="get_attr"):
            copies[inner].target = f"{attribute.target}_{inner.target}"
            setattr(module, copies[inner].target, getattr(body, inner.target))
        returned = [copies[value] if isinstance(value, fx.Node) else value for value in results(body.graph)]
        for user in list(region.users):
            user.replace_all_uses_with(returned[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(region)
        graph.erase_node(attribute)
        delattr(module, attribute.target)


def _declare_views(graph: fx.Graph) -> None:
    """Some ops return a view though their schema says not, and torch then loses a write through it.

    They are found by running them on fake tensors, and replaced with the views that they are made of.
    """
    kinds: dict[str, bool] = {}
    for node in list(graph.nodes):
        if isinstance(node.target, OpOverload) and not is_view(node) and not is_mutation(node):
            if node.target in _UNSAFE_VIEWS:
                node.target = _UNSAFE_VIEWS[node.target]
            elif composite := composite_of(node.target):
                kind = repr((node.target, fx.node.map_arg((node.args, node.kwargs), value_of)))
                if kinds[kind] if kind in kinds else kinds.setdefault(kind, _returns_an_argument(node)):
                    replace_with(node, composite, keep_composites=False)


def _returns_an_argument(node: fx.Node) -> bool:
    given, returned = (
        {
            each.untyped_storage()
            for each in pytree.tree_leaves(values)
            if isinstance(each, torch.Tensor) and each.layout is torch.strided
        }
        for values in ([value_of(used) for used in node.all_input_nodes], infer(node))
    )
    return not given.isdisjoint(returned)


def _replace_unobserved_mutations(graph: fx.Graph) -> None:
    """`relu_` on a temporary is `relu`. That covers most models, and spares them a second trace."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if is_mutation(node) and (pure := _out_of_place(node)) and not _is_observed(node, position):
            expected, found = value_of(node), infer(node, pure)
            if isinstance(found, torch.Tensor) and found.dtype == expected.dtype:
                node.target = pure


def _out_of_place(node: fx.Node) -> OpOverload | None:
    namespace, _, name = op_name(node).partition("::")
    if namespace != "aten" or not name.endswith("_") or not isinstance(value_of(node), torch.Tensor):
        return None
    pure_name = "__" + name.removeprefix("__i") if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, pure_name, None)

    def parameters(op: object) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]

    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((op for op in overloads if parameters(op) == parameters(node.target)), None)


def _is_observed(mutation: fx.Node, position: dict[fx.Node, int]) -> bool:
    """Whether anything but the op's own result could show that its first argument was overwritten."""
    pending = [mutation.all_input_nodes[0]]
    aliases = set(pending)
    while pending:
        alias = pending.pop()
        if alias.op != "call_function" or any(position[user] > position[mutation] for user in alias.users):
            return True
        linked = [user for user in alias.users if user is not mutation and may_alias(user)]
        if may_alias(alias):
            linked += [source for source in alias.all_input_nodes if _holds_tensors(source)]
        pending += [node for node in linked if node not in aliases]
        aliases.update(linked)
    return False


def _holds_tensors(node: fx.Node) -> bool:
    return not isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_glue(node: fx.Node) -> bool:
    """torch adds such ops to keep views up to date, and credits them to whichever op next reads one."""
    return is_view(node) or op_name(node).endswith("_scatter")


def _functionalise(draft: Draft) -> ExportedProgram:
    """Let torch remove the mutations. It traces anew, and of our labels only `custom` survives that."""
    origins: list[tuple[Origin, bool]] = []
    for node in all_nodes(draft.module):
        if node.meta.get(ORIGIN):
            node.meta["custom"] = {**node.meta.get("custom", {}), ORIGIN: len(origins)}
            origins.append((node.meta[ORIGIN], _is_glue(node)))
    renew_sizes(draft, {})
    program: ExportedProgram = draft.finish().run_decompositions({})
    for node in all_nodes(program.graph_module):
        custom = dict(node.meta.pop("custom", {}))
        index = custom.pop(ORIGIN, None)
        if custom:
            node.meta["custom"] = custom
        if index is not None and node.op == "call_function":
            origin, was_glue = origins[index]
            if was_glue or not _is_glue(node):
                node.meta[ORIGIN] = origin
    for module in graph_modules(program.graph_module):
        _label_getitems(module.graph)
    return program
