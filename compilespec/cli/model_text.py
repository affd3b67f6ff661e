"""Prints a model, for `inspect`."""

import json
import math
from collections import Counter
from collections.abc import Sequence

import click

from compilespec.cli.terminal import print_lines, print_table
from compilespec.model.graph import Model, Node, Port, TensorType
from compilespec.model.magnitudes import largest_magnitude
from compilespec.model.shapes.axis_names import AxisNames
from compilespec.model.wording import count_of, modules_by_layer, show_shape

MAX_MODULES = 40
MAX_WEIGHTS = 10


def print_model(model: Model) -> None:
    counts = (
        f"{count_of(len(model.graph.operators), 'operator')} and {count_of(len(model.weights), 'weight')}"
    )
    print_lines(f"{counts}, from {model.producer}")
    print_signature(model)
    _print_operators(model)
    _print_weights(model)


def print_signature(model: Model) -> None:
    names = AxisNames(model)
    _print(
        ("input", "dtype", "shape", "dynamic"),
        [(port.name or "", *_kind(port, names), _ranges(port, names)) for port in model.inputs],
    )
    traced = [port.name or "" for port in model.outputs]
    called = list(model.output_names) or traced
    rows = [(name, *_kind(port, names)) for name, port in zip(called, model.outputs, strict=True)]
    if called == traced:
        _print(("output", "dtype", "shape"), rows)
    else:
        _print(
            ("output", "dtype", "shape", "traced as"),
            [(*row, name) for row, name in zip(rows, traced, strict=True)],
        )


def _print_operators(model: Model) -> None:
    operators = [node for _, node in model.graph.walk()]
    top_level = Counter(node.target for node in model.graph.operators)
    ops = [
        (
            target,
            str(count)
            + (f" ({count - top_level[target]} in subgraphs)" if count > top_level[target] else ""),
        )
        for target, count in Counter(node.target for node in operators).most_common()
    ]
    _print(("op", "count"), ops)

    modules = modules_by_layer(operators)
    rows = [(path, qualified.rpartition(".")[2], str(count)) for path, qualified, count in modules if path]
    _print(("module", "class", "operators"), rows[:MAX_MODULES])
    if len(rows) > MAX_MODULES:
        click.echo(f"... and {len(rows) - MAX_MODULES} more")
    _print_metadata(operators)


def _print_metadata(operators: Sequence[Node]) -> None:
    """Prints where the operators came from, and their custom metadata."""
    sources = Counter(node.source_functions[-1][1] for node in operators if node.source_functions)
    notes = Counter(f"{key}: {json.dumps(value)}" for node in operators for key, value in node.custom.items())
    origins = Counter(node.origin for node in operators if node.origin)
    for heading, counts in (("made from", origins), ("source function", sources), ("custom metadata", notes)):
        _print(
            (heading, "operators"), [(text, str(count)) for text, count in counts.most_common(MAX_MODULES)]
        )


def _print_weights(model: Model) -> None:
    """Prints the weights with the largest magnitudes, since they decide whether float16 will do."""
    peaks = {}
    for weight in model.weights:
        values = weight.load()
        peaks[weight.name] = None if values is None else largest_magnitude(values)

    def rank(peak: float | None) -> float:
        return -1 if peak is None else math.inf if math.isnan(peak) else peak

    ranked = sorted(model.weights, key=lambda weight: rank(peaks[weight.name]), reverse=True)
    rows = [
        (
            weight.name,
            weight.type.dtype,
            show_shape(weight.type.shape),
            "unknown" if (peak := peaks[weight.name]) is None else f"{peak:.5g}",
        )
        for weight in ranked[:MAX_WEIGHTS]
    ]
    _print(("weight", "dtype", "shape", "largest magnitude"), rows)
    if len(ranked) > MAX_WEIGHTS:
        click.echo(
            f"... and {len(ranked) - MAX_WEIGHTS} more, with smaller values; --format json lists them all"
        )


def _kind(port: Port, names: AxisNames) -> tuple[str, str]:
    if isinstance(port.type, TensorType):
        return port.type.dtype, show_shape(map(names.of, port.type.shape))
    return ("constant", repr(port.value)) if port.type is None else ("number", str(names.of(port.type)))


def _ranges(port: Port, names: AxisNames) -> str:
    return "; ".join(names.describe(port.type.shape if isinstance(port.type, TensorType) else (port.type,)))


def _print(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        click.echo()
        print_table(headers, rows)
