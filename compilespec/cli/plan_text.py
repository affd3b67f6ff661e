"""Prints a plan."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import click

from compilespec.cli.terminal import print_table
from compilespec.model.graph import Node
from compilespec.model.plan import Plan
from compilespec.model.wording import count_of, list_some

MAX_ROWS = 12


def coverage_line(plan: Plan) -> str:
    total, compiled, _ = plan.share
    percent = 100 * compiled // total if total else 0  # rounded down, so that 100% means all
    groups = count_of(len(plan.groups), "group")
    return f"{compiled:,} of {count_of(total, 'operator')} compiled ({percent}%), in {groups}"


def count_ops(nodes: Sequence[Node]) -> str:
    counts = Counter(node.op.removeprefix("aten::") for node in nodes)
    return list_some(op if count == 1 else f"{op} x{count}" for op, count in counts.most_common())


def print_plan(plan: Plan) -> None:
    click.echo(coverage_line(plan))
    groups = [plan.operators_in(names) for names in plan.groups]
    rows = [(str(number), str(len(nodes)), *_ends(nodes)) for number, nodes in enumerate(groups)]
    _print_some(("group", "operators", "from", "to"), rows)

    left_out: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in plan.operators_in(plan.left_out):
        left_out[plan.left_out[node.name].code, plan.left_out[node.name].message].append(node)
    reasons = [(str(len(nodes)), count_ops(nodes), message) for (_, message), nodes in left_out.items()]
    _print_some(("left out", "ops", "why"), reasons)


def _ends(nodes: Sequence[Node]) -> tuple[str, str]:
    places = [node.module for node in nodes if node.module] or [node.name for node in nodes]
    return places[0], places[-1]


def _print_some(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        click.echo()
        print_table(headers, rows[:MAX_ROWS])
    if len(rows) > MAX_ROWS:
        click.echo(f"... and {len(rows) - MAX_ROWS} more; --format json lists them all")
