"""What a name is in a model, and the selector that would pick it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from compilespec.core.suggest import nearest
from compilespec.model.graph import GETITEM, Model, Node
from compilespec.model.uses import UseTracer
from compilespec.model.wording import any_layer, modules_by_layer, selectors_for
from compilespec.spec.ops import split_op


@dataclass(frozen=True)
class Meaning:
    what: str  # completes "NAME is ..."
    selectors: tuple[dict[str, str], ...]  # the conditions of each


class ModelNames:
    """Every name that a user may have seen for a part of the model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.operators = [node for _, node in model.graph.walk()]

    def explain(self, key: str, name: str) -> tuple[str, Meaning] | None:
        """Finds `name` among the model's names, or else the nearest. Names of the kind `key` come first."""
        tables = [self._tables[key], *(table for kind, table in self._tables.items() if kind != key)]
        for spelling in _spellings(name, self._model.format == "onnx"):
            for table in tables:
                if spelling in table:
                    return spelling, table[spelling]
        if ending := self._as_module_ending(name):
            return name, ending
        if key == "node" and (op := re.sub(r"_\d+$", "", name)) in self._tables["op"]:
            # Node numbers shift from one export to the next; a place in the module tree does not.
            nodes = [node for node in self.operators if node.op.rpartition("::")[2] == op]
            return op, Meaning("an op", tuple(selectors_for(nodes)))
        for table in tables:
            # A shared namespace would make any two ops look alike.
            choices = (choice for choice in table if "::" not in choice)
            if (match := nearest(name.rpartition("::")[2], choices)) is not None:
                return match, table[match]
        return None

    def _as_module_ending(self, name: str) -> Meaning | None:
        if any(path.endswith(f".{name}") for path in self._tables["module"]):
            return Meaning("the end of a module's path", ({"module": f"**.{name}"},))
        segments = name.split(".")
        for start in range(1, min(len(segments), 4)):
            if (path := ".".join(segments[start:])) in self._tables["module"]:
                return Meaning("a module's path with a prefix that this model lacks", ({"module": path},))
        return None

    @cached_property
    def _tables(self) -> dict[str, dict[str, Meaning]]:
        nodes = {node.name: Meaning("a node", ({"node": node.name},)) for node in self.operators}
        return {
            "module_class": self._classes(),
            "module": self._modules(),
            "op": self._ops(),
            "node": nodes,
            "value": self._values(),
        }

    def _ops(self) -> dict[str, Meaning]:
        origins = (split_op(node.origin)[0] for node in self.operators if node.origin)
        ops = dict.fromkeys((*origins, *(node.op for node in self.operators)))
        short = {op.rpartition("::")[2]: Meaning(f"short for {op}", ({"op": op},)) for op in ops}
        return short | {op: Meaning("an op", ({"op": op},)) for op in ops}

    def _modules(self) -> dict[str, Meaning]:
        paths = dict.fromkeys(path for node in self.operators for path, _ in node.modules if path)
        patterns = [pattern for pattern, _, _ in modules_by_layer(self.operators) if pattern]
        spellings = [*paths, *patterns, *map(any_layer, patterns)]
        return {path: Meaning("a module", ({"module": path},)) for path in spellings}

    def _classes(self) -> dict[str, Meaning]:
        callers = {node.modules[-1][1] for node in self.operators if node.modules}
        paths: dict[str, list[str]] = {}
        for pattern, qualified, _ in modules_by_layer(self.operators):
            if qualified:
                paths.setdefault(qualified, []).append(pattern or "**")
        classes = {}
        for qualified, patterns in paths.items():
            for name in (qualified, qualified.rpartition(".")[2]):
                if qualified in callers:
                    classes[name] = Meaning("a module class", ({"module_class": name},))
                else:
                    what = "a module class whose own forward calls no op, only other modules"
                    classes[name] = Meaning(what, tuple({"module": pattern} for pattern in patterns))
        return classes

    def _values(self) -> dict[str, Meaning]:
        """Lists the names of tensors, which people mistake for the operators that make or use them."""
        graph = self._model.graph
        values: dict[str, Meaning] = {}
        tracer = UseTracer(graph, ())

        def used_as(what: str, carrier: str) -> Meaning:
            return Meaning(what, tuple(selectors_for([use.node for use in tracer.uses_of(carrier)])))

        for node in self.operators:
            values |= dict.fromkeys(node.tensors, Meaning(f"a result of {node.name}", ({"node": node.name},)))
        producers: dict[str, Node] = {}
        for node in graph.nodes:
            if node.target == GETITEM and node.inputs and node.inputs[0] in producers:
                producer = producers[node.name] = producers[node.inputs[0]]
                values[node.name] = Meaning(f"a result of {producer.name}", ({"node": producer.name},))
            else:
                producers[node.name] = node
        for port in self._model.inputs:
            if port.name:
                values[port.name] = used_as("an input", port.name)
        for weight in self._model.weights:
            owner = weight.name.rpartition(".")[0]
            meaning = used_as("a weight", weight.input)
            if any(selector.get("module") == owner for selector in meaning.selectors):
                meaning = Meaning("a weight", ({"module": owner},))
            values[weight.name] = values[weight.input] = meaning
        return values


def _spellings(name: str, is_onnx: bool) -> Iterator[str]:
    yield name
    yield name.replace("[", ".").replace("]", "")  # layers[0].norm
    if name.startswith("/") and not is_onnx:  # an ONNX node, such as /layers.0/norm/LayerNormalization
        yield name.rpartition("/")[0].strip("/").replace("/", ".")
    yield re.sub(r"_output_\d+$", "", name)  # an ONNX tensor
