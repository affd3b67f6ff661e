"""One call of an operator, as the conditions in the table see it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compilespec.model.graph import Graph, Named, Node, Ref, TensorType


class OperatorCall(NamedTuple):
    op: str  # "add", for any overload of `aten::add` or `aten::add_`
    arguments: Mapping[str, Any]  # A tensor is its TensorType, and a dtype its name. Defaults may be absent.
    result: Any
    # Gives the call that makes its first argument. That is unknown during the export.
    source: "Callable[[], OperatorCall | None]" = lambda: None

    def __call__(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    @property
    def tensors(self) -> list[TensorType]:
        """Lists the types of its tensor arguments, and then of its result."""
        values = (*self.arguments.values(), self.result)
        flat = (item for value in values for item in (value if isinstance(value, tuple) else (value,)))
        return [each for each in flat if isinstance(each, TensorType)]

    @property
    def first(self) -> TensorType:
        return next(iter(self.tensors), TensorType("float32", ()))


def name_in_table(op: str) -> str:
    name = op.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def call_of(graph: Graph, node: Node) -> OperatorCall:
    def described(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(described, value))
        if isinstance(value, Ref):
            return graph.types.get(value.name, value)
        return value.name if isinstance(value, Named) else value

    arguments = {each.name or str(index): described(each.value) for index, each in enumerate(node.arguments)}
    source = graph.by_name.get(node.inputs[0]) if node.inputs else None
    return OperatorCall(
        name_in_table(node.op),
        arguments,
        graph.types.get(node.name),
        lambda: call_of(graph, source) if source else None,
    )
