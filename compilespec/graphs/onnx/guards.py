"""Makes an ONNX dump refuse the sizes that tracing ruled out, as `assertions.py` does for values."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.model.graph import Guard, TensorType
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.shapes.symbols import Expression, as_linear

_OPS = {
    **{name: name for name in ("Add", "Mul", "Max", "Min", "Mod", "And", "Or", "Not")},
    **{"max": "Max", "min": "Min", "PythonMod": "Mod", "not": "Not", "Equality": "Equal", "Eq": "Equal"},
    **{"StrictLessThan": "Less", "LessThan": "LessOrEqual"},
    **{"StrictGreaterThan": "Greater", "GreaterThan": "GreaterOrEqual"},
}
_UNEQUAL, _QUOTIENTS = ("Unequality", "Ne"), ("FloorDiv", "CleanDiv")


def enforce(
    graph: ir.Graph, inputs: Sequence[ir.Value], input_set: InputSet, guards: Sequence[Guard]
) -> None:
    """Adds a check of each guard. `inputs` has the graph's value for each input that is no constant."""
    tape = ir.tape.Tape()

    def number(value: int | list[int]) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, np.int64))})

    @functools.cache
    def symbol(name: str) -> ir.Value:
        if name in input_set.sizes:
            return number(input_set.sizes[name])
        value, axis, factor, offset = next(_places_of(name, inputs, input_set))
        size = value if axis is None else tape.op("Gather", [tape.op("Shape", [value]), number(axis)])
        return tape.op("Div", [tape.op("Sub", [size, number(offset)]), number(factor)])

    for guard in guards:
        fails = tape.op("Not", [_translated(guard.condition, tape.op, number, symbol)])
        index = tape.op("Cast", [fails], {"to": ir.DataType.INT64})
        old = graph.outputs[-1]
        table = tape.op("Unsqueeze", [old, number([0])])
        graph.outputs[-1] = new = tape.op("Gather", [table, index], name=f"assertion failed: {guard.text}")
        new.type, new.shape = old.type, old.shape
    graph.extend(tape.nodes)


def can_enforce(guard: Guard) -> bool:
    def is_known(term: object) -> bool:
        if not isinstance(term, Expression):
            return type(term) is int
        is_op = term.head in (*_OPS, *_UNEQUAL, *_QUOTIENTS) and all(map(is_known, term.operands))
        return is_op or term.head == "Symbol"

    return is_known(guard.condition)


def _places_of(
    name: str, inputs: Sequence[ir.Value], input_set: InputSet
) -> Iterator[tuple[ir.Value, int | None, int, int]]:
    kinds = (port.type for port in input_set.model.inputs if port.type is not None)
    for value, kind in zip(inputs, kinds, strict=True):
        for axis, size in enumerate(kind.shape) if isinstance(kind, TensorType) else [(None, kind)]:
            if (linear := as_linear(size)) and linear[0] == name:
                yield value, axis, *linear[1:]


def _translated(
    term: Any, op: Any, number: Callable[[int], ir.Value], symbol: Callable[[str], ir.Value]
) -> Any:
    if not isinstance(term, Expression):
        return number(term)
    if term.head == "Symbol":
        return symbol(str(term.operands[0]))
    first, *rest = operands = [_translated(each, op, number, symbol) for each in term.operands]
    if term.head in _UNEQUAL:
        return op("Not", [op("Equal", operands)])
    if term.head in _QUOTIENTS:  # Div rounds towards zero.
        return op("Div", [op("Sub", [first, op("Mod", operands)]), *rest])
    if _OPS[term.head] == "Not":
        return op("Not", operands)
    return functools.reduce(lambda left, right: op(_OPS[term.head], [left, right]), rest, first)
