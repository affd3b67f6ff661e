"""Keeps a forked process from hanging on a lock or a thread that stayed behind in its parent.

A fork waits for the calls in progress, so no lock is held across it. It does not wait for a compile, which
may take minutes: that child refuses to run a model, and says why.
"""

import contextlib
import contextvars
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import stamp_of
from compilespec.runtime.libraries import tracing_lock

_Result = TypeVar("_Result")
_LONGEST_WAIT, _POLL = 10, 0.001  # in seconds
COMPILING = object()

_gate = threading.RLock()  # A thread that is about to fork holds it, so that no new call begins.
_busy: dict[object, tuple[int, object]] = {}  # each thread that is at work, and on what
_holders: weakref.WeakSet[Any] = weakref.WeakSet()
_unfinished = ""  # what another thread was doing when this process was forked
_without_openmp: int | None = None  # the thread that forked, if torch may have given it an OpenMP pool
_helper: Any = None


def fork_refusal(why: str) -> SpecError:
    hint = 'launch in each worker and not before the fork, or start the workers with "spawn"'
    return SpecError(error("forked", f"the model cannot run in this forked process: {why}", hint=hint))


def guarded(owner: object, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Does work, such as a call, that `wait_for(owner)` waits for. A fork does too, but for `COMPILING`."""
    if (thread := threading.get_ident()) == _without_openmp and not tracing_lock._is_owned():  # type: ignore[attr-defined]
        return _on_new_thread(owner, work, *arguments)
    key = object()
    try:  # An interrupt may come at any step, so the entry is made inside.
        _enter(key, thread, owner)
        return work(*arguments)
    finally:
        _busy.pop(key, None)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Marks long work, which a fork does not wait for."""
    key = object()
    try:
        _enter(key, threading.get_ident(), COMPILING)
        yield
    finally:
        _busy.pop(key, None)


def wait_for(owner: object) -> None:
    while any(each is owner for each in _of_other_threads()):
        time.sleep(_POLL)


def never_free_in_a_fork(holder: Any) -> None:
    """Keeps an object's attributes for good in a child. A runtime's destructors wait for its threads."""
    _holders.add(holder)


def reopener(file: Path, reopen: Callable[[], _Result]) -> Callable[[], _Result]:
    """Makes a backend's `after_fork`, which loads `file` again unless another has taken its name."""
    stamp = stamp_of(file)

    def after_fork() -> _Result:
        if stamp_of(file) == stamp:
            reopened = reopen()
            if stamp_of(file) == stamp:
                return reopened
        raise RuntimeError("it must load the model again, and the model's files have been replaced")

    return after_fork


def _enter(key: object, thread: int, owner: object) -> None:
    if _unfinished:
        raise fork_refusal(f"another thread was {_unfinished} at the time of the fork")
    # A fork may hold the gate while it waits for this very thread.
    is_inside = _busy and any(each == thread for each, _ in _busy.copy().values())
    with contextlib.nullcontext() if is_inside else _gate:
        _busy[key] = thread, owner


def _of_other_threads() -> list[object]:
    return [owner for thread, owner in _busy.copy().values() if thread != threading.get_ident()]


def _on_new_thread(owner: object, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Runs work on a new thread. GNU OpenMP would wait for the pool that this one had before the fork."""
    from concurrent.futures import ThreadPoolExecutor

    global _helper
    _helper = _helper or ThreadPoolExecutor(1)
    result: _Result = _helper.submit(
        contextvars.copy_context().run, guarded, owner, work, *arguments
    ).result()
    return result


def _before_fork() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT
    while _of_other_threads() and time.monotonic() < deadline:
        if any(owner is COMPILING for _, owner in _busy.copy().values()):
            break
        time.sleep(_POLL)


def _in_child() -> None:
    global _gate, _helper, _unfinished, _without_openmp
    others, thread = _of_other_threads(), threading.get_ident()
    is_tracing = not tracing_lock.acquire(blocking=False)
    if not is_tracing:
        tracing_lock.release()
    if is_tracing or any(each is COMPILING for each in others):
        _unfinished = "compiling a model"
    elif others:
        _unfinished = f"in a call that took over {_LONGEST_WAIT} s"
    for key in [key for key, (each, _) in _busy.items() if each != thread]:
        del _busy[key]
    _gate, _helper, _without_openmp = threading.RLock(), None, thread if "torch" in sys.modules else None
    if held := [vars(each).copy() for each in _holders]:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # which even the interpreter's exit leaves alone


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _gate.release(), after_in_child=_in_child
    )
