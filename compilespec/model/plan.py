"""Which operators form which compiled groups, and why each of the others is left out.

An operator is any node but a getitem, which goes wherever its producer does. A call that holds subgraphs is
one operator. Operators go by their index here, and planning takes time in proportion to their number.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Literal

from compilespec.model.effects import find_effects, held_together, is_numeric
from compilespec.model.graph import (
    GETITEM,
    PART,
    Graph,
    Model,
    Node,
    Ref,
    Share,
    TensorType,
    callers_of,
    flatten,
)
from compilespec.spec.selectors import matcher

if TYPE_CHECKING:
    from compilespec.spec.sections import Fusion


@dataclass(frozen=True)
class Reason:
    code: Literal[
        "blocklist",
        "unsupported",
        "index-range",
        "min-group-size",
        "shared-memory",
        "no-tensor",
        "no-tensor-work",
    ]
    message: str
    path: tuple[str | int, ...] = ()  # of the setting that caused it
    is_declined: bool = False  # by the backend's `supports`, which is by design, so nobody is warned


@dataclass(frozen=True)
class Step:
    """A compiled group, or a run of eager nodes."""

    nodes: tuple[str, ...]  # in the graph's order, getitems included
    compiled: bool


@dataclass(frozen=True)
class Plan:
    """Running the steps in order is running the graph.

    A backend may copy whatever enters or leaves a group, provided that a group which writes to one of its
    inputs has that write copied back.
    """

    graph: Graph
    steps: tuple[Step, ...]
    left_out: Mapping[str, Reason]  # by operator name, in the graph's order

    @cached_property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The names of the operators in each compiled group."""
        steps = (step.nodes for step in self.steps if step.compiled)
        return tuple(tuple(name for name in names if name in self._operators) for names in steps)

    @property
    def share(self) -> Share:
        return Share(total := len(self.graph.operators), total - len(self.left_out), len(self.groups))

    def operators_in(self, names: Iterable[str]) -> list[Node]:
        """The nodes of these names, without the getitems."""
        return [self._operators[name] for name in names if name in self._operators]

    @cached_property
    def _operators(self) -> dict[str, Node]:
        return {node.name: node for node in self.graph.operators}


def unsupported(message: str, *, is_declined: bool = False) -> Reason:
    return Reason("unsupported", message, ("backend",), is_declined)


Refusal = Callable[[Graph, Node], Reason | None]
_SHARED_MEMORY = Reason("shared-memory", "shares memory with an in-place write that no one group can hold")
_NO_TENSOR = Reason("no-tensor", "passes a sequence, a map or text, which cannot enter or leave a group")
_NO_TENSOR_WORK = Reason("no-tensor-work", "size arithmetic or an assertion, with no group to join")


def make_plan(model: Model | Graph, fusion: Fusion, refusal: Refusal = lambda graph, node: None) -> Plan:
    """Groups the operators as `fusion` says. `refusal` gives the backend's reason not to take one."""
    graph = model.graph if isinstance(model, Model) else model
    flow = _Flow(graph)
    excluded = dict(_exclusions(graph, fusion, refusal))

    def is_split(indices: Sequence[int]) -> bool:
        return len({None if index in left_out else step_of[index] for index in indices}) > 1

    # Taking one entangled set out can split another. The second round takes them all, so a third is the last.
    take_all = False
    while True:
        runs, left_out = _form_runs(flow, excluded, fusion)
        step_of = {index: step for step, run in enumerate(runs) for index in run}
        split = [indices for indices in flow.entangled if is_split(indices)]
        if not split:
            break
        for indices in flow.entangled if take_all else split:
            why = _NO_TENSOR if graph.operators[indices[0]].is_onnx else _SHARED_MEMORY
            excluded.update({index: why for index in indices if index not in excluded})
        take_all = True

    members: list[list[str]] = [[] for _ in runs]
    for name, index in flow.index_of.items():
        members[step_of[index]].append(name)
    steps = (Step(tuple(names), run[0] not in left_out) for names, run in zip(members, runs, strict=True))
    reasons = {graph.operators[index].name: left_out[index] for index in sorted(left_out)}
    return Plan(graph, tuple(steps), reasons)


def of_callers(plan: Plan) -> Plan:
    """Gives the plan of one of Dynamo's graphs in the names of its own nodes, and any other as it is."""
    if not any(PART in node.name for node in plan.graph.nodes[:1]):
        return plan
    left_out: dict[str, Reason] = {}
    for name, why in sorted(plan.left_out.items(), key=lambda item: item[1] is _SHARED_MEMORY):
        left_out.setdefault(name.partition(PART)[0], why)
    graph = Graph(tuple(callers_of(plan.graph.operators)))
    steps = (
        Step(tuple(each.name for each in callers_of(plan.operators_in(step.nodes))), step.compiled)
        for step in plan.steps
    )
    return Plan(graph, tuple(steps), {name: left_out[name] for name in graph.by_name if name in left_out})


def alike_operators(plan: Plan) -> dict[str, list[str]]:
    """The compiled operators that differ only in their sizes, under the name of the first."""

    def kind(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(kind, value))
        held = plan.graph.types.get(value.name) if isinstance(value, Ref) else value
        return (
            (held.dtype, [size if size in (0, 1) else 2 for size in held.shape])
            if isinstance(held, TensorType)
            else held
        )

    found: dict[str, list[str]] = {}
    for node in plan.graph.operators:
        if node.name not in plan.left_out and not node.is_bookkeeping:
            found.setdefault(repr((node.target, [kind(each.value) for each in node.arguments])), []).append(
                node.name
            )
    return {names[0]: names for names in found.values()}


def each_alone(plan: Plan, compiled: Container[str]) -> Plan:
    """A plan in which each of these operators is a group, and the others are left out."""
    steps: dict[str, list[str]] = {}
    for node in plan.graph.nodes:
        owner = node.inputs[0] if node.target == GETITEM and node.inputs[0] in steps else node.name
        steps.setdefault(owner, []).append(node.name)
    return Plan(plan.graph, tuple(Step(tuple(names), name in compiled) for name, names in steps.items()), {})


def _exclusions(graph: Graph, fusion: Fusion, refusal: Refusal) -> Iterator[tuple[int, Reason]]:
    start, end = fusion.start_index, fusion.end_index
    too_early = Reason("index-range", f"before start_index {start}", ("fusion", "start_index"))
    too_late = Reason("index-range", f"at or past end_index {end}", ("fusion", "end_index"))
    matching = matcher(fusion.blocklist)

    @cache
    def blocked_by(entry: int) -> Reason:
        return Reason(
            "blocklist", f"blocklisted by {fusion.blocklist[entry]}", ("fusion", "blocklist", entry)
        )

    ports = [*graph.inputs, *(leaf.name for leaf in flatten(graph.outputs) if isinstance(leaf, Ref))]
    no_arrays = {name for name in ports if not is_numeric(graph.types.get(name))}
    no_arrays |= {each.inputs[0] for each in graph.nodes if each.target == GETITEM and each.name in no_arrays}

    def find_blocker(holder: Graph, node: Node) -> Reason | None:
        if entries := matching(node):
            return blocked_by(entries[0])
        if why := refusal(holder, node):
            return why
        for subgraph in node.subgraphs:
            for inner in subgraph.operators:
                if found := find_blocker(subgraph, inner):
                    return replace(found, message=f"its subgraph holds {inner.op}, {found.message}")
        return None

    for index, node in enumerate(graph.operators):
        if blocker := find_blocker(graph, node):
            yield index, blocker
        elif node.is_onnx and not no_arrays.isdisjoint((node.name, *node.inputs)):
            yield index, _NO_TENSOR
        elif start is not None and index < start:
            yield index, too_early
        elif end is not None and index >= end:
            yield index, too_late


class _Flow:
    """What must run before each operator, for its data or for the sake of in-place writes."""

    def __init__(self, graph: Graph) -> None:
        effects = find_effects(graph)
        self.operators = graph.operators
        self.index_of: dict[str, int] = {}  # of every node, in order; a getitem has its producer's
        self.before: list[tuple[int, ...]] = []
        for node in graph.nodes:
            if node.target == GETITEM:
                self.index_of[node.name] = self.index_of[node.inputs[0]]
            else:
                self.index_of[node.name] = len(self.before)
                self.before.append(self._indices([*node.inputs, *effects.after.get(node.name, ())]))
        returned = [leaf.name for leaf in flatten(graph.outputs) if isinstance(leaf, Ref)]
        self.results = self._indices([*returned, *effects.writers])
        parts = defaultdict(list)  # One node of Dynamo's cannot be cut in two.
        for node in (each for each in graph.operators if PART in each.name[1:]):
            parts[node.name.partition(PART)[0]].append(node.name)
        together = (*effects.entangled, *held_together(graph), *parts.values())
        self.entangled = [self._indices(names) for names in together]

    def _indices(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.index_of[name] for name in names if name in self.index_of)


def _form_runs(
    flow: _Flow, excluded: Mapping[int, Reason], fusion: Fusion
) -> tuple[list[list[int]], dict[int, Reason]]:
    """Operators in execution order, in runs that are wholly compiled or wholly left out."""
    slots = _assign_slots(flow, excluded)
    by_slot = defaultdict(list)
    for index in range(len(flow.operators)):
        by_slot[slots[index]].append(index)

    runs: list[list[int]] = []
    left_out = dict(excluded)
    for slot in sorted(by_slot):
        for run in _split(by_slot[slot], fusion) if _is_compiled(slot) else [by_slot[slot]]:
            nodes = [flow.operators[index] for index in run]
            if _is_compiled(slot) and (reason := _reason_to_dissolve(nodes, fusion)):
                left_out.update(dict.fromkeys(run, reason))
            if runs and runs[-1][0] in left_out and run[0] in left_out:
                runs[-1] += run
            else:
                runs.append(run)
    return runs, left_out


def _is_compiled(slot: int) -> bool:
    return slot % 2 == 1


def _assign_slots(flow: _Flow, excluded: Mapping[int, Reason]) -> dict[int, int]:
    """Number the operators so that none depends on a higher number. Each odd number is one group.

    Groups therefore cannot form a cycle. An operator goes as late as it can, so branches that are needed at
    the same point share a group, whether or not data flows between them.
    """
    slots: dict[int, int] = {}
    deadlines = dict.fromkeys(flow.results, 1)  # each is a group's slot
    for index in reversed(range(len(flow.operators))):
        if index in deadlines:
            slots[index] = deadline = deadlines.pop(index)
            if index in excluded:
                slots[index], deadline = deadline - 1, deadline - 2
            for earlier in flow.before[index]:
                deadlines[earlier] = min(deadline, deadlines.get(earlier, deadline))
    _join_earlier_groups(flow, slots)

    # What no result depends on, such as an assertion, goes as early as it can.
    first_group = min(filter(_is_compiled, slots.values()), default=1)
    for index, before in enumerate(flow.before):
        if index not in slots:
            slot = max((slots[earlier] for earlier in before), default=first_group)
            slots[index] = slot + 1 if _is_compiled(slot) == (index in excluded) else slot
    return slots


def _join_earlier_groups(flow: _Flow, slots: dict[int, int]) -> None:
    """Move each group into the one that feeds it, unless it waits for an eager operator in between."""
    groups = defaultdict(list)
    for index, slot in slots.items():
        if _is_compiled(slot):
            groups[slot].append(index)
    for slot in sorted(groups):
        feeding = (slots[earlier] for index in groups[slot] for earlier in flow.before[index])
        latest = max((other for other in feeding if other != slot), default=slot)
        if _is_compiled(latest):
            slots.update(dict.fromkeys(groups[slot], latest))


def _split(group: list[int], fusion: Fusion) -> list[list[int]]:
    """Cut a group that is too large into as few pieces as will do."""
    size, limit = len(group), fusion.max_group_size
    if not limit or size <= limit:
        return [group]
    count = -(-size // limit)
    if size // count < fusion.min_group_size:  # even pieces would all be too small; lose only the last
        return [group[start : start + limit] for start in range(0, size, limit)]
    return [group[size * piece // count : size * (piece + 1) // count] for piece in range(count)]


def _reason_to_dissolve(group: Sequence[Node], fusion: Fusion) -> Reason | None:
    if all(node.is_bookkeeping for node in group):
        return _NO_TENSOR_WORK
    if len(group) < fusion.min_group_size:
        message = f"its group would be smaller than min_group_size {fusion.min_group_size}"
        return Reason("min-group-size", message, ("fusion", "min_group_size"))
    return None
