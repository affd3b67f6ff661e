"""What has become of a tracked object's settings so far, and how our own functions add to that."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from compilespec.core.declare.classes import untracked
from compilespec.core.keypath import KeyPath, parse_path
from compilespec.core.report import Evidence, Outcome, Row

_EVIDENCE: dict[str, Evidence | None] = {
    "confirmed": "measured",
    "passed": "handed-over",
    "pending": "unfinished",
    "substituted": "read-back",
    "no-effect": None,  # The program may yet apply it by itself.
}


@dataclass
class Usage:
    """What a program has done with its settings. Each update is atomic, so any thread may add to it."""

    fetched: set[KeyPath] = field(default_factory=set)  # values, sections and containers alike
    overwritten: dict[KeyPath, Any] = field(default_factory=dict)  # before they were read
    outcomes: list[Outcome] = field(default_factory=list)  # One of a section holds for all that is in it.
    sources: list[Callable[[], Iterable[Outcome]]] = field(default_factory=list)  # of those that can change


@dataclass(frozen=True)
class TrackedPath:
    """The path of an object among the tracked settings."""

    usage: Usage
    path: KeyPath = ()
    # From a path in a rearranged copy, such as one profile's spec, to that of the same value as written.
    moves: tuple[tuple[KeyPath, Mapping[KeyPath, KeyPath]], ...] = ()

    def written(self, steps: KeyPath = ()) -> KeyPath:
        path = self.path + steps
        for top, moves in reversed(self.moves):
            inner = path[len(top) :]
            depth = next((n for n in range(len(inner), 0, -1) if inner[:n] in moves), None)
            path = top + moves[inner[:depth]] + inner[depth:] if depth else path
        return path

    def fetch(self, *steps: str | int) -> None:
        path = self.written(steps)
        self.usage.fetched.update([path[:depth] for depth in range(1, len(path) + 1)])


def report_into(settings: Any, outcomes: Callable[[], Iterable[Outcome]]) -> None:
    """Tells the tracker of `settings`, if it has one. The outcomes are asked for with each report."""
    if untracked(settings) is not settings:
        place: TrackedPath = settings.__tracked_at__
        place.fetch()
        place.usage.sources.append(
            lambda: [replace(each, path=place.written(each.path)) for each in outcomes()]
        )


def hand_over(settings: Any, function: str) -> None:
    """Marks every setting as passed to a function that applies them all, or says why not."""
    report_into(settings, lambda: [Outcome((), None, "handed-over", f"given to {function}")])


def outcomes_of(rows: Iterable[Row]) -> list[Outcome]:
    return [
        Outcome(parse_path(row.path), row.actual, _EVIDENCE[row.status], row.note, request=(row.requested,))
        for row in rows
    ]
