"""A graph from the archive's JSON, with the getitem nodes and the names that torch gives it on loading."""

from __future__ import annotations

import re
from typing import Any

from compilespec.model.graph import GETITEM, Argument, Graph, Node, Opaque, Ref, TensorType, Value, flatten
from compilespec.model.readers.pt2.container import expect
from compilespec.model.readers.pt2.values import (
    Json,
    read_metadata,
    read_size,
    read_target,
    read_tensor_type,
    read_value,
)
from compilespec.model.shapes.symbols import Expression

MAX_SUBGRAPH_DEPTH = 32
_NUMBER_TABLES = ("sym_int_values", "sym_float_values", "sym_bool_values")


def read_graph(data: Json, schema_major: int, name: str = "", depth: int = 0) -> Graph:
    if depth > MAX_SUBGRAPH_DEPTH:
        raise ValueError(f"subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep")
    return _GraphReader(data, schema_major, depth).read(name)


class _GraphReader:
    def __init__(self, data: Json, schema_major: int, depth: int) -> None:
        self.data, self.schema_major, self.depth = data, schema_major, depth
        self.types: dict[str, TensorType | Expression] = {
            name: read_tensor_type(entry) for name, entry in data["tensor_values"].items()
        }
        for table in _NUMBER_TABLES:
            for name, entry in data.get(table, {}).items():
                size = read_size(entry)
                self.types[name] = size if isinstance(size, Expression) else Expression("Add", (size,))
        self.nodes: list[Node] = []
        self.defined: set[str] = set()
        self.last_suffix: dict[str, int] = {}

    def read(self, name: str) -> Graph:
        given = flatten(tuple(self._read_definition(entry) for entry in self.data["inputs"]))
        inputs = tuple(self._define(leaf.name) for leaf in given if isinstance(leaf, Ref))
        for entry in self.data["nodes"]:
            self._read_node(entry)
        outputs = tuple(map(self._read_use, self.data["outputs"]))
        return Graph(tuple(self.nodes), inputs, outputs, self.types, name)

    def _read_definition(self, data: Json) -> Value:
        return read_value(data, self._read_subgraph, lambda name: name not in self.defined)

    def _read_use(self, data: Json) -> Value:
        value = read_value(data, self._read_subgraph, self.defined.__contains__)
        for leaf in flatten(value):
            if isinstance(leaf, Ref) and leaf.name not in self.defined:
                raise ValueError(f"{leaf.name} is used before anything defines it")
        return value

    def _read_subgraph(self, data: Json) -> Graph:
        return read_graph(data["graph"], self.schema_major, expect(str, data["name"]), self.depth + 1)

    def _read_node(self, data: Json) -> None:
        target = read_target(data["target"])
        if target == GETITEM:
            raise ValueError("it stores a getitem node, which torch never does")
        arguments = tuple(
            Argument(expect(str, entry["name"]), self._read_use(entry["arg"])) for entry in data["inputs"]
        )
        metadata = read_metadata(data.get("metadata") or {})
        results = tuple(map(self._read_definition, data["outputs"]))
        returns_tuple = data.get("is_hop_single_tensor_return") is False and "higher_order" in target

        match results:
            case (Ref(name),) if not returns_tuple:
                self.nodes.append(Node(self._define(name), target, arguments, **metadata))
                return
            case (None,):
                name, results = self._invent(_default_name(target) + "_unused"), ()
            case _:
                name = self._invent(expect(str, data.get("name") or _default_name(target)))
        self.nodes.append(Node(name, target, arguments, **metadata))
        only_list = results[0] if len(results) == 1 and isinstance(results[0], tuple) else None
        self._unpack(name, results if only_list is None else only_list, metadata)

    def _unpack(self, source: str, results: tuple[Value, ...], metadata: dict[str, Any]) -> None:
        for index, result in enumerate(results):
            if isinstance(result, Ref):
                name = self._define(result.name)
            else:
                name = self._invent("as_none" if result is None and self.schema_major >= 8 else GETITEM)
            self.nodes.append(
                Node(name, GETITEM, (Argument("", Ref(source)), Argument("", index)), **metadata)
            )
            if isinstance(result, tuple | Opaque):
                self._unpack(name, result if isinstance(result, tuple) else result.uses, metadata)

    def _define(self, name: str) -> str:
        if name in self.defined:
            raise ValueError(f"{name} is defined twice")
        self.defined.add(name)
        base, suffix = _split_suffix(name)
        self.last_suffix[base] = suffix or self.last_suffix.get(base, 0)
        return name

    def _invent(self, name: str) -> str:
        """Number a name until it is free, as FX does, but never take one that a later value has."""
        base, _ = _split_suffix(name)
        suffix = self.last_suffix.get(base, 0)
        while name in self.defined or name in self.types:
            suffix += 1
            name = f"{base}_{suffix}"
        return self._define(name)


def _split_suffix(name: str) -> tuple[str, int]:
    base, _, digits = name.rpartition("_")
    return (base, int(digits)) if base and digits.isdecimal() else (name, 0)


def _default_name(target: str) -> str:
    """What FX calls a node that has no name: `split_tensor` for `aten::split.Tensor`."""
    namespace, _, name = target.rpartition("::")
    if not namespace:
        name = name.rpartition(".")[2]
    elif namespace != "higher_order" and "." not in name:
        name += ".default"
    snake_case = re.sub(r"(?<=[a-z])([A-Z])", r"_\1", name).lower()
    return re.sub(r"[^0-9a-z_]+", "_", snake_case)
