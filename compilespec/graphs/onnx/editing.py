"""Adds nodes and constants to an ONNX graph, and reads the ones that it has."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir

from compilespec.graphs.onnx.graph import hollow, values_in

_AXES_AS_INPUT = {"ReduceSum": 13}  # the opset from which they are; for other reductions, 18
_LARGEST_SHARED = 4096  # values, of a constant that is stored once however often it is asked for


class Editor:
    def __init__(self, model: ir.Model, stem: str) -> None:
        """What it adds is named after `stem`."""
        self.graph, self._opset, self._stem = model.graph, model.opset_imports.get("", 0), stem
        self._taken = {each.name for each in values_in(self.graph)} | {
            each.name for each in self.graph.all_nodes()
        }
        self._numbers, self._shared = itertools.count(), dict[tuple[Any, ...], ir.Value]()
        self._place: Callable[[ir.Node], None] = self.graph.append

    def before(self, node: ir.Node) -> Self:
        """Says where new nodes go."""
        self._place = node.prepend
        return self

    def after(self, value: ir.Value) -> Self:
        """Puts new nodes just after the one that gives this value, or at the start."""
        last = value.producer()

        def place(node: ir.Node) -> None:
            nonlocal last
            last.append(node) if last else self.graph[0].prepend(node)
            last = node

        self._place = place
        return self

    def op(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Adds a node. An input may be an array, a list of int64 or a float32 number."""
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        result = ir.Value(name=self._name(self._stem))
        node = ir.node(op, values, attributes, outputs=[result], name=self._name(f"{self._stem}_{op}"))
        self._place(node)
        return result

    def over_last_axis(self, op: str, value: ir.Value, count: int = 1) -> ir.Value:
        """Reduces it, or the last few, and keeps the rank."""
        axes = list(range(-count, 0))
        is_input = self._opset >= _AXES_AS_INPUT.get(op, 18)
        return self.op(op, value, axes) if is_input else self.op(op, value, axes=axes)

    def constant(self, array: Any, stem: str = "") -> ir.Value:
        array = np.asarray(array, {list: np.int64, float: np.float32}.get(type(array)), order="C")
        key = (
            array.dtype,
            array.shape,
            array.tobytes() if array.size <= _LARGEST_SHARED else next(self._numbers),
        )
        if key not in self._shared:
            tensor = ir.tensor(array, name=self._name(stem or self._stem))
            self._shared[key] = ir.val(tensor.name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
            self.graph.register_initializer(self._shared[key])
        return self._shared[key]

    def follow(self, value: ir.Value, make: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Replaces every use of a node's result, as a graph output too, with what `make` makes of it."""
        readers = list(value.uses())
        self.after(value)
        replace_value(value, made := make(value), readers)
        return made

    def _name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name


def replace_value(old: ir.Value, new: ir.Value, readers: Iterable[Any] | None = None) -> None:
    """Puts a node's new result in the place of an old value, with its name and its type."""
    for node, index in list(old.uses() if readers is None else readers):
        node.replace_input_with(index, new)
    new.type, new.shape = old.type, old.shape
    new.name, old.name = old.name, new.name
    if old.is_graph_output() and old.graph is not None:
        old.graph.outputs[:] = [new if each is old else each for each in old.graph.outputs]


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Gives the node whose result it is, if that is one of these standard operators."""
    node = value.producer() if value else None
    return node if node and not node.domain and node.op_type in ops else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """Gives the one node that reads it, if no other does, and it is no output."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def constant_of(value: ir.Value | None) -> Any:
    """Gives its array, or None if it is computed, or a caller may override it."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def with_opset(model: ir.Model, needed: int) -> ir.Model:
    """Gives the model, or a copy that has at least this opset."""
    if model.opset_imports.get("", needed) >= needed:
        return model
    converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(hollow(model)), needed))
    converted.ir_version = max(converted.ir_version, 7)  # the first with opset 13
    graph, metadata = converted.graph, {node.name: node.metadata_props for node in model.graph}
    for value in [each for each in graph.inputs if each.name in model.graph.initializers]:
        graph.inputs.remove(value)
        value.const_value = model.graph.initializers[str(value.name)].const_value
        graph.register_initializer(value)
    for node in graph:
        node.metadata_props.update(metadata.get(node.name, {}))
    return converted
