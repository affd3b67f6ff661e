"""The user's sample inputs: read, fitted to the model and to a profile, and run in float32."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, raise_or_warn, warning
from compilespec.core.keypath import format_path
from compilespec.model.graph import TensorType
from compilespec.runtime import calls
from compilespec.runtime.arrays import as_type, is_array, to_torch
from compilespec.runtime.arrays_file import read_arrays
from compilespec.runtime.input_sets import InputSet, input_sets_of
from compilespec.runtime.interface import Interface
from compilespec.runtime.noise import reason
from compilespec.runtime.programs import run_flat
from compilespec.runtime.source import Source
from compilespec.runtime.tracing import trace, trace_for
from compilespec.runtime.trial import by_input
from compilespec.spec.compile_spec import CompileSpec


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
    expected: list[Any]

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
        raise SpecError(faults or error("bad-batch", "tune needs at least one batch of sample inputs"))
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


def export_for(module: torch.nn.Module, spec: CompileSpec, given: Sequence[Call]) -> ExportedProgram:
    """As `launch` would. With no input sets, the axes in which the batches differ are dynamic."""
    if any(profile.input_sets for profile in spec.profiles):
        return trace_for(module, spec)
    # torch fixes an axis that it sees at size 1.
    example = max(given, key=lambda call: sum(size > 1 for shape in _shapes(call).values() for size in shape))
    others = [_shapes(call) for call in given]
    dynamic_axes = [
        [
            axis
            for axis, size in enumerate(shape)
            if any(len(other.get(key, ())) == len(shape) and other[key][axis] != size for other in others)
        ]
        for key, shape in _shapes(example).items()
    ]
    try:
        args, kwargs = pytree.tree_map(to_torch, (example.args, example.kwargs))
    except TypeError as fault:
        raise SpecError(error("bad-batch", reason(fault), file=example.name)) from fault
    if all(key == f"arr_{index}" for index, key in enumerate(kwargs)):  # numpy.savez, by position
        args, kwargs = (*args, *kwargs.values()), {}
    is_flat = all(map(is_array, (*args, *kwargs.values())))
    return trace(module, args, kwargs, dynamic_axes if is_flat and any(dynamic_axes) else ())


def _shapes(call: Call) -> dict[int | str, tuple[int, ...]]:
    values: dict[int | str, Any] = {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]
    return {key: tuple(value.shape) if is_array(value) else () for key, value in values.items()}


def bind_batches(given: Sequence[Call], spec: CompileSpec, source: Source) -> list[Batch]:
    """Each distinct batch, in the input set that `launch` would send it to."""
    interface = Interface.of(source.program)
    input_sets = sorted(input_sets_of(spec, source.model), key=lambda each: each.freedom)
    batches: list[Batch] = []
    found: list[Diagnostic] = []
    for call in given:
        try:
            batch = _bind(call, interface, input_sets, spec, source)
        except SpecError as refusal:
            found += [dataclasses.replace(each, file=call.name) for each in refusal.diagnostics]
            continue
        if twin := next((each for each in batches if _are_equal(each.inputs, batch.inputs)), None):
            message = f"this is the same batch as {twin.name}, and counts once"
            found.append(warning("bad-batch", message, file=call.name))
        else:
            found += _non_finite_outputs(batch)
            batches.append(batch)
    raise_or_warn(found)
    return batches


def _bind(
    call: Call, interface: Interface, input_sets: Sequence[InputSet], spec: CompileSpec, source: Source
) -> Batch:
    ports = source.model.inputs
    kwargs = by_input(call.kwargs, source.model) if call.is_file else call.kwargs
    values = calls.checked(ports, interface.flatten(ports, call.args, kwargs))
    misfits = {each: each.mismatches(values, spec.for_profile(each.profile).precision) for each in input_sets}
    nearest = min(input_sets, key=lambda each: len("".join(misfits[each])))
    if misfits[nearest]:
        target = format_path(nearest.path) if nearest.entries else "the model"
        message = f"this batch does not fit {target}: {'; '.join(misfits[nearest])}"
        raise SpecError(error("call-mismatch", message, hint=f"expected {nearest}"))
    inputs = [
        as_type(to_torch(value), port.type.dtype) if isinstance(port.type, TensorType) else value
        for port, value in zip(ports, values, strict=True)
    ]
    try:
        return Batch(call.name, nearest, inputs, run_flat(source.program, inputs))
    except Exception as exception:
        message = f"the model fails on this batch, even in float32: {reason(exception)}"
        raise SpecError(error("call-failed", message)) from exception


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.equal(one, other) if is_array(one) else one == other for one, other in pairs)


def _non_finite_outputs(batch: Batch) -> Iterator[Diagnostic]:
    """Some infinities are healthy, as in masked logits. NaN is not, though it leaves the rest to compare."""
    hint = "check the inputs; no choice of precision repairs a model that fails in float32"
    tensors = {
        index: value for index, value in enumerate(batch.expected) if is_array(value) and value.numel()
    }
    if not any(value.isfinite().any() for value in tensors.values()):
        message = "even in float32 the model gives no finite value for this batch"
        yield error("bad-reference", message, hint=hint, file=batch.name)
        return
    for index, value in tensors.items():
        if count := int(value.isnan().sum()):
            message = f"even in float32, output {index} is NaN in {count:,} of its {value.numel():,} values"
            if count == value.numel():
                yield error("bad-reference", message, hint=hint, file=batch.name)
            else:
                yield warning("bad-reference", message, hint=hint, file=batch.name)
