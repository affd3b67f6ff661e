"""The inputs that a result is judged on, and the reference's results for them."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, raise_or_warn, warning
from compilespec.model.graph import TensorType
from compilespec.model.shapes.input_sets import InputSet
from compilespec.runtime import calls
from compilespec.runtime.arrays import Results, are_equal, is_array, read_arrays, to_numpy
from compilespec.runtime.formats import Program
from compilespec.runtime.metrics import widened
from compilespec.runtime.noise import reason


def sample_inputs(program: Program, input_set: InputSet, own: bool = True) -> tuple[list[Any], bool]:
    """The model's own samples where they fit the input set, else seeded ones, and whether any is seeded."""
    generator = np.random.default_rng(0)
    values, is_seeded = [], False
    for port, sample in zip(program.model.inputs, program.samples(), strict=True):
        if port.type is None:
            values.append(port.value)
        elif not isinstance(port.type, TensorType):
            values += input_set.example_sizes("", [port.type])
        else:
            shape = input_set.example_sizes(str(port.name), port.type.shape)
            fits = own and shape == getattr(sample, "shape", None)
            values.append(sample if fits else _seeded(shape, port.type.dtype, sample, generator))
            is_seeded |= not fits
    return program.as_traced(values), is_seeded


def _seeded(shape: tuple[int, ...], dtype: str, sample: Any, generator: np.random.Generator) -> Any:
    if "float" in dtype or "complex" in dtype:
        return generator.standard_normal(shape, np.float32)
    # Integers are often indices or masks, so only values that the model has seen are safe.
    seen = to_numpy(sample).ravel() if is_array(sample) and math.prod(sample.shape) else np.arange(2)
    return np.asarray(generator.choice(seen, shape))


@dataclass(frozen=True, eq=False)
class Call:
    """A batch as it was given."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    is_file: bool = False


@dataclass(frozen=True, eq=False)
class Batch:
    name: str  # its file, or "batches[2]"
    input_set: InputSet
    inputs: list[Any]  # flat, in the types that the model was traced with
    expected: Results

    @property
    def profile(self) -> int | None:
        return self.input_set.profile


def read_calls(batches: Any) -> list[Call]:
    if isinstance(batches, str | os.PathLike | Mapping) or is_array(batches):
        batches = [batches]
    found, faults = [], []
    for index, batch in enumerate(batches if isinstance(batches, Iterable) else ()):
        try:
            found.append(_read_call(batch, f"batches[{index}]"))
        except SpecError as refusal:
            faults += refusal.diagnostics
    if faults or not found:
        raise SpecError(faults or error("bad-batch", "at least one batch of sample inputs is needed"))
    return found


def _read_call(batch: Any, name: str) -> Call:
    if isinstance(batch, str | os.PathLike):
        return Call(os.fspath(batch), (), read_arrays(os.fspath(batch)), is_file=True)
    if isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch):
        return Call(name, (), dict(batch))
    if isinstance(batch, tuple | list) or is_array(batch):
        return Call(name, (batch,) if is_array(batch) else tuple(batch), {})
    message = f"a batch is a mapping by input name, a sequence or an .npz file, not {quoted(batch)}"
    raise SpecError(error("bad-batch", message, file=name))


def bind_batches(given: Sequence[Call], programs: Mapping[InputSet, Program]) -> list[Batch]:
    """Each distinct batch, in the input set that `launch` would send it to, with the reference's outputs."""
    batches: list[Batch] = []
    found: list[Diagnostic] = []
    for call in given:
        try:
            batch = _bind(call, programs)
        except SpecError as refusal:
            found += [dataclasses.replace(each, file=call.name, path="") for each in refusal.diagnostics]
            continue
        if twin := next((each for each in batches if _are_equal(each.inputs, batch.inputs)), None):
            message = f"this is the same batch as {twin.name}, and counts once"
            found.append(warning("bad-batch", message, file=call.name))
        else:
            found += _non_finite_outputs(batch)
            batches.append(batch)
    raise_or_warn(found)
    return batches


def random_model() -> SpecError:
    message = "the model is random, so no result can be called wrong"
    return SpecError(error("bad-reference", message, hint="pass any random numbers as inputs"))


def _bind(call: Call, programs: Mapping[InputSet, Program]) -> Batch:
    program = next(iter(programs.values()))
    ports = program.model.inputs
    kwargs = calls.by_input(call.kwargs, ports) if call.is_file else call.kwargs
    values = program.interface.flatten(ports, call.args, kwargs)
    raise_or_warn(program.interface.guessed_order(len(call.args) or calls.by_position(call.kwargs)))
    input_set = calls.choose(list(programs), values)
    inputs = programs[input_set].as_traced(values)
    try:
        return Batch(call.name, input_set, inputs, programs[input_set].reference(inputs))
    except SpecError:
        raise
    except Exception as exception:
        message = f"the model fails on this batch, even in float32: {reason(exception)}"
        raise SpecError(error("call-failed", message)) from exception


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(map(are_equal, first, second))


def _non_finite_outputs(batch: Batch) -> Iterator[Diagnostic]:
    """Some infinities are healthy, as in masked logits. NaN is not, though it leaves the rest to compare."""
    hint = "check the inputs; no choice of precision repairs a model that fails in float32"
    try:
        arrays = {
            index: widened(value) for index, value in enumerate(batch.expected.outputs) if is_array(value)
        }
    except TypeError as fault:  # a tensor subclass, or a sparse tensor
        yield error(
            "bad-reference", f"the model's outputs cannot be compared: {fault}", hint="return plain tensors"
        )
        return
    if not any(np.isfinite(array).any() for array in arrays.values()):
        message = "even in float32 the model gives no finite value for this batch"
        yield error("bad-reference", message, hint=hint, file=batch.name)
        return
    for index, array in arrays.items():
        if count := int(np.isnan(array).sum()):
            message = f"even in float32, output {index} is NaN in {count:,} of its {array.size:,} values"
            report = error if count == array.size else warning
            yield report("bad-reference", message, hint=hint, file=batch.name)
