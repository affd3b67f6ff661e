"""A whole model from an archive, in any of torch's three layouts."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import Graph, Model, Port, Ref, TensorType, Value, Weight, name_outputs
from compilespec.model.readers.damage import reporting_damage
from compilespec.model.readers.pt2.container import Container, expect
from compilespec.model.readers.pt2.graphs import read_graph
from compilespec.model.readers.pt2.results import result_keys
from compilespec.model.readers.pt2.values import Json, read_value, union
from compilespec.model.readers.pt2.weights import WeightStore
from compilespec.model.shapes.guards import read_guards
from compilespec.model.shapes.symbols import Range, parse_size, symbols_in

_Load = Callable[[str, str], Any]
OLDEST_SCHEMA = (5, 3)  # torch 2.4
NEWEST_SCHEMA_MAJOR = 8
_FLAT_PROGRAM = "serialized_exported_program.json"
_WEIGHT_NAME_KEYS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


@dataclass(frozen=True)
class ArchiveLayout:
    program: str
    weight_tables: list[str]
    extra_folder: str


def find_layout(archive: Container) -> ArchiveLayout | None:
    """Where the parts of the program are; None if this zip holds no exported program."""
    if _FLAT_PROGRAM in archive.names:
        return ArchiveLayout(
            _FLAT_PROGRAM, ["serialized_state_dict.pt", "serialized_constants.pt"], "extra_files/"
        )
    matches = (re.fullmatch(r"([^/]*)/models/([^/]+)\.json", member) for member in archive.names)
    programs = {
        match[2]: match for match in matches if match and f"{match[1]}/archive_format" in archive.names
    }
    if not programs:
        return None
    if len(programs) > 1 and "model" not in programs:
        message = f"this package holds {len(programs)} programs ({', '.join(sorted(programs)[:10])}), not one"
        hint = "save the one you want on its own, with torch.export.save"
        raise SpecError(error("not-a-model", message, hint=hint, file=archive.file))
    program = programs.get("model") or next(iter(programs.values()))
    root, name = program.groups()
    tables = []
    for kind in ("weights", "constants"):
        raw, pickled = f"{root}/data/{kind}/{name}_{kind}_config.json", f"{root}/data/{kind}/{name}.pt"
        tables.append(pickled if pickled in archive.names else raw)
    return ArchiveLayout(program[0], tables, f"{root}/extra/")


def read_archive(archive: Container, layout: ArchiveLayout) -> Model:
    with reporting_damage(archive.file, "its graph"):
        store = WeightStore(archive, layout.weight_tables)
        model = read_program(archive.read(layout.program), store.load, archive.file)
    return replace(model, extra_files=_ExtraFiles(archive, layout.extra_folder))


def read_program(document: bytes, load: _Load, file: str | None = None) -> Model:
    """Reads a program from torch's JSON. `load` gives a weight's values, by name and dtype."""
    program = json.loads(document)
    graph = read_graph(program["graph_module"]["graph"], _check_version(program["schema_version"], file))
    signature = program["graph_module"]["signature"]
    input_specs = [union(entry) for entry in signature["input_specs"]]
    output_specs = [union(entry) for entry in signature["output_specs"]]
    results = zip(output_specs, graph.outputs, strict=True)
    inputs = tuple(_read_inputs(input_specs, graph))
    outputs = tuple(_port(value, graph) for (kind, _), value in results if kind == "user_output")
    return Model(
        graph=graph,
        inputs=inputs,
        guards=tuple(dict.fromkeys(read_guards(program.get("guards_code") or (), inputs, graph))),
        outputs=outputs,
        **name_outputs(*result_keys(program["graph_module"]), len(outputs)),
        weights=tuple(_read_weights(input_specs, graph, load)),
        ranges=_read_ranges(program["range_constraints"], graph),
        producer=f"torch {expect(str, program.get('torch_version', '2.4'))}",
    )


def _check_version(version: Json, file: str | None) -> int:
    major, minor = (version, 0) if isinstance(version, int) else (version["major"], version["minor"])
    if (expect(int, major), expect(int, minor)) < OLDEST_SCHEMA:
        message = f"this archive is too old: it was written by torch 2.3 or earlier (schema {major}.{minor})"
        hint = "export the model again with torch 2.4 or later"
    elif major > NEWEST_SCHEMA_MAJOR:
        message = f"this archive is too new: its schema is {major}.{minor}, past {NEWEST_SCHEMA_MAJOR}.x"
        hint = "upgrade compilespec, or export the model with an older torch"
    else:
        return int(major)
    raise SpecError(error("model-version", message, hint=hint, file=file))


def _read_plain(data: Json, graph: Graph) -> Value:
    def refuse(_: Json) -> Graph:
        raise ValueError("the signature holds a subgraph")

    return read_value(data, refuse, graph.types.__contains__)


def _port(value: Value, graph: Graph) -> Port:
    return (
        Port(value.name, graph.types.get(value.name)) if isinstance(value, Ref) else Port(None, value=value)
    )


def _read_inputs(specs: list[tuple[str, Json]], graph: Graph) -> Iterator[Port]:
    for kind, spec in specs:
        if kind == "user_input":
            yield _port(_read_plain(spec["arg"], graph), graph)
        elif kind == "constant_input":
            yield Port(expect(str, spec["name"]), value=_read_plain(spec["value"], graph))


def _read_weights(specs: list[tuple[str, Json]], graph: Graph, load: _Load) -> Iterator[Weight]:
    for kind, spec in specs:
        if kind in _WEIGHT_NAME_KEYS:
            name, carrier = expect(str, spec[_WEIGHT_NAME_KEYS[kind]]), spec["arg"]["name"]
            tensor: TensorType = expect(TensorType, graph.types[carrier])
            yield Weight(name, carrier, tensor, partial(load, name, tensor.dtype))


def _read_ranges(constraints: Json, graph: Graph) -> dict[str, Range]:
    """Reads the range constraints. Like torch, it drops those of symbols that are no longer in the graph."""

    def bound(value: Json) -> int | None:
        return int(expect(int, value)) if isinstance(value, int) else None

    graphs = [graph, *(subgraph for _, node in graph.walk() for subgraph in node.subgraphs)]
    types = {value for holder in graphs for value in holder.types.values()}
    sizes = {size for value in types for size in (value.shape if isinstance(value, TensorType) else (value,))}
    used = {symbol for size in sizes for symbol in symbols_in(size)}
    return {
        key: (bound(entry["min_val"]), bound(entry["max_val"]))
        for key, entry in constraints.items()
        if symbols_in(parse_size(key)) <= used
    }


class _ExtraFiles(Mapping[str, str]):
    """The archive's extra files, which are read on demand, as one may be a whole tokenizer."""

    def __init__(self, archive: Container, folder: str) -> None:
        self._archive = archive
        self._members = {name.removeprefix(folder): name for name in archive.names if name.startswith(folder)}

    def __getitem__(self, name: str) -> str:
        member = self._members[name]
        with reporting_damage(self._archive.file, f"the extra file {name}"):
            return self._archive.read(member).decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
