"""Rewrites nodes that OpenVINO gets wrong or ONNX's checker refuses, in a graph from any source."""

import numpy as np
import onnx_ir as ir

from compilespec.graphs.onnx.graph import infer_shapes

_FLOATS_ARE_EQUAL = 11  # the first opset in which Equal takes them


def compare_for_non_finite(model: ir.Model) -> None:
    """Replaces IsNaN and IsInf with comparisons, as OpenVINO overwrites their operand where it fuses them."""
    if model.opset_imports.get("", 0) < _FLOATS_ARE_EQUAL:
        return
    for node in [each for each in model.graph.all_nodes() if each.op_type in ("IsNaN", "IsInf")]:
        [value], tape = node.inputs, ir.tape.Tape()
        if node.op_type == "IsNaN":
            result = tape.op("Not", [tape.op("Equal", [value, value])])
        elif value is not None and value.dtype is not None and value.dtype.is_floating_point():
            sides = [node.attributes.get_int(f"detect_{side}", 1) for side in ("positive", "negative")]
            size = tape.op("Abs" if all(sides) else "Identity" if sides[0] else "Neg", [value])
            largest = ir.tensor(np.array(value.dtype.max, value.dtype.numpy()))
            is_beyond = tape.op("Greater", [size, tape.op("Constant", [], {"value": largest})])
            result = tape.op("And", [is_beyond, tape.op("Equal", [value, value])])  # A NaN may be "greater".
        else:
            continue
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])


def skip_idle_dropout(model: ir.Model) -> None:
    """Turns a Dropout that does nothing into an Identity.

    OpenVINO gives an input the name of the Dropout that reads it, and then it cannot be found.
    """
    for node in [each for each in model.graph if each.op_identifier()[:2] == ("", "Dropout")]:
        if not any(node.inputs[2:]) and not any(mask.uses() for mask in node.outputs[1:]):
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.resize_outputs(1)


def generate_empty_weights(model: ir.Model) -> None:
    """Replaces empty weights with nodes, as OpenVINO reads a stored tensor of shape [0, 3] as a scalar."""
    graph = model.graph
    for weight in list(graph.initializers.values()):
        tensor = weight.const_value
        if tensor is None or tensor.size or len(tensor.shape) < 2:
            continue
        shape = ir.node("Constant", [], {"value": ir.tensor(np.array(tensor.shape.numpy(), np.int64))})
        zero = ir.tensor([0], dtype=tensor.dtype)
        empty = ir.node("ConstantOfShape", shape.outputs, {"value": zero})
        graph.insert_before(graph[0], [shape, empty])
        weight.replace_all_uses_with(empty.outputs[0])
        del graph.initializers[str(weight.name)]


def infer_shapes_for_checker(model: ir.Model) -> None:
    infer_shapes(model)
    while _give_signals_a_channel(model.graph):
        infer_shapes(model)


def _give_signals_a_channel(graph: ir.Graph) -> bool:
    """torch's older exporter leaves out the last axis of an STFT's signal, which runtimes do not mind."""
    transforms = [each for each in graph.all_nodes() if each.op_identifier()[:2] == ("", "STFT")]
    flat = [each for each in transforms if (signal := each.inputs[0]) and len(signal.shape or ()) == 2]
    for node in flat:
        tape = ir.tape.Tape()
        last = tape.op("Constant", [], {"value_ints": [-1]})
        node.replace_input_with(0, tape.op("Unsqueeze", [node.inputs[0], last]))
        node.prepend(tape.nodes)
    return bool(flat)
