"""What a spec is checked for, and how a rule says that it holds differently for one of those."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from compilespec.core.diagnostics import Diagnostic
from compilespec.core.limits import until_too_many

Purpose = Literal["validate", "plan", "launch", "dump", "tune"]
Rule = Callable[..., Iterable[Diagnostic]]
_R = TypeVar("_R", bound=Rule)


def except_for(**treatments: Literal["skip", "warning", "error"]) -> Callable[[_R], _R]:
    """Marks a rule that, for the purposes named, is skipped or has another severity."""

    def mark(rule: _R) -> _R:
        vars(rule)["treatments"] = treatments
        return rule

    return mark


def findings(rules: Iterable[Rule], purpose: Purpose, *subject: Any) -> Iterator[Diagnostic]:
    for rule in rules:
        treatment = vars(rule).get("treatments", {}).get(purpose)
        if treatment != "skip":
            for found in until_too_many(rule(*subject)):
                yield dataclasses.replace(found, severity=treatment) if treatment else found
