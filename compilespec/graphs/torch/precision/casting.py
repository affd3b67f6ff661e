"""Applies a spec's `precision` to a prepared program, by casting weights and inserting casts.

Only what was traced in float32 changes. An op that merely moves data, such as a view or dropout in eval
mode, takes whatever type it is given, so it causes no rounding between two kept ops.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from compilespec.graphs.lowering import Changes
from compilespec.graphs.torch.operators import ORIGIN, infer, is_getitem, only_moves_data, op_name, origin_of
from compilespec.graphs.torch.precision import masking, rounding
from compilespec.model.uses import AUTOCAST
from compilespec.runtime.torch.graph import (
    Draft,
    graph_modules,
    is_float32,
    placeholders,
    results,
    subgraphs,
    value_of,
)
from compilespec.runtime.torch.private import FakeTensor, HigherOrderOperator, pytree
from compilespec.spec.sections import Precision

aten = torch.ops.aten
FULL = torch.float32

# These pass their operands straight to their subgraphs. Any other higher-order op runs as it was traced.
CONTROL_FLOW = {"cond", "while_loop", "map_impl", "scan"}
_SHAPE_QUERIES = {"aten::sym_size", "aten::sym_numel", "aten::sym_stride", "aten::sym_storage_offset"}
# The ops that combine masks and apply them, so that their results still hold a mask's values.
_MASKING = {
    f"aten::{name}" for name in ("add", "sub", "mul", "where", "masked_fill", "cat", "triu", "tril", "index")
}
_INHERITED_METADATA = (ORIGIN, "nn_module_stack", "stack_trace")


def apply_precision(
    program: ExportedProgram, precision: Precision, kept: Mapping[int, set[int]]
) -> tuple[ExportedProgram, Changes]:
    """Rewrites a program and its weights in `precision.compute`, but for the operators that are `kept`."""
    changes = Changes()
    if precision.compute == "float32":
        return program, changes
    low = getattr(torch, precision.compute)
    draft = Draft(program)
    rewriter = _Rewriter(draft.module, low, precision.clip and low is torch.float16, kept, changes)
    io_type = FULL if precision.keep_io_types else low
    input_types = _cast_weights(draft, rewriter)
    for node in placeholders(draft.module.graph):
        input_types.setdefault(node.name, io_type)
    output_types = [
        FULL if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION) else io_type
        for spec in draft.output_specs
    ]
    ports = [(node, io_type) for node in placeholders(draft.module.graph) if node.name not in draft.weights]
    ports += zip(results(draft.module.graph), output_types, strict=True)
    changes.lowered = changes.ports = sum(
        is_float32(value_of(value)) and dtype is low for value, dtype in ports
    )
    given_masks = list(masking.given_masks(draft.module.graph, draft.weights))
    rewriter.masks.update(given_masks)
    rewriter.infinite.update(given_masks)
    rewriter.rewrite(lambda node: input_types[node.name], output_types)
    draft.example_inputs = pytree.tree_map(lambda value: _retyped(value, io_type), draft.example_inputs)
    return draft.finish(), changes


def _cast_weights(draft: Draft, rewriter: "_Rewriter") -> dict[str, torch.dtype]:
    """Cast what no kept op reads, tied weights as one. Returns the type of each weight."""
    mutated = {spec.target for spec in draft.output_specs if spec.kind is not OutputKind.USER_OUTPUT}
    carriers = {node.name: node for node in placeholders(draft.module.graph)}
    types = {}
    for names in draft.tied_weights():
        weight, nodes = draft.weights[names[0]], [carriers[name] for name in names]
        if not is_float32(weight):
            continue
        rewriter.masks.update(nodes if rounding.holds_a_mask(weight, rewriter.low) else ())
        if not any(
            draft.input_specs[node.name].target in mutated or rewriter.feeds_kept_op(node) for node in nodes
        ):
            weight = rounding.saturate(weight, rewriter.low)
        if rewriter.clip and weight.isinf().any():
            rewriter.infinite.update(nodes)
        for node in nodes:
            draft.weights[node.name], types[node.name] = weight, weight.dtype
    return types


class _Rewriter:
    """Rewrites one graph in place, and keeps the recorded type of every value true."""

    def __init__(
        self,
        module: fx.GraphModule,
        low: torch.dtype,
        clip: bool,
        kept: Mapping[int, set[int]],
        changes: Changes,
    ) -> None:
        self.module, self.low, self.clip, self.kept, self.changes = module, low, clip, kept, changes
        self.masks: set[fx.Node] = set()  # float32 values that saturate when they are cast down
        self.infinite: set[fx.Node] = set()  # values that hold an infinity of the model's own
        self._nodes = list(module.graph.nodes)
        self._traced = {node: value_of(node) for node in self._nodes}
        # What each float32 value is in each type. The first entry is the one that casts start from.
        self._versions: dict[fx.Node, dict[torch.dtype, fx.Node]] = {}

    def is_selected(self, node: fx.Node) -> bool:
        origin = origin_of(node)
        return origin is not None and (
            id(origin.operator) in self.kept
            or any(operator.target == AUTOCAST for operator in (origin.operator, *origin.enclosing))
        )

    def feeds_kept_op(self, node: fx.Node) -> bool:
        return any(
            self._is_kept(user) or ((is_getitem(user) or self._is_passive(user)) and self.feeds_kept_op(user))
            for user in node.users
            if user.op == "call_function" and not _only_inspects(user)
        )

    def rewrite(
        self, input_type: Callable[[fx.Node], torch.dtype], output_types: Iterable[torch.dtype]
    ) -> None:
        for node in self._nodes:
            if node.op == "placeholder" and is_float32(value_of(node)):
                node.meta["val"] = _retyped(value_of(node), input_type(node))
                self._versions[node] = {input_type(node): node}
                self.changes.lowered += bool(node.users) and input_type(node) is self.low
            elif is_getitem(node):
                self._rewrite_getitem(node)
            elif node.op == "call_function":
                self._rewrite_call(node)
        output = self.module.graph.output_node()
        returned = [
            self._as(value, dtype) for value, dtype in zip(results(output.graph), output_types, strict=True)
        ]
        output.args = (tuple(returned) if isinstance(output.args[0], tuple | list) else returned[0],)
        if "val" in output.meta:
            output.meta["val"] = fx.node.map_arg(output.args[0], value_of)

    def _is_kept(self, node: fx.Node) -> bool:
        if is_getitem(node):
            return False
        if self.is_selected(node) or node.target is aten.view.dtype:
            return True
        if isinstance(node.target, HigherOrderOperator):
            # With a kept op inside, values cross in float32, or that op would get rounded ones.
            inner = (
                module for subgraph in subgraphs(self.module, node) for module in graph_modules(subgraph)
            )
            return node.target.name() not in CONTROL_FLOW or any(
                self.is_selected(inner_node) for module in inner for inner_node in module.graph.nodes
            )
        # There is no complex bfloat16, and hardly a kernel for complex float16.
        return any(tensor.is_complex() for tensor in self._traced_tensors(node, *node.all_input_nodes))

    def _is_passive(self, node: fx.Node) -> bool:
        if not only_moves_data(node) or not is_float32(self._traced.get(node.all_input_nodes[0])):
            return False
        return all(is_float32(tensor) for tensor in self._traced_tensors(node))

    def _traced_tensors(self, *nodes: fx.Node) -> list[torch.Tensor]:
        values = pytree.tree_leaves([self._traced.get(node) for node in nodes])
        return [value for value in values if isinstance(value, torch.Tensor)]

    def _rewrite_getitem(self, node: fx.Node) -> None:
        source = node.all_input_nodes[0]
        if not any(is_float32(tensor) for tensor in self._traced_tensors(node)):
            return
        node.meta["val"] = value_of(source)[node.args[1]]
        if source in self.masks:
            self.masks.add(node)
        if is_float32(self._traced[node]):
            computed = not self._is_passive(source) and not self._is_kept(source)
            self._publish(node, self.low if computed else value_of(node).dtype, computed)

    def _rewrite_call(self, node: fx.Node) -> None:
        tensors = self._traced_tensors(node, *node.all_input_nodes)
        if not any(is_float32(tensor) for tensor in tensors):
            return
        if _only_inspects(node):
            self._retype_arguments(node, self._own_type(node.args[0]))
            return
        kept, passive = self._is_kept(node), self._is_passive(node)
        # Integers made float32 are rounded only for an operator that computes in 16 bits.
        is_exact = only_moves_data(node) and not any(
            t.is_floating_point() for t in self._traced_tensors(*node.all_input_nodes[:1])
        )
        result_type = FULL if kept or is_exact else self._own_type(node.args[0]) if passive else self.low
        if kept and (origin := origin_of(node)) and id(origin.operator) in self.kept:
            self.changes.kept[id(origin.operator)] = self.kept[id(origin.operator)]
        self.changes.lowered += result_type is self.low
        # Such an op computes in float32 and its result is rounded, which is what torch's own kernels do.
        compute_type = FULL if rounding.needs_wide_scalar(node, self.low) else result_type
        carries_infinity = (passive or op_name(node) in _MASKING) and not self.infinite.isdisjoint(
            node.all_input_nodes
        )
        if self.clip and (carries_infinity or rounding.has_infinite_scalar(node)):
            self.infinite.add(node)
            compute_type = compute_type if passive else FULL  # where it can be told from an overflow
        carries_mask = (passive or op_name(node) in _MASKING) and not self.masks.isdisjoint(
            node.all_input_nodes
        )
        if carries_mask or rounding.has_mask_scalar(node, self.low):
            self.masks.add(node)
        # Usually the type of the result follows from that of the inputs; otherwise torch is asked.
        is_plain = passive or (
            is_float32(self._traced[node])
            and any(is_float32(self._traced[used]) for used in node.all_input_nodes)
            and all(is_float32(tensor) for tensor in tensors if tensor.is_floating_point())
        )
        applied = (
            [each for each in masking.applied_by(node) if each[0] in self.masks]
            if result_type is torch.float16
            else []
        )
        self._retype_arguments(node, compute_type)
        is_control_flow = isinstance(node.target, HigherOrderOperator)
        if is_control_flow and node.target.name() in CONTROL_FLOW:  # type: ignore[union-attr]
            for inner in subgraphs(self.module, node):
                rewriter = _Rewriter(inner, self.low, self.clip, self.kept, self.changes)
                rewriter.rewrite(lambda _: compute_type, [compute_type] * len(results(inner.graph)))
        if compute_type is not FULL:
            rounding.saturate_scalars(node, self.low)
            self._record_types(node, None if is_plain or is_control_flow else infer(node))
        if is_float32(self._traced[node]):
            self._publish(node, result_type, computed=not passive)
            for mask, sign in applied:
                result = masking.swallow_scores(
                    node, self._as(node, self.low), self._as(mask, self.low), sign
                )
                self._versions[node] = {self.low: result}

    def _retype_arguments(self, node: fx.Node, dtype: torch.dtype) -> None:
        def convert(argument: Any) -> Any:
            return dtype if argument is FULL else self._as(argument, dtype)

        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), convert)

    def _record_types(self, node: fx.Node, inferred: Any) -> None:
        traced, structure = pytree.tree_flatten(self._traced[node])
        found = pytree.tree_leaves(inferred)
        if len(found) != len(traced):
            found = [None] * len(traced)
        types = [value.dtype if isinstance(value, torch.Tensor) else self.low for value in found]
        # The traced shapes are kept: inferring again would invent new symbols for data-dependent sizes.
        node.meta["val"] = pytree.tree_unflatten(map(_retyped, traced, types), structure)

    def _publish(self, node: fx.Node, dtype: torch.dtype, computed: bool) -> None:
        """Make the node's result available to its users, as `dtype`."""
        result = node
        if value_of(node).dtype != dtype:
            result = self._cast(node, dtype)
        elif computed and self.clip and dtype is self.low:
            result = self._clamp(node)
        self._versions[node] = {dtype: result}

    def _own_type(self, argument: Any) -> torch.dtype:
        return next(iter(self._versions.get(argument, [FULL])))

    def _as(self, argument: Any, dtype: torch.dtype) -> Any:
        if not isinstance(argument, fx.Node) or argument not in self._versions:
            return argument
        versions = self._versions[argument]
        if dtype not in versions:
            versions[dtype] = self._cast(versions[self._own_type(argument)], dtype)
        return versions[dtype]

    def _cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if dtype is self.low and (self.clip or node in self.masks):
            node = self._clamp(node)
        name = f"{node.name}_{str(dtype).removeprefix('torch.')}"
        return self._append(node, name, aten._to_copy.default, (node,), {"dtype": dtype}, dtype)

    def _clamp(self, node: fx.Node) -> fx.Node:
        self.changes.clipped += self.clip
        limit = torch.finfo(self.low).max
        dtype = value_of(node).dtype
        clipped = self._append(
            node, f"{node.name}_clipped", aten.clamp.default, (node, -limit, limit), {}, dtype
        )
        if node not in self.infinite:
            return clipped
        test = self._append(clipped, f"{node.name}_is_infinite", aten.isinf.default, (node,), {}, torch.bool)
        return self._append(test, f"{node.name}_saturated", aten.where.self, (test, node, clipped), {}, dtype)

    def _append(
        self,
        source: fx.Node,
        name: str,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dtype: torch.dtype,
    ) -> fx.Node:
        graph = self.module.graph
        with graph.inserting_after(placeholders(graph)[-1] if source.op == "placeholder" else source):
            node = graph.create_node("call_function", op, args, kwargs, name)
        node.meta = {key: source.meta[key] for key in _INHERITED_METADATA if key in source.meta}
        node.meta.setdefault("nn_module_stack", {})  # torch insists on one
        node.meta["val"] = _like(value_of(source), dtype)
        return node


def _only_inspects(node: fx.Node) -> bool:
    return op_name(node) in _SHAPE_QUERIES or node.target is aten._assert_tensor_metadata.default


def _retyped(value: Any, dtype: torch.dtype) -> Any:
    return _like(value, dtype) if is_float32(value) else value


def _like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(tensor, FakeTensor):
        return tensor.to(dtype)
    # Ten times as fast as `to`, which reasons about the symbolic strides.
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
    return FakeTensor(tensor.fake_mode, empty, tensor.device)
