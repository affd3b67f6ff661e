"""Saves a module's real calls as batches."""

import contextlib
import inspect
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compilespec.accuracy.arrays import is_array, numeric, write_arrays
from compilespec.accuracy.batches import NESTING
from compilespec.accuracy.samples import digest_of
from compilespec.compiler.in_place.calls import by_name
from compilespec.compiler.in_place.stand_ins import StandIn, follow_copies, pickled_as
from compilespec.core.diagnostics import SpecError, error, raise_or_warn, warning
from compilespec.core.files import StrPath


class _Recorder:
    def __init__(self, folder: Path, max_batches: int, max_bytes: int) -> None:
        self._folder, self._batches_left, self._bytes_left = folder, max_batches, max_bytes
        numbers = (int(each.stem) for each in folder.glob("*.npz") if re.fullmatch("[0-9]{1,9}", each.stem))
        self._number, self._seen, self._lock = max(numbers, default=-1) + 1, set[str](), threading.Lock()
        self.files: list[Path] = []
        self.skipped: dict[str, None] = {}

    def stop(self) -> None:
        self._batches_left = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add(self, forward: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        arrays: dict[str, Any] = {}
        optional = [
            each.name for each in inspect.signature(forward).parameters.values() if each.default is None
        ]
        try:
            given = {
                name: value for name, value in arguments.items() if value is not None or name not in optional
            }
            nesting = (
                {name: _nesting(name, value, arrays) for name, value in given.items()}
                if self._batches_left
                else {}
            )
        except TypeError as why:
            self.skipped[str(why)] = None
            return
        size = sum(each.nbytes for each in arrays.values())
        with self._lock:
            if not self._batches_left or size > self._bytes_left:
                self.skipped |= {} if self.files else {f"a call has {size:,} bytes, beyond max_bytes": None}
                return
            arrays = numeric(arrays)
            if any(each != {"array": name} for name, each in nesting.items()):
                arrays[NESTING] = np.array(json.dumps(nesting))
            if (digest := digest_of([repr(list(arrays)), *arrays.values()])) not in self._seen:
                write_arrays(str(path := self._folder / f"{self._number:05}.npz"), arrays)
                self._seen.add(digest)
                self.files.append(path)
                self._number += 1
                self._batches_left, self._bytes_left = self._batches_left - 1, self._bytes_left - size


class _Recording(StandIn):
    """Records the calls of `forward`. It is no hook, as some libraries call `forward` directly."""

    def __init__(self, module: torch.nn.Module, recorder: _Recorder) -> None:
        super().__init__(module, "forward", is_outermost=True)
        self._recorder = recorder
        follow_copies(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        self._recorder.add(forward, by_name(forward, args, kwargs))
        return forward(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the module gets its own `forward`, and is not recorded."""
        return (getattr, (self.module, self.name)) if self.own is None else pickled_as(self.own)


def _nesting(name: str, value: Any, arrays: dict[str, Any]) -> Any:
    """Describes an argument for `read_batches`, and adds its tensors under the names that an export gives."""
    if is_array(value):
        arrays[name] = value
        return {"array": name}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _nesting(f"{name}_{key}", each, arrays) for key, each in value.items()}}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_nesting(f"{name}_{n}", each, arrays) for n, each in enumerate(value)]}
    if value is None or type(value) in (bool, int, float, str):
        return {"constant": value}
    raise TypeError(f"{name} is a {type(value).__name__}, which no batch can hold")


@contextlib.contextmanager
def record(
    module: torch.nn.Module, folder: StrPath, max_batches: int, max_bytes: int
) -> Iterator[list[Path]]:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as fault:
        raise SpecError(
            error("cannot-write", f"cannot make this folder: {fault.strerror}", file=str(folder))
        ) from fault
    recording = _Recording(module, recorder := _Recorder(Path(folder), max_batches, max_bytes))
    try:
        yield recorder.files
    finally:
        recording.remove()
        recorder.stop()
    reasons = [f"a call was not saved: {why}" for why in recorder.skipped]
    reasons = reasons or ([] if recorder.files else ["the module was not called, so nothing was saved"])
    raise_or_warn(warning("bad-batch", each, file=str(folder)) for each in reasons)
