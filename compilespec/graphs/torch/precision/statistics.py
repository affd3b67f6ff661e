"""An instrumented float32 run: how large each operator's values get, and what rounding them would do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from compilespec.accuracy.metrics import largest_error
from compilespec.graphs.magnitudes import Magnitude, measure
from compilespec.graphs.statistics import SUMS, Kind, Operator, OperatorStats, Shares, Symptom
from compilespec.graphs.torch.operators import aten_name
from compilespec.graphs.torch.precision import rounding
from compilespec.graphs.torch.precision.casting import CONTROL_FLOW
from compilespec.graphs.torch.precision.operators import find_operators, measure_shares, source_of
from compilespec.runtime.tensors import to_torch
from compilespec.runtime.torch.graph import arguments_of, is_float32
from compilespec.runtime.torch.private import pytree

_ENTERED = {*CONTROL_FLOW, "wrap_with_autocast"}  # these just call their subgraphs
_SUSPECT_LOSS = 16  # times the type's epsilon: no ordinary operator loses this much


class TorchStatistics:
    def __init__(self, program: ExportedProgram) -> None:
        operators = find_operators(program)
        self.by_operator = {operator: OperatorStats() for operator in operators}
        self._program = program
        self._operator_of = {call: operator for operator in operators for call in operator.calls}
        self._magnitudes: dict[fx.Node, Magnitude] = {}
        self._low = torch.float16

    def shares(self, lowered: Any) -> Shares:
        return measure_shares(self._program, lowered.exported, list(self.by_operator))

    def add(self, inputs: Sequence[Any], compute: str) -> None:
        self._low = getattr(torch, compute)
        arguments = arguments_of(self._program, list(map(to_torch, inputs)))
        with torch.no_grad():
            _Watched(self._program.graph_module, self._observe).run(*arguments)

    def _observe(self, call: fx.Node, result: Any, env: dict[fx.Node, Any]) -> None:
        inputs, limit = [self._magnitudes[used] for used in call.all_input_nodes], torch.finfo(self._low).max
        brings_mask = None if call.op == "placeholder" else lambda: rounding.has_mask_scalar(call, self._low)
        arrays = [each.numpy(force=True) for each in _tensors_in(result)]
        magnitude = self._magnitudes[call] = measure(arrays, inputs, limit, brings_mask)
        if operator := self._operator_of.get(call):
            length = _reduced_length(call, result, env)
            if not self.by_operator[operator].record(aten_name(call), magnitude, inputs, length, limit):
                self._try_rounding(operator, call, result, env)

    def _try_rounding(self, operator: Operator, call: fx.Node, result: Any, env: dict[fx.Node, Any]) -> None:
        """Finds underflow and cancellation by their effect: most tensors hold harmless tiny values."""
        stats, limits = self.by_operator[operator], torch.finfo(self._low)

        def rounded(tensor: torch.Tensor) -> torch.Tensor:
            return rounding.saturate(tensor, self._low).float()

        def rounded_unless_tiny(tensor: torch.Tensor) -> torch.Tensor:
            return torch.where(tensor.abs() < limits.smallest_normal, tensor, rounded(tensor))

        loss = self._loss(call, result, env, rounded)
        stats.loss = max(stats.loss, loss)
        if loss <= _SUSPECT_LOSS * limits.eps:
            return
        operands = {used: env[used] for used in call.all_input_nodes if is_float32(env[used])}
        kind: Kind
        if self._loss(call, result, env, rounded_unless_tiny) < loss / 2:
            kind, peak = "underflow", self._magnitudes[call].peak
            if 0 < peak < limits.smallest_normal:
                stats.suspect(Symptom(True, loss, kind, f"gives values no larger than {peak:.2g}"))
                return
            smallest = {used: _smallest(value) for used, value in operands.items()}
            culprits = [used for used in operands if smallest[used] < limits.smallest_normal]
            trouble = f"values as small as {min(smallest.values(), default=0.0):.2g}"
            own, handed_on = f"depends on {trouble}", f"gives {call.name} {trouble}"
        else:
            feeding = [self.by_operator[each] for each in (operator, *operator.producers)]
            kind = "reduction" if any(each.is_long_reduction for each in feeding) else "rounding"
            culprits = list(operands)
            effect = f"off by {loss:.2g}" if math.isfinite(loss) else "lost"
            own = f"is {effect} once its inputs are rounded"
            handed_on = f"feeds {call.name}, which {own}"
        stats.suspect(Symptom(False, loss, kind, own))
        for used in culprits:
            if producer := self._operator_of.get(source_of(used)):
                self.by_operator[producer].suspect(Symptom(False, loss / 2, kind, handed_on))

    def _loss(
        self, call: fx.Node, result: Any, env: dict[fx.Node, Any], rounded: Callable[[Any], Any]
    ) -> float:
        def convert(value: Any) -> Any:
            return rounded(value) if is_float32(value) else value

        try:
            args, kwargs = fx.node.map_arg((call.args, call.kwargs), lambda used: convert(env[used]))
            found = list(map(convert, pytree.tree_leaves(call.target(*args, **kwargs))))  # type: ignore[operator]
            if (floor := self._magnitudes[call].mask_floor) < math.inf and is_float32(result):
                visible = result.abs() < floor
                return largest_error([found[0][visible]], [result[visible]])
            return largest_error(found, pytree.tree_leaves(result))
        except Exception:  # such as a matrix that rounding has made singular; a trial will tell
            return math.inf


class _Watched(fx.Interpreter):
    """Shows `observe` every value, inside branches and loops too."""

    def __init__(
        self, module: fx.GraphModule, observe: Callable[[fx.Node, Any, dict[fx.Node, Any]], None]
    ) -> None:
        super().__init__(module)
        self._observe = observe

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        self._observe(n, result, self.env)
        if isinstance(result, fx.GraphModule) and all(str(user.target) in _ENTERED for user in n.users):
            return _Watched(result, self._observe).run
        return result


def _reduced_length(call: fx.Node, result: Any, env: dict[fx.Node, Any]) -> int:
    name = aten_name(call)
    operand = env[call.all_input_nodes[0]] if call.all_input_nodes else None
    if not is_float32(operand) or not is_float32(result) or not operand.ndim:
        return 0
    if name == "cumsum":
        axis: Any = call.args[1]
        return int(result.shape[axis])
    return int(operand.numel() // max(1, result.numel())) if name in SUMS else 0


def _tensors_in(value: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(value)
    return [each for each in leaves if is_float32(each) and each.numel() and each.layout is torch.strided]


def _smallest(value: Any) -> float:
    sizes = [tensor.abs()[tensor != 0] for tensor in _tensors_in(value)]
    return min((float(each.nan_to_num(math.inf).min()) for each in sizes if each.numel()), default=math.inf)
