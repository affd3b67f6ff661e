"""Reads the batches that a user gives, one at a time."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from compilespec.accuracy.arrays import is_array, is_tensor, read_arrays
from compilespec.accuracy.samples import CALL
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, warning
from compilespec.core.files import StrPath
from compilespec.core.limits import MAX_DIAGNOSTICS

T = TypeVar("T")
R = TypeVar("R")
NESTING = "<arguments>"  # an entry of a recorded batch


class Batch(NamedTuple):
    """The arguments of one call, as they were given."""

    name: str  # its file, or "batches[2]"
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    is_file: bool = False


def positional_name(index: int) -> str:
    """Names an argument that has only a position, as `numpy.savez` does."""
    return f"arr_{index}"


def position_of(name: str) -> int | None:
    """Gives the position that such a name stands for, or None for any other name."""
    return int(name[4:]) if re.fullmatch("arr_[0-9]{1,9}", name) else None


def files_in(path: StrPath) -> list[str]:
    """Gives a folder's `.npz` files in order of name, and any other path as it is."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path's version raises)
        return [os.fspath(path)]
    try:
        # macOS leaves a hidden twin of each file in archives and on shared disks.
        names = [name for name in os.listdir(path) if name.lower().endswith(".npz") and name[0] != "."]  # noqa: PTH208
    except OSError as fault:
        message = f"cannot read this folder: {fault.strerror or fault}"
        raise SpecError(error("unreadable-inputs", message, file=os.fspath(path))) from fault
    if not names:
        hint = 'save each batch in it with numpy.savez("folder/0.npz", input_name=array)'
        raise SpecError(
            error("unreadable-inputs", "this folder has no .npz file", hint=hint, file=os.fspath(path))
        )
    return [os.path.join(path, name) for name in sorted(names)]  # noqa: PTH118 (it keeps the user's spelling)


def listed_batches(given: Any) -> Iterator[tuple[int, Any]]:
    """Gives each batch unread, with its position. A folder stands for its files."""
    if isinstance(given, str | os.PathLike | Mapping) or is_array(given):
        given = [given]
    for index, each in enumerate(given if isinstance(given, Iterable) else ()):
        yield from (
            (index, one) for one in (files_in(each) if isinstance(each, str | os.PathLike) else [each])
        )


def read_batches(given: Any) -> Iterator[Batch]:
    """Reads each batch when it is asked for. The faults of all are raised together, at the end."""
    batch = None
    for batch in gathering_faults(_read_batch, listed_batches(given)):
        is_safe = batch.is_file or isinstance(given, Sequence)  # A generator may fill the same arrays again.
        yield batch if is_safe else batch._replace(args=_copied(batch.args), kwargs=_copied(batch.kwargs))
    if batch is None:
        raise SpecError(error("bad-batch", "at least one batch of sample inputs is needed"))


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if is_tensor(value) else value.copy() if is_array(value) else value


def all_padding(batch: str) -> Diagnostic:
    return warning("bad-batch", "this batch is all padding, so it is left out", file=batch)


def nothing_but_padding() -> SpecError:
    hint = "padding.mask names an input that is 0 for padding, and 1 for real tokens"
    return SpecError(error("bad-batch", "every batch is all padding", ("padding", "mask"), hint=hint))


def _read_batch(numbered: tuple[int, Any]) -> Batch:
    name, batch = f"batches[{numbered[0]}]", numbered[1]
    if isinstance(batch, str | os.PathLike):
        return Batch(
            os.fspath(batch), (), _nested(read_arrays(os.fspath(batch)), os.fspath(batch)), is_file=True
        )
    if isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch):
        return Batch(name, (), dict(batch))
    if isinstance(batch, tuple | list) or is_array(batch):
        return Batch(name, (batch,) if is_array(batch) else tuple(batch), {})
    message = f"a batch is a mapping by input name, a sequence, an .npz file or a folder, not {quoted(batch)}"
    raise SpecError(error("bad-batch", message, file=name))


def _nested(arrays: dict[str, Any], file: str) -> dict[str, Any]:
    """Rebuilds the containers and constants that `record` noted beside a call's arrays."""

    def built(part: Any) -> Any:
        [(kind, content)] = part.items()
        if kind == "dict":
            return {key: built(each) for key, each in content.items()}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(built, content))
        return arrays[content] if kind == "array" else content

    try:
        return built({"dict": json.loads(arrays[NESTING].item())}) if NESTING in arrays else arrays
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise SpecError(error("unreadable-inputs", f"its entry {NESTING} is malformed", file=file)) from None


def gathering_faults(step: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Maps lazily. After a fault it yields no more, and goes on only to raise the other faults with it."""
    faults: list[Diagnostic] = []
    try:
        for item in items:
            try:
                result = step(item)
            except SpecError as refusal:
                faults += refusal.diagnostics
            if not faults:
                yield result
            elif len(faults) >= MAX_DIAGNOSTICS:
                break
    except SpecError as refusal:  # of the step that makes the items
        raise SpecError([*faults, *refusal.diagnostics]) from refusal.__cause__
    if faults:
        raise SpecError(faults)


@contextlib.contextmanager
def naming(batch: str) -> Iterator[None]:
    """Makes each fault that is raised say which batch it came with."""
    try:
        yield
    except SpecError as refusal:
        raise SpecError(_named(each, batch) for each in refusal.diagnostics) from refusal.__cause__


def _named(fault: Diagnostic, batch: str) -> Diagnostic:
    if batch in (CALL, fault.file) or fault.message.startswith(lead := f"on {batch}, "):
        return fault
    is_placed = fault.path or fault.file
    return replace(fault, message=lead + fault.message) if is_placed else replace(fault, file=batch)
