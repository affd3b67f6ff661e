"""Prints a report of settings."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from compilespec.cli.terminal import print_json, print_lines, print_table

if TYPE_CHECKING:
    from compilespec.core.report import Report, Row
    from compilespec.spec.compile_spec import CompileSpec


def print_report(
    report: "Report", spec: "CompileSpec", output_format: str, all_rows: bool, notes: Sequence[str] = ()
) -> None:
    """Prints what `spec` sets and what is not in force. `notes` follow, or go to standard error with JSON."""
    if output_format == "json":
        print_json(report.to_dynamic())
        print_lines(*notes, err=True)
        return
    from compilespec.core.report import COLUMNS, Summary, cells_of, summarize

    rows, defaults, remarks = Summary(list(report), 0, []) if all_rows else summarize(report, _set_in(spec))
    print_table(COLUMNS, map(cells_of, rows))
    if defaults:
        print_lines(f"Settings at their defaults: {defaults} more, which --all lists.")
    if remarks or notes:
        print_lines("", *remarks, *notes)


def _set_in(spec: "CompileSpec") -> "Callable[[Row], bool]":
    from compilespec.core.effective import show
    from compilespec.core.keypath import overlaps, parse_path

    written = [parse_path(each.path) for each in show(spec) if each.origin != "default"]

    def is_set(row: "Row") -> bool:
        is_flag = row.path.startswith("--")
        return row.requested is not None if is_flag else overlaps(parse_path(row.path), written)

    return is_set
