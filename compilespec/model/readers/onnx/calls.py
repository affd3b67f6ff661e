"""A graph as the file has it, with each name resolved, and each function's body in place of its call."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from compilespec.model.graph import Opaque, TensorType
from compilespec.model.readers.onnx.origins import Origin, origin_of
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
    origin: Origin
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
    caller: Origin | None = None
    depth: int = 0


class Resolver:
    def __init__(self, model: Message, store: Store) -> None:
        self.constants: list[Tensor] = []  # of every graph
        self._store, self._places, self._visited = store, itertools.count(), 0
        self._functions = {(each.text(10), each.text(1), each.text(13)): each for each in model.messages(25)}
        self._takes_defaults = model.integer(1) >= _INPUTS_MAY_HAVE_DEFAULTS
        self.main = self._body(model.message(7), _Scope(ChainMap()))

    def _body(self, graph: Message, outer: _Scope) -> Body:
        if len(graph.fields.get(1, ())) > MAX_NODES:  # before any is parsed
            raise TooLargeError
        own: dict[str, Tensor | None] = {}
        stored = (
            *map(self._store.describe, graph.messages(5)),
            *map(self._store.describe_sparse, graph.messages(15)),
        )
        optional = self._optional_inputs(graph, stored) if self._takes_defaults and not outer.depth else {}
        own |= optional
        for each in (each for each in stored if each.name not in optional):
            own[each.name] = constant = Tensor(each.name, each.type, each, is_initializer=True)
            self.constants.append(constant)
        inputs = []
        for port in (each for each in graph.messages(11) if each.text(1) not in own):
            name = port.text(1)
            own[name] = tensor = Tensor(name, read_type(port.message(2), None if outer.depth else name))
            inputs.append(tensor)
        inputs += optional.values()
        scope = _Scope(
            outer.tensors.new_child(own), outer.attributes, outer.prefix, outer.caller, outer.depth + 1
        )
        calls = self._calls(list(graph.messages(1)), scope, {})
        for info in (*graph.messages(13), *graph.messages(12)):
            if (found := own.get(info.text(1))) and not found.stored and found not in inputs:
                found.type = read_type(info.message(2)) or found.type
        outputs = (_find(port.text(1), scope) for port in graph.messages(12))
        return Body(inputs, list(filter(None, outputs)), calls)

    def _optional_inputs(self, graph: Message, stored: Sequence[Stored]) -> dict[str, Tensor]:
        """An input with an initializer has that as its default. But some exporters list every weight so."""
        by_name, found = {each.name: each for each in stored}, {}
        listed = [by_name[name] for port in graph.messages(11) if (name := port.text(1)) in by_name]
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
        for name in (name for node in nodes for name in node.texts(2) if name):
            if name in own:
                raise ValueError(f"two values are called {name}")
            own[name] = returned.get(name) or Tensor(scope.prefix + name)
        return [call for node in nodes for call in self._expanded(node, scope)]

    def _expanded(self, node: Message, scope: _Scope) -> Iterator[NodeCall]:
        domain, op_type, name = node.text(7), node.text(4), node.text(3)
        op = f"{'onnx' if domain in OWN_DOMAIN else domain}::{op_type}"
        inputs, outputs = ([_find(each, scope) for each in node.texts(side)] for side in (1, 2))
        attributes = dict(_attributes(node, scope))
        origin = origin_of(name, node.pairs(9), scope.caller)
        if function := self._functions.get((domain, op_type, node.text(8))):
            given = dict(itertools.zip_longest(function.texts(4), inputs))
            defaults = {each.text(1): each for each in function.messages(11)}
            prefix, caller = f"{scope.prefix}{name or op_type}/", origin._replace(op=origin.op or op)
            inner = _Scope(ChainMap(given), defaults | attributes, prefix, caller, scope.depth + 1)
            returned = {key: each for key, each in zip(function.texts(5), outputs, strict=False) if each}
            yield from self._calls(list(function.messages(7)), inner, returned)
        elif op == "onnx::Constant":
            [constant], [(kind, attribute)] = filter(None, outputs), attributes.items()
            constant.stored = self._constant(kind, attribute)
            constant.type = constant.stored.type
            self.constants.append(constant)
        else:
            place = next(self._places)
            call = NodeCall(op, scope.prefix + (name or f"{op_type}_{place}"), place, origin, inputs, outputs)
            for key, attribute in attributes.items():
                if graphs := [*attribute.messages(6), *attribute.messages(11)]:
                    call.bodies += ((key, self._body(each, scope)) for each in graphs)
                else:
                    call.attributes[key] = self._value(attribute)
            yield call

    def _constant(self, kind: str, attribute: Message) -> Stored:
        if 5 in attribute:
            return self._store.describe(attribute.message(5))
        if 22 in attribute:
            return self._store.describe_sparse(attribute.message(22))
        is_list = kind.endswith("s")
        if "string" in kind:
            return Stored("", TensorType("string", (len(attribute.texts(9)),) * is_list))
        if "float" in kind:
            dtype, values = "float32", attribute.floats(7) if is_list else attribute.floats(2) or (0.0,)
        else:
            dtype, values = "int64", tuple(attribute.integers(8)) if is_list else (attribute.integer(3),)
        return Stored("", TensorType(dtype, (len(values),) * is_list), values)

    def _value(self, attribute: Message) -> Any:
        kind = attribute.integer(20)
        if 5 in attribute:
            return self._store.describe(attribute.message(5))
        if 2 in attribute or kind == 1:
            return (attribute.floats(2) or (0.0,))[-1]
        if 3 in attribute or kind == 2:
            return attribute.integer(3)
        if 4 in attribute:
            return attribute.text(4)[:100]
        few = tuple(itertools.islice(attribute.integers(8), FEW + 1))
        return few if 0 < len(few) <= FEW else Opaque("attribute")


def _find(name: str, scope: _Scope) -> Tensor | None:
    """An optional input or output that is left out has no name."""
    if name and name not in scope.tensors:
        raise ValueError(f"nothing gives the value {name}")
    return scope.tensors[name] if name else None


def _attributes(node: Message, scope: _Scope) -> Iterator[tuple[str, Message]]:
    for attribute in node.messages(5):
        reference = attribute.text(21)
        if not reference or reference in scope.attributes:
            yield attribute.text(1), scope.attributes.get(reference, attribute)
