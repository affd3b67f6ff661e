"""Describes an `fx.GraphModule` from export, Dynamo or AOTAutograd as an export of the same code would be."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.torch.operators import is_getitem, op_name
from compilespec.model.graph import (
    CAPTURED,
    GETITEM,
    PART,
    Argument,
    Graph,
    Model,
    Named,
    Node,
    Ref,
    TensorType,
)
from compilespec.model.shapes.symbols import Expression, parse_size
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.torch.graph import all_nodes, placeholders, results, value_of
from compilespec.runtime.torch.private import (
    HigherOrderOperator,
    OpOverload,
    composite_of,
    detect_fake_mode,
    outside_dynamo,
    schema_of,
)
from compilespec.spec.ops import catalogue, split_op

CALLER = "compilespec_caller"
_SOURCE = re.compile(r"""(?:[LG]\['\w+'\](?:\[\d+\])?)?""")  # the variable that a path of Dynamo's starts at
_STEP = re.compile(r"""(?:\._modules)?\[['"]?(.*?)['"]?\]""")
# Python's names for what export calls otherwise.
_ATEN_NAMES = {
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **dict.fromkeys(("float", "half", "bfloat16", "double", "int", "long", "bool"), "to"),
    **{"itruediv": "div_"},
}
Modules = tuple[tuple[str, str], ...]  # paths and classes, outermost first


def describe(module: fx.GraphModule) -> Model:
    nodes = all_nodes(module)
    is_dynamos = any("example_value" in node.meta and "val" not in node.meta for node in nodes)
    is_export = any(path == "" for node in nodes for path, _ in _stack_of(node))
    if not is_dynamos and not any("val" in node.meta for node in nodes):
        message = "this graph records no types, so it is not known which ops it calls"
        raise SpecError(error("not-a-model", message, hint="take one from torch.export or torch.compile"))
    with failing_as("model-not-loadable", f"torch {torch.__version__} cannot describe this graph"), quietly():
        traced = outside_dynamo()(_in_aten)(module) if is_dynamos else module
        names = _names_of_callers(traced) if is_dynamos else {}
        is_lowered = not is_dynamos and not is_export
        graph = _graph(traced, names, _stack_of if is_export else module_paths(nodes), is_lowered)
    if is_export:
        return Model(graph)
    return Model(graph, why_lost=functools.partial(_why_lost, traced if is_lowered else None))


class Replay(fx.Interpreter):
    """Runs a graph of Dynamo's under a tracer, which copies these keys of each node's metadata."""

    def __init__(self, module: fx.GraphModule, keys: Sequence[str], caller: str | None = None) -> None:
        super().__init__(module)
        self._keys, self._caller = keys, caller

    def run_node(self, node: fx.Node) -> Any:
        caller, kept = self._caller or node.name, node.meta
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:  # It means nothing in inference.
            (body, *operands), _ = self.fetch_args_kwargs_from_env(node)
            return Replay(body, self._keys, caller).run(*operands)
        node.meta = {key: kept[key] for key in self._keys if key in kept}
        node.meta["custom"] = {**node.meta.get("custom", {}), CALLER: caller}
        try:
            return super().run_node(node)
        finally:
            node.meta = kept


def _in_aten(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's nodes call Python functions. Tracing them again shows the ops that export would record."""
    values = [node.meta["example_value"] for node in placeholders(module.graph)]
    mode = detect_fake_mode([node.meta.get("example_value") for node in module.graph.nodes])
    assert mode is not None and mode.shape_env is not None
    with mode, mode.shape_env.suppress_guards(), mode.shape_env.ignore_fresh_unbacked_symbols():
        # An op may change a tensor's shape in place, and these are Dynamo's own.
        values = [each.detach() if torch.is_tensor(each) and each.dim() else each for each in values]
        with fx.traceback.preserve_node_meta(), torch.set_grad_enabled(torch.is_grad_enabled()):
            traced: fx.GraphModule = make_fx(
                Replay(module, ("nn_module_stack", "stack_trace")).run, pre_dispatch=True
            )(*values)
    return traced


def _names_of_callers(traced: fx.GraphModule) -> dict[fx.Node, str]:
    """Names each op after the node of Dynamo's that calls it."""
    called = defaultdict[str, list[fx.Node]](list)
    for node in traced.graph.nodes:
        if node.op == "call_function" and (caller := node.meta.get("custom", {}).get(CALLER)):
            called[caller].append(node)
    names = {node: f"{PART}{node.name}" for node in traced.graph.nodes}
    return names | {
        node: f"{name}{PART}{n}" for name, nodes in called.items() for n, node in enumerate(nodes)
    }


def _stack_of(node: fx.Node) -> Modules:
    stack = (node.meta.get("nn_module_stack") or {}).values()
    return tuple(
        (path, cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}") for path, cls in stack
    )


def module_paths(nodes: list[fx.Node]) -> Callable[[fx.Node], Modules]:
    """Gives a function from a node to its modules, with paths as in an export.

    Dynamo starts a path at a variable, which stands for the root unless there are several.

    A global, such as an activation that many models share, is no submodule.
    """
    sources = {_source_of(path) for node in nodes for path, _ in _stack_of(node)}
    roots = {each for each in sources if each[:1] != "G"} or {
        each for each in sources if "__import_" not in each
    }

    def dotted(path: str) -> str:
        inner = path.removeprefix(_source_of(path)) if len(roots) == 1 else path.lstrip("LG")
        return _STEP.sub(r".\1", inner).lstrip(".")

    return lambda node: tuple(
        (dotted(path), cls) for path, cls in _stack_of(node) if _source_of(path) in roots
    )


def _source_of(path: str) -> str:
    return next(_SOURCE.finditer(path))[0]


def _graph(
    module: fx.GraphModule,
    names: Mapping[fx.Node, str],
    modules: Callable[[fx.Node], Modules],
    is_lowered: bool,
) -> Graph:
    def value(argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(map(value, argument))
        if isinstance(argument, OpOverload):
            return Named("operator", _target(argument))
        if not isinstance(argument, fx.Node):
            return argument if isinstance(argument, bool | int | float | None) else str(argument)
        inner = getattr(module, str(argument.target), None) if argument.op == "get_attr" else None
        if isinstance(inner, fx.GraphModule):
            return _graph(inner, {}, modules, is_lowered)
        return Ref(names.get(argument, argument.name))

    def described(node: fx.Node) -> Node:
        is_op, target = isinstance(node.target, OpOverload), _target(node.target)
        keys = [each.name for each in schema_of(node.target).arguments] if is_op else [""] * len(node.args)
        given = (*zip(keys, node.args, strict=False), *node.kwargs.items())
        whole = _called_op(node) if is_lowered and is_op else None
        return Node(
            names.get(node, node.name),
            GETITEM if is_getitem(node) else target,
            tuple(Argument(key, value(each)) for key, each in given),
            modules(node),
            node.meta.get("stack_trace") or "",
            custom={} if modules is _stack_of else {CAPTURED: True},
            selected_as="" if whole in (None, split_op(target)[0]) else str(whole),
        )

    nodes = list(module.graph.nodes)
    kinds = {names.get(node, node.name): _type_of(value_of(node)) for node in nodes}
    return Graph(
        tuple(described(node) for node in nodes if node.op == "call_function"),
        tuple(names.get(node, node.name) for node in nodes if node.op in ("placeholder", "get_attr")),
        value(results(module.graph)),
        {name: kind for name, kind in kinds.items() if kind is not None},
    )


def _target(function: Any) -> str:
    if isinstance(function, OpOverload):
        return str(function.name())
    if isinstance(function, HigherOrderOperator):
        return f"higher_order::{function.name()}"
    return f"{function.__module__}.{function.__name__}"


def _type_of(value: Any) -> TensorType | Expression | None:
    if isinstance(value, torch.Tensor):
        shape = tuple(size if isinstance(size, int) else parse_size(str(size)) for size in value.shape)
        return TensorType(str(value.dtype).removeprefix("torch."), shape, str(value.device))
    is_number = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    return Expression("Unknown", ("?",)) if is_number else None


def _caller(node: fx.Node) -> str:
    """Gives the text of what the model's code called, which AOTAutograd keeps with each op."""
    return next((str(each.target) for each in node.meta.get("from_node", ())), "")


def _called_op(node: fx.Node) -> str | None:
    name = re.match(r"(?:<(?:built-in )?(?:function|method) |aten\.)?(\w*)", _caller(node))[1]  # type: ignore[index]
    if _caller(node) in ("<built-in function sub>", "<built-in function pow>"):  # `1 - x` calls another op.
        return None
    op = f"aten::{_ATEN_NAMES.get(name, name)}"
    return op if op in catalogue() else None


def _why_lost(lowered: fx.GraphModule | None, key: str, value: str, is_matched: bool) -> str | None:
    if key == "node":
        return "its nodes have other names than those of an export"
    if key == "module_class" and not is_matched:
        return "it does not record the class of its outermost module"
    if key != "op" or lowered is None or (op := split_op(value)[0]) not in catalogue():
        return None
    name = op.removeprefix("aten::")
    if name.endswith("_"):
        return "its in-place ops have been replaced"
    overloads = (getattr(getattr(torch.ops.aten, name, None), each, None) for each in catalogue()[op])
    is_composite = any(each and composite_of(each) for each in overloads)
    for node in (each for each in all_nodes(lowered) if isinstance(each.target, OpOverload)):
        # A function of Python's may call any ops, where one of torch's own calls the op of its name.
        is_inside = _caller(node).startswith("<function") and _called_op(node) is None
        if (is_inside or not _caller(node)) if is_composite else is_inside and op_name(node) == op:
            return f"its ops have been decomposed, and {node.name} does not say which it was a part of"
    return "its ops have been decomposed" if not is_matched else None
