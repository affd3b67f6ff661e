"""Prints a report of settings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from compilespec.cli.terminal import print_json, print_lines, print_table

if TYPE_CHECKING:
    from compilespec.core.report import Report, Row
    from compilespec.spec.compile_spec import CompileSpec

_WIDEST_VALUE = 48


def print_report(
    report: "Report", spec: "CompileSpec", output_format: str, all_rows: bool, notes: Sequence[str] = ()
) -> None:
    """Prints what `spec` sets and what is not in force. `notes` follow, or go to standard error with JSON."""
    if output_format == "json":
        print_json(report.to_dynamic())
        print_lines(*notes, err=True)
        return
    shown = list(report) if all_rows else _rows_of_interest(report, spec)
    print_table(("setting", "requested", "in force", "status", "note"), map(_cells, shown))
    hidden = [row for row in report if row not in shown]
    if hidden:
        print_lines(f"Settings at their defaults: {len(hidden)} more, which --all lists.")
    # The error is measured even where no tolerance bounds it.
    measured = [f"No tolerance is set: {row.note}" for row in hidden if row.path == "tolerance" and row.note]
    if measured or notes:
        print_lines("", *measured, *notes)


def _rows_of_interest(report: "Report", spec: "CompileSpec") -> "list[Row]":
    from compilespec.core.effective import show
    from compilespec.core.keypath import overlaps, parse_path

    written = [parse_path(each.path) for each in show(spec) if each.origin != "default"]

    def is_set(row: "Row") -> bool:
        is_flag = row.path.startswith("--")
        return row.requested is not None if is_flag else overlaps(parse_path(row.path), written)

    return [row for row in report if row.status not in ("confirmed", "passed") or is_set(row)]


def _cells(row: "Row") -> tuple[str, ...]:
    from compilespec.core.report import is_known

    return row.path, _cell(row.requested), _cell(row.actual) if is_known(row) else "-", row.status, row.note


def _cell(value: object) -> str:
    from compilespec.core.report import show

    text = show(value)
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."
