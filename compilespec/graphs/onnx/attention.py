"""Takes out of torch's spelling of attention the steps that change nothing, or makes them cheaper."""

from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.graphs.onnx.editing import Editor, constant_of, hand_over, made_by
from compilespec.graphs.onnx.graph import FLOAT, remove_unused

_END = 2**31 - 1  # A slice that ends here or beyond takes the rest.


def simplify_attention(model: ir.Model) -> None:
    softmaxes = [node for node in model.graph if node.op_type == "Softmax" and not node.domain]
    edit = Editor(model, "attention") if softmaxes else None
    for softmax in softmaxes:
        assert edit is not None
        if (product := _product_of_scores(softmax)) is None:
            continue
        _transpose_keys_once(edit, product)
        for guard in softmax.outputs[0].consumers():
            if _replaces_nan(guard, softmax.outputs[0]) and not guard.outputs[0].is_graph_output():
                guard.outputs[0].replace_all_uses_with(softmax.outputs[0])
        for mix in (each for each in softmax.outputs[0].consumers() if each.op_type == "MatMul"):
            _zero_by_multiplying(edit, mix.outputs[0])
    if softmaxes:
        remove_unused(model.graph)


def _product_of_scores(softmax: ir.Node) -> ir.Node | None:
    """Gives it only if no mask can make a whole row infinite, which is what the softmax's guard is for."""
    if (add := made_by(scores := softmax.inputs[0], "Add")) is not None:
        scores, mask = add.inputs
        choices = where.inputs[1:] if (where := made_by(mask, "Where")) else [mask]
        if not all(_is_finite_float32(constant_of(each)) for each in choices):
            return None
    return made_by(scores, "MatMul")


def _is_finite_float32(array: Any) -> bool:
    """In 16 bits, the lowest number and a score add up to an infinity."""
    return array is not None and array.dtype == np.float32 and bool(np.isfinite(array).all())


def _replaces_nan(node: ir.Node, value: ir.Value) -> bool:
    if node.op_type != "Where" or node.inputs[2] is not value:
        return False
    test = made_by(node.inputs[0], "IsNaN")
    return test is not None and test.inputs[0] is value


def _transpose_keys_once(edit: Editor, product: ir.Node) -> None:
    """The exporter swaps the last two axes by way of three axes, with sizes that it reads from the keys."""
    scale = made_by(product.inputs[1], "Mul")
    back = made_by(scale.inputs[0] if scale else product.inputs[1], "Reshape")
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
        hand_over(back.outputs[0], edit.before(back).op("Transpose", keys, perm=order))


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


def _zero_by_multiplying(edit: Editor, mixed: ir.Value) -> None:
    """A row that is masked throughout gives zeros. `Where` is slow, and so is a factor for each head."""
    for where in mixed.consumers():
        blind, zero, result = (*where.inputs, None, None)[0], None, where.outputs[0]
        if where.op_type == "Where" and where.inputs[2] is mixed:
            zero = constant_of(where.inputs[1])
        if zero is None or zero.dtype != np.float32 or zero.ndim or zero != 0 or blind is None:
            continue
        last = result
        while (
            (step := _only_reader(last)) and step.op_type == "Reshape" and _is_same(step.outputs[0], result)
        ):
            last = step.outputs[0]
        order = step.attributes.get_ints("perm") if step and step.op_type == "Transpose" else None
        factor = edit.before(where).op("Cast", edit.op("Not", blind), to=FLOAT)
        if step and order and blind.shape is not None and len(blind.shape) == len(order):
            result, factor = step.outputs[0], edit.op("Transpose", factor, perm=order)
            hand_over(result, edit.op("Mul", edit.op("Transpose", mixed, perm=order), factor))
        else:
            hand_over(result, edit.op("Mul", mixed, factor))


def _only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def _is_same(one: ir.Value, other: ir.Value) -> bool:
    shape = one.shape
    return shape is not None and not shape.has_unknown_dim() and shape == other.shape
