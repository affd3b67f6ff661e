"""Prints a report of settings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from compilespec.cli.terminal import print_json, print_lines, print_table

if TYPE_CHECKING:
    from compilespec.runtime.report import Report

_WIDEST_VALUE = 48


def print_report(report: "Report", output_format: str = "text", notes: Sequence[str] = ()) -> None:
    """`notes` follow it, or go to standard error beside JSON."""
    from compilespec.runtime.report import show

    if output_format == "json":
        print_json(report.to_dynamic())
        print_lines(*notes, err=True)
        return

    def cell(value: object, is_known: bool = True) -> str:
        text = show(value) if is_known else "-"
        return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."

    print_table(
        ("setting", "requested", "in force", "status", "note"),
        (
            (
                row.path,
                cell(row.requested),
                cell(row.actual, row.actual is not None or row.status == "confirmed"),
                row.status,
                row.note,
            )
            for row in report
        ),
    )
    print_lines(*(["", *notes] if notes else []))
