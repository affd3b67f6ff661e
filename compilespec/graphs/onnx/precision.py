"""Applies a spec's `precision` to an ONNX graph, by the rules of `torch/precision/casting.py`.

Values enter and leave a branch or a loop in float32. An operator that the model's opset does not define for
the 16-bit type computes in float32, and its result is rounded.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from compilespec.graphs.lowering import Changes
from compilespec.graphs.onnx.graph import (
    FLOAT,
    FLOAT_NAMES,
    FLOAT_TYPES,
    cast,
    fix_names,
    float_weights,
    is_float32,
    operator_of,
    parameter_at,
    remove_unused,
    result_like,
    retype,
    subgraphs,
)
from compilespec.graphs.onnx.rounding import extremes, limits_of, saturated
from compilespec.model.checks.spans import short_name
from compilespec.model.effects import only_moves_data
from compilespec.model.masks import constant_as_mask, needs_float32
from compilespec.spec.sections import Precision

_SHAPE_QUERIES = ("Shape", "Size")
# The ops that combine masks and apply them, so that their results still hold a mask's values.
_MASKING = ("Add", "Sub", "Mul", "Where", "Concat", "Trilu", "Gather", "GatherND", "Tile")
_ADDING = ("Add", "Sub")
_SETTINGS = {"Resize": 1, "Dropout": 1, "OneHot": 1}  # inputs that hold no data, though ONNX would lower them
_CLIP_TAKES_INPUTS = 11  # from this opset on


def apply_precision(
    model: ir.Model, precision: Precision, convertible: Collection[int], kept: Mapping[int, set[int]]
) -> Changes:
    """Applies the precision in place. Operators go by their ids, as in `kept_by`."""
    low = FLOAT_TYPES[precision.compute]
    changes, graph = Changes(kept=dict(kept)), model.graph
    io_type = FLOAT if precision.keep_io_types else low
    changes.lowered = changes.ports = sum(map(is_float32, (*graph.inputs, *graph.outputs))) * (io_type is low)
    rewriter = _Rewriter(model, low, precision.clip and precision.compute == "float16", convertible, changes)
    rewriter.cast_weights()
    rewriter.rewrite(graph, io_type)
    remove_unused(graph)
    fix_names(model)  # A new value is named after its source, which several may share.
    return changes


def _scalars_of(node: ir.Node) -> list[float]:
    """The lone float32 constants that it computes with."""
    held = [each.const_value for each in node.inputs if each is not None and each.is_initializer()]
    held += (each.value for each in node.attributes.values() if each.type is ir.AttributeType.TENSOR)
    return [each.numpy().item() for each in held if each and each.dtype is FLOAT and each.size == 1]


def has_mask_scalar(node: ir.Node, limit: float) -> bool:
    """Whether the op brings in a huge number that only means "minus infinity"."""
    return (operator := operator_of(node)) is not None and any(
        limit < abs(each) < math.inf and constant_as_mask(each, short_name(operator))
        for each in _scalars_of(node)
    )


@functools.lru_cache(maxsize=1024)
def _following_of(op: str, opset: int, low: ir.DataType, inputs: int, outputs: int) -> tuple[list[bool], ...]:
    """Says of each input whether it may be lowered, and of each output whether it then is."""
    if not onnx.defs.has(op, opset):  # ONNX Runtime has some ops of its own in ONNX's domain.
        return [False] * inputs, [False] * outputs
    schema = onnx.defs.get_schema(op, opset)
    takes = [parameter_at(schema.inputs, index) for index in range(inputs)]
    wanted = f"tensor({FLOAT_NAMES[low]})"
    may = [wanted in types and _SETTINGS.get(op) != index for index, (_, types) in enumerate(takes)]
    variables = {variable for (variable, _), is_lowered in zip(takes, may, strict=True) if is_lowered}
    return may, [parameter_at(schema.outputs, index)[0] in variables for index in range(outputs)]


class _Rewriter:
    def __init__(
        self, model: ir.Model, low: ir.DataType, clip: bool, convertible: Collection[int], changes: Changes
    ) -> None:
        self._main, self._opset = model.graph, model.opset_imports.get("", 1)
        self._low, self._clip, self._convertible, self._changes = low, clip, convertible, changes
        self._smallest, self._limit = limits_of(low)
        self._masks: set[ir.Value | None] = set()  # float32 values that saturate when they are cast down
        self._infinite: set[ir.Value | None] = set()  # values that hold an infinity of the model's own
        # What each float32 value is in each type. The first entry is the one that casts start from.
        self._versions: dict[ir.Value, dict[ir.DataType, ir.Value]] = {}
        self._bounds: dict[tuple[float, ir.DataType | None], ir.Value] = {}
        for softmax in (each for each in self._main if "Softmax" in each.op_type):
            adding = _behind_views(softmax.inputs[0]).producer()
            given = (
                [each for each in adding.inputs if _behind_views(each).is_graph_input()]
                if adding and adding.op_type in _ADDING
                else []
            )
            self._masks.update(given)
            self._infinite.update(given)
        for node in (each for each in self._main.all_nodes() if each.op_type == "CastLike"):
            if not node.domain and (dtype := node.outputs[0].dtype):  # or it would follow a lowered value
                node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", dtype)
                node.resize_inputs(1)

    def cast_weights(self) -> None:
        """Casts the weights that nothing reads in float32. A scalar is rounded for each operator apart."""
        weights = float_weights(self._main)
        staying = set(filter(self._is_read_whole, weights))
        for weight, tensor in weights.items():
            huge = (each for each in extremes(tensor)[:2] if abs(each) > self._limit)
            self._masks.update([weight] if any(constant_as_mask(each, "add") for each in huge) else ())
            if weight not in staying and tensor.size != 1:
                weight.const_value = saturated(tensor, self._low)
                retype(weight, self._low)
                self._changes.lowered += 1
            self._infinite.update([weight] if self._clip and extremes(tensor)[2] else ())
            self._versions[weight] = {weight.dtype or FLOAT: weight}

    def rewrite(self, graph: ir.Graph, io_type: ir.DataType) -> None:
        for value in filter(is_float32, graph.inputs):
            retype(value, io_type)
            self._versions[value] = {io_type: value}
        for node in list(graph):
            for inner in subgraphs(node):
                self._take(node, FLOAT)
                self.rewrite(inner, FLOAT)
            if any(each in self._versions for each in node.inputs) or any(map(is_float32, node.outputs)):
                self._rewrite_call(node)
        for index, value in enumerate(graph.outputs):
            graph.outputs[index] = self._as(value, io_type)

    def _is_read_whole(self, value: ir.Value) -> bool:
        return any(
            any(map(self._is_read_whole, node.outputs))
            if index == 0 and self._is_passive(node)
            else not (self._is_lowered(node) and self._following(node)[0][index])
            for node, index in value.uses()
            if node.op_type not in _SHAPE_QUERIES
        )

    def _is_lowered(self, node: ir.Node) -> bool:
        operator = operator_of(node)
        is_free = id(operator) in self._convertible and id(operator) not in self._changes.kept
        return is_free and not (operator and operator.subgraphs)

    def _is_passive(self, node: ir.Node) -> bool:
        """Whether a node that is not rewritten yet only moves float32 data."""
        operator, first = operator_of(node), node.inputs[0] if node.inputs else None
        if operator and (operator.on_sizes or id(operator) in self._changes.kept):
            return False
        is_float = is_float32(node.outputs[0]) and (first in self._versions or is_float32(first))
        return is_float and (not operator or only_moves_data(operator)) and self._following(node)[0][0]

    def _following(self, node: ir.Node) -> tuple[list[bool], ...]:
        return _following_of(node.op_type, self._opset, self._low, len(node.inputs), len(node.outputs))

    def _can_compute_low(self, node: ir.Node) -> bool:
        operator, finite = operator_of(node), filter(math.isfinite, _scalars_of(node))
        if operator and needs_float32(short_name(operator), finite, self._smallest, self._limit):
            return False
        may, follow = self._following(node)
        takes = [each for value, each in zip(node.inputs, may, strict=True) if value in self._versions]
        gives = [each for value, each in zip(node.outputs, follow, strict=True) if is_float32(value)]
        return any(takes) and all(gives)

    def _rewrite_call(self, node: ir.Node) -> None:
        if node.op_type in _SHAPE_QUERIES and not node.domain:
            self._take(node, self._own_type(node.inputs[0]))
            return
        passive = self._is_passive(node)
        lowered = not passive and self._is_lowered(node)
        result_type = self._own_type(node.inputs[0]) if passive else self._low if lowered else FLOAT
        compute_type = FLOAT if lowered and not self._can_compute_low(node) else result_type
        self._changes.lowered += lowered
        results = list(filter(is_float32, node.outputs))

        carried = node.inputs if passive or node.op_type in (*_MASKING, "Cast", "Expand", "Unsqueeze") else ()
        brings_infinity = node.op_type != "Clip" and any(map(math.isinf, _scalars_of(node)))
        if self._clip and (brings_infinity or not self._infinite.isdisjoint(carried)):
            self._infinite.update(results)
            compute_type = compute_type if passive else FLOAT  # where it can be told from an overflow
        if has_mask_scalar(node, self._limit) or not self._masks.isdisjoint(carried):
            self._masks.update(results)

        is_adding = node.op_type in _ADDING and result_type is ir.DataType.FLOAT16 and bool(results)
        applied = [
            (index, each)
            for index, each in enumerate(node.inputs)
            if is_adding and each and each in self._masks
        ]
        self._take(node, compute_type)
        if compute_type is not FLOAT:
            for value, follows in zip(node.outputs, self._following(node)[1], strict=True):
                if value in results and (follows or passive):
                    retype(value, compute_type)
            if passive and node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", compute_type)
        for value in results:
            result = value
            if value.dtype is not result_type:
                result = self._cast(value, result_type)
            elif lowered and self._clip:
                result = self._clamp(value)
            for index, mask in applied:
                result = self._swallow_scores(
                    result, self._as(mask, self._low), node.op_type == "Sub" and index == 1
                )
            self._versions[value] = {result_type: result}

    def _swallow_scores(self, result: ir.Value, mask: ir.Value, is_subtracted: bool) -> ir.Value:
        """Gives the mask itself where it is at the limit, as `torch/precision/masking.py` explains."""
        tape, limit = ir.tape.Tape(), self._bound(-self._limit, self._low)
        signed = tape.op("Neg", [mask], output=result_like(mask, "negated")) if is_subtracted else mask
        is_open = tape.op("Greater", [signed, limit], output=result_like(mask, "open", ir.DataType.BOOL))
        masked = tape.op("Where", [is_open, result, signed], output=result_like(result, "masked"))
        producer = result.producer()
        assert producer is not None
        producer.append(tape.nodes)
        return masked

    def _bound(self, number: float, dtype: ir.DataType | None) -> ir.Value:
        if (number, dtype) not in self._bounds:
            tensor = ir.Tensor(np.array(number, (dtype or FLOAT).numpy()))
            self._bounds[number, dtype] = self._constant("bound", tensor)
        return self._bounds[number, dtype]

    def _take(self, node: ir.Node, dtype: ir.DataType) -> None:
        may = [False] * len(node.inputs) if dtype is FLOAT else self._following(node)[0]
        for index, value in enumerate(node.inputs):
            if value is not None:
                node.replace_input_with(index, self._as(value, dtype if may[index] else FLOAT))

    def _own_type(self, value: ir.Value | None) -> ir.DataType:
        return next(iter(self._versions[value])) if value in self._versions else FLOAT

    def _as(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        versions = self._versions.get(value, {dtype: value})
        if dtype not in versions:
            versions[dtype] = self._cast(versions[self._own_type(value)], dtype)
        return versions[dtype]

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.is_initializer() and value.const_value and value.const_value.size == 1:
            return self._constant(f"{value.name}_{FLOAT_NAMES[dtype]}", saturated(value.const_value, dtype))
        if dtype is self._low and (self._clip or value in self._masks):
            value = self._clamp(value)
        return _put_after(value, cast(value, dtype))

    def _clamp(self, value: ir.Value) -> ir.Value:
        def then(last: ir.Value, op: str, inputs: Sequence[ir.Value], **attributes: float) -> ir.Value:
            result = result_like(value, op.lower(), ir.DataType.BOOL if op == "Greater" else None)
            return _put_after(last, ir.node(op, inputs, attributes, outputs=[result]))

        bound = functools.partial(self._bound, dtype=value.dtype)
        self._changes.clipped += self._clip
        if self._opset >= _CLIP_TAKES_INPUTS:
            clipped = then(value, "Clip", [value, bound(-self._limit), bound(self._limit)])
        else:
            clipped = then(value, "Clip", [value], min=-self._limit, max=self._limit)
        if value not in self._infinite:
            return clipped
        size = then(clipped, "Abs", [value])
        is_infinite = then(size, "Greater", [size, bound(limits_of(FLOAT)[1])])
        return then(is_infinite, "Where", [is_infinite, value, clipped])

    def _constant(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        while name in self._main.initializers:
            name += "_"
        value = ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self._main.register_initializer(value)
        return value


def _behind_views(value: ir.Value | None) -> ir.Value:
    assert value is not None
    while (
        (node := value.producer())
        and (each := operator_of(node))
        and only_moves_data(each)
        and node.inputs[0]
    ):
        value = node.inputs[0]
    return value


def _put_after(value: ir.Value, node: ir.Node) -> ir.Value:
    if (producer := value.producer()) is not None:
        producer.append(node)
    else:
        assert value.graph is not None
        value.graph[0].prepend(node)
    return node.outputs[0]
