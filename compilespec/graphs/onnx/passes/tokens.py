"""Operators that treat each token of a [batch, tokens, width] by itself, and so can leave some out."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from compilespec.graphs.onnx.editing import Editor, constant_of, made_by
from compilespec.graphs.onnx.graph import hollow, infer_shapes, remove_unused, values_in

RANK = 3
_ELEMENTWISE = """
    Abs Add Cast Clip Div Elu Equal Erf Exp Gelu Greater HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu
    Less Log Max Min Mish Mul Neg Not Pow Reciprocal Relu Selu Sigmoid Softplus Sqrt Sub Tanh Where
""".split()  # noqa: SIM905
_NORMS = ("LayerNormalization", "RMSNormalization")
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_LAST = (-1, RANK - 1)


def is_linear(node: ir.Node) -> bool:
    """Says whether it multiplies by a weight, which may be transposed or cast on its way."""
    if node.op_type != "MatMul" or node.domain:
        return False
    weight = node.inputs[1]
    while step := made_by(weight, "Transpose", "Cast", "Identity"):
        weight = step.inputs[0]
    tensor = ir.convenience.get_const_tensor(weight) if weight else None
    return tensor is not None and len(tensor.shape) == 2


def operands_by_token(node: ir.Node) -> list[int]:
    """Gives the positions of the inputs that may hold tokens, or none if it mixes tokens."""
    get, op = node.attributes, "" if node.domain or len(node.outputs) != 1 else node.op_type
    if op in _ELEMENTWISE or (op in _NORMS and get.get_int("axis", -1) in _LAST):
        return [index for index, value in enumerate(node.inputs) if value is not None]
    if op in _REDUCTIONS and get.get_int("keepdims", 1) == 1:
        axes = constant_of(node.inputs[1]) if node.inputs[1:] else get.get_ints("axes")
        return [0] if axes is not None and len(axes) == 1 and axes[0] in _LAST else []
    return [0] if is_linear(node) else []


def compute_one_token(model: ir.Model) -> None:
    """Has the last layer compute one token, where only the first or the last is read, as by a classifier."""
    for select in [each for each in model.graph if _selects_an_end(each)]:
        if any(map(is_linear, _feeding(select, None))):
            _hoist(model, select, _feeding(select, _ranks(model)))


def _selects_an_end(node: ir.Node) -> bool:
    """Whether it gathers the first or the last token, which are right for a broadcast operand too."""
    if node.op_type != "Gather" or node.domain or node.attributes.get_int("axis") != 1:
        return False
    index = constant_of(node.inputs[1])
    return index is not None and index.size == 1 and index.item() in (0, -1)


def _ranks(model: ir.Model) -> dict[str | None, int]:
    infer_shapes(copy := hollow(model))
    return {each.name: len(each.shape) for each in values_in(copy.graph) if each.shape is not None}


def _feeding(select: ir.Node, ranks: Mapping[str | None, int] | None) -> dict[ir.Node, list[int]]:
    """Finds the nodes that only `select` needs, last first, each with its inputs that hold tokens."""
    found: dict[ir.Node, list[int]] = {select: [0]}
    assert select.graph is not None
    for node in reversed(select.graph):
        uses = node.outputs[0].uses()
        if not uses or any(index not in found.get(reader, ()) for reader, index in uses):
            continue
        operands = [] if node.outputs[0].is_graph_output() else operands_by_token(node)
        own = {index: ranks.get(node.inputs[index].name) if ranks else RANK for index in operands}  # type: ignore[union-attr]
        if RANK in own.values() and set(own.values()) <= {0, 1, RANK}:
            found[node] = [index for index in operands if own[index] == RANK]
    return found


def _hoist(model: ir.Model, select: ir.Node, nodes: Mapping[ir.Node, list[int]]) -> None:
    edit, picked = Editor(model, "token"), dict[ir.Value, ir.Value]()
    position = constant_of(select.inputs[1]).reshape(1).astype(np.int64)
    for node in (each for each in nodes if each is not select):
        node.outputs[0].shape = None
        for index in nodes[node]:
            if (value := node.inputs[index]) is not None and value.producer() not in nodes:
                if value not in picked:
                    picked[value] = edit.after(value).op("Gather", value, position, axis=1)
                node.replace_input_with(index, picked[value])
    remove_unused(model.graph)
