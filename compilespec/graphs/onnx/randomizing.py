"""Redraws an ONNX graph's weights. A lone number stays, as it cannot be told from a literal in the code."""

import numpy as np
import onnx_ir as ir

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.onnx.graph import operator_of, with_inner
from compilespec.graphs.weights import Redrawn, redraw, secret_generator
from compilespec.model.wording import list_some

_TAKE_SCALES = ("Resize", "Upsample")


def randomize(model: ir.Model) -> Redrawn:
    """Redraws the weights in place."""
    graph = model.graph
    if learnt := [str(node.name) for node in with_inner(graph) if node.domain == "ai.onnx.ml"]:
        message = f"cannot redraw {list_some(learnt)}: such an operator holds its weights as attributes"
        raise SpecError(error("weights-exposed", message))
    weights = {value: value.const_value for value in graph.initializers.values() if value.const_value}
    generator = secret_generator(each.tobytes() for each in weights.values() if not each.dtype.is_string())
    redrawn = Redrawn()
    for value, tensor in weights.items():
        name, dtype = str(value.name), tensor.dtype
        if tensor.size == 1 or dtype.is_string():
            redrawn.kept.append(name)
        elif not dtype.is_floating_point() or dtype.bitwidth < 16:
            is_quantised = dtype.bitwidth <= 8 and dtype is not ir.DataType.BOOL
            (redrawn.exposed if is_quantised else redrawn.kept).append(name)
        else:
            values = tensor.numpy().astype(np.float64)
            is_whole = np.array_equal(values, values.round())
            is_mask = is_whole and np.isin(values, (0, 1)).all()
            if is_mask or _decides_sizes(value, is_whole) or not redraw(values, generator):
                redrawn.kept.append(name)
            else:
                value.const_value = ir.Tensor(values.astype(dtype.numpy()), dtype, name=name)
                redrawn.changed.append(name)
    return redrawn


def _decides_sizes(value: ir.Value, is_whole: bool) -> bool:
    """Whether it is a scale of an image, or becomes an index, before any data has touched it."""

    def decides(node: ir.Node, index: int) -> bool:
        if node.op_type in _TAKE_SCALES:
            return index > 0
        if node.op_type == "Cast" and (dtype := node.outputs[0].dtype) and dtype.is_integer():
            return is_whole or not value.is_initializer()
        operator = operator_of(node)
        return bool(operator and operator.on_sizes) and any(
            _decides_sizes(each, is_whole) for each in node.outputs
        )

    return any(decides(*use) for use in value.uses())
