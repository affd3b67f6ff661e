"""Joins the stages' outcomes to a spec's settings, to give the rows of its report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from compilespec.core.keypath import KeyPath, ancestors
from compilespec.core.report import Outcome, Request
from compilespec.runtime.plain_spec import settings_of

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec


def requests_of(spec: CompileSpec, outcomes: Iterable[Outcome]) -> Iterator[Request]:
    by_path: dict[KeyPath, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        by_path[outcome.path].append(outcome)
    parents = {path[:-1] for path in by_path}
    shown: dict[KeyPath, Outcome] = {}
    for path, value, is_default in settings_of(spec):
        for whole in (*ancestors(path), path):  # such as a profile that stands for the model's own signature
            if whole not in shown and (own := [each for each in by_path.get(whole, ()) if each.request]):
                shown[whole] = own[0]
                yield Request(whole, own[0].request[0], len(whole) == 1, by_path[whole])
        if any(shown[above].evidence == "set-aside" for above in ancestors(path) if above in shown):
            continue
        found = by_path.get(path, [])
        if isinstance(value, dict) and value and path in parents:
            yield from (
                Request((*path, key), each, False, found + by_path.get((*path, key), []))
                for key, each in value.items()
                if key != "bc_version"
            )
        elif path not in shown and (not is_default or any(each.evidence != "set-aside" for each in found)):
            yield Request(path, value, is_default, found)
