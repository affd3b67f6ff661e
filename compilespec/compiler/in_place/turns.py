"""Lets one thread at a time run a module's Python under Dynamo, with no deadlock on a worker thread."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from compilespec.compiler.in_place.calls import Call
from compilespec.runtime.libraries import tracing_lock, without_tracing_lock

AWAITED = "another thread waits inside a compiled module, perhaps for this call"
_POLL_SECONDS = 0.02
# For how many polls a thread must stand still to count as waiting: in `threading`, and in other code.
_POLLS_IN_THREADING, _POLLS_ELSEWHERE = 3, 500


class _Turns:
    """A turn is the tracing lock, which a call gives up while one of its graphs runs."""

    def __init__(self) -> None:
        self._holder: int | None = None  # the thread that has it for its module's own Python
        self._calls: dict[int, Call] = {}  # the outermost of each thread

    def may_be_awaited(self, call: Call) -> bool:
        """Whether it may work for another thread's call. Only one that breaks its graph can hand work out."""
        this = threading.get_ident()
        return any(
            thread != this and other.function != call.function and other.scope.counts.may_break
            for thread, other in self._calls.copy().items()
        )

    @contextlib.contextmanager
    def taken(self, call: Call) -> Iterator[bool]:
        """Gives False, with no turn, if the thread that has it is waiting."""
        if not self._acquire():
            yield False
            return
        this, before = threading.get_ident(), self._holder
        try:
            # The thread that waits for it would take the turn during a graph, and never give it back.
            call.keeps_turn = self.may_be_awaited(call) or self._calls.get(this, call).keeps_turn
            self._calls.setdefault(this, call)
            self._holder = this
            yield True
        finally:
            if self._calls.get(this) is call:
                del self._calls[this]
            self._holder = before
            tracing_lock.release()

    @contextlib.contextmanager
    def given_up(self, call: Call) -> Iterator[None]:
        this = threading.get_ident()
        if is_held := self._holder == this:
            self._holder = None
        try:
            with contextlib.nullcontext() if call.keeps_turn else without_tracing_lock():
                yield
        finally:
            if is_held:
                self._holder = this

    def _acquire(self) -> bool:
        last, polls = None, 0
        while not tracing_lock.acquire(timeout=_POLL_SECONDS):
            frame = sys._current_frames().get(self._holder or 0)  # noqa: SLF001
            place = frame and (frame, frame.f_lasti)
            last, polls = place, polls + 1 if place and place == last else 0
            is_in_threading = frame is not None and frame.f_globals is vars(threading)
            if polls >= (_POLLS_IN_THREADING if is_in_threading else _POLLS_ELSEWHERE):
                return False
        return True


turns = _Turns()
