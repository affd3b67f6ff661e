"""Prints a report of settings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from compilespec.cli.terminal import print_json, print_lines, print_table

if TYPE_CHECKING:
    from compilespec.core.report import Report, Row

_WIDEST_VALUE = 48


def print_report(report: "Report", output_format: str = "text", notes: Sequence[str] = ()) -> None:
    """`notes` follow it, or go to standard error beside JSON."""
    if output_format == "json":
        print_json(report.to_dynamic())
        print_lines(*notes, err=True)
        return

    def cells(row: "Row") -> tuple[str, ...]:
        is_known = row.actual is not None or row.status == "confirmed"
        return row.path, _cell(row.requested), _cell(row.actual) if is_known else "-", row.status, row.note

    print_table(("setting", "requested", "in force", "status", "note"), map(cells, report))
    print_lines(*(["", *notes] if notes else []))


def _cell(value: object) -> str:
    from compilespec.core.report import show

    text = show(value)
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."
