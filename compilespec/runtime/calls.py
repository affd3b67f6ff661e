"""One call: from its arguments to a value for each of the model's inputs, and to the input set it fits."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from compilespec.accuracy.arrays import dtype_name, is_array, is_numpy, is_tensor, to_numpy
from compilespec.accuracy.batches import NESTING, Batch, position_of
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, warning
from compilespec.core.keypath import format_path
from compilespec.core.suggest import did_you_mean
from compilespec.model.graph import Port, TensorType
from compilespec.model.shapes.input_sets import InputSet, Misfit, by_precedence
from compilespec.model.shapes.signature import size_range
from compilespec.model.shapes.symbols import as_linear
from compilespec.model.wording import list_some
from compilespec.runtime.tensors import are_equal, as_type, share_memory, to_torch
from compilespec.runtime.trees import Tree
from compilespec.spec.folding import InputFault, folded

_MISSING = object()


@dataclass(frozen=True)
class Interface:
    """How a model is called: its parameters, the structure of its result, and what it writes to."""

    parameters: dict[str, Tree]  # in call order, keyword arguments last
    result: Tree
    inputs: list[str]  # the placeholders of the flattened arguments
    state: list[str]  # the placeholders of the weights that a call changes
    writes: list[str]  # the placeholder that each extra result, ahead of the real ones, is written to
    positional: list[str]  # the parameters that are known to take positional arguments, in order
    merged: list[list[str]]  # pairs of inputs that were one tensor in tracing; the second is never read
    is_order_known: bool = False  # so that no further argument can be positional
    required: list[str] = field(
        default_factory=list
    )  # constants that were traced with another than their default

    @classmethod
    def flat(cls, inputs: list[str], outputs: Sequence[str] = ()) -> Interface:
        """Arrays in, by name or position, and a result that can be read in either way."""
        result = Tree("object", (Tree("leaf"),) * len(outputs), tuple(outputs))
        return cls(dict.fromkeys(inputs, Tree("leaf")), result, inputs, [], [], inputs, [], True)

    @property
    def is_portable(self) -> bool:
        return all(tree.is_portable for tree in (*self.parameters.values(), self.result))

    @cached_property
    def _starts(self) -> dict[str, int]:
        sizes = (tree.size for tree in self.parameters.values())
        return dict(zip(self.parameters, accumulate(sizes, initial=0), strict=False))

    def flatten(self, ports: Sequence[Port], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One value for each of the model's inputs, `ports`.

        A keyword is a parameter's name, or the traced name of one tensor inside a container. An argument that
        was frozen in tracing may be left out, unless the module is known to have another default.
        """
        order = self.positional if self.is_order_known else list(self.parameters)
        if len(args) > len(order):
            raise self._refusal(f"the call has {len(args)} inputs, but the model takes {len(order)}")
        values = [_MISSING] * len(ports)
        for name, value in (*zip(order, args, strict=False), *kwargs.items()):
            if value is None and name not in self.parameters and name in self.positional:
                continue  # It stands in for an optional argument that was not traced.
            start, leaves = self._place(ports, name, value)
            for index, leaf in enumerate(leaves, start):
                if values[index] is not _MISSING:
                    raise self._refusal(f"the call gives {ports[index].name} twice")
                values[index] = leaf
        missing = []
        for index, port in enumerate(ports):
            if values[index] is _MISSING and port.name in self.required:
                message = (
                    f"the call leaves out {port.name}, which was fixed at {quoted(port.value)} in tracing"
                )
                raise self._refusal(
                    f"{message}, and that is not its default", "pass it, or export without it"
                )
            if values[index] is _MISSING and port.type is None:
                values[index] = port.value
            elif values[index] is _MISSING and port.default is not None:
                values[index] = default_of(port)
            elif values[index] is _MISSING:
                missing.append(str(port.name))
        if missing:
            raise self._refusal(f"the call lacks {list_some(missing)}")
        return _checked(ports, values)

    def values_of(self, ports: Sequence[Port], batch: Batch) -> tuple[list[Any], list[Diagnostic]]:
        """Flattens a batch. Gives a warning too, if the order of its positional arguments is a guess."""
        args, kwargs, positional = batch.args, batch.kwargs, len(batch.args)
        if batch.is_file:
            positional = sum(position_of(key) is not None for key in kwargs)
            kwargs = by_input(kwargs, ports)
        values = self.flatten(ports, args, kwargs)
        if self.is_order_known or not len(self.positional) < positional <= len(self.parameters):
            return values, []
        message = (
            f"positional arguments are taken as {', '.join(self.parameters)}: the model was exported "
            "with keywords, so the order of its `forward` is not known"
        )
        return values, [warning("argument-order", message, hint="pass them by name")]

    def aliasing_faults(self, given: Mapping[str, Any]) -> Iterator[Diagnostic]:
        clashes = [
            (written, name)
            for written in self.writes
            for name in (given if written in given else ())
            if name != written and share_memory(given[written], given[name])
            if [written, name] not in self.merged
        ]
        if clashes:
            writes, shared = (list_some(side) for side in zip(*clashes, strict=True))
            message = (
                f"the model writes to {writes}, which shares memory with {shared}; in tracing it did not"
            )
            yield error("call-mismatch", message, hint="pass a copy")
        yield from folded(self._unread(given))

    def _unread(self, given: Mapping[str, Any]) -> Iterator[InputFault]:
        for read, unread in self.merged:
            if given[read] is not given[unread] and not are_equal(given[read], given[unread]):
                message = f"{unread} is never read: in tracing it was the same tensor as {read}"
                hint = "export the model with a tensor for each input"
                yield unread, warning("merged-inputs", message, hint=hint)

    def _place(self, ports: Sequence[Port], name: str, value: Any) -> tuple[int, list[Any]]:
        if name in self.parameters:
            try:
                return self._starts[name], self.parameters[name].flatten(value)
            except ValueError as expected:
                raise self._refusal(
                    f"{name} is not nested as it was in tracing: expected {expected}"
                ) from None
        names = [str(port.name) for port in ports]
        if name not in names:
            raise self._refusal(f"the model has no input {quoted(name)}", did_you_mean(name, names))
        return names.index(name), [value]

    def _refusal(self, message: str, hint: str | None = None) -> SpecError:
        hint = hint or f"the model takes {', '.join(self.parameters) or 'no inputs'}"
        return SpecError(error("call-mismatch", message, hint=hint))


def default_of(port: Port) -> Any:
    """Gives the array that an optional input has if a call leaves it out, and None for any other input."""
    import numpy as np

    if port.default is None or not isinstance(port.type, TensorType):
        return None
    return np.array(port.default, port.type.dtype).reshape(port.type.shape)


def _checked(ports: Sequence[Port], values: Sequence[Any]) -> list[Any]:
    """Requires each value to be what its input takes: an array, an integer, or its traced constant."""
    import numpy as np

    found = [
        np.asarray(value) if isinstance(value, np.generic) and isinstance(port.type, TensorType) else value
        for port, value in zip(ports, values, strict=True)
    ]
    pairs = zip(ports, found, strict=True)
    if faults := [(str(port.name), fault) for port, value in pairs for fault in _faults(port, value)]:
        raise SpecError(folded(faults))
    return [int(value) if isinstance(value, np.integer) else value for value in found]


def _faults(port: Port, value: Any) -> Iterator[Diagnostic]:
    if isinstance(port.type, TensorType):
        if not is_array(value):
            yield error(
                "call-mismatch", f"{port.name} takes a NumPy array or a torch tensor, not {quoted(value)}"
            )
    elif port.type is not None:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            yield error("call-mismatch", f"{port.name} takes an integer, not {quoted(value)}")
    elif is_array(value) or (value != port.value and repr(value) != repr(port.value)):  # NaN is not itself
        message = f"{port.name} was fixed at {quoted(port.value)} in tracing, and cannot be {quoted(value)}"
        yield error("call-mismatch", message, hint="export the model again with that value")


def by_input(arrays: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """Keys a file's arrays by the model's inputs, those that were saved by position too."""
    types = {str(port.name): port.type for port in ports}
    free = [name for name, kind in types.items() if kind is not None and name not in arrays]
    named: dict[str, Any] = {}
    for key, array in arrays.items():
        position = position_of(key)
        name = free[position] if position is not None and key not in types and position < len(free) else key
        kind = types.get(name)
        if not is_array(
            array
        ):  # It was recorded. A model that was exported without a constant has no use for it.
            named |= {name: array} if name in types or isinstance(array, dict | list | tuple) else {}
        elif key == NESTING:
            continue
        elif not isinstance(kind, TensorType):
            named[name] = array.item() if array.ndim == 0 else array
        elif kind.dtype == "bfloat16" and array.dtype == "float32":  # an .npz file cannot hold bfloat16
            named[name] = as_type(array, "bfloat16")
        else:
            named[name] = array
    return named


def choose(input_sets: Sequence[InputSet], values: Sequence[Any]) -> InputSet:
    ordered = by_precedence(input_sets)
    for input_set in ordered:
        if not any(_mismatches(input_set, values)):
            return input_set
    misfits = {each: list(_mismatches(each, values)) for each in ordered}
    nearest = min(misfits, key=lambda each: sum(len(message) for _, message in misfits[each]))
    faults = folded((name, error("call-mismatch", message)) for name, message in misfits[nearest])
    why = "; ".join(fault.message for fault in faults)
    if len(misfits) == 1:
        path = nearest.path if nearest.entries else ()
        raise SpecError(
            error("call-mismatch", f"the call does not fit: {why}", path, hint=f"expected {nearest}")
        )
    message = f"the call fits none of the {len(misfits)} input sets; for {format_path(nearest.path)}, {why}"
    raise SpecError(error("call-mismatch", message, ("profiles",), hint="add an input set for these shapes"))


def _mismatches(input_set: InputSet, values: Sequence[Any]) -> Iterator[Misfit]:
    shapes, symbols = {}, {}
    for port, value in zip(input_set.model.inputs, values, strict=True):
        name = str(port.name)
        if isinstance(port.type, TensorType):
            shapes[name] = tuple(value.shape)
            allowed = dict.fromkeys((port.type.dtype, input_set.type_of(port.type)))
            if dtype_name(value) not in allowed:
                yield name, f"{name} is {dtype_name(value)}, not {' or '.join(allowed)}"
        elif port.type is not None:
            low, high = size_range(input_set.model, port.type)
            if (low is not None and value < low) or (high is not None and value > high):
                yield name, f"{name} is {value}, outside the range that the model was exported for"
            if linear := as_linear(port.type):
                symbols[linear[0]] = (value - linear[2]) // linear[1]
    yield from input_set.mismatches(shapes, symbols)


def as_traced(ports: Sequence[Port], values: Sequence[Any]) -> list[Any]:
    """Casts the values to the types that the model was traced with."""
    pairs = zip(ports, values, strict=True)
    return [
        as_type(each, port.type.dtype) if isinstance(port.type, TensorType) else each for port, each in pairs
    ]


def lowered(input_set: InputSet, values: Sequence[Any]) -> Sequence[Any]:
    """The values in the types that the model takes once the precision is applied."""
    if input_set.float_type == "float32":
        return values
    return [
        as_type(value, input_set.type_of(port.type)) if isinstance(port.type, TensorType) else value
        for port, value in zip(input_set.model.inputs, values, strict=True)
    ]


def signature(values: Sequence[Any]) -> tuple[Any, ...]:
    """All that decides which input set a call fits."""
    return tuple((value.dtype, value.shape) if is_array(value) else repr(value) for value in values)


def form_of(names: Iterable[str], given: Sequence[Any]) -> object:
    """Gives all that decides how a call of arrays is bound, or None if it has any other argument."""
    try:
        return tuple(names), *[(type(each), each.dtype, each.shape) for each in given]
    except AttributeError:
        return None


def converter(values: Sequence[Any]) -> Callable[[Any], Any]:
    """Chooses the outputs' form: tensors on the caller's device if any input is a tensor, else arrays."""
    for value in values:
        if is_tensor(value):
            device = value.device
            return lambda output: to_torch(output, device)
    return to_numpy


def require_writable(name: str, value: Any) -> None:
    is_broadcast = is_tensor(value) and any(
        step == 0 and size > 1 for step, size in zip(value.stride(), value.shape, strict=True)
    )
    if is_broadcast or (is_numpy(value) and not value.flags.writeable):
        raise SpecError(
            error("call-mismatch", f"the model writes to {name}, which is read-only", hint="pass a copy")
        )


def write_into(target: Any, value: Any) -> None:
    if is_tensor(target):
        target.detach().copy_(to_torch(value, target.device))
    else:
        target[...] = to_numpy(value)
