"""Other spellings, in OpenVINO's own graph, for what it computes differently from ONNX."""

from typing import Any

_EXTREMES = {"ReduceMax": -1, "ReduceMin": 1}  # with the sign of the infinity that each starts from


def mend(model: Any) -> None:
    operators = model.get_ordered_ops()
    extremes = [op for op in operators if op.get_type_name() in _EXTREMES and op.get_element_type().is_real()]
    for op in extremes if extremes and any(map(_is_infinite, operators)) else ():
        _keep_infinity(op)
    for op in (each for each in operators if each.get_type_name() == "Round"):
        _divide_by_the_scale(op)
    _keep_branch_results(model)


def fuses_int8_layers(model: Any, compiled: Any) -> bool:
    """Says whether quantised linear layers became one kernel, which with AVX-512 loses their scales."""
    operators = model.get_ops()
    if not any("quantize" in each.get_type_name().lower() for each in operators):
        return False
    linear = {
        each.get_friendly_name()
        for each in operators
        if each.get_type_name() == "MatMul" and each.get_input_partial_shape(1).rank == 2
    }
    layers = (each.get_rt_info() for each in compiled.get_runtime_model().get_ops())
    fused = (each["originalLayersNames"] for each in layers if each["layerType"].astype(str) == "Subgraph")
    return any(linear.intersection(names.astype(str).split(",")) for names in fused)


def _keep_branch_results(model: Any) -> None:
    """Makes each If's result an output. OpenVINO would reallocate it too early when sizes grow."""
    from openvino import opset13 as ops

    for op in model.get_ordered_ops():
        if op.get_type_name() in ("Loop", "TensorIterator"):
            _keep_branch_results(op.get_function())
        elif op.get_type_name() == "If":
            _keep_branch_results(op.get_function(0))
            _keep_branch_results(op.get_function(1))
            model.add_results([ops.result(each) for each in op.outputs()])


def _is_infinite(op: Any) -> bool:
    """Says whether an op is a constant with an infinity, as a model with masks of infinities has."""
    import numpy as np

    is_float = op.get_type_name() == "Constant" and op.get_element_type().is_real()
    return bool(is_float and op.data.dtype.kind == "f" and np.isinf(op.data).any())


def _keep_infinity(op: Any) -> None:
    """Makes the maximum of a fully masked row -inf, where OpenVINO gives the lowest finite number."""
    import numpy as np
    from openvino import opset13 as ops

    users, result = op.output(0).get_target_inputs(), op.output(0)
    infinity = ops.convert(
        ops.constant(np.float32(_EXTREMES[op.get_type_name()] * np.inf)), op.get_element_type()
    )
    is_other = ops.not_equal(op.input_value(0), infinity)
    has_other = ops.reduce_logical_or(is_other, op.input_value(1), op.get_attributes()["keep_dims"])
    mended = ops.select(has_other, result, infinity).output(0)
    for user in users:
        user.replace_source_output(mended)


def _divide_by_the_scale(op: Any) -> None:
    """Makes DynamicQuantizeLinear round `x / scale`, as `x * 255 / span` breaks ties differently."""
    from openvino import opset13 as ops

    divide = op.input_value(0).get_node()
    if divide.get_type_name() != "Divide":
        return
    multiply, span = divide.input_value(0).get_node(), divide.input_value(1)
    if multiply.get_type_name() == "Multiply" and not op.output(0).get_names():  # The model's own has a name.
        value, steps = multiply.input_values()
        users, zero = span.get_target_inputs(), ops.constant(0, span.get_element_type())
        wide = ops.select(ops.equal(span, zero), steps, span).output(0)  # With no span, the scale is 1.
        for user in users:
            user.replace_source_output(wide)
        divide = ops.divide(value, ops.divide(wide, steps))
        op.input(0).replace_source_output(divide.output(0))
    while divide.get_type_name() == "Divide":  # The scale is a quotient too.
        divide.get_rt_info()["nonconvertable_divide_0"] = ""  # or it would multiply by the reciprocal
        divide = divide.input_value(1).get_node()
