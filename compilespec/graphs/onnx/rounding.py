"""Numbers in 16 bits: weights that are rounded, and true rounding on a runtime that would hide it."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from compilespec.graphs.onnx.graph import FLOAT, SIXTEEN_BIT, cast, retype
from compilespec.model.effects import ONNX_VIEWS

_SOURCE, _EXTREMES, _AS_FLOAT32 = "compilespec.source", "compilespec.extremes", "compilespec.as_float32"


def limits_of(dtype: ir.DataType) -> tuple[float, float]:
    """Gives the smallest normal number, and the largest."""
    limits = ml_dtypes.finfo(dtype.numpy())
    return float(limits.smallest_normal), float(limits.max)


def extremes(tensor: ir.TensorProtocol) -> tuple[float, float, bool]:
    """Gives the lowest and the highest finite value, and whether any is infinite."""
    if _EXTREMES not in tensor.meta:
        values = tensor.numpy()
        found = float(values.min(initial=0)), float(values.max(initial=0)), False
        if not np.isfinite(found).all():
            finite = values[np.isfinite(values)]
            found = float(finite.min(initial=0)), float(finite.max(initial=0)), bool(np.isinf(values).any())
        tensor.meta[_EXTREMES] = found
    return tensor.meta[_EXTREMES]  # type: ignore[no-any-return]


def saturated(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """Casts a tensor lazily. Finite values stay finite, so a mask of -3.4e38 still gives no NaN."""

    def rounded() -> ir.TensorProtocol:
        values, limit = tensor.numpy(), limits_of(dtype)[1]
        if max(map(abs, extremes(tensor)[:2])) > limit:
            values = np.where(np.isinf(values), values, values.clip(-limit, limit))
        return ir.Tensor(np.asarray(values).astype(dtype.numpy()), dtype)

    narrow = ir.LazyTensor(rounded, dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)
    narrow.meta[_SOURCE] = tensor
    return narrow


def as_float32(tensor: ir.TensorProtocol) -> Any:
    """Gives a float32 array, which is kept with the source weight for the next trial of `tune`."""
    known, key = tensor.meta.get(_SOURCE, tensor).meta, f"{_AS_FLOAT32}.{tensor.dtype}"
    if key not in known:
        known[key] = np.asarray(tensor.numpy(), np.float32)
    return known[key]


def use_cast_pairs(model: ir.Model) -> None:
    """Makes the graph float32, with each value that was of 16 bits cast to that type and back.

    ONNX Runtime computes a 16-bit graph in float32, with no rounding between its nodes. It keeps the pairs.
    """
    for graph in list(model.graphs()):
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.dtype in SIXTEEN_BIT:
                retype(value, FLOAT)
            if value.const_value is not None and value.const_value.dtype in SIXTEEN_BIT:
                value.const_value = ir.Tensor(as_float32(value.const_value), name=value.name)
        for node in list(graph):
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype") and attribute.value in SIXTEEN_BIT:
                    node.attributes[name] = ir.AttrInt64(name, FLOAT)
                elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype in SIXTEEN_BIT:
                    node.attributes[name] = ir.AttrTensor(name, ir.Tensor(as_float32(attribute.value)))
            for value in node.outputs:
                if (narrow := value.dtype) is not None and narrow in SIXTEEN_BIT:
                    _round(node, value, narrow)


def _round(node: ir.Node, value: ir.Value, narrow: ir.DataType) -> None:
    """A view's values, and a sequence's items, were rounded when they were made."""
    retype(value, FLOAT)
    if isinstance(value.type, ir.TensorType) and f"onnx::{node.op_type}" not in ONNX_VIEWS:
        down = cast(value, narrow)
        up = cast(down.outputs[0], FLOAT)
        node.append([down, up])
        value.replace_all_uses_with(up.outputs[0], replace_graph_outputs=True)
        down.replace_input_with(0, value)
