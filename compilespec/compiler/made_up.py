"""Inputs for a model that was given none: its own samples, or seeded ones."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from compilespec.accuracy.arrays import is_array, to_numpy
from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs import Program
from compilespec.model.graph import TensorType
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.shapes.signature import example_symbols
from compilespec.runtime import calls

_MOST_VALUES = 2**30
# A model may need multiples of a size, or have been traced at its largest.
_RESIZINGS: tuple[Callable[[int], int], ...] = (lambda n: n + 1, lambda n: n * 2, lambda n: n - 1)


def sample_inputs(
    program: Program, input_set: InputSet, own: bool = True, symbols: Mapping[str, int] | None = None
) -> tuple[list[Any], bool]:
    """Gives the model's own samples where they fit, else made-up ones, and whether any is made up."""
    generator = np.random.default_rng(int(symbols is not None))
    values, is_made_up = [], False
    for port, sample in zip(program.model.inputs, program.samples(), strict=True):
        if port.type is None or port.default is not None:
            values.append(port.value if port.type is None else sample)
            continue
        if not isinstance(port.type, TensorType):
            values += input_set.example_sizes("", [port.type], symbols)
            continue
        shape = input_set.example_sizes(str(port.name), port.type.shape, symbols)
        if own and shape == getattr(sample, "shape", None):
            values.append(sample)
            continue
        try:
            values.append(_made_up(shape, port.type.dtype, sample, generator))
        except MemoryError:
            message = f"{port.name} is too large to make up, with {math.prod(shape):,} values"
            raise SpecError(error("over-limit", message, input_set.path, hint="give real inputs")) from None
        is_made_up = True
    return calls.as_traced(program.model.inputs, values), is_made_up


def other_inputs(program: Program, input_set: InputSet) -> Iterator[list[Any]]:
    """Gives several to try: of other sizes, with lone flags turned over, and then with nothing negative."""
    first, _ = sample_inputs(program, input_set)
    usual = _usual_sizes(program, input_set)
    resized = [
        {name: input_set.nearest(name, resize(size)) for name, size in usual.items()} for resize in _RESIZINGS
    ]
    for symbols in (*(each for each in resized if each != usual), usual):
        values, _ = sample_inputs(program, input_set, False, symbols)
        values = [
            ~to_numpy(old) if _is_flag(old) and _is_flag(new) else new
            for old, new in zip(first, values, strict=True)
        ]
        values = [np.asarray(each) if isinstance(each, np.generic) else each for each in values]
        with contextlib.suppress(SpecError):
            calls.choose([input_set], values)
            yield values
            yield [
                np.asarray(abs(each)) if is_array(each) and "float" in str(each.dtype) else each
                for each in values
            ]


def unlike_inputs(program: Program, input_set: InputSet) -> Iterator[list[Any]]:
    """Gives a few of different sizes. In one, no two dynamic axes have the same size, if they need not."""
    usual = _usual_sizes(program, input_set)
    apart = {
        name: input_set.nearest(name, usual[name] + n)
        for n, name in enumerate(sorted(usual, key=usual.__getitem__), 1)
    }
    doubled = {name: input_set.nearest(name, size * 2) for name, size in usual.items()}
    yield sample_inputs(program, input_set)[0]
    for symbols in (each for each in (apart, doubled) if each != usual):
        values, _ = sample_inputs(program, input_set, False, symbols)
        with contextlib.suppress(SpecError):
            calls.choose([input_set], values)
            yield values


def _usual_sizes(program: Program, input_set: InputSet) -> dict[str, int]:
    """Gives one for each dynamic axis."""
    sizes = example_symbols(program.model) | input_set.typical
    return {name: size for name, size in sizes.items() if name not in input_set.sizes}


def _is_flag(value: Any) -> bool:
    return is_array(value) and "bool" in str(value.dtype) and math.prod(value.shape) == 1


def _made_up(shape: tuple[int, ...], dtype: str, sample: Any, generator: np.random.Generator) -> Any:
    if math.prod(shape) > _MOST_VALUES:
        raise MemoryError
    if dtype == "string":
        return np.full(shape, "a", object)
    if "float" in dtype or "complex" in dtype:
        return generator.standard_normal(shape, np.float32)
    # Integers are often indices or masks, so only values that the model has seen are safe.
    seen = to_numpy(sample).ravel() if is_array(sample) and math.prod(sample.shape) else np.arange(2)
    return np.asarray(generator.choice(seen, shape))
