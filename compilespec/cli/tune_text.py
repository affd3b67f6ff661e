"""The progress and the report of `tune`."""

import contextlib
import logging
import math
import sys

import click

from compilespec.cli.terminal import following_log, print_table, printable, progress
from compilespec.core.diagnostics import Diagnostic, error
from compilespec.runtime.tune.result import Tuning
from compilespec.spec.rules.scopes import launched_scopes
from compilespec.spec.sections import Precision

_TRIALS = "compilespec.runtime.tune.judge"


def stages() -> contextlib.AbstractContextManager[None]:
    """A terminal shows every trial beside a spinner. A log gets a line for each stage."""

    def print_stage(record: logging.LogRecord) -> None:
        if record.name != _TRIALS:
            click.echo(printable(record.getMessage()), err=True)

    return progress() if sys.stderr.isatty() else following_log(print_stage)


def print_tuning(result: Tuning) -> None:
    if result.findings:
        click.echo("Added to keep_fp32:")
    else:
        click.echo("Nothing was added to keep_fp32.")
    for finding in result.findings:
        profile = finding.path.partition(".")[0]
        click.echo(printable(f"  {finding.selector}" + ("" if profile == "precision" else f" in {profile}")))
        for line in filter(None, (f"{finding.kind}: {finding.reason}", finding.source)):
            click.echo(printable(f"      {line}"))
    click.echo()

    searched, held_out = result.batches_searched, result.batches_held_out
    rows = [
        ("before", _figure(result.error_before), searched + held_out),
        ("after", _figure(result.error_after), searched),
        ("held out", _figure(result.error_held_out), held_out),
    ]
    print_table(("", "error", "batches"), rows)
    types = " or ".join(sorted({each.compute for each in _reduced_precisions(result)}))
    weights = "" if result.weight_share is None else f"{_percent(result.weight_share)} of the weights and "
    click.echo(f"\nIn {types}: {weights}{_percent(result.operator_share)} of the operators.")
    click.echo(f"The tolerance of {result.tolerance:g} is {'met' if result.met else 'NOT met'}.")


def shortfall(result: Tuning) -> Diagnostic:
    worst = max(result.error_after, result.error_held_out or 0.0)
    message = f"the best spec found has an error of {worst:.2g}, beyond the tolerance of {result.tolerance:g}"
    if all(each.keep_io_types for each in _reduced_precisions(result)):
        hint = (
            "only float32 throughout is this exact; raise the tolerance, or set precision.compute to float32"
        )
    else:
        hint = "the inputs and outputs are rounded too; set precision.keep_io_types, or raise the tolerance"
    return error("tolerance-exceeded", message, hint=hint)


def _reduced_precisions(result: Tuning) -> list[Precision]:
    spec = result.spec
    in_force = [spec.for_profile(index).precision for index in launched_scopes(spec)]
    return [precision for precision in in_force if precision.compute != "float32"]


def _figure(value: float | None) -> str:
    if value is None:
        return "not checked"
    return f"{value:.3g}" if math.isfinite(value) else "inf (NaN, infinity or no result)"


def _percent(share: float) -> str:
    return f"{math.floor(share * 1000) / 10:g}%"  # rounded down, so that 100% means all
