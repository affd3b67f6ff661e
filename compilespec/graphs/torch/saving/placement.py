"""Takes the devices out of a graph, so that it runs wherever its inputs and weights are."""

import torch
from torch import fx
from torch.export import ExportedProgram

from compilespec.graphs.torch.shapes import renew_sizes
from compilespec.runtime.torch.graph import Draft, graph_modules, placeholders, value_of
from compilespec.runtime.torch.private import FakeTensor, OpOverload, schema_of

aten = torch.ops.aten

# These take their size first, and have a twin that takes its device from a tensor.
_FOLLOWERS = {
    aten.zeros.default: aten.new_zeros.default,
    aten.ones.default: aten.new_ones.default,
    aten.full.default: aten.new_full.default,
}


def without_autocast(program: ExportedProgram) -> ExportedProgram:
    """Replaces autocast regions, which name a kind of device, with plain casts."""
    region = torch.ops.higher_order.wrap_with_autocast
    modules = graph_modules(program.graph_module)
    if not any(module.graph.find_nodes(op="call_function", target=region) for module in modules):
        return program
    draft = Draft(program)
    renew_sizes(draft, {})
    retraced: ExportedProgram = draft.finish().run_decompositions({})
    return retraced


def remove_devices(draft: Draft) -> None:
    for module in graph_modules(draft.module):
        graph = module.graph
        tensors = [node for node in placeholders(graph) if isinstance(value_of(node), torch.Tensor)]
        anchor = min(tensors, key=lambda node: node.name in draft.weights, default=None)
        for node in list(graph.nodes):
            if not isinstance(node.target, OpOverload):
                continue
            if node.target is aten.to.device:
                node.target, node.args = aten.to.dtype, (node.args[0], *node.args[2:])
            parameters = schema_of(node.target).arguments
            if not any(each.name == "device" and each.kwarg_only for each in parameters):
                continue
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}
            is_factory = not any(isinstance(value_of(used), torch.Tensor) for used in node.all_input_nodes)
            if is_factory and anchor is not None:
                _follow(node, anchor)


def _follow(factory: fx.Node, anchor: fx.Node) -> None:
    """Without a device, a new tensor would be on the default one. Put it where `anchor` is."""
    made: FakeTensor = value_of(factory)
    if factory.target in _FOLLOWERS:
        factory.target, factory.args = _FOLLOWERS[factory.target], (anchor, *factory.args)
        factory.update_kwarg("dtype", made.dtype)
        return
    graph, users = factory.graph, list(factory.users)
    with graph.inserting_before(factory.next):
        like = graph.call_function(aten.new_zeros.default, (anchor, []), {"dtype": made.dtype})
        moved = graph.call_function(aten.type_as.default, (factory, like))
    modules = factory.meta.get("nn_module_stack", {})
    like.meta = {"val": made.new_zeros([]), "nn_module_stack": modules}
    moved.meta = {"val": made, "nn_module_stack": modules}
    for user in users:
        user.replace_input_with(factory, moved)
