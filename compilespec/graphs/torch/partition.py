"""Cuts a prepared program into the steps of a plan. Each group is a program of its own."""

from collections.abc import Collection, Iterable

import torch
from torch import fx
from torch.export import ExportedProgram

from compilespec.graphs.torch.operators import float_types, loosen_views, may_alias, origin_of
from compilespec.graphs.torch.shapes import SYMBOLIC, renew_sizes
from compilespec.model.plan import Plan
from compilespec.runtime.steps import GroupEntry, JobSteps
from compilespec.runtime.torch.graph import Draft, copy_module, graph_modules, placeholders, results, value_of


class Partition:
    def __init__(self, program: ExportedProgram, plan: Plan, state: Collection[str]) -> None:
        """`state` names the weights that change, which groups take as inputs. They hold the other weights."""
        self._program = program
        draft = Draft(program)
        self._module = draft.module
        loosen_views(self._module)
        self._weights = {name for name in draft.weights if name not in state}
        self._position = {node: index for index, node in enumerate(self._module.graph.nodes)}
        self._plan = plan
        self._step_of = self._place_nodes()

        returned = [self._returnable(value) for value in results(self._module.graph)]
        members: dict[int, list[fx.Node]] = {}
        for node, step in self._step_of.items():
            members.setdefault(step, []).append(node)
        self._members = {step: self._with_shared_nodes(members[step]) for step in sorted(members)}
        self._inputs = {step: self._inputs_of(step) for step in self._members}
        needed = {value for value in returned if isinstance(value, fx.Node)}.union(*self._inputs.values())
        self._outputs = {step: [node for node in members[step] if node in needed] for step in self._members}
        self._steps = list(self._members)

        names = [
            value.name if isinstance(value, fx.Node) else f"result:{i}" for i, value in enumerate(returned)
        ]
        literals = {
            name: value for name, value in zip(names, returned, strict=True) if not isinstance(value, fx.Node)
        }
        self.manifest = JobSteps([self._describe(step) for step in self._steps], names, literals)

    def _place_nodes(self) -> dict[fx.Node, int]:
        """Puts each node in its operator's step, or in a later one if its inputs come later.

        The plan is of the graph as it was traced. Removing a write adds nodes, such as a view that is taken
        again from the written tensor, which bear the name of an operator that ran before the write.
        """
        steps = self._plan.steps
        planned = {name: index for index, step in enumerate(steps) for name in step.nodes}
        ready: dict[fx.Node, int] = {}
        placed = {}
        for node in self._module.graph.nodes:
            step = max((ready[used] for used in node.all_input_nodes), default=0)
            if node.op == "call_function" and (origin := origin_of(node)):
                own = planned[origin.planned_as]
                step = max(step, own)
                while step < len(steps) and steps[step].compiled and not steps[own].compiled:
                    step += 1  # what the plan keeps from the backend stays away from it
                placed[node] = step
            ready[node] = step
        return placed

    def _returnable(self, value: object) -> object:
        """A result must come from some group, and must not hand the caller a weight to write into."""
        if not isinstance(value, fx.Node):
            return value
        base = value
        while may_alias(base) and base.all_input_nodes:
            base = base.all_input_nodes[0]
        if base.name in self._weights and isinstance(value_of(value), torch.Tensor):
            graph = self._module.graph
            with graph.inserting_before(graph.output_node()):
                copied = graph.call_function(torch.ops.aten.clone.default, (value,))
            copied.meta = {"val": value_of(value), "nn_module_stack": {}}
            self._position[copied] = len(self._position)
            value = copied
        if value.op != "placeholder" and value not in self._step_of:
            sources = (used for node in self._with_shared_nodes([value]) for used in node.all_input_nodes)
            self._step_of[value] = max((self._step_of.get(source, 0) for source in sources), default=0)
        return value

    def _with_shared_nodes(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """What the plan does not place, such as an input's cast, is repeated wherever it is needed."""
        found, pending = set(nodes), list(nodes)
        while pending:
            for used in pending.pop().all_input_nodes:
                if used not in found and used.op != "placeholder" and origin_of(used) is None:
                    found.add(used)
                    pending.append(used)
        return sorted(found, key=self._position.__getitem__)

    def _inputs_of(self, step: int) -> list[fx.Node]:
        inside = set(self._members[step])
        used = {source for node in inside for source in node.all_input_nodes} - inside
        inputs = sorted(
            (node for node in used if node.name not in self._weights), key=self._position.__getitem__
        )
        return [node for node in inputs if _axis_of_size(node, inputs) is None]

    def _is_compiled(self, step: int) -> bool:
        # A group that only holds assertions gives a backend nothing to compute.
        return step < len(self._plan.steps) and self._plan.steps[step].compiled and bool(self._outputs[step])

    def _describe(self, step: int) -> GroupEntry:
        nodes, outputs = self._members[step], self._outputs[step]
        origins = (origin_of(node) for node in nodes if self._step_of.get(node) == step)
        inner = [getattr(self._module, str(node.target)) for node in nodes if node.op == "get_attr"]
        modules = [
            module for each in inner if isinstance(each, fx.GraphModule) for module in graph_modules(each)
        ]
        return GroupEntry(
            compiled=self._is_compiled(step),
            inputs=[node.name for node in self._inputs[step]],
            outputs=[node.name for node in outputs],
            numbers=[node.name for node in outputs if isinstance(value_of(node), SYMBOLIC)],
            operators=list(dict.fromkeys(origin.planned_as for origin in origins if origin)),
            float_types=float_types([*nodes, *(node for module in modules for node in module.graph.nodes)]),
        )

    def program(self, group: int) -> ExportedProgram:
        step = self._steps[group]
        nodes, inputs = self._members[step], self._inputs[step]
        used = {source for node in nodes for source in node.all_input_nodes}
        weights = [
            node for node in placeholders(self._module.graph) if node in used and node.name in self._weights
        ]
        graph, copies = fx.Graph(), {}
        for node in (*weights, *inputs):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = {"val": value_of(node)}
        for size in sorted(used - {*weights, *inputs, *nodes}, key=self._position.__getitem__):
            tensor, axis = _axis_of_size(size, inputs)  # type: ignore[misc]
            copies[size] = graph.call_function(torch.ops.aten.sym_size.int, (copies[tensor], axis))
            copies[size].meta = {"val": value_of(size), "nn_module_stack": {}}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self._outputs[step]))

        draft = Draft(self._program, copy_module(fx.GraphModule(self._module, graph)))
        draft.weights = {node.name: draft.weights[node.name] for node in weights}
        draft.input_specs = {name: draft.input_specs[name] for name in draft.weights}
        draft.flatten_call()
        renew_sizes(draft, {})
        return draft.finish()


def _axis_of_size(node: fx.Node, inputs: Iterable[fx.Node]) -> tuple[fx.Node, int] | None:
    """An input that has this number as a size. Reading it there tells a backend that the two are equal."""
    number = value_of(node)
    if not isinstance(number, torch.SymInt):
        return None
    for candidate in inputs:
        for axis, size in enumerate(getattr(value_of(candidate), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr == number.node.expr:
                return candidate, axis
    return None
