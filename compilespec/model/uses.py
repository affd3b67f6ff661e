"""Where a value is really used, and which of those uses `precision` can change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compilespec.model.effects import is_copy, is_numeric, is_view, only_moves_data
from compilespec.model.graph import GETITEM, Graph, Model, Node, Ref, TensorType, flatten, remembered
from compilespec.spec.selectors import Selector, matcher

AUTOCAST = "higher_order::wrap_with_autocast"  # whose author has chosen its types already
_OF_EXACT_TYPES = ("Quantize", "QLinear", "BitCast")  # parts of ONNX ops' names
_INTEGER_SOURCES = ("onnx::MatMulInteger", "onnx::ConvInteger", "onnx::DynamicQuantizeLinear")
_MATMULS = ("onnx::MatMul", "onnx::Gemm", "onnx::Conv", "aten::matmul", "aten::mm", "aten::linear")
_SCALING = (GETITEM, "onnx::Cast", "onnx::Mul", "onnx::Div")


@dataclass(frozen=True)
class Use:
    node: Node
    enclosing: tuple[Node, ...]  # the calls whose subgraphs hold it

    @property
    def address(self) -> str:
        """The node's name after those of the calls around it, as a subgraph may reuse its parent's names."""
        return " ".join(each.name for each in (*self.enclosing, self.node))

    @property
    def is_under_autocast(self) -> bool:
        return any(each.target == AUTOCAST for each in self.enclosing)


def walk_uses(graph: Graph, enclosing: tuple[Node, ...] = ()) -> Iterator[tuple[Graph, Use]]:
    for node in graph.operators:
        yield graph, Use(node, enclosing)
        for subgraph in node.subgraphs:
            yield from walk_uses(subgraph, (*enclosing, node))


@remembered
def convertible(model: Model) -> list[Use]:
    """The operators whose results depend on whether float32 is made 16 bits."""
    tracer = UseTracer(model.graph, ())
    floats = (weight for weight in model.weights if weight.type.dtype == "float32")
    weight_users = {id(use.node) for weight in floats for use in tracer.uses_of(weight.input)}
    found, results = [], {}
    for graph, use in walk_uses(model.graph):
        if id(graph) not in results:
            results[id(graph)] = _results(graph)
        node = use.node
        gives = _dtypes(graph, results[id(graph)][node.name])
        types = gives | _dtypes(graph, node.inputs)
        # A view that hands a weight to the caller decides whether that weight is rounded.
        takes = _dtypes(graph, node.inputs[:1])
        is_passive = only_moves_data(node) and (gives == takes or not any("float" in each for each in takes))
        is_fixed = any(name.startswith("complex") for name in types)
        is_fixed |= node.target == AUTOCAST or use.is_under_autocast
        is_fixed |= node.name in _scaling_integer_sums(graph)
        is_fixed |= node.is_onnx and not _can_be_lowered(graph, node, results[id(graph)][node.name])
        if "float32" in types and not (is_fixed or node.is_bookkeeping):
            found += [use] if not is_passive or id(node) in weight_users else []
    return found


@remembered
def with_matrices(model: Model) -> list[Use]:
    """The operators that compute with a weight of two axes or more. Only these can be quantised."""
    tracer = UseTracer(model.graph, ())
    users = {
        id(use.node)
        for weight in model.weights
        for use in (tracer.uses_of(weight.input) if weight.type.dtype in ("float32", "int8") else ())
        if weight.type.shape[1:] or use.node.op in _MATMULS  # which may get it reshaped
    }
    return [use for _, use in walk_uses(model.graph) if id(use.node) in users]


@remembered
def _scaling_integer_sums(graph: Graph) -> set[str]:
    """Names the ONNX nodes between a quantised operator and its scaled result. They need 32 bits."""
    found: set[str] = set()
    for node in graph.nodes:
        is_exact = node.op == "onnx::Add" and "float32" not in _dtypes(graph, [node.name])
        carries = is_exact or node.op in _SCALING
        if node.op in _INTEGER_SOURCES or (carries and not found.isdisjoint(node.inputs)):
            found.add(node.name)
    return found


def _can_be_lowered(graph: Graph, node: Node, results: Sequence[str]) -> bool:
    """Whether an ONNX node can run in 16 bits. Scales need float32, and other domains have few kernels."""
    types = [graph.types.get(name) for name in (*node.inputs, *(results[1:] or results))]
    is_plain = node.op.startswith("onnx::") and not any(each in node.op for each in _OF_EXACT_TYPES)
    return is_plain and all(each is not None and is_numeric(each) for each in types)


def kept_by(selectors: Sequence[Selector], uses: Sequence[Use]) -> dict[int, set[int]]:
    """Maps the id of each selected operator to the positions of the selectors that match it."""
    matching = matcher(selectors)
    entries = (
        (id(use.node), {entry for node in (use.node, *use.enclosing) for entry in matching(node)})
        for use in (uses if selectors else ())
    )
    return {operator: found for operator, found in entries if found}


@remembered
def computed_types(model: Model) -> set[str]:
    """The types of the results of the operators that do more than move data."""
    names = ((graph, node.name) for graph, node in model.graph.walk() if not only_moves_data(node))
    return {dtype for graph, name in names for dtype in _dtypes(graph, [name])}


def _results(graph: Graph) -> dict[str, list[str]]:
    results = {node.name: [node.name] for node in graph.nodes}
    for node in reversed(graph.nodes):
        if node.target == GETITEM and node.inputs[0] in results:
            results[node.inputs[0]] += results[node.name]
    return results


def _dtypes(graph: Graph, names: Sequence[str]) -> set[str]:
    return {tensor.dtype for name in names if isinstance(tensor := graph.types.get(name), TensorType)}


class UseTracer:
    """Finds the operators that compute with a value: past views and copies, and inside subgraphs."""

    def __init__(self, graph: Graph, enclosing: tuple[Node, ...]) -> None:
        self._enclosing = enclosing
        self._returned = {leaf.name for leaf in flatten(graph.outputs) if isinstance(leaf, Ref)}
        self._users: dict[str, list[Node]] = defaultdict(list)
        self._inner: dict[str, list[UseTracer]] = {}
        for node in graph.nodes:
            for name in node.inputs:
                self._users[name].append(node)
            if node.subgraphs:
                self._inner[node.name] = [UseTracer(inner, (*enclosing, node)) for inner in node.subgraphs]

    def uses_of(self, value: str) -> list[Use]:
        uses: list[Use] = []
        pending = [value]
        while pending:
            name = pending.pop()
            for node in self._users[name]:
                only_moves = node.target == GETITEM or is_view(node) or is_copy(node)
                if only_moves and node.inputs[0] == name:
                    pending.append(node.name)
                if node.subgraphs:
                    uses += self._uses_inside(node, name)
                elif not node.is_bookkeeping and (not only_moves or node.name in self._returned):
                    uses.append(Use(node, self._enclosing))
        return uses

    def _uses_inside(self, call: Node, name: str) -> Iterator[Use]:
        """Yields a value's uses in a call's subgraphs, whose inputs are the call's last arguments."""
        operands = [leaf.name for leaf in call.leaves if isinstance(leaf, Ref)]
        for subgraph, tracer in zip(call.subgraphs, self._inner[call.name], strict=True):
            for operand, inner_name in zip(reversed(operands), reversed(subgraph.inputs), strict=False):
                if operand == name:
                    yield from tracer.uses_of(inner_name)
