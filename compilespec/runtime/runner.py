"""What `launch` returns."""

from typing import Any

from compilespec.accuracy.batches import Batch
from compilespec.accuracy.samples import CALL
from compilespec.core.report import Report
from compilespec.core.settings import located
from compilespec.runtime import calls
from compilespec.runtime.verifier import Stats, Verifier


class Runner:
    """A launched model. Call it as you would the model, from any thread."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier, self._dispatcher = verifier, verifier.dispatcher

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """NumPy arrays in, NumPy arrays out; torch tensors in, torch tensors out."""
        with located(self._dispatcher.spec):
            job, values = self._dispatcher.bind(Batch(CALL, args, kwargs))
            outputs = self._verifier.call(job, values)
            return self._dispatcher.copies(job)[0].interface.result.build(
                map(calls.converter(values), outputs)
            )

    @property
    def report(self) -> Report:
        """Each setting, with what is in force now."""
        return self._verifier.report()

    @property
    def stats(self) -> Stats:
        """A snapshot of how many calls it has served, and how they compared with the reference."""
        return self._verifier.stats()
