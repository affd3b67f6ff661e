"""The values of one call: checking what comes in, and giving back the same kind."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted
from compilespec.model.graph import Port, TensorType
from compilespec.runtime.arrays import is_array, is_tensor, to_numpy, to_torch


def checked(ports: Sequence[Port], values: Sequence[Any]) -> list[Any]:
    """Each value is of the kind its input takes: an array, an integer, or the constant it was traced with."""
    found = [
        np.asarray(value) if isinstance(value, np.generic) and isinstance(port.type, TensorType) else value
        for port, value in zip(ports, values, strict=True)
    ]
    if faults := [fault for port, value in zip(ports, found, strict=True) for fault in _faults(port, value)]:
        raise SpecError(faults)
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


def signature(values: Sequence[Any]) -> tuple[Any, ...]:
    """All that decides which input set a call fits."""
    return tuple((value.dtype, value.shape) if is_array(value) else repr(value) for value in values)


def converter(values: Sequence[Any]) -> Callable[[Any], Any]:
    """To tensors on the caller's device if any input is a tensor, else to NumPy arrays."""
    for value in values:
        if is_tensor(value):
            device = value.device
            return lambda output: to_torch(output, device)
    return to_numpy


def require_writable(name: str, value: Any) -> None:
    is_broadcast = is_tensor(value) and any(
        step == 0 and size > 1 for step, size in zip(value.stride(), value.shape, strict=True)
    )
    if is_broadcast or (isinstance(value, np.ndarray) and not value.flags.writeable):
        raise SpecError(
            error("call-mismatch", f"the model writes to {name}, which is read-only", hint="pass a copy")
        )


def write_into(target: Any, value: Any) -> None:
    if is_tensor(target):
        target.detach().copy_(to_torch(value, target.device))
    else:
        np.copyto(target, to_numpy(value), casting="unsafe")
