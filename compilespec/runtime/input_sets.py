"""The spec's input sets, bound to a model, and whether a call fits one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from compilespec.core.keypath import KeyPath
from compilespec.model.graph import Model, TensorType
from compilespec.model.signature import bind, example_symbols, match_shapes, size_range, tensor_inputs
from compilespec.model.symbols import Expression, as_linear, evaluate
from compilespec.runtime.arrays import as_type, dtype_name

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec
    from compilespec.spec.sections import Input, Precision

_SIZE_WITHOUT_EXAMPLE = 2


@dataclass(frozen=True, eq=False)
class InputSet:
    model: Model
    profile: int | None  # None if the spec has no profiles
    path: KeyPath
    entries: Mapping[str, Input]  # by traced name; empty for the model's own signature

    @cached_property
    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        return {name: entry.shape for name, entry in self.entries.items()}

    @property
    def names(self) -> dict[str, str]:
        """The spec's name for each traced input that it names."""
        return {name: entry.name for name, entry in self.entries.items() if entry.name}

    @property
    def sizes(self) -> dict[str, int]:
        """The model's symbols that this set fixes."""
        return match_shapes(self.model, self.shapes).symbols

    @property
    def dimension_names(self) -> dict[str, str]:
        """The spec's name for each symbol that it leaves dynamic."""
        return {str(traced): name for name, traced in self._named_axes() if traced.head == "Symbol"}

    @property
    def freedom(self) -> int:
        """How many sizes a call may choose. Of two sets that fit a call, the narrower one takes it."""
        if not self.entries:
            return len(example_symbols(self.model))
        return len({name for name, _ in self._named_axes()})

    @property
    def example_shapes(self) -> dict[str, tuple[int, ...]]:
        """Shapes that fit this set, as near as can be to those of tracing."""
        symbols = example_symbols(self.model) | self.sizes
        chosen: dict[str, int] = {}
        for name, traced in self._named_axes():
            size = chosen.setdefault(name, evaluate(traced, symbols) or _SIZE_WITHOUT_EXAMPLE)
            if linear := as_linear(traced):
                symbol, factor, offset = linear
                symbols[symbol] = (size - offset) // factor
        return {
            name: tuple(chosen[size] if isinstance(size, str) else size for size in shape)
            for name, shape in self.shapes.items()
        }

    def _named_axes(self) -> Iterator[tuple[str, Expression]]:
        traced = tensor_inputs(self.model)
        for name, shape in self.shapes.items():
            for size, traced_size in zip(shape, traced[name].shape, strict=True):
                if isinstance(size, str) and isinstance(traced_size, Expression):
                    yield size, traced_size

    def mismatches(self, values: Sequence[Any], precision: Precision) -> list[str]:
        """Why the call, one value for each of the model's inputs, does not fit. Empty if it does."""
        found, shapes = [], {}
        for port, value in zip(self.model.inputs, values, strict=True):
            if isinstance(port.type, TensorType):
                shapes[str(port.name)] = tuple(value.shape)
                allowed = dict.fromkeys((port.type.dtype, io_type(port.type.dtype, precision)))
                if dtype_name(value) not in allowed:
                    found.append(f"{port.name} is {dtype_name(value)}, not {' or '.join(allowed)}")
            elif port.type is not None:
                low, high = size_range(self.model, port.type)
                if (low is not None and value < low) or (high is not None and value > high):
                    found.append(f"{port.name} is {value}, outside the range that the model was exported for")
        beyond_model = [
            each.message for each in match_shapes(self.model, shapes).mismatches if not each.tolerated
        ]
        return found + (list(self._shape_mismatches(shapes)) or beyond_model)

    def converted(self, values: Sequence[Any], precision: Precision) -> Sequence[Any]:
        """The call's values in the types that the model takes once the precision is applied."""
        if precision.keep_io_types:
            return values
        return [
            as_type(value, io_type(port.type.dtype, precision))
            if isinstance(port.type, TensorType)
            else value
            for port, value in zip(self.model.inputs, values, strict=True)
        ]

    def _shape_mismatches(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
        named: dict[str, int] = {}
        for name, wanted in self.shapes.items():
            given = shapes[name]
            pairs = list(zip(wanted, given, strict=False))
            if len(wanted) != len(given) or any(
                isinstance(size, int) and size != found for size, found in pairs
            ):
                yield f"{name} has shape {_show(given)}, not {_show(wanted)}"
                continue
            for size, found in pairs:
                if isinstance(size, str) and named.setdefault(size, found) != found:
                    yield f"{size} is {named[size]}, but {found} in {name}"

    def __str__(self) -> str:
        traced = tensor_inputs(self.model)
        return ", ".join(
            f"{self.names.get(name, name)}: {tensor.dtype}{_show(self.shapes.get(name, tensor.shape))}"
            for name, tensor in traced.items()
        )


def _show(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def io_type(traced: str, precision: Precision) -> str:
    """The type of an input or output once the precision is applied."""
    return precision.compute if traced == "float32" and not precision.keep_io_types else traced


def input_sets_of(spec: CompileSpec, model: Model) -> list[InputSet]:
    """The spec must have passed `check_model`. A profile without input sets has the model's own signature."""
    if not spec.profiles:
        return [InputSet(model, None, ("profiles",), {})]
    found = []
    for index, profile in enumerate(spec.profiles):
        if not profile.input_sets:
            found.append(InputSet(model, index, ("profiles", index), {}))
        for number, entries in enumerate(profile.input_sets):
            names = map(str, bind([entry.name for entry in entries], model))
            path = ("profiles", index, "input_sets", number)
            found.append(InputSet(model, index, path, dict(zip(names, entries, strict=True))))
    return found
