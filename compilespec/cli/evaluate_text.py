"""Prints the result of `evaluate`."""

import math
from collections.abc import Iterable

import click

from compilespec.accuracy.evaluation import Comparison, Evaluation
from compilespec.cli.terminal import print_lines, print_table
from compilespec.core.diagnostics import Diagnostic, error
from compilespec.model.wording import count_of

_SHOWN = 5


def print_evaluation(result: Evaluation, built_in: str) -> None:
    """Each output's error is by the `built_in` metric, since a user's metric scores all outputs together."""
    has_devices = len({each.device for each in result.batches}) > 1
    print_table(
        (_heading("batch", len(result.batches)), result.metric, "worst output"),
        (
            (each.name, f"{each.error:.3g}", _output(each) + (f" on {each.device}" if has_devices else ""))
            for each in _worst(result.batches)
        ),
    )
    click.echo()
    print_table(
        (_heading("output", len(result.outputs)), built_in, "in batch"),
        ((_output(each), f"{each.error:.3g}", each.name) for each in _worst(result.outputs.values())),
    )
    batches = count_of(sum(bool(each.output) for each in result.batches), "batch")
    print_lines("", f"On {batches}, by {result.metric}: mean {result.mean:.3g}, worst {result.worst:.3g}.")
    if result.tolerance is None:
        print_lines("There is no tolerance to check that against.")
    else:
        print_lines(f"The tolerance of {result.tolerance:g} is {'met' if result.met else 'NOT met'}.")


def shortfall(result: Evaluation) -> Diagnostic:
    if result.tolerance is None:
        worst = max(result.batches, key=lambda each: (each.error == math.inf, each.relative))
        message = f"on {worst.name}, the result has a large error, of {worst.error:.3g}"
        return error("wrong-result", message, hint=result.hint)
    beyond = sum(each > result.tolerance for each in result.errors)
    message = (
        f"the error is beyond {result.tolerance:g} on {beyond:,} of {count_of(len(result.batches), 'batch')}"
    )
    return error("tolerance-exceeded", message, hint=result.hint)


def _worst(found: Iterable[Comparison]) -> list[Comparison]:
    return sorted(found, key=lambda each: -each.error)[:_SHOWN]


def _heading(noun: str, count: int) -> str:
    return noun if count <= _SHOWN else f"worst {_SHOWN} of {count_of(count, noun)}"


def _output(found: Comparison) -> str:
    if not found.output:
        return "nothing: it is all padding"
    return found.output + (
        " (written)" if found.is_write else " (without padding)" if found.is_masked else ""
    )
