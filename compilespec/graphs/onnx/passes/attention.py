"""Takes out of torch's spelling of attention the steps that change nothing, or makes them cheaper."""

from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.graphs.onnx.editing import Editor, constant_of, made_by, only_reader, replace_value
from compilespec.graphs.onnx.graph import FLOAT, remove_unused

_END = 2**31 - 1  # A slice that ends here or beyond takes the rest.


def simplify_attention(model: ir.Model) -> None:
    softmaxes = (node for node in model.graph if node.op_type == "Softmax" and not node.domain)
    if not (found := list(filter(None, map(_attention_of, softmaxes)))):
        return
    edit = Editor(model, "attention")
    for product, is_seen, weights in found:
        _transpose_keys_once(edit, product)
        for guard in weights.consumers():
            if _replaces_nan(guard, weights) and not guard.outputs[0].is_graph_output():
                guard.outputs[0].replace_all_uses_with(weights)
        for mixed in (each.outputs[0] for each in weights.consumers() if each.op_type == "MatMul"):
            for where in (each for each in mixed.consumers() if _zeroes_blind_rows(each, mixed, is_seen)):
                _zero_by_multiplying(edit, where, mixed)
    remove_unused(model.graph)


def _attention_of(softmax: ir.Node) -> tuple[ir.Node, ir.Value | None, ir.Value] | None:
    """Gives the product of the scores, any boolean mask, and the softmax's result.

    The softmax's guard is for a row that is infinite throughout, so no mask may be able to make one.
    """
    is_seen = None
    if (add := made_by(scores := softmax.inputs[0], "Add")) is not None:
        scores, mask = add.inputs
        is_seen, *choices = where.inputs if (where := made_by(mask, "Where")) else [None, mask]
        if not all(_is_finite_float32(constant_of(each)) for each in choices):
            return None
    # torch scales both operands alike. A guard in any other spelling is its author's own.
    if product := made_by(scores, "MatMul"):
        query, key = (made_by(each, "Mul") for each in product.inputs)
        if query and key and _are_equal(query.inputs[1], key.inputs[1]):
            return product, is_seen, softmax.outputs[0]
    return None


def _are_equal(one: ir.Value | None, other: ir.Value | None) -> bool:
    return one is other or (
        constant_of(one) is not None and np.array_equal(constant_of(one), constant_of(other))
    )


def _is_finite_float32(array: Any) -> bool:
    """Whether it is finite and float32. In 16 bits, the lowest number and a score add up to an infinity."""
    return array is not None and array.dtype == np.float32 and bool(np.isfinite(array).all())


def _replaces_nan(node: ir.Node, value: ir.Value) -> bool:
    if node.op_type != "Where" or node.inputs[2] is not value:
        return False
    test = made_by(node.inputs[0], "IsNaN")
    return test is not None and test.inputs[0] is value


def _transpose_keys_once(edit: Editor, product: ir.Node) -> None:
    """The exporter swaps the last two axes by way of three axes, with sizes that it reads from the keys."""
    scale = made_by(product.inputs[1], "Mul")
    back = scale and made_by(scale.inputs[0], "Reshape")
    swap = back and made_by(back.inputs[0], "Transpose")
    flat = swap and made_by(swap.inputs[0], "Reshape")
    if not (back and swap and flat) or tuple(swap.attributes.get_ints("perm") or ()) != (0, 2, 1):
        return
    keys = flat.inputs[0]
    if keys is None or keys.shape is None or (rank := len(keys.shape)) < 3:
        return
    axes = list(range(rank))
    order = [*axes[:-2], axes[-1], axes[-2]]
    if _spells(flat.inputs[1], keys, [None, *axes[-2:]]) and _spells(back.inputs[1], keys, order):
        replace_value(back.outputs[0], edit.before(back).op("Transpose", keys, perm=order))


def _spells(sizes: ir.Value | None, of: ir.Value, axes: list[Any]) -> bool:
    """Says whether these are the sizes of those axes of a value. None stands for all the rest."""
    assert of.shape is not None
    found: list[Any] = []
    for part in joined.inputs if (joined := made_by(sizes, "Concat")) else [sizes]:
        cut = made_by(part, "Slice")
        shape = cut and made_by(cut.inputs[0], "Shape")
        bounds = [constant_of(each) for each in cut.inputs[1:]] if cut else []
        if (known := constant_of(part)) is not None:
            found += known.tolist()
        elif shape and shape.inputs[0] is of and _is_whole(shape) and len(bounds) == 2:
            if any(each is None for each in bounds):
                return False
            found += (str(each) for each in range(len(of.shape))[bounds[0].item() : bounds[1].item()])
        else:
            return False
    return len(found) == len(axes) and all(
        axis is None or size in (str(axis), of.shape[axis]) for size, axis in zip(found, axes, strict=True)
    )


def _is_whole(shape: ir.Node) -> bool:
    return not shape.attributes.get_int("start") and shape.attributes.get_int("end", _END) >= _END


def _zeroes_blind_rows(node: ir.Node, mixed: ir.Value, is_seen: ir.Value | None) -> bool:
    """Says whether it gives zeros for the rows that are masked throughout, which are then finite."""
    if node.op_type != "Where" or node.inputs[2] is not mixed or is_seen is None:
        return False
    source, zero = node.inputs[0], constant_of(node.inputs[1])
    while source is not is_seen and (step := made_by(source, "Not", "Cast", "ReduceMax")):
        source = step.inputs[0]
    return source is is_seen and zero is not None and zero.shape == () and bool(zero == 0)


def _zero_by_multiplying(edit: Editor, where: ir.Node, mixed: ir.Value) -> None:
    """`Where` is slow, and so is a factor for each head, so this comes after the heads are put together."""
    blind, last = where.inputs[0], where.outputs[0]
    while (step := only_reader(last)) and step.op_type == "Reshape" and _is_same(step.outputs[0], last):
        last = step.outputs[0]
    order = step.attributes.get_ints("perm") if step and step.op_type == "Transpose" else None
    op = edit.before(where).op
    factor = op("Cast", op("Not", blind), to=FLOAT)
    if step and order and blind and blind.shape is not None and len(blind.shape) == len(order):
        moved = (op("Transpose", each, perm=order) for each in (mixed, factor))
        replace_value(step.outputs[0], op("Mul", *moved))
    else:
        replace_value(where.outputs[0], op("Mul", mixed, factor))


def _is_same(one: ir.Value, other: ir.Value) -> bool:
    shape = one.shape
    return shape is not None and not shape.has_unknown_dim() and shape == other.shape
