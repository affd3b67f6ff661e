"""Fit inputs, of a spec or of a call, to a model's signature."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from compilespec.model.graph import ANY_SHAPE, Guard, Model, TensorType
from compilespec.model.shapes.symbols import (
    Expression,
    Range,
    Size,
    as_linear,
    evaluate,
    parse_size,
    show,
    symbols_in,
)
from compilespec.model.wording import list_some

_UNBOUNDED = 2**62  # torch 2.4 and 2.5 write a number near 2**63 for "no limit"
_LIKELY_BATCH, _LIKELY_LENGTH = 2, 32  # An image of that size survives the usual five halvings.


def tensor_inputs(model: Model) -> dict[str, TensorType]:
    """The inputs that an input set describes, in call order. Numbers and optional ones are not among them."""
    required = (port for port in model.inputs if port.default is None)
    return {port.name: port.type for port in required if port.name and isinstance(port.type, TensorType)}


@dataclass(frozen=True)
class Mismatch:
    input: str
    axis: int | None  # None when the rank is wrong
    message: str
    hint: str | None = None
    tolerated: bool = False  # torch runs it all the same


@dataclass
class ShapeMatch:
    symbols: dict[str, int] = field(default_factory=dict)  # the values that the shapes give, for `evaluate`
    mismatches: list[Mismatch] = field(default_factory=list)


def match_shapes(model: Model, shapes: Mapping[str, Sequence[int | str]]) -> ShapeMatch:
    """Compare shapes, keyed by traced input name, with the model's. A string is a dimension left dynamic."""
    matcher = _Matcher(model)
    fitting = set()  # The layers of a cache are alike, and each step of decoding brings new shapes.
    for name, traced in (
        _told_apart(model, shapes) if model.format == "onnx" else tensor_inputs(model)
    ).items():
        if name not in shapes or traced.shape == ANY_SHAPE or (traced.shape, tuple(shapes[name])) in fitting:
            continue
        shape, faults = shapes[name], len(matcher.result.mismatches)
        if len(shape) != len(traced.shape):
            message = f"{name} has {len(traced.shape)} dimensions in the model, not {len(shape)}"
            matcher.result.mismatches.append(Mismatch(name, None, message))
            continue
        for axis, (given, size) in enumerate(zip(shape, traced.shape, strict=True)):
            matcher.match(_Axis(name, axis, given, size))
        if len(matcher.result.mismatches) == faults and all(map(matcher.is_settled, traced.shape)):
            fitting.add((traced.shape, tuple(shape)))
    return matcher.result


def size_mismatches(model: Model, name: str, axis: int, given: int, traced: Size) -> list[Mismatch]:
    """Why one axis of an input cannot have this size, whatever the others have."""
    matcher = _Matcher(model)
    matcher.match(_Axis(name, axis, given, traced))
    return [each for each in matcher.result.mismatches if not each.tolerated]


def own_symbol(name: str, axis: int) -> str:
    return f"{name}[{axis}]"


def _told_apart(model: Model, shapes: Mapping[str, Sequence[int | str]]) -> dict[str, TensorType]:
    """Gives each axis its own symbol where one ONNX name has several sizes, as ONNX allows."""
    inputs, given = tensor_inputs(model), defaultdict(set)
    for name in inputs.keys() & shapes.keys():
        for size, found in zip(inputs[name].shape, shapes[name], strict=False):
            given[size].add(found)
    if not (shared := {size for size in given if symbols_in(size) and len(given[size]) > 1}):
        return inputs
    return {
        name: TensorType(
            kind.dtype,
            tuple(
                Expression("Symbol", (own_symbol(name, axis),)) if size in shared else size
                for axis, size in enumerate(kind.shape)
            ),
        )
        for name, kind in inputs.items()
    }


def broken(guards: Iterable[Guard], symbols: Mapping[str, int]) -> str | None:
    """Says which of them these sizes break, if any."""
    texts = [each.text for each in guards if each.condition and evaluate(each.condition, symbols) == 0]
    return f"the model was traced assuming {list_some(texts)}" if texts else None


def size_range(model: Model, size: Size) -> Range:
    """The values that a size of an input may take."""
    if isinstance(size, int):
        return size, size
    low, high = _recorded_range(model, size)
    return low, None if high is None or high >= _UNBOUNDED else high


def _recorded_range(model: Model, size: Expression) -> Range:
    linear = as_linear(size)
    if linear is None:
        return model.ranges.get(str(size), (None, None))
    for key, bounds in model.ranges.items():
        if as_linear(parse_size(key)) == linear:
            return bounds
    symbol, factor, offset = linear
    low, high = model.ranges.get(symbol, (None, None))[:: 1 if factor > 0 else -1]
    return None if low is None else factor * low + offset, None if high is None else factor * high + offset


def show_range(bounds: Range) -> str:
    low, high = bounds
    return f"{low or 0} or more" if high is None else f"{low or 0} to {high}"


def example_symbols(model: Model) -> dict[str, int]:
    """The value that each symbol of the inputs had during tracing. An ONNX file records none."""
    values = {}
    for port in model.inputs:
        for axis, size in enumerate(port.type.shape if isinstance(port.type, TensorType) else (port.type,)):
            if isinstance(size, Expression) and (linear := as_linear(size)):
                symbol, factor, offset = linear
                if size.example is not None:
                    values[symbol] = (size.example - offset) // factor
                elif model.format == "onnx":
                    values.setdefault(symbol, _LIKELY_LENGTH if axis else _LIKELY_BATCH)
    return values


@dataclass(frozen=True)
class _Axis:
    input: str
    index: int
    given: int | str
    size: Size

    def __str__(self) -> str:
        return f"axis {self.index} of {self.input}"


class _Matcher:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.result = ShapeMatch()
        self._first_use: dict[str, _Axis] = {}  # by symbol

    def match(self, axis: _Axis) -> None:
        if isinstance(axis.size, int):
            if axis.given != axis.size:
                hint = f"write {axis.size}, or export the model with this axis in dynamic_shapes"
                self._refuse(axis, f"{axis} is fixed at {axis.size} in the model, not {axis.given}", hint)
        elif linear := as_linear(axis.size):
            symbol, factor, offset = linear
            if isinstance(axis.given, int) and not self._is_possible(axis, axis.given, factor, offset):
                return
            first = self._first_use.setdefault(symbol, axis)
            if first is not axis:
                self._compare(axis, first)
            elif isinstance(axis.given, int):
                self.result.symbols[symbol] = (axis.given - offset) // factor
        elif isinstance(axis.given, int):
            self._require(axis, evaluate(axis.size, self.result.symbols), "it follows from the other sizes")

    def is_settled(self, size: Size) -> bool:
        """Whether no later input can change how it is judged."""
        return symbols_in(size) <= self._first_use.keys()

    def _is_possible(self, axis: _Axis, given: int, factor: int, offset: int) -> bool:
        low, high = bounds = size_range(self.model, axis.size)
        if (low is not None and given < low) or (high is not None and given > high):
            # Left to choose a range, torch starts it at 2, yet lets 1 through.
            tolerated = given == 1 and bounds == (2, None)
            message = f"{axis} is {given}, but the model was exported for {show_range(bounds)}"
            hint = "use a size in that range, or export the model with a wider Dim"
            self.result.mismatches.append(Mismatch(axis.input, axis.index, message, hint, tolerated))
            if not tolerated:
                return False
        if (given - offset) % factor:
            form = f"a multiple of {abs(factor)}" + (f", plus {offset % factor}" if offset % factor else "")
            self._refuse(axis, f"{axis} is {given}, but the model needs {form}")
            return False
        return True

    def _compare(self, axis: _Axis, first: _Axis) -> None:
        """Checks two axes that depend on one symbol against each other."""
        is_same = as_linear(axis.size) == as_linear(first.size)
        relation = f"the model needs it {'equal to' if is_same else 'to follow from'} {first}"
        if isinstance(axis.given, int) and isinstance(first.given, int):
            needed = evaluate(axis.size, self.result.symbols)
            self._require(axis, needed, f"{relation}, which is {first.given}")
        elif is_same and axis.given != first.given:
            message = f"{axis} is {axis.given}, but {relation}, which is {first.given}"
            self._refuse(axis, message, f"write {first.given} for both")
        elif not is_same and (axis.given == first.given or type(axis.given) is not type(first.given)):
            names = dict.fromkeys(symbols_in(axis.size), "n")
            sizes = f"they are {show(axis.size, names)} and {show(first.size, names)}"
            message = f"{axis} is {axis.given}, but {relation}, which is {first.given} ({sizes})"
            self._refuse(axis, message, "give each a name of its own, or give both a size")

    def _require(self, axis: _Axis, needed: int | None, why: str) -> None:
        if needed is not None and axis.given != needed:
            self._refuse(axis, f"{axis} is {axis.given}, but must be {needed}: {why}")

    def _refuse(self, axis: _Axis, message: str, hint: str | None = None) -> None:
        self.result.mismatches.append(Mismatch(axis.input, axis.index, message, hint))
