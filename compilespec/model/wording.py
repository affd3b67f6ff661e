"""How messages name parts of a model, briefly enough for a large one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from compilespec.core.report import show
from compilespec.model.graph import PART, Node
from compilespec.spec.ops import is_op_name

_SHOWN = 3
FALLBACK_NAMES = {"torch": "torch", "onnx": "unoptimised ONNX Runtime"}  # what a plan leaves out, by format


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def list_some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - _SHOWN
    return ", ".join(distinct[:_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def show_shape(sizes: Iterable[object]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def describe_node(node: Node) -> str:
    name = node.name.partition(PART)[0]
    return f"{name} ({node.op} in {node.module})" if node.module else f"{name} ({node.op})"


def list_nodes(nodes: Iterable[Node]) -> str:
    return list_some(map(describe_node, nodes))


def any_layer(path: str) -> str:
    """Turns `layers.3.norm` into `layers.*.norm`."""
    return ".".join("*" if segment.isdecimal() else segment for segment in path.split("."))


def common_pattern(paths: Iterable[str]) -> str:
    """Paths that are alike under `any_layer`, with `*` only where they differ."""
    columns = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def modules_by_layer(nodes: Iterable[Node]) -> list[tuple[str, str, int]]:
    """The path pattern, class and number of operators of each module, with its twins in other layers."""
    paths: dict[tuple[str, str], Counter[str]] = {}
    for (path, qualified), count in Counter(module for node in nodes for module in node.modules).items():
        paths.setdefault((any_layer(path), qualified), Counter())[path] = count
    return [(common_pattern(counts), qualified, counts.total()) for (_, qualified), counts in paths.items()]


def is_writable(module: str) -> bool:
    return set(module).isdisjoint("[]?/\\*")


def selectors_for(nodes: Iterable[Node]) -> list[dict[str, str]]:
    """The conditions of selectors that cover these operators; one serves the same place in every layer."""
    places: dict[tuple[str, str], list[Node]] = {}
    for node in nodes:
        place = any_layer(node.module) if node.module and is_writable(node.module) else node.name
        places.setdefault((node.op, place), []).append(node)
    return [
        {"op": op, "module": common_pattern(node.module for node in alike)}
        if alike[0].module and is_writable(alike[0].module)
        else {"node": place}
        if alike[0].is_selectable_by_name
        else {"op": op}
        for (op, place), alike in places.items()
    ]


def list_selectors(selectors: Iterable[Mapping[str, str]]) -> str:
    """Lists every selector as a spec writes it, so that they can be pasted."""
    return ", ".join(dict.fromkeys(map(_as_written, selectors)))


def _as_written(conditions: Mapping[str, str]) -> str:
    if conditions.keys() == {"op"} and is_op_name(conditions["op"]):
        return conditions["op"]
    return show({key: conditions[key] for key in sorted(conditions, key=lambda key: key != "op")})
