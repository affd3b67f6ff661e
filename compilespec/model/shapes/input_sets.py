"""The spec's input sets, bound to a model: the shapes that each takes, and those that no call reaches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from compilespec.core.keypath import KeyPath
from compilespec.model.graph import Guard, Model, TensorType
from compilespec.model.shapes.affine import always_holds
from compilespec.model.shapes.axis_names import AxisNames
from compilespec.model.shapes.binding import bind
from compilespec.model.shapes.signature import (
    broken,
    example_symbols,
    match_shapes,
    show_range,
    size_range,
    tensor_inputs,
)
from compilespec.model.shapes.symbols import Expression, Range, Size, as_linear, evaluate, symbols_in
from compilespec.model.wording import show_shape
from compilespec.spec.globs import is_glob
from compilespec.spec.scopes import input_set_places

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec
    from compilespec.spec.sections import Axis, Input

_SIZE_WITHOUT_EXAMPLE = 2
Misfit = tuple[str, str]  # an input's name, and a message


@dataclass(frozen=True, eq=False)
class InputSet:
    model: Model
    profile: int | None  # None if the spec has no profiles
    path: KeyPath
    entries: Mapping[str, Input]  # by traced name, with globs expanded; empty for the model's own signature
    float_type: str  # of the inputs and outputs that were traced in float32, once the precision is applied
    assumed: tuple[Guard, ...] = ()  # by the backend, beyond what the model assumes
    axes: Mapping[str, Axis] = field(default_factory=dict)  # of its profile

    @cached_property
    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        return {name: entry.shape for name, entry in self.entries.items()}

    @property
    def names(self) -> dict[str, str]:
        """The spec's name for each traced input that it names."""
        return {
            name: entry.name
            for name, entry in self.entries.items()
            if entry.name and not is_glob(entry.name, self.entries)
        }

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The model's symbols that this set fixes."""
        return match_shapes(self.model, self.shapes).symbols

    @property
    def dimension_names(self) -> dict[str, str]:
        """The spec's name for each symbol that it leaves dynamic."""
        return {str(traced): name for name, traced in self._named_axes() if traced.head == "Symbol"}

    @cached_property
    def ties(self) -> frozenset[frozenset[Any]]:
        """The sizes that are free of each other in the model, and that a shared name makes equal."""
        by_name: dict[str, set[Any]] = {}
        for name, traced in self._named_axes():
            by_name.setdefault(name, set()).add(as_linear(traced))
        return frozenset(frozenset(sizes) for sizes in by_name.values() if len(sizes) > 1)

    @cached_property
    def bounded(self) -> list[tuple[str, int, str, Expression]]:
        """For each axis that `axes` names: its input, its position, that name, and its traced size."""
        inputs = tensor_inputs(self.model) if self.axes else {}
        name_of = AxisNames(self.model).of if inputs and not self.entries else str
        return [
            (name, index, str(dimension), size)
            for name, traced in inputs.items()
            for index, (dimension, size) in enumerate(
                zip(self.shapes.get(name, map(name_of, traced.shape)), traced.shape, strict=False)
            )
            if dimension in self.axes and isinstance(size, Expression)
        ]

    def _symbols_at(self, key: str) -> Iterator[tuple[str, int]]:
        for _, _, dimension, traced in self.bounded:
            if (size := getattr(self.axes[dimension], key)) is not None and (linear := as_linear(traced)):
                symbol, factor, offset = linear
                yield from [(symbol, (size - offset) // factor)] if factor > 0 else []

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """The least and the largest value that `axes` leaves to each symbol that it bounds."""
        least, largest = dict(sorted(self._symbols_at("min"))), dict(sorted(self._symbols_at("max"))[::-1])
        return {symbol: (least.get(symbol), largest.get(symbol)) for symbol in sorted(least | largest)}

    @cached_property
    def typical(self) -> dict[str, int]:
        """The value of each symbol that `axes` names: its typical one, or the nearest to that of tracing."""
        traced = example_symbols(self.model)
        nearest = {name: self.nearest(name, traced.get(name, _SIZE_WITHOUT_EXAMPLE)) for name in self.ranges}
        return nearest | dict(self._symbols_at("typical"))

    def range_of(self, symbol: str) -> Range:
        """The values that both the model and `axes` allow."""
        if symbol in self.sizes:
            return self.sizes[symbol], self.sizes[symbol]
        own, given = (
            size_range(self.model, Expression("Symbol", (symbol,))),
            self.ranges.get(symbol, (None, None)),
        )
        return own[0] if given[0] is None else given[0], own[1] if given[1] is None else given[1]

    def nearest(self, symbol: str, size: int) -> int:
        low, high = self.range_of(symbol)
        return min(max(size, low or 1), max(size, low or 1) if high is None else high)

    def extremes(self, shape: Sequence[Size]) -> list[list[int | None]]:
        """Gives the shape at its least, typical and largest. A size that nothing bounds is None."""
        symbols = {symbol for size in shape for symbol in symbols_in(size)}
        usual = example_symbols(self.model) | self.typical | self.sizes
        least = {symbol: self.nearest(symbol, 1) for symbol in symbols & usual.keys()}
        largest = {symbol: high for symbol in symbols if (high := self.range_of(symbol)[1]) is not None}
        return [[evaluate(size, values) for size in shape] for values in (least, usual, largest)]

    @property
    def freedom(self) -> tuple[int, int, int]:
        """Orders sets by how many sizes a call may choose, and then by how many values those can have."""
        widths = [high - (low or 0) + 1 for low, high in self.ranges.values() if high is not None]
        free = -len(self.sizes) - sum(len(tied) - 1 for tied in self.ties)
        return free, -len(widths) - len(self.ranges), math.prod(widths)

    def type_of(self, traced: TensorType) -> str:
        return self.float_type if traced.dtype == "float32" else traced.dtype

    def example_sizes(
        self, name: str, traced: Sequence[Size], wanted: Mapping[str, int] | None = None
    ) -> tuple[int, ...]:
        """A shape for this input that fits the set, as near as can be to `wanted`, or else to tracing."""
        symbols = {**example_symbols(self.model), **self.typical, **(wanted or {}), **self.sizes}
        if name not in self.shapes:
            sizes = (evaluate(size, symbols) for size in traced)
            return tuple(_SIZE_WITHOUT_EXAMPLE if size is None else size for size in sizes)
        chosen: dict[str, int] = {}
        for dimension, size in self._named_axes():
            example = chosen.setdefault(dimension, evaluate(size, symbols) or _SIZE_WITHOUT_EXAMPLE)
            if linear := as_linear(size):
                symbol, factor, offset = linear
                symbols[symbol] = (example - offset) // factor
        return tuple(
            chosen.get(size, _SIZE_WITHOUT_EXAMPLE) if isinstance(size, str) else size
            for size in self.shapes[name]
        )

    def _named_axes(self) -> Iterator[tuple[str, Expression]]:
        traced = tensor_inputs(self.model)
        for name, shape in self.shapes.items():
            for size, traced_size in zip(shape, traced[name].shape, strict=False):  # Its rank may be open.
                if isinstance(size, str) and isinstance(traced_size, Expression):
                    yield size, traced_size

    def undecided(self, guards: Iterable[Guard]) -> list[Guard]:
        """Picks the guards that depend on a size which this set leaves to the call."""
        axes = (size for tensor in tensor_inputs(self.model).values() for size in tensor.shape)
        values = {symbol: {symbol: 1} for size in axes for symbol in symbols_in(size)}
        values |= {symbol: {f"named {name}": 1} for symbol, name in self.dimension_names.items()}
        values |= {symbol: {"": size} for symbol, size in self.sizes.items()}
        return [
            each
            for each in guards
            if each.condition is None
            or (evaluate(each.condition, self.sizes) is None and not always_holds(each.condition, values))
        ]

    @cached_property
    def _left_to_calls(self) -> list[Guard]:
        """The model's other guards were checked with the spec."""
        return self.undecided((*self.model.guards, *self.assumed))

    def mismatches(
        self, shapes: Mapping[str, tuple[int, ...]], numbers: Mapping[str, int]
    ) -> Iterator[Misfit]:
        """Why a call with these shapes, and these symbols' values, does not fit. Empty if it does."""
        if any(self._shape_mismatches(shapes)):
            return self._shape_mismatches(shapes)
        match = match_shapes(self.model, shapes)
        if found := [(each.input, each.message) for each in match.mismatches if not each.tolerated]:
            return iter(found)
        message = broken(self._left_to_calls, {**match.symbols, **numbers})
        return iter([("", message)] if message else [])

    def _shape_mismatches(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Misfit]:
        named: dict[str, int] = {}
        for name, wanted in self.shapes.items():
            given = shapes[name]
            pairs = list(zip(wanted, given, strict=False))
            if len(wanted) != len(given) or any(
                isinstance(size, int) and size != found for size, found in pairs
            ):
                yield name, f"{name} has shape {show_shape(given)}, not {show_shape(wanted)}"
                continue
            for size, found in pairs:
                if isinstance(size, str) and named.setdefault(size, found) != found:
                    yield name, f"{size} is {named[size]}, but {found} in {name}"
        for name, index, dimension, _ in self.bounded:
            axis = self.axes[dimension]
            for found in shapes[name][index : index + 1]:
                if found < (axis.min or 0) or (axis.max is not None and found > axis.max):
                    yield (
                        name,
                        f"{dimension} is {found}, and `axes` allows {show_range((axis.min, axis.max))}",
                    )

    def __str__(self) -> str:
        """A glob stands once for all its inputs. Axes have the spec's names, or else those of `inspect`."""
        parts, name_of = {}, str if self.entries else AxisNames(self.model).of
        for name, tensor in tensor_inputs(self.model).items():
            label = (self.entries[name].name if self.entries else None) or name
            key = label if is_glob(label, self.entries) else name
            parts[key] = (
                f"{label}: {tensor.dtype}{show_shape(self.shapes.get(name, map(name_of, tensor.shape)))}"
            )
        return ", ".join(parts.values())


def input_sets_of(spec: CompileSpec, model_for: Callable[[KeyPath], Model]) -> Iterator[InputSet]:
    """Binds each input set to its model. The spec must have passed `check_model`."""
    for index, path, entries in input_set_places(spec):
        model = model_for(path)
        compute, keeps = (
            spec.value_in_force(index, "precision", key) for key in ("compute", "keep_io_types")
        )
        by_input = bind(entries, tensor_inputs(model)).by_input if entries else {}
        yield InputSet(
            model,
            index,
            path,
            by_input,
            "float32" if keeps else compute,
            axes=spec.value_in_force(index, "axes"),
        )


def by_precedence(input_sets: Sequence[InputSet]) -> list[InputSet]:
    """Orders the sets as a call tries them: the narrowest first, and of equals the earliest."""
    return sorted(input_sets, key=lambda each: each.freedom)


def unreachable(input_sets: Sequence[InputSet], model: Model) -> Iterator[InputSet]:
    """Finds the sets whose every call goes to another."""
    inputs = tensor_inputs(model).values()
    has_floats = any(tensor.dtype == "float32" for tensor in inputs)
    symbols = {linear[0] for tensor in inputs for size in tensor.shape if (linear := as_linear(size))}
    ranges = ((name, *size_range(model, Expression("Symbol", (name,)))) for name in sorted(symbols))
    bounded = {name: range(low or 0, high + 1) for name, low, high in ranges if high is not None}
    taken: set[Any] = set()

    def is_taken(kind: Any, sizes: Mapping[str, int]) -> bool:
        if (kind, frozenset(sizes.items())) in taken:
            return True
        # Narrower sets may share its calls out among them, one for each value of a size.
        free = min(bounded.keys() - sizes.keys(), key=lambda name: len(bounded[name]), default=None)
        return free is not None and all(is_taken(kind, {**sizes, free: size}) for size in bounded[free])

    for each in by_precedence(input_sets):
        kinds = {
            (dtype, each.ties, id(each.model), frozenset(each.ranges.items()))
            for dtype in ("float32", each.float_type if has_floats else "float32")
        }
        if all(is_taken(kind, each.sizes) for kind in kinds):
            yield each
        taken.update((kind, frozenset(each.sizes.items())) for kind in kinds)
