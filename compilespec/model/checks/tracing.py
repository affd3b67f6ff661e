"""What tracing froze into the graph: training mode, and devices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compilespec.core.diagnostics import Diagnostic, warning
from compilespec.core.keypath import KeyPath
from compilespec.model.effects import updates_statistics
from compilespec.model.graph import Graph, Named, Node
from compilespec.model.wording import list_nodes


def check_training_mode(graph: Graph) -> Iterator[Diagnostic]:
    if nodes := [node for _, node in graph.walk() if is_training(node)]:
        message = f"the model was traced in training mode, so its results vary by call: {list_nodes(nodes)}"
        yield warning(
            "training-mode", message, ("backend",), hint="call .eval() on the module, and export it again"
        )


def is_training(node: Node) -> bool:
    """Whether this is a dropout that drops, or a norm that learns its statistics."""
    if "dropout" in node.op:
        return bool(node.argument("train") and node.argument("p"))
    in_recurrent_layer = node.argument("train") and node.argument("dropout")
    return bool(in_recurrent_layer or node.argument("dropout_p")) or updates_statistics(node)


def fixed_devices(graph: Graph) -> dict[str, list[Node]]:
    """The operators that name a device, such as an `arange` in `forward`, by that device."""
    found: dict[str, list[Node]] = {}
    for _, node in graph.walk():
        for leaf in node.leaves:
            if isinstance(leaf, Named) and leaf.kind == "device" and not node.is_bookkeeping:
                found.setdefault(leaf.name, []).append(node)
    return found


def check_devices(graph: Graph, devices: Sequence[str], path: KeyPath) -> Iterator[Diagnostic]:
    for fixed, nodes in fixed_devices(graph).items():
        others = [
            device for device in devices if device != "any" and _with_index(device) != _with_index(fixed)
        ]
        if others:
            message = f"the graph has {fixed} written into it, but is to run on {', '.join(others)}: "
            hint = "`launch` and `dump` move these; for any other use, export the model on that device"
            yield warning("fixed-device", message + list_nodes(nodes), path, hint=hint)


def _with_index(device: str) -> str:
    return device if ":" in device else f"{device}:0"
