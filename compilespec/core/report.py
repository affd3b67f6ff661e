"""What was asked for and what is in force, setting by setting.

Stages give outcomes. Only `make_report` gives a status, and with no evidence that status is `no-effect`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, SupportsIndex, overload

from compilespec.core.diagnostics import Diagnostic, warning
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
    """A row for each setting. `report["precision.compute"]` finds one by its path."""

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
        return "\n".join(map(_line_of, self))


def is_known(row: Row) -> bool:
    """Whether `actual` is a value in force. Otherwise its None only says that there is none to show."""
    return row.actual is not None or row.status == "confirmed"


def _line_of(row: Row) -> str:
    in_force = f" -> {show(row.actual)}" if is_known(row) else ""
    return f"{row.path}: {show(row.requested)}{in_force} ({row.status})"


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
        for index in idle:
            rows[*path, index] = Row(
                format_path((*path, index)), requested[index], None, "no-effect", outcome.idle
            )
        if not is_covered and outcome.evidence != "set-aside":
            warnings += _warnings([rows[*path, index] for index in idle] or [rows[path]])
    return Report(rows.values()), warnings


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
