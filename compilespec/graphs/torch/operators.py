"""What the passes need to know about one FX node."""

import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from compilespec.model.effects import COPIES, DROPOUTS, UNDECLARED_VIEWS
from compilespec.model.graph import Node
from compilespec.runtime.torch.graph import graph_modules, placeholders, results, value_of
from compilespec.runtime.torch.private import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    detect_fake_mode,
    pytree,
    schema_of,
)

ORIGIN = "compilespec_origin"


@dataclass(frozen=True)
class Origin:
    """Where an FX node comes from, in the model as its author traced it."""

    operator: Node  # what selectors are matched against
    enclosing: tuple[Node, ...] = ()  # the higher-order ops that contain it, outermost first

    @property
    def planned_as(self) -> str:
        """Gives the name under which a plan places it."""
        return (self.enclosing[0] if self.enclosing else self.operator).name


def origin_of(node: fx.Node) -> Origin | None:
    """Gives None for inputs, weights and their casts. A getitem or another cast has its source's origin."""
    origin: Origin | None = node.meta.get(ORIGIN)
    return origin


def op_name(node: fx.Node) -> str:
    """Gives `aten::add` for any overload of it; "" for what is not a torch op."""
    return str(schema_of(node.target).name) if isinstance(node.target, OpOverload) else ""


def aten_name(node: fx.Node) -> str:
    return op_name(node).removeprefix("aten::")


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def may_alias(node: fx.Node) -> bool:
    """Whether the result could share memory with an argument."""
    is_region = node.target is torch.ops.higher_order.wrap_with_autocast
    return (
        is_view(node)
        or is_mutation(node)
        or is_getitem(node)
        or is_region
        or aten_name(node) in UNDECLARED_VIEWS
        or aten_name(node) == "einsum"  # of one operand
    )


def only_moves_data(node: fx.Node) -> bool:
    """Whether the result holds values of the first argument and nothing else."""
    if aten_name(node) in DROPOUTS:
        return not (node.args[2] if len(node.args) > 2 else node.kwargs.get("train"))
    return is_view(node) or aten_name(node) in COPIES


def asserts_on_values(node: fx.Node) -> bool:
    """Whether it asserts something of a tensor's values. Assertions on sizes are checked elsewhere."""
    pending = node.all_input_nodes if aten_name(node) == "_assert_scalar" else []
    while pending:
        if aten_name(source := pending.pop()) in ("item", "_local_scalar_dense"):
            return True
        pending += (each for each in source.all_input_nodes if not isinstance(value_of(each), torch.Tensor))
    return aten_name(node) == "_assert_async"


def float_types(nodes: Iterable[fx.Node]) -> list[str]:
    """Lists the floating-point types that these nodes compute in."""
    computing = (node for node in nodes if node.op == "call_function" and not only_moves_data(node))
    values = pytree.tree_leaves([value_of(node) for node in computing if not is_getitem(node)])
    tensors = (value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point())
    return sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})


def infer(node: fx.Node, target: Any = None) -> Any:
    """Gives the fake result of the node, or of `target` on its arguments, or None if torch cannot tell."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    known = pytree.tree_leaves((value_of(node), args, kwargs))
    mode = next((value.fake_mode for value in known if isinstance(value, FakeTensor)), None)
    if mode is None:
        return None
    new_symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    op: Any = target or node.target
    try:
        with mode, new_symbols, torch.no_grad():
            return op(*args, **kwargs)
    except Exception:  # such as a custom op with no fake kernel
        return None


def replace_with(node: fx.Node, rewrite: Callable[..., Any], keep_composites: bool = True) -> list[fx.Node]:
    """Puts the operators that `rewrite` calls in the node's place, and returns them."""
    graph, used = node.graph, node.all_input_nodes

    def traced(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(used, values, strict=True)).get)
        return pytree.tree_leaves(rewrite(*args, **kwargs))

    values = [value_of(each) for each in used]
    with detect_fake_mode([*values, value_of(node)]) or FakeTensorMode():
        # Detached, so that two nodes with one recorded value are still two inputs.
        values = [each.detach() if isinstance(each, torch.Tensor) else each for each in values]
        pattern = make_fx(traced, pre_dispatch=keep_composites)(*values).graph
    pattern.eliminate_dead_code()
    copies = dict(zip(placeholders(pattern), used, strict=True))
    with graph.inserting_before(node):
        graph.graph_copy(pattern, copies)
    added = [copy for each, copy in copies.items() if each.op != "placeholder"]
    for each in added:
        each.meta = {**node.meta, "val": value_of(each)}
    returned = [copies[each] for each in results(pattern)]
    if isinstance(value_of(node), tuple | list):
        for user in list(node.users):
            user.replace_all_uses_with(returned[user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
    else:
        node.replace_all_uses_with(returned[0])
    graph.erase_node(node)
    return added


def loosen_views(module: fx.GraphModule) -> None:
    """Turns `view` into `reshape`, in place: another backend or device may lay a tensor out differently.

    Nothing can tell them apart in a graph without mutation.
    """
    aten = torch.ops.aten
    for inner in graph_modules(module):
        for node in list(inner.graph.nodes):
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
