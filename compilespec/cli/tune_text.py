"""Prints the result of `tune`, and the verdict that it shares with `search`."""

import math
from typing import TYPE_CHECKING

import click

from compilespec.cli.terminal import print_lines, print_table
from compilespec.core.diagnostics import Diagnostic, error
from compilespec.core.keypath import format_path, value_at
from compilespec.core.report import show
from compilespec.model.wording import count_of
from compilespec.tuning.result import Tuning
from compilespec.tuning.tune import reduced_types

if TYPE_CHECKING:
    from compilespec.tuning.search import Search


def print_tuning(result: Tuning) -> None:
    types = sorted(set(reduced_types(result.spec).values()))
    lists = " or ".join(dict.fromkeys("keep_float" if each == "int8" else "keep_fp32" for each in types))
    for path, (why, *_) in (each for each in result.reasons.items() if isinstance(each[0][-1], str)):
        print_lines(f"Set {format_path(path)} to {show(value_at(result.spec.to_dynamic(), path))}: {why}.")
    click.echo(f"Added to {lists}:" if result.findings else f"Nothing was added to {lists}.")
    for finding in result.findings:
        profile = finding.path.partition(".")[0]
        print_lines(f"  {finding.selector}" + (f" in {profile}" if "[" in profile else ""))
        for line in filter(None, (f"{finding.kind}: {finding.reason}", finding.source)):
            print_lines(f"      {line}")
    click.echo()

    rows = [
        ("searched", result.batches_searched, result.error_before_searched, result.error_after),
        ("held out", result.batches_held_out, result.error_before_held_out, result.error_held_out),
    ]
    print_table(
        ("", "batches", "error before", "error after"),
        ((name, count, _figure(before), _figure(after)) for name, count, before, after in rows),
    )
    weights = "" if result.weight_share is None else f"{_percent(result.weight_share)} of the weights and "
    click.echo(f"\nIn {' or '.join(types)}: {weights}{_percent(result.operator_share)} of the operators.")
    if types != ["int8"] and result.spec.backend != "eager":
        print_lines(
            "These errors were measured with simulated 16-bit rounding. "
            f"To measure them on {result.spec.backend}, use `evaluate`."
        )
    print_lines(verdict(result))


def verdict(result: "Tuning | Search") -> str:
    """Says whether the tolerance is met, and on which data."""
    claim = f"The tolerance of {result.tolerance:g} is {'met' if result.met else 'NOT met'}."
    if not result.batches_held_out:
        return f"{claim} No batch could be held out, so this says nothing of other inputs."
    unseen = f"{count_of(result.batches_held_out, 'batch')} that had no part in calibration or in any choice"
    return f"{claim} The error is {result.error_held_out:.2g}, by {result.metric}, on {unseen}."


def held_out_shortfall(result: "Tuning | Search") -> Diagnostic:
    message = f"the error on the batches that were held out is {result.error_held_out:.2g}, "
    hint = "they are unlike the batches that were searched; give more batches, and more varied ones"
    return error("tolerance-exceeded", f"{message}beyond the tolerance of {result.tolerance:g}", hint=hint)


def shortfall(result: Tuning) -> Diagnostic:
    if result.error_after <= result.tolerance:
        return held_out_shortfall(result)
    worst = max(result.error_after, result.error_held_out or 0.0)
    message = f"the best spec found has an error of {worst:.2g}, beyond the tolerance of {result.tolerance:g}"
    if set(reduced_types(result.spec).values()) == {"int8"}:
        hint = "the error is as large with nothing quantised; `compilespec bisect` finds the cause"
    elif all(result.spec.for_profile(each).precision.keep_io_types for each in reduced_types(result.spec)):
        hint = (
            "only float32 throughout is this exact; raise the tolerance, or set precision.compute to float32"
        )
    else:
        hint = "the inputs and outputs are rounded too; set precision.keep_io_types, or raise the tolerance"
    return error("tolerance-exceeded", message, hint=hint)


def _figure(value: float | None) -> str:
    if value is None:
        return "not checked"
    return f"{value:.3g}" if math.isfinite(value) else "inf (NaN, infinity or no result)"


def _percent(share: float) -> str:
    return f"{math.floor(share * 1000) / 10:g}%"  # rounded down, so that 100% means all
