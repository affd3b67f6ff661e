"""What `launch` returns."""

import gc
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from compilespec.accuracy.arrays import to_numpy
from compilespec.accuracy.batches import Batch
from compilespec.accuracy.samples import CALL
from compilespec.core.diagnostics import SpecError, error, placed
from compilespec.core.report import Report
from compilespec.runtime import calls, forks
from compilespec.runtime.verifier import Stats, Verifier

# Launches the same build again, with these values for the weights that calls change. It can be pickled.
Relaunch = Callable[[Mapping[str, Any]], Verifier]


class Runner:
    """A launched model. Call it as you would the model, from any thread.

    Use it in a `with` block, or call `close`, to free it at once. The runner of a build can be pickled.
    """

    def __init__(self, verifier: Verifier | None, relaunch: Relaunch | None = None) -> None:
        self._verifier, self._relaunch = verifier, relaunch
        self._state: Mapping[str, Any] = {}  # as it was pickled
        self._closed: tuple[Report, Stats] | None = None
        self._opening = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model. NumPy arrays give NumPy arrays, and torch tensors give torch tensors."""
        return self._using(_call, Batch(CALL, args, kwargs))

    @property
    def report(self) -> Report:
        """Each setting, with what is in force now."""
        return self._closed[0] if self._closed else self._using(Verifier.report)

    @property
    def stats(self) -> Stats:
        """A snapshot of how many calls it has served, and how they compared with the reference."""
        return self._closed[1] if self._closed else self._using(Verifier.stats)

    def close(self) -> None:
        """Wait for the calls in progress, and free the threads, memory and files.

        `report` and `stats` can still be read. A call is the error `runner-closed`.
        """
        self._closed, verifier = self._closed or (Report(), Stats()), self._verifier
        if verifier is not None:
            self._verifier, self._closed = None, verifier.close()
            del verifier
            gc.collect()  # torch's graphs refer to themselves.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a runner that launches at its first use: a pool hangs if unpickling a task fails."""
        if self._relaunch is None:
            raise TypeError("only the runner of a build can be pickled: make one with compilespec.build")
        state = self._state if self._verifier is None and not self._closed else self._using(_state_of)
        return Runner, (None, self._relaunch), {"_state": state}

    def _using(self, work: Callable[..., Any], *arguments: Any) -> Any:
        while not self._closed:
            if (verifier := self._verifier) is None or verifier.is_closed:  # Copies may share one.
                forks.guarded(forks.COMPILING, self._open)
            elif (
                result := forks.guarded(verifier, _unless_closed, verifier, work, arguments)
            ) is not _CLOSED:
                return result
        raise SpecError(error("runner-closed", "this runner was closed", hint="launch again"))

    def _open(self) -> None:
        with self._opening:
            if self._relaunch and not self._closed and (self._verifier is None or self._verifier.is_closed):
                self._verifier = self._relaunch(self._state)
        if self._closed:  # by another thread, meanwhile
            self.close()


_CLOSED = object()


def _unless_closed(verifier: Verifier, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return _CLOSED if verifier.is_closed else work(verifier, *arguments)


def _call(verifier: Verifier, batch: Batch) -> Any:
    dispatcher = verifier.dispatcher
    try:
        job, values = dispatcher.bind(batch)
        outputs = verifier.call(job, values)
        return dispatcher.copies(job)[0].interface.result.build(map(calls.converter(values), outputs))
    except SpecError as refusal:
        raise placed(refusal, dispatcher.spec._source.locate) from refusal.__cause__


def _state_of(verifier: Verifier) -> dict[str, Any]:
    return {name: to_numpy(value) for name, value in verifier.dispatcher.state().items()}
