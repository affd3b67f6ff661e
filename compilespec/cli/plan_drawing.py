"""Draws a plan with Graphviz: every operator of a small model, or a card for each step of a large one."""

import html
import itertools
import math
import subprocess
from collections.abc import Iterator, Sequence

from compilespec.cli.plan_text import count_ops, coverage_line
from compilespec.core.diagnostics import SpecError, error, printable
from compilespec.model.graph import GETITEM, Model, Node, Ref, flatten
from compilespec.model.plan import Plan
from compilespec.model.shapes.signature import tensor_inputs
from compilespec.model.wording import count_of

MAX_DRAWN_OPERATORS = 60  # a longer chain of boxes is too tall to take in
MAX_CARDS = 400
_MAX_CARD_ROWS = 16
_MAX_TEXT = 64
# A strong and a pale shade of each of Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = (
    ("#0072b2", "#dcecf6"),
    ("#b87700", "#fcefd3"),
    ("#008561", "#d9f2ea"),
    ("#b0568a", "#f7e4ee"),
    ("#d55e00", "#fbe3d2"),
)
_EAGER = ("#555555", "#ffffff")


def draw_svg(plan: Plan, model: Model) -> bytes:
    try:
        return subprocess.run(
            ["dot", "-Tsvg"], input=draw_dot(plan, model).encode(), capture_output=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError) as fault:
        detail = (
            fault.stderr.decode(errors="replace")
            if isinstance(fault, subprocess.CalledProcessError)
            else fault
        )
        hint = "install Graphviz (https://graphviz.org/download/), or use --format dot"
        raise SpecError(
            error("graphviz-failed", f"cannot run Graphviz's dot: {detail}", hint=hint)
        ) from fault


def draw_dot(plan: Plan, model: Model) -> str:
    is_small = len(plan.graph.operators) <= MAX_DRAWN_OPERATORS
    lines = [
        f"graph [label=<<b>{coverage_line(plan)}</b>>, labelloc=t, fontname=Helvetica, fontsize=16, pad=0.2]",
        "graph [nodesep=0.3, ranksep=0.25]",
        "node [fontname=Helvetica, fontsize=11]",
        'edge [color="#777777", arrowsize=0.7]',
        *(_draw_operators(plan, model) if is_small else _draw_cards(plan)),
    ]
    return "digraph plan {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _text(text: str) -> str:
    """Shortens and escapes a name from the model, for an HTML-like label."""
    short = text if len(text) <= _MAX_TEXT else f"{text[:20]}...{text[23 - _MAX_TEXT :]}"
    return html.escape(printable(short)).replace("\\", "\\\\") or " "


def _small(text: str) -> str:
    return f'<font point-size="9" color="#555555">{_text(text)}</font>'


def _draw_operators(plan: Plan, model: Model) -> Iterator[str]:
    graph = plan.graph
    ids = {node.name: f"n{index}" for index, node in enumerate(graph.operators)}

    def box(node: Node, style: str) -> str:
        reason = plan.left_out.get(node.name)
        notes = [
            f"{node.name} in {node.module}" if node.module else node.name,
            *([reason.message] if reason else []),
        ]
        label = "<br/>".join([_text(node.op), *map(_small, notes)])
        return f"{ids[node.name]} [label=<{label}>, shape=box, height=0.3, {style}]"

    for number, names in enumerate(plan.groups):
        strong, pale = _COLOURS[number % len(_COLOURS)]
        yield f"subgraph cluster_{number} {{"
        yield f'  graph [label="group {number}", labeljust=l, fontsize=12, fontcolor="{strong}"]'
        yield f'  graph [style="rounded,filled", color="{strong}", fillcolor="{pale}"]'
        for node in plan.operators_in(names):
            yield "  " + box(node, f'style="rounded,filled", color="{strong}", fillcolor=white')
        yield "}"
    for node in plan.operators_in(plan.left_out):
        yield box(node, f'style=dashed, color="{_EAGER[0]}"')

    # Weights are not drawn.
    for index, name in enumerate(tensor_inputs(model)):
        ids[name] = f"input{index}"
        yield f"{ids[name]} [label=<{_text(name)}>, shape=oval, height=0.3]"
    for node in graph.nodes:
        sources = dict.fromkeys(ids[name] for name in node.inputs if name in ids)
        if node.target != GETITEM:
            yield from (f"{source} -> {ids[node.name]}" for source in sources)
        elif sources:
            ids[node.name] = next(iter(sources))
    yield "output [shape=oval, height=0.3]"
    returned = (leaf.name for leaf in flatten(graph.outputs) if isinstance(leaf, Ref))
    yield from (
        f"{source} -> output" for source in dict.fromkeys(ids[name] for name in returned if name in ids)
    )


def _draw_cards(plan: Plan) -> Iterator[str]:
    """Draws the steps in the order they run, winding to and fro so that the picture stays about square."""
    steps = plan.steps[:MAX_CARDS]
    max_rows = max(3, _MAX_CARD_ROWS // math.isqrt(len(steps)))
    group_numbers = itertools.count()
    yield "node [shape=plain]"
    for index, step in enumerate(steps):
        nodes = plan.operators_in(step.nodes)
        rows = _module_rows(nodes, max_rows)
        if step.compiled:
            number = next(group_numbers)
            title, colours = f"group {number}", _COLOURS[number % len(_COLOURS)]
        else:
            title, colours = "left out" if nodes[0].is_onnx else "eager", _EAGER
            reasons = dict.fromkeys(plan.left_out[node.name].message for node in nodes)
            rows += [f"<i>{_text(reason)}</i>" for reason in list(reasons)[:max_rows]]
        card = _card(f"{title}: {count_of(len(nodes), 'operator')}", rows, *colours)
        yield f"s{index} [label=<{card}>]"
    count = len(steps)
    if len(plan.steps) > count:
        yield f's{count} [label="and {len(plan.steps) - count} more steps"]'
        count += 1

    width = max(3, round(math.sqrt(count / 2.5)))
    for start in range(0, count, width):
        row = [f"s{index}" for index in range(start, min(start + width, count))]
        is_backward = start // width % 2 == 1
        arrows = " -> ".join(reversed(row) if is_backward else row)
        yield f"{{ rank=same; {arrows}{' [dir=back]' if is_backward and len(row) > 1 else ''} }}"
        for column, name in enumerate(row if start else []):  # each card hangs under one of the row above
            yield f"s{start - 1 - column} -> {name} [weight=100{', style=invis' if column else ''}]"


def _card(title: str, rows: Sequence[str], strong: str, pale: str) -> str:
    heading = f'<tr><td bgcolor="{strong}"><font color="white"><b>{title}</b></font></td></tr>'
    body = "".join(f'<tr><td align="left" balign="left">{row}</td></tr>' for row in rows)
    frame = f'border="1" cellborder="0" cellspacing="0" cellpadding="3" color="{strong}" bgcolor="{pale}"'
    return f"<table {frame}>{heading}{body}</table>"


def _module_rows(nodes: Sequence[Node], max_rows: int) -> list[str]:
    """Lists the operators by module, as deep into the module tree as will fit."""
    paths = [node.module.split(".") for node in nodes]
    depth, deepest = 1, max(map(len, paths))
    while depth < deepest and len({tuple(path[: depth + 1]) for path in paths}) <= max_rows:
        depth += 1
    by_module: dict[str, list[Node]] = {}
    for node, path in zip(nodes, paths, strict=True):
        by_module.setdefault(".".join(path[:depth]) or "(top level)", []).append(node)
    rows = [f"{_text(module)}<br/>{_small(count_ops(inside))}" for module, inside in by_module.items()]
    return (
        rows
        if len(rows) <= max_rows
        else [*rows[: max_rows - 1], f"and {len(rows) - max_rows + 1} more modules"]
    )
