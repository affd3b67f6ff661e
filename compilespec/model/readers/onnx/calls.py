"""A graph as the file has it, with each name resolved, and each function's body in place of its call."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from compilespec.model.graph import Opaque, TensorType
from compilespec.model.readers.onnx.fields import (
    AttributeProto,
    AttributeType,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
)
from compilespec.model.readers.onnx.origins import NodeOrigin, read_origin
from compilespec.model.readers.onnx.tensors import FEW, Store, Stored, read_type
from compilespec.model.readers.onnx.wire import Message

MAX_NODES, MAX_DEPTH = 250_000, 32
OWN_DOMAIN = ("", "ai.onnx")
_INPUTS_MAY_HAVE_DEFAULTS = 4  # from this IR version on
_LARGEST_DEFAULT = 4096  # values; anything larger is a weight


class TooLargeError(Exception):
    pass


@dataclass(eq=False)
class Tensor:
    name: str
    type: TensorType | None = None
    stored: Stored | None = None
    is_initializer: bool = False
    default: tuple[Any, ...] | None = None  # of an input


@dataclass(eq=False)
class NodeCall:
    op: str  # "onnx::MatMul"
    name: str
    place: int  # among all calls, in the file's order, with a subgraph's after the call that holds it
    origin: NodeOrigin
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    bodies: list[tuple[str, Body]] = field(default_factory=list)  # each under its attribute's name


@dataclass(eq=False)
class Body:
    inputs: list[Tensor]
    outputs: list[Tensor]
    calls: list[NodeCall]


@dataclass(frozen=True)
class _Scope:
    tensors: ChainMap[str, Tensor | None]
    attributes: Mapping[str, Message] = field(default_factory=dict)  # of the call, inside a function
    prefix: str = ""
    caller: NodeOrigin | None = None
    depth: int = 0


class Resolver:
    """Parses the main graph into a Body, linking names to tensors and inlining functions."""

    def __init__(self, model: Message, store: Store) -> None:
        self.constants: list[Tensor] = []  # of every graph
        self._store, self._places, self._visited = store, itertools.count(), 0
        key = FunctionProto.DOMAIN, FunctionProto.NAME, FunctionProto.OVERLOAD
        self._functions = {tuple(map(each.text, key)): each for each in model.messages(ModelProto.FUNCTIONS)}
        self._takes_defaults = model.integer(ModelProto.IR_VERSION) >= _INPUTS_MAY_HAVE_DEFAULTS
        self.main = self._body(model.message(ModelProto.GRAPH), _Scope(ChainMap()))

    def _body(self, graph: Message, outer: _Scope) -> Body:
        if len(graph.fields.get(GraphProto.NODE, ())) > MAX_NODES:  # before any is parsed
            raise TooLargeError
        own: dict[str, Tensor | None] = {}
        stored = (
            *map(self._store.describe, graph.messages(GraphProto.INITIALIZER)),
            *map(self._store.describe_sparse, graph.messages(GraphProto.SPARSE_INITIALIZER)),
        )
        optional = self._optional_inputs(graph, stored) if self._takes_defaults and not outer.depth else {}
        own |= optional
        for each in (each for each in stored if each.name not in optional):
            own[each.name] = constant = Tensor(each.name, each.type, each, is_initializer=True)
            self.constants.append(constant)
        inputs = []
        for name, kind in _value_infos(graph, GraphProto.INPUT):
            if name not in own:
                own[name] = tensor = Tensor(name, read_type(kind, None if outer.depth else name))
                inputs.append(tensor)
        inputs += optional.values()
        scope = _Scope(
            outer.tensors.new_child(own), outer.attributes, outer.prefix, outer.caller, outer.depth + 1
        )
        calls = self._calls(list(graph.messages(GraphProto.NODE)), scope, {})
        for name, kind in _value_infos(graph, GraphProto.VALUE_INFO, GraphProto.OUTPUT):
            if (found := own.get(name)) and not found.stored and found not in inputs:
                found.type = read_type(kind) or found.type
        outputs = (_find(name, scope) for name, _ in _value_infos(graph, GraphProto.OUTPUT))
        return Body(inputs, list(filter(None, outputs)), calls)

    def _optional_inputs(self, graph: Message, stored: Sequence[Stored]) -> dict[str, Tensor]:
        """Finds the inputs whose initializer is a default, unless the exporter listed every weight as one."""
        by_name, found = {each.name: each for each in stored}, {}
        listed = [by_name[name] for name, _ in _value_infos(graph, GraphProto.INPUT) if name in by_name]
        if len(listed) == len(by_name) and any(each.type.shape[1:] for each in listed):
            return {}
        for each in (each for each in listed if each.size <= _LARGEST_DEFAULT):
            if (
                (values := each.load()) is not None
                and values.dtype.name == each.type.dtype
                and values.dtype.kind != "c"
            ):
                found[each.name] = Tensor(each.name, each.type, default=tuple(values.ravel().tolist()))
        return found

    def _calls(self, nodes: list[Message], scope: _Scope, returned: Mapping[str, Tensor]) -> list[NodeCall]:
        self._visited += len(nodes) + 1
        if self._visited > MAX_NODES or scope.depth > MAX_DEPTH:
            raise TooLargeError
        own = scope.tensors.maps[0]
        for name in (name for node in nodes for name in node.texts(NodeProto.OUTPUT) if name):
            if name in own:
                raise ValueError(f"two values are called {name}")
            own[name] = returned.get(name) or Tensor(scope.prefix + name)
        return [call for node in nodes for call in self._expanded(node, scope)]

    def _expanded(self, node: Message, scope: _Scope) -> Iterator[NodeCall]:
        domain, op_type, name = map(node.text, (NodeProto.DOMAIN, NodeProto.OP_TYPE, NodeProto.NAME))
        op = f"{'onnx' if domain in OWN_DOMAIN else domain}::{op_type}"
        inputs = [_find(each, scope) for each in node.texts(NodeProto.INPUT)]
        outputs = [_find(each, scope) for each in node.texts(NodeProto.OUTPUT)]
        attributes = dict(_attributes(node, scope))
        origin = read_origin(name, node.pairs(NodeProto.METADATA_PROPS), scope.caller)
        if function := self._functions.get((domain, op_type, node.text(NodeProto.OVERLOAD))):
            given = dict(itertools.zip_longest(function.texts(FunctionProto.INPUT), inputs))
            declared = function.messages(FunctionProto.ATTRIBUTE_PROTO)
            defaults = {each.text(AttributeProto.NAME): each for each in declared}
            prefix, caller = f"{scope.prefix}{name or op_type}/", origin._replace(op=origin.op or op)
            inner = _Scope(ChainMap(given), defaults | attributes, prefix, caller, scope.depth + 1)
            results = zip(function.texts(FunctionProto.OUTPUT), outputs, strict=False)
            returned = {key: each for key, each in results if each}
            yield from self._calls(list(function.messages(FunctionProto.NODE)), inner, returned)
        elif op == "onnx::Constant":
            [constant], [(kind, attribute)] = filter(None, outputs), attributes.items()
            constant.stored = self._constant(kind, attribute)
            constant.type = constant.stored.type
            self.constants.append(constant)
        else:
            place = next(self._places)
            call = NodeCall(op, scope.prefix + (name or f"{op_type}_{place}"), place, origin, inputs, outputs)
            for key, attribute in attributes.items():
                graphs = [*attribute.messages(AttributeProto.G), *attribute.messages(AttributeProto.GRAPHS)]
                if graphs:
                    call.bodies += ((key, self._body(each, scope)) for each in graphs)
                else:
                    call.attributes[key] = self._value(attribute)
            yield call

    def _constant(self, kind: str, attribute: Message) -> Stored:
        if AttributeProto.T in attribute:
            return self._store.describe(attribute.message(AttributeProto.T))
        if AttributeProto.SPARSE_TENSOR in attribute:
            return self._store.describe_sparse(attribute.message(AttributeProto.SPARSE_TENSOR))
        is_list = kind.endswith("s")
        if "string" in kind:
            return Stored("", TensorType("string", (len(attribute.texts(AttributeProto.STRINGS)),) * is_list))
        dtype = "float32" if "float" in kind else "int64"
        if dtype == "float32":
            values = attribute.floats(AttributeProto.FLOATS if is_list else AttributeProto.F)
        else:
            values = tuple(attribute.integers(AttributeProto.INTS if is_list else AttributeProto.I))
        if not is_list:  # Protobuf may leave a zero out.
            values = values[-1:] or ((0.0,) if dtype == "float32" else (0,))
        return Stored("", TensorType(dtype, (len(values),) * is_list), values)

    def _value(self, attribute: Message) -> Any:
        kind = attribute.integer(AttributeProto.TYPE)
        if AttributeProto.T in attribute:
            return self._store.describe(attribute.message(AttributeProto.T))
        if AttributeProto.F in attribute or kind == AttributeType.FLOAT:
            return (attribute.floats(AttributeProto.F) or (0.0,))[-1]
        if AttributeProto.I in attribute or kind == AttributeType.INT:
            return attribute.integer(AttributeProto.I)
        if AttributeProto.S in attribute:
            return attribute.text(AttributeProto.S)[:100]
        few = tuple(itertools.islice(attribute.integers(AttributeProto.INTS), FEW + 1))
        return few if 0 < len(few) <= FEW else Opaque("attribute")


def _value_infos(graph: Message, *numbers: int) -> Iterator[tuple[str, Message]]:
    """Yields the name and the TypeProto of each value that these fields of a graph list."""
    for info in (each for number in numbers for each in graph.messages(number)):
        yield info.text(ValueInfoProto.NAME), info.message(ValueInfoProto.TYPE)


def _find(name: str, scope: _Scope) -> Tensor | None:
    """Looks a value up by its name. An optional input or output that is left out has none."""
    if name and name not in scope.tensors:
        raise ValueError(f"nothing gives the value {name}")
    return scope.tensors[name] if name else None


def _attributes(node: Message, scope: _Scope) -> Iterator[tuple[str, Message]]:
    for attribute in node.messages(NodeProto.ATTRIBUTE):
        reference = attribute.text(AttributeProto.REF_ATTR_NAME)
        if not reference or reference in scope.attributes:
            yield attribute.text(AttributeProto.NAME), scope.attributes.get(reference, attribute)
