"""What the passes need to know about one FX node."""

import operator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from compilespec.model.graph import Node
from compilespec.runtime.programs import graph_modules, value_of

ORIGIN = "compilespec_origin"

_DROPOUTS = {"aten::dropout", "aten::feature_dropout", "aten::alpha_dropout", "aten::feature_alpha_dropout"}
# These can return their argument, or a view of it, although their schemas do not say so.
_UNDECLARED_VIEWS = {
    *_DROPOUTS,
    *("aten::_unsafe_view", "aten::type_as", "aten::einsum", "aten::sum_to_size", "aten::meshgrid"),
    *("aten::broadcast_tensors", "aten::atleast_1d", "aten::atleast_2d", "aten::atleast_3d"),
    *("aten::unsafe_split", "aten::unsafe_chunk", "aten::cartesian_prod"),
}
_COPIES = {"aten::clone", "aten::_to_copy", "aten::_unsafe_view", "aten::lift_fresh_copy"}


@dataclass(frozen=True)
class Origin:
    """Where an FX node comes from, in the model as its author traced it."""

    operator: Node  # what selectors are matched against
    enclosing: tuple[Node, ...] = ()  # the higher-order ops that contain it, outermost first

    @property
    def planned_as(self) -> str:
        """The name under which a plan places it."""
        return (self.enclosing[0] if self.enclosing else self.operator).name


def origin_of(node: fx.Node) -> Origin | None:
    """None for inputs, weights and their casts. A getitem or another cast has the origin of its source."""
    origin: Origin | None = node.meta.get(ORIGIN)
    return origin


def op_name(node: fx.Node) -> str:
    """`aten::add` for any overload of it; "" for what is not a torch op."""
    return node.target._schema.name if isinstance(node.target, torch._ops.OpOverload) else ""


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def may_alias(node: fx.Node) -> bool:
    """Whether the result could share memory with an argument."""
    is_region = node.target is torch.ops.higher_order.wrap_with_autocast
    return (
        is_view(node)
        or is_mutation(node)
        or is_getitem(node)
        or is_region
        or op_name(node) in _UNDECLARED_VIEWS
    )


def only_moves_data(node: fx.Node) -> bool:
    """Whether the result holds values of the first argument and nothing else."""
    if op_name(node) in _DROPOUTS:
        return not (node.args[2] if len(node.args) > 2 else node.kwargs.get("train"))
    return is_view(node) or op_name(node) in _COPIES


def infer(node: fx.Node, target: Any = None) -> Any:
    """The fake result of the node, or of `target` on its arguments. None if torch cannot tell."""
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


def loosen_views(module: fx.GraphModule) -> None:
    """Turn `view` into `reshape`, in place: another backend or device may lay a tensor out differently.

    Nothing can tell them apart in a graph without mutation.
    """
    aten = torch.ops.aten
    for inner in graph_modules(module):
        for node in list(inner.graph.nodes):
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
