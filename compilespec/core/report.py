"""What was asked for and what is in force, setting by setting.

Stages give outcomes. Only `make_report` gives a status, and with no evidence that status is `no-effect`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, overload

from compilespec.core.diagnostics import Diagnostic, printable, warning
from compilespec.core.keypath import KeyPath, ancestors, format_path, parse_path

Status = Literal["confirmed", "passed", "pending", "no-effect", "substituted"]
Evidence = Literal["changed", "measured", "read-back", "handed-over", "unfinished", "set-aside", "ruled-out"]
# Where jobs, devices or stages disagree about one setting, the latest here is reported.
_STATUS: dict[str | None, Status] = {
    "set-aside": "no-effect",  # by the caller's own choice, so with no warning
    None: "no-effect",
    "changed": "confirmed",  # operators or types are other than they would have been
    "measured": "confirmed",  # a bound was held against what came out
    "read-back": "confirmed",
    "handed-over": "passed",
    "unfinished": "pending",
    "ruled-out": "no-effect",
    "read-back, and differs": "substituted",
}
_IN_FORCE = ("confirmed", "passed")
COLUMNS = ("setting", "requested", "in force", "status", "note")
_WIDEST_VALUE, _WIDEST_PATH = 48, 32


@dataclass(frozen=True)
class Outcome:
    """What a stage did with a setting. For a list of selectors, `actual` has the entries that took effect."""

    path: KeyPath
    actual: Any = None
    evidence: Evidence | None = None
    note: str = ""
    idle: str = ""  # why the other entries of such a list did not
    request: tuple[Any, ...] = ()  # what the row shows as requested, where that is not the spec's own value


@dataclass(frozen=True)
class Row:
    """One setting. `status` is one of:

    confirmed    it is in force, and there is evidence of that
    passed       it was handed over, and cannot be read back
    substituted  something else is in force
    no-effect    it means nothing here
    pending      not known yet: the model is not compiled, or has not been called
    """

    path: str
    requested: Any
    actual: Any
    status: Status
    note: str = ""

    def to_dynamic(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class Report(tuple[Row, ...]):
    """A row for each setting. `report["precision.compute"]` finds one by its path.

    It prints as the commands print it: the settings that differ from their defaults, and any not in force.
    """

    _unchosen: frozenset[str] = frozenset()

    def __new__(cls, rows: Iterable[Row] = (), unchosen: Iterable[str] = ()) -> Self:
        """`unchosen` has the paths of the rows that are at their defaults, or required though unused."""
        report = super().__new__(cls, rows)
        report._unchosen = frozenset(unchosen)
        return report

    @overload
    def __getitem__(self, key: str | SupportsIndex) -> Row: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Row, ...]: ...
    def __getitem__(self, key: str | SupportsIndex | slice) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        return {row.path: row for row in self}.get(key) or self._section(key)

    def _section(self, path: str) -> Row:
        """A section's rows as one, with the least settled status among them."""
        rows = {row.path[len(path) :].lstrip("."): row for row in self if _is_below(row.path, path)}
        if not rows:
            raise KeyError(path)
        statuses = {row.status for row in rows.values()}
        status = next(each for each in reversed(_STATUS.values()) if each in statuses)
        actual = None if status == "pending" else {key: row.actual for key, row in rows.items()}
        return Row(path, {key: row.requested for key, row in rows.items()}, actual, status)

    def to_dynamic(self) -> list[dict[str, Any]]:
        return [row.to_dynamic() for row in self]

    def __repr__(self) -> str:
        shown, defaults, remarks = summarize(self)
        table = [COLUMNS, *(tuple(map(printable, cells_of(row))) for row in shown)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        if defaults:
            lines.append(f"Settings at their defaults: {defaults} more, which list(report) has.")
        return "\n".join([*lines, *map(printable, remarks)])


def with_rows(report: Report, rows: Iterable[Row], unchosen: Iterable[str] = ()) -> Report:
    """Makes a report of these rows that still knows which of `report`'s are at their defaults."""
    return Report(rows, [*report._unchosen, *unchosen])


def joined_reports(reports: Iterable[tuple[str, Report]]) -> Report:
    """Joins reports, with each one's paths below its name."""
    rows: list[Row] = []
    unchosen: list[str] = []
    for name, report in reports:
        prefix = f"{name}." if name else ""
        rows += (dataclasses.replace(row, path=prefix + row.path) for row in report)
        unchosen += (prefix + path for path in report._unchosen)
    return Report(rows, unchosen)


class Summary(NamedTuple):
    """What is printed of a report."""

    rows: list[Row]
    defaults: int  # how many rows are left out for being at their defaults
    remarks: list[str]  # what is worth knowing of the rows that are left out


def summarize(report: Report, is_set: Callable[[Row], bool] | None = None) -> Summary:
    """Picks what the user set and what is not in force. Only `is_set` can know of a default that was set."""
    rows, defaults, remarks = [], 0, []
    for row in report:
        is_chosen = row.path not in report._unchosen
        if row.status == "no-effect" and not is_chosen:
            remarks.append(f"{row.path}: {row.note}")
        elif row.status not in _IN_FORCE or (is_set(row) if is_set else is_chosen):
            rows.append(row)
        else:
            defaults += 1
            owner, _, key = row.path.rpartition(".")
            if key == "tolerance" and row.note:  # The error is measured even so.
                remarks.append(f"No tolerance is set{owner and f' for {owner}'}: {row.note}")
    return Summary(rows, defaults, remarks)


def cells_of(row: Row) -> tuple[str, ...]:
    """Gives a row's text for each of COLUMNS. A dash stands for no value, where None is not one."""
    has_request = row.requested is not None or row.actual is None
    has_actual = row.actual is not None or row.status == "confirmed"
    requested, actual = row.requested, row.actual
    if row.status != "substituted":  # Two paths that differ might look the same.
        requested, actual = _with_short_paths(requested), _with_short_paths(actual)
    values = _cell(requested) if has_request else "-", _cell(actual) if has_actual else "-"
    return row.path, *values, row.status, row.note


def _cell(value: Any) -> str:
    text = show(value)
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."


def _with_short_paths(value: Any) -> Any:
    """Shortens each absolute path: it starts from the working folder or, if still long, is only its name."""
    if isinstance(value, list):
        return list(map(_with_short_paths, value))
    if not isinstance(value, str) or not (path := Path(value)).is_absolute():
        return value
    with contextlib.suppress(ValueError, OSError):
        value = str(path.relative_to(Path.cwd()))
    return value if len(value) <= _WIDEST_PATH else str(Path("...", path.name))


class Request(NamedTuple):
    """What one row of a report is about."""

    path: KeyPath
    value: Any
    is_default: bool
    outcomes: Sequence[Outcome]


def make_report(
    requests: Iterable[Request], why_unread: Callable[[KeyPath], str]
) -> tuple[Report, list[Diagnostic]]:
    """Gives a row for each request, and a warning for each row that falls short."""
    rows: dict[KeyPath, Row] = {}
    warnings: list[Diagnostic] = []
    defaults = []
    for path, requested, is_default, found in requests:
        whole = next((rows[above] for above in ancestors(path) if above in rows), None)
        is_covered = whole is not None and whole.status == "no-effect"  # and has been warned of
        outcome = max(
            found,
            key=lambda each: (list(_STATUS).index(_verdict(each, requested)), bool(each.note)),
            default=Outcome(path, note=whole.note if whole and is_covered else why_unread(path)),
        )
        status, actual, note = _STATUS[_verdict(outcome, requested)], plain(outcome.actual), outcome.note
        if status == "no-effect" and is_default:  # It asks for nothing, so nothing is amiss.
            status, actual, note = "passed" if requested else "confirmed", requested, ""
        idle = []
        if outcome.idle:
            effective = {repr(entry) for each in found for entry in plain(each.actual) or ()}
            actual = [entry for entry in requested if repr(entry) in effective]
            idle = [index for index, entry in enumerate(requested) if repr(entry) not in effective]
        rows[path] = Row(format_path(path), requested, actual, status, note)
        if is_default:
            defaults.append(rows[path].path)
        for index in idle:
            rows[*path, index] = Row(
                format_path((*path, index)), requested[index], None, "no-effect", outcome.idle
            )
        if not is_covered and outcome.evidence != "set-aside":
            warnings += _warnings([rows[*path, index] for index in idle] or [rows[path]])
    return Report(rows.values(), defaults), warnings


def _verdict(outcome: Outcome, requested: Any) -> str | None:
    differs = outcome.evidence == "read-back" and plain(outcome.actual) != requested
    return "read-back, and differs" if differs else outcome.evidence


def _warnings(rows: Iterable[Row]) -> Iterator[Diagnostic]:
    for row in rows:
        if row.status == "substituted":
            message = f"{show(row.requested)} was asked for, but {show(row.actual)} is in force"
            yield warning("substituted", f"{message}: {row.note}" if row.note else message, row.path)
        elif row.status == "no-effect":
            yield warning("no-effect", f"this has no effect: {row.note}", row.path)


def ruled_out(faults: Iterable[Diagnostic]) -> Iterator[Outcome]:
    for each in (fault for fault in faults if fault.code == "no-effect"):
        why = each.message.removeprefix("this has no effect").lstrip(", ")
        yield Outcome(parse_path(each.path), None, "ruled-out", why)


def untold(warnings: Iterable[Diagnostic], told: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Drops the warnings about settings that have had a diagnostic, unless they name a substitute."""
    said = {(each.path, each.code == "substituted") for each in told}
    return [each for each in warnings if (each.path, each.code == "substituted") not in said]


def _is_below(path: str, section: str) -> bool:
    return path.startswith((f"{section}.", f"{section}["))


def plain(value: Any) -> Any:
    """Gives a value as plain data. What is plain already, as all is in a build, needs no pydantic."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if type(value) in (list, tuple):
        return list(map(plain, value))
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: plain(each) for key, each in value.items()}
    from compilespec.core.declare import dynamic

    return dynamic.plain(value)


def show(value: Any) -> str:
    """A value as a spec writes it."""
    from compilespec.core.text.writing import flow_yaml

    return value if isinstance(value, str) else flow_yaml(value)
