"""From the file's calls to the nodes of a Model, in the terms that the checks know from torch.

A constant is a weight and no operator, and a lone number that an operator computes with is a literal.
"""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from compilespec.model.effects import ONNX_COPIES, ONNX_VIEWS
from compilespec.model.graph import ANY_SHAPE, GETITEM, Argument, Graph, Node, Ref, TensorType, Value, Weight
from compilespec.model.readers.onnx.calls import Body, NodeCall, Resolver, Tensor
from compilespec.model.readers.onnx.inference import result_types
from compilespec.model.readers.onnx.tensors import FEW, Stored

_PARAMETERS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Mod"), ("self", "other")),
    **{"Pow": ("self", "exponent"), "Range": ("start", "end"), "Dropout": ("input", "p", "train")},
}
_ATTRIBUTES = {"axis": "dim", "axes": "dim", "epsilon": "eps", "training_mode": "training"}
# Given only sizes and small constants, these give nothing larger.
_ON_SIZES = frozenset(
    f"onnx::{name}"
    for name in """
    Abs Add And Cast CastLike Ceil Concat Div Equal Flatten Floor Gather Greater GreaterOrEqual Identity Less
    LessOrEqual Max Min Mod Mul Neg Not Or Pow Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape
    Round Slice Split Sqrt Squeeze Sub Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)


class Builder:
    """Converts the resolved main graph into a Graph and its weights."""

    def __init__(self, resolver: Resolver) -> None:
        self._taken: set[str] = set()
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        # The model's inputs have the first claim to a name, and then its operators.
        self._claimed = {call.name for call in _walk(resolver.main)}
        self._names = {each: self._unique(each.name, has_claim=True) for each in resolver.main.inputs}
        self._sizes = {each for each in resolver.constants if each.stored and each.stored.size <= FEW}
        self._constants = dict.fromkeys(resolver.constants)
        self._free: dict[Body, list[Tensor]] = {}
        self.graph = self._graph(resolver.main, "", None)

    @property
    def weights(self) -> Iterator[Weight]:
        for each in self._constants:
            if each.stored and (each.is_initializer or each in self._names):
                yield Weight(each.name, self._name(each), each.stored.type, each.stored.load)

    def _graph(self, body: Body, name: str, captured: list[Tensor] | None) -> Graph:
        """Converts a graph. A subgraph gets the outer values that it reads as its last inputs."""
        self._names |= {each: self._unique(each.name) for each in body.inputs if each not in self._names}
        nodes = tuple(node for call in self._in_order(body) for node in self._nodes(call))
        outputs = tuple(Ref(self._name(each)) for each in body.outputs)
        if captured is None:
            captured = [each for each in self._constants if each.is_initializer or each in self._names]
        inputs = (*body.inputs, *captured)
        results = (each for call in body.calls for each in call.outputs if each)
        types = {self._name(each): each.type for each in (*inputs, *results) if each.type}
        return Graph(nodes, tuple(map(self._name, inputs)), outputs, types, name)

    def _nodes(self, call: NodeCall) -> Iterator[Node]:
        name = self._unique(call.name, has_claim=True)
        arguments = [*self._operands(call), *self._attributes(call)]
        if call.bodies:
            captured = list(dict.fromkeys(each for _, body in call.bodies for each in self._free_in(body)))
            for key, body in call.bodies:
                for inner, outer in zip(body.inputs, call.inputs, strict=False):
                    if outer and outer.type and not inner.type:
                        inner.type = TensorType(outer.type.dtype, ANY_SHAPE)
                arguments.append(Argument(key, self._graph(body, f"{name}/{key}", captured)))
            arguments += (Argument("", Ref(self._name(each))) for each in captured)
        for tensor, dtype in zip(call.outputs, result_types(call), strict=False):
            if tensor and dtype and not tensor.type:
                tensor.type = TensorType(dtype, ANY_SHAPE)
        results = [each for each in call.outputs if each]
        on_sizes = call.op in ("onnx::Shape", "onnx::Size") or (
            call.op in _ON_SIZES and self._sizes.issuperset(filter(None, call.inputs))
        )
        self._sizes.update(results if on_sizes else ())
        modules, origin, trace = call.origin
        tensors = tuple(each.name if each else "" for each in call.outputs)
        yield Node(
            name, call.op, tuple(arguments), modules, trace,
            origin=origin, tensors=tensors, place=call.place, on_sizes=on_sizes,
        )  # fmt: skip
        for index, tensor in enumerate(call.outputs):
            if tensor and len(call.outputs) == 1:
                self._names[tensor] = name
            elif tensor:
                self._names[tensor] = self._unique(tensor.name)
                yield Node(self._names[tensor], GETITEM, (Argument("", Ref(name)), Argument("", index)))

    def _operands(self, call: NodeCall) -> Iterator[Argument]:
        op = call.op.removeprefix("onnx::")
        names = _PARAMETERS.get(op, ("self", "dim") if op.startswith(("Reduce", "CumSum")) else ())
        for index, tensor in enumerate(call.inputs):
            is_passed_on = index == 0 and (call.op in ONNX_VIEWS or call.op in ONNX_COPIES)
            literal = None if is_passed_on or call.bodies or not tensor else _literal(tensor.stored)
            value = Ref(self._name(tensor)) if tensor and literal is None else literal
            yield Argument(names[index] if index < len(names) else "", value)

    def _attributes(self, call: NodeCall) -> Iterator[Argument]:
        defaults: dict[str, Any] = {"axis": -1} if "Softmax" in call.op else {}
        for key, value in (defaults | call.attributes).items():
            yield Argument(_ATTRIBUTES.get(key, key), _literal(value) if isinstance(value, Stored) else value)

    def _name(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            if tensor not in self._constants:
                raise ValueError(f"nothing gives the value {tensor.name}")
            self._names[tensor] = self._unique(tensor.name)
        return self._names[tensor]

    def _unique(self, wanted: str, has_claim: bool = False) -> str:
        """Makes a name unique. In the file, a node may share its name with a value or with another node."""
        name = wanted
        while name in self._taken or (name in self._claimed and not (has_claim and name == wanted)):
            name = f"{wanted}_{next(self._suffixes[wanted])}"
        self._taken.add(name)
        return name

    def _in_order(self, body: Body) -> list[NodeCall]:
        """Sorts the nodes topologically. Some converters append theirs, and ONNX Runtime accepts that."""
        producers = {each: call for call in body.calls for each in call.outputs}
        before = {
            call: [producers[each] for each in self._reads(call) if each in producers] for call in body.calls
        }
        if all(each.place < call.place for call in body.calls for each in before[call]):
            return body.calls
        try:
            return list(graphlib.TopologicalSorter(before).static_order())
        except graphlib.CycleError as cycle:
            raise ValueError(f"{cycle.args[1][0].name} depends on its own result") from None

    def _reads(self, call: NodeCall) -> list[Tensor]:
        return [
            *filter(None, call.inputs),
            *(each for _, body in call.bodies for each in self._free_in(body)),
        ]

    def _free_in(self, body: Body) -> list[Tensor]:
        if body not in self._free:
            own = {*body.inputs, *(each for call in body.calls for each in call.outputs)}
            read = (*(each for call in body.calls for each in self._reads(call)), *body.outputs)
            self._free[body] = [each for each in dict.fromkeys(read) if each not in own]
        return self._free[body]


def _walk(body: Body) -> Iterator[NodeCall]:
    for call in body.calls:
        yield call
        for _, inner in call.bodies:
            yield from _walk(inner)


def _literal(stored: Stored | None) -> Value:
    if stored is None or stored.few is None:
        return None
    if stored.size == 1:
        number: Value = stored.few[0]
        return number
    return stored.few if stored.type.dtype != "float32" or not stored.size else None
