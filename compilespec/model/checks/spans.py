"""How far a value that float16 cannot hold travels, before some operator brings it back into range."""

import math
from collections.abc import Iterator

from compilespec.model.graph import Model, Node, TensorType
from compilespec.model.magnitudes import FP16_MAX, FP16_SMALLEST_NORMAL
from compilespec.model.uses import Use, UseTracer, walk_uses

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_DIVIDING = ("div", "divide", "true_divide")
_ADDING = ("add", "sub", "rsub", "addmm", "baddbmm")
# Their results do not follow the size of what they are given.
_BOUNDING = (
    *("norm", "softmax", "sigmoid", "tanh", "sin", "cos"),
    *("log", "exp", "erf", "sign", "attention", "_like"),
)
_PERIODIC = ("sin", "cos", "tan", "polar", "remainder", "fmod")
_CARRYING = (
    *("mul", "div", "add", "sub", "neg"),
    *("matmul", "mm", "bmm", "outer", "einsum", "cat", "stack", "repeat"),
)
_LIKE_IN_TORCH = {
    **{"concat": "cat", "constantofshape": "full", "gemm": "addmm", "max": "maximum", "min": "minimum"},
    **{"mod": "fmod", "range": "arange", "tile": "repeat", "logsoftmax": "log_softmax"},
    **{"reducel1": "norm", "reducel2": "norm", "reducesumsquare": "sum"},
    **{"globalaveragepool": "adaptive_avg_pool2d", "layernormalization": "layer_norm"},
    **{"rmsnormalization": "rms_norm", "instancenormalization": "instance_norm"},
    **{"groupnormalization": "group_norm"},
}


def short_name(node: Node) -> str:
    """Gives the op's name without its namespace. An ONNX op gets the name of its counterpart in torch."""
    if node.is_onnx:
        name = node.op.partition("::")[2].lower()
        return _LIKE_IN_TORCH.get(name, name.removeprefix("reduce"))
    return node.op.removeprefix("aten::").rstrip("_")


class Spans:
    """Follows a value through the graph, from operator to operator."""

    def __init__(self, model: Model) -> None:
        self._graph_of = {id(use.node): graph for graph, use in walk_uses(model.graph)}
        self._tracers: dict[int, UseTracer] = {}

    def of(self, first: Use, magnitude: float, source: str | None = None) -> list[Use]:
        """Lists the operators that a value of this magnitude passes until it is back in float16's range."""
        found: dict[int, Use] = {}
        pending = [(first, magnitude, source)]
        while pending:
            use, size, carrier = pending.pop()
            if id(use.node) not in found:
                found[id(use.node)] = use
                size = self._result(use.node, size, carrier, is_first=use is first, was_tiny=magnitude < 1)
                if not FP16_SMALLEST_NORMAL <= size <= FP16_MAX:
                    pending += ((user, size, use.node.name) for user in self._users(use))
        return list(found.values())

    def into_periodic(self, first: Use) -> list[Use]:
        """Lists the multiplications and sums from here to each periodic function, such as a sine."""
        reached: dict[int, list[Use]] = {}

        def onward(use: Use, depth: int) -> list[Use]:
            if id(use.node) not in reached:
                name, reached[id(use.node)] = short_name(use.node), []
                if name in _PERIODIC:
                    reached[id(use.node)] = [use]
                elif (use is first or name in _CARRYING) and depth < len(_CARRYING):
                    rest = [each for user in self._users(use) for each in onward(user, depth + 1)]
                    reached[id(use.node)] = [use, *rest] if rest else []
            return reached[id(use.node)]

        return list({id(use.node): use for use in onward(first, 0)}.values())

    def _users(self, use: Use) -> Iterator[Use]:
        graph = self._graph_of[id(use.node)]
        if id(graph) not in self._tracers:
            self._tracers[id(graph)] = UseTracer(graph, use.enclosing)
        return iter(self._tracers[id(graph)].uses_of(use.node.name))

    def _result(self, node: Node, size: float, carrier: str | None, is_first: bool, was_tiny: bool) -> float:
        """Estimates the magnitude of the operator's result, or gives 1 if it is in range."""
        name, graph, other = short_name(node), self._graph_of[id(node)], node.argument("other")
        result = graph.types.get(node.name)
        if (isinstance(result, TensorType) and "float" not in result.dtype) or any(
            word in name for word in _BOUNDING
        ):
            return 1
        if (power := _POWERS.get(name, node.argument("exponent"))) is not None:
            return (
                math.exp(min(max(power * math.log(size), -700), 700)) if isinstance(power, int | float) else 1
            )
        if carrier is None and name in ("mul", "multiply", *_DIVIDING) and isinstance(other, int | float):
            # The value is this constant itself. Dividing by a large one gives nothing large.
            return max(1, 1 / size) if name in _DIVIDING else size
        factor = abs(other) if isinstance(other, int | float) and other else None
        if name in _DIVIDING:
            return size / factor if factor else 1
        if name in ("mul", "multiply"):
            # The inverse of an epsilon is large only where what it scales is small.
            return size * factor if factor else 1 if was_tiny and size > 1 else size
        return 1 if size < 1 and name in _ADDING and (carrier is not None or not is_first) else size
