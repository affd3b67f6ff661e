"""What tracing froze into the graph: training mode, and devices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, warning
from compilespec.model.effects import is_random, updates_statistics
from compilespec.model.graph import Graph, Model, Named, Node, remembered
from compilespec.model.plan import Plan
from compilespec.model.wording import list_nodes, list_some
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.devices import ANY, with_index
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import launched_scopes


@except_for(plan="skip", dump="error")
def training_mode(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    if nodes := _in_training(model.graph):
        message = f"the model was traced in training mode, so its results vary by call: {list_nodes(nodes)}"
        hint = "call .eval() on the module, and export it again"
        # A layer of torch's follows the module's mode. The author's own call may not.
        if any(
            "dropout" in n.op and not (n.modules and n.modules[-1][1].startswith("torch.")) for n in nodes
        ):
            hint += "; a dropout that is called with training=True needs training=self.training"
        yield warning("training-mode", message, ("backend",), hint=hint)


@except_for(plan="skip")
def guards(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    if unknown := [guard.text for guard in model.guards if guard.condition is None]:
        message = f"calls cannot be checked against these guards of the export: {list_some(unknown)}"
        yield warning("guard-unchecked", message, ("backend",), hint="export the model with fixed sizes")


@remembered
def _in_training(graph: Graph) -> list[Node]:
    return [node for _, node in graph.walk() if is_training(node)]


def is_training(node: Node) -> bool:
    """Whether this is a dropout that drops, or a norm that learns its statistics."""
    if node.op == "onnx::Dropout":
        return is_random(node)
    if "dropout" in node.op:
        return bool(node.argument("train") and node.argument("p"))
    in_recurrent_layer = node.argument("train") and node.argument("dropout")
    return bool(in_recurrent_layer or node.argument("dropout_p")) or updates_statistics(node)


@remembered
def fixed_devices(graph: Graph) -> dict[str, list[Node]]:
    """The operators that name a device, such as an `arange` in `forward`, by that device."""
    found: dict[str, list[Node]] = {}
    for _, node in graph.walk():
        for leaf in node.leaves:
            if isinstance(leaf, Named) and leaf.kind == "device" and not node.is_bookkeeping:
                found.setdefault(leaf.name, []).append(node)
    return found


@except_for(plan="skip", launch="skip", dump="skip", tune="skip")  # they move the model to its devices
def devices(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    in_force = {spec.path_in_force(index, "devices"): index for index in launched_scopes(spec)}
    for (path, index), (fixed, nodes) in itertools.product(
        in_force.items(), fixed_devices(model.graph).items()
    ):
        others = [
            device
            for device in spec.value_in_force(index, "devices")
            if device != ANY and with_index(device) != with_index(fixed)
        ]
        if others:
            message = f"the graph has {fixed} written into it, but is to run on {', '.join(others)}: "
            hint = "`launch` and `dump` move these; for any other use, export the model on that device"
            yield warning("fixed-device", message + list_nodes(nodes), path, hint=hint)
