"""OpenVINO answers where ONNX Runtime refuses. So its graph gets one more output: a flag for each fault."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

_FLAGS = "flags:"  # starts that output's name, and the message of each flag follows
_IN_FLOAT32, _IN_INT32 = 2**24, 2**31
_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElementsUpdate")
_BY_TUPLES = ("GatherND", "ScatterNDUpdate")


def add_flags(model: Any) -> None:
    from openvino import opset13 as ops

    # What a translation makes for its own use has no name, and may count on going out of range.
    named = [op for op in model.get_ordered_ops() if op.get_output_size() == 1 and op.output(0).get_names()]
    found = [each for op in named for each in (*_indices_beyond(op), *_integers_beyond(op))]
    if found:
        flags = [ops.reduce_logical_or(ops.reshape(flag, [-1], False), [0], True) for _, flag in found]
        joined = ops.concat(flags, 0)
        joined.output(0).get_tensor().set_names({_FLAGS + json.dumps([message for message, _ in found])})
        model.add_results([ops.result(joined)])


def messages_of(outputs: Sequence[Any]) -> list[str]:
    """Gives the message of each flag. The flags are a compiled model's last output, if it has any."""
    names = (name for name in outputs[-1].get_names() if name.startswith(_FLAGS))
    return next((json.loads(name.removeprefix(_FLAGS)) for name in names), [])


def makes_integers(op: Any) -> bool:
    """Says whether it makes floats that are only known at the call into integers."""
    if op.get_type_name() != "Convert" or op.input_value(0).get_node().get_type_name() == "Constant":
        return False
    result = op.get_output_element_type(0)
    return bool(op.get_input_element_type(0).is_real() and result.is_integral() and result.bitwidth >= 32)


def _indices_beyond(op: Any) -> Iterator[tuple[str, Any]]:
    import numpy as np
    from openvino import opset13 as ops

    if (kind := op.get_type_name()) not in (*_ALONG_AN_AXIS, *_BY_TUPLES):
        return
    data, indices = op.input_value(0), op.input_value(1)
    if indices.get_node().get_type_name() == "Constant" and data.get_partial_shape().is_static:
        return
    attributes, dtype = op.get_attributes(), indices.get_element_type()
    sizes = ops.convert(ops.shape_of(data), dtype)
    if kind in _BY_TUPLES:
        first = np.array([attributes.get("batch_dims", 0)])
        count = ops.gather(ops.shape_of(indices), [-1], 0)
        limit = ops.slice(sizes, first, ops.add(count, first), [1])
    else:
        axis = attributes["axis"] if kind == "GatherElements" else op.input_values()[-1]
        limit = ops.squeeze(ops.reshape(ops.gather(sizes, axis, 0), [1], False), [0])
    is_beyond = ops.logical_or(ops.greater_equal(indices, limit), ops.less(indices, ops.negative(limit)))
    if kind != "Gather":  # The others would read, or write, outside their tensor.
        op.input(1).replace_source_output(ops.select(is_beyond, ops.constant(0, dtype), indices).output(0))
    name = op.get_friendly_name()
    yield name if name.startswith("assertion") else f"an index is out of range in {_name(op)}", is_beyond


def _integers_beyond(op: Any) -> Iterator[tuple[str, Any]]:
    """Flags floats that become integers too large for OpenVINO's int32 and float32 arithmetic."""
    import numpy as np
    from openvino import Type, opset13 as ops

    if makes_integers(op):
        users = {each.get_node().get_type_name() for each in op.output(0).get_target_inputs()}
        limit = _IN_INT32 if users <= {"Result", "Identity"} else _IN_FLOAT32 + 2
        size = ops.abs(ops.convert(op.input_value(0), Type.f32))
        is_beyond = ops.logical_and(
            ops.greater_equal(size, np.float32(limit)), ops.less(size, np.float32(2**63))
        )
        message = f"{_name(op)} gives an integer beyond {limit:,}, which OpenVINO gets wrong"
        yield f"{message}; add that operator to fusion.blocklist", is_beyond


def _name(op: Any) -> str:
    return str(op.get_friendly_name()).removeprefix("node_")
