"""Joins the stages' outcomes to a spec's settings, to give the rows of its report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from compilespec.core.declare.dynamic import plain
from compilespec.core.declare.forms import REQUIRED
from compilespec.core.effective import Leaf, leaves
from compilespec.core.keypath import KeyPath, ancestors
from compilespec.core.report import Outcome, Request
from compilespec.spec.compile_spec import CompileSpec


def requests_of(spec: CompileSpec, outcomes: Iterable[Outcome]) -> Iterator[Request]:
    by_path: dict[KeyPath, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        by_path[outcome.path].append(outcome)
    written = {path: leaf for path, leaf in leaves(spec, whole_maps=True) if leaf.written_at == path}
    parents = {path[:-1] for path in by_path}
    shown: dict[KeyPath, Outcome] = {}
    for path, leaf in written.items():
        for whole in (*ancestors(path), path):  # such as a profile that stands for the model's own signature
            if whole not in shown and (own := [each for each in by_path.get(whole, ()) if each.request]):
                shown[whole] = own[0]
                yield Request(whole, own[0].request[0], len(whole) == 1, by_path[whole])
        if any(shown[above].evidence == "set-aside" for above in ancestors(path) if above in shown):
            continue
        found = by_path.get(path, [])
        # A profile's override is a default if it would be one at the top.
        is_default = _is_default(leaf, written.get(path[2:], leaf) if path[0] == "profiles" else leaf)
        if isinstance(leaf.value, dict) and leaf.value and path in parents:
            yield from (
                Request((*path, key), each, False, found + by_path.get((*path, key), []))
                for key, each in leaf.value.items()
                if key != "bc_version"
            )
        elif path not in shown and (not is_default or any(each.evidence != "set-aside" for each in found)):
            yield Request(path, leaf.value, is_default, found)


def _is_default(leaf: Leaf, declared: Leaf) -> bool:
    return declared.default is not REQUIRED and bool(leaf.value == plain(declared.default, "changed"))
