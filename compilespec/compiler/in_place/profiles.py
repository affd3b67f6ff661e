"""Finds the profile of a call. Input sets and `axes` describe the module's arguments, not a graph's."""

from collections.abc import Iterator
from typing import Any

from compilespec.accuracy.arrays import dtype_name
from compilespec.compiler.check.outcomes import bounded, labels
from compilespec.compiler.in_place.calls import Call
from compilespec.core.diagnostics import SpecError, has_errors
from compilespec.core.keypath import is_within, parse_path
from compilespec.core.report import Outcome
from compilespec.model.checks import axes, inputs
from compilespec.model.graph import Graph, Model, Port, TensorType
from compilespec.model.plan import make_plan
from compilespec.model.shapes.input_sets import InputSet, input_sets_of
from compilespec.model.shapes.signature import own_symbol
from compilespec.model.shapes.symbols import Expression
from compilespec.runtime import calls
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Axis


class Profiles:
    def __init__(self, spec: CompileSpec) -> None:
        self._spec = spec
        self._input_sets: dict[Any, list[InputSet]] = {}  # by the names, types and ranks of a call's tensors
        self._used: dict[InputSet, None] = {}

    def choose(self, call: Call) -> None:
        """Notes the profile and the axes on the call, or raises if it fits no input set."""
        if not self._spec.profiles and not self._spec.axes:
            return
        kinds = tuple((name, dtype_name(each), each.dim()) for name, each in call.tensors.items())
        if kinds not in self._input_sets:
            self._input_sets[kinds] = self._for(kinds)
        chosen = calls.choose(self._input_sets[kinds], list(call.tensors.values()))
        self._used[chosen], call.profile = None, chosen.profile
        by_input: dict[str, dict[int, Axis]] = {}
        alike = [each for each in self._input_sets[kinds] if each.profile == chosen.profile]
        # A profile's input sets share their graphs, so no one of several may bound those.
        for name, index, dimension, _ in chosen.bounded if len(alike) == 1 else ():
            by_input.setdefault(name, {})[index] = chosen.axes[dimension]
        call.axes = by_input

    def _for(self, kinds: tuple[tuple[str, str, int], ...]) -> list[InputSet]:
        def free(name: str, rank: int) -> tuple[Expression, ...]:
            return tuple(Expression("Symbol", (own_symbol(name, axis),)) for axis in range(rank))

        model = Model(
            Graph(()), tuple(Port(name, TensorType(dtype, free(name, rank))) for name, dtype, rank in kinds)
        )
        plan = make_plan(model, self._spec.fusion)
        faults = [
            each
            for rule in (inputs.signatures, inputs.names, axes.sizes)
            for each in rule(self._spec, model, plan)
        ]
        input_sets = list(input_sets_of(self._spec, lambda path: model))
        fitting = [each for each in input_sets if not any(_is_about(fault.path, each) for fault in faults)]
        if not fitting or has_errors(each for each in faults if "input_sets" not in each.path):
            raise SpecError(faults)
        return fitting

    def outcomes(self) -> Iterator[Outcome]:
        used = list(self._used.copy())
        for each in used:
            yield Outcome(each.path, str(each), "measured", request=(str(each) if each.entries else None,))
            yield from bounded(self._spec, each)
        yield from labels(self._spec, {each.profile for each in used})


def _is_about(path: str, input_set: InputSet) -> bool:
    return is_within(parse_path(path), input_set.path)
