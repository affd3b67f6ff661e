"""Has the operators that treat each token by itself compute only the real ones.

They run on values of [1, kept tokens, width]. Any other operator gets every position back.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.accuracy.arrays import to_numpy
from compilespec.graphs.onnx.editing import Editor, replace_value, with_opset
from compilespec.graphs.onnx.graph import forget_shapes, remove_unused
from compilespec.graphs.onnx.passes.tokens import RANK, is_linear, operands_by_token
from compilespec.graphs.onnx.running import Session
from compilespec.graphs.padding import Skipped

_CUMSUM_OPSET = 11
_HEADS_FIRST = (0, 2, 1, 3)
_INT64 = ir.DataType.INT64
_Shapes = dict[ir.Value | None, list[tuple[int, ...]]]  # at each probe


def skip_padding(model: ir.Model, mask: int, probes: Sequence[Sequence[Any]]) -> tuple[ir.Model, Skipped]:
    """Uses the model up. `mask` is the position of that input, which is added if it is the next one.

    `probes` are inputs of different sizes, which show the values that have the mask's axes.
    """
    model = with_opset(model, _CUMSUM_OPSET)
    graph = model.graph
    if mask == len(graph.inputs):
        kind = ir.tensor(to_numpy(probes[0][mask])).dtype
        graph.inputs.append(ir.val(f"input:{mask}", kind, ir.Shape([None, None])))
    packer = _Packer(model, graph.inputs[mask], _shapes(model, probes))
    linear = {node: packer.size_of(node.inputs[1]) for node in graph if is_linear(node)}
    packer.pack([node for node in graph if operands_by_token(node)])
    skipping = [size for node, size in linear.items() if node in packer.nodes]
    remove_unused(graph)
    return model, Skipped(len(skipping), len(linear), sum(skipping), sum(linear.values()))


def _shapes(model: ir.Model, probes: Iterable[Sequence[Any]]) -> _Shapes:
    """Found by running it, as a file seldom records its inner shapes, and inference loses the symbols."""
    copy = model.clone()
    nodes = [each for each in model.graph if operands_by_token(each) or each.op_type == "Reshape"]
    values = (*model.graph.inputs, *(each for node in nodes for each in (*node.inputs, *node.outputs)))
    watched = [each for each in dict.fromkeys(values) if each and isinstance(each.type, ir.TensorType | None)]
    named, edit = ir.convenience.create_value_mapping(copy.graph), Editor(copy, "probe")
    copy.graph.outputs[:] = [edit.op("Shape", named[str(each.name)]) for each in watched]
    forget_shapes(copy)
    session, found, failure = Session.of(copy, rounds=True), [], None
    for probe in probes:
        try:
            found.append(session(probe))
        except Exception as fault:  # The model takes no such sizes.
            failure = fault
    if not found and failure:
        raise failure
    return {value: [tuple(each[n].tolist()) for each in found] for n, value in enumerate(watched)}


class _Packer:
    def __init__(self, model: ir.Model, mask: ir.Value, shapes: _Shapes) -> None:
        self._edit, self._shapes, self._mask = Editor(model, "padding"), shapes, mask
        self._packed: dict[ir.Value, ir.Value] = {}
        self._by_head: dict[int, ir.Value] = {}
        self.nodes: dict[ir.Node, None] = {}
        op = self._edit.after(mask).op
        is_real = op("Cast", mask, to=ir.DataType.BOOL)
        real, sizes = op("Cast", is_real, to=_INT64), op("Shape", mask)
        # Padding is filled from its own row, so that nothing passes between requests. So each row keeps its
        # first position, which a classifier reads too, and a row with no real token keeps all.
        is_first = op("Equal", op("CumSum", op("Expand", [1], sizes), np.int64(1)), [1])
        is_empty = op("Equal", self._edit.over_last_axis("ReduceSum", real), [0])
        kept = op("Reshape", op("Cast", op("Or", op("Or", is_real, is_first), is_empty), to=_INT64), [-1])
        self._keep = op("Reshape", op("NonZero", kept), [-1])
        self._back = op("Reshape", op("Sub", op("CumSum", kept, np.int64(0)), [1]), sizes)
        self._count = op("Shape", kept)

    def size_of(self, value: ir.Value | None) -> int:
        return int(np.prod(self._shapes[value][0]))

    def pack(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            operands = {index: node.inputs[index] for index in operands_by_token(node)}
            if not all(value in self._shapes for value in operands.values()):  # It is a sequence.
                continue
            tokens = {index: value for index, value in operands.items() if value and self._width(value)}
            is_worth = is_linear(node) or any(value.producer() in self.nodes for value in tokens.values())
            fits = all(index in tokens or self._is_uniform(value) for index, value in operands.items())
            if tokens and is_worth and fits and self._width(node.outputs[0]):
                self.nodes[node] = None
                for index, value in tokens.items():
                    node.replace_input_with(
                        index, value if value.producer() in self.nodes else self._pack(value)
                    )
        for [value] in (node.outputs for node in self.nodes):
            readers = [use for use in value.uses() if use.node not in self.nodes]
            self._unpack_by_head(value)
            if readers or value.is_graph_output():
                op, width = self._edit.after(value).op, self._width(value)
                full = op("Gather", op("Reshape", value, [-1, width]), self._back)
                self._shapes[full] = self._shapes[value]
                replace_value(value, full, readers)
            self._describe(value, like=value)

    def _unpack_by_head(self, value: ir.Value) -> None:
        """Attention splits a value into heads, and moves those ahead of the tokens. One Gather does that."""
        for split in (each.outputs[0] for each in value.consumers() if each.op_type == "Reshape"):
            if (
                split not in self._shapes
                or len(readers := split.consumers()) != 1
                or not self._has_tokens(split)
            ):
                continue
            [move], rests = readers, {shape[2:] for shape in self._shapes[split]}
            order = tuple(move.attributes.get_ints("perm") or ()) if move.op_type == "Transpose" else ()
            if order == _HEADS_FIRST and len(rests) == 1 and move.graph is value.graph:
                heads, width = rests.pop()
                index, op = self._index_by_head(heads), self._edit.before(move).op
                replace_value(move.outputs[0], op("Gather", op("Reshape", value, [-1, width]), index))

    def _index_by_head(self, heads: int) -> ir.Value:
        if heads not in self._by_head:
            op = self._edit.after(self._count).op
            first = op("Mul", op("Reshape", self._back, [0, 1, -1]), [heads])
            self._by_head[heads] = op("Add", first, np.arange(heads).reshape(-1, 1))
        return self._by_head[heads]

    def _pack(self, value: ir.Value) -> ir.Value:
        if value not in self._packed:
            op = self._edit.after(value if value.producer() else self._count).op
            flat = op("Reshape", value, op("Concat", [1], self._count, [self._width(value)], axis=0))
            self._packed[value] = op("Gather", flat, self._keep, axis=1)
            self._describe(self._packed[value], like=value)
        return self._packed[value]

    def _describe(self, packed: ir.Value, like: ir.Value) -> None:
        """ONNX Runtime fuses only operators whose widths it knows."""
        packed.type = like.type
        packed.shape = ir.Shape([1, "kept tokens", self._width(like)]) if like.type else None

    def _has_tokens(self, value: ir.Value) -> bool:
        pairs = zip(self._shapes[value], self._shapes[self._mask], strict=True)
        return all(shape[:2] == of_mask for shape, of_mask in pairs)

    def _width(self, value: ir.Value) -> int:
        """Gives 0 unless it has the mask's axes, and then one of a fixed size."""
        rests = {shape[2:] for shape in self._shapes[value]}
        is_fixed = len(rests) == 1 and len(self._shapes[value][0]) == RANK
        return rests.pop()[0] if is_fixed and self._has_tokens(value) else 0

    def _is_uniform(self, value: ir.Value | None) -> bool:
        return all(len(shape) <= RANK and set(shape[:-1]) <= {1} for shape in self._shapes[value])
