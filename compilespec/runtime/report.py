"""What was asked for and what is in force, setting by setting."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex, overload

from compilespec.core.declare.dynamic import plain
from compilespec.core.diagnostics import Diagnostic, warning
from compilespec.core.keypath import KeyPath, format_path

Status = Literal["confirmed", "passed", "pending", "no-effect", "substituted"]
# When input sets or devices disagree about one setting, the later status here is the one reported.
_PRECEDENCE: tuple[Status, ...] = ("no-effect", "confirmed", "passed", "pending", "substituted")


@dataclass(frozen=True)
class Row:
    """One setting. `status` is one of:

    confirmed    it is in force, and was read back
    passed       the backend accepted it, and has no way to read it back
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
        return {row.path: row for row in self}[key] if isinstance(key, str) else super().__getitem__(key)

    def to_dynamic(self) -> list[dict[str, Any]]:
        return [row.to_dynamic() for row in self]

    def __repr__(self) -> str:
        lines = (f"{row.path}: {show(row.requested)} -> {show(row.actual)} ({row.status})" for row in self)
        return "\n".join(lines)


def setting_row(path: KeyPath, requested: Any, actual: Any, status: Status, note: str = "") -> Row:
    return Row(format_path(path), plain(requested), plain(actual), status, note)


def merged_report(rows: Iterable[Row]) -> Report:
    """Rows about one path, such as a setting that several profiles inherit, become one."""
    merged: dict[str, Row] = {}
    for row in rows:
        first = merged.setdefault(row.path, row)
        merged[row.path] = max(first, row, key=lambda each: _PRECEDENCE.index(each.status))
    return Report(merged.values())


def warnings_of(report: Report) -> Iterator[Diagnostic]:
    for row in report:
        if row.status == "substituted":
            message = f"{show(row.requested)} was asked for, but {show(row.actual)} is in force"
            yield warning("substituted", f"{message}: {row.note}" if row.note else message, row.path)
        elif row.status == "no-effect":
            yield warning("no-effect", f"this has no effect: {row.note}", row.path)


def show(value: Any) -> str:
    """A value as a spec writes it."""
    from compilespec.core.text.writing import flow_yaml

    return value if isinstance(value, str) else flow_yaml(value)
