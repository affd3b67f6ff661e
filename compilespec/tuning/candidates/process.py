"""Starts a candidate's process, and makes its crash or its hang one exception."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from compilespec.runtime.cache.scratch import remove_abandoned
from compilespec.spec.plug_ins import registered
from compilespec.tuning.candidates.worker import Question

_START = "from compilespec.tuning.candidates.worker import serve_requests; serve_requests()"


class FailedError(Exception):
    """Its text says why."""


class Timeouts(NamedTuple):
    seconds: float  # for one request
    deadline: float = float("inf")  # for all, by `time.time`, which other hosts have too


class Process:
    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts, self._waiter = timeouts, ThreadPoolExecutor(1)
        self._is_idle = True
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))  # with any plug-in
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": search_path},
        )
        self._backends = {}
        for name, plug_in in registered.items():
            with contextlib.suppress(Exception):  # A lambda cannot be sent, and its candidates fail.
                self._backends[name] = pickle.dumps(plug_in)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._child.stdin
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if self._is_idle:  # A library may have files to write as it ends.
                self._child.stdin.close()
                self._child.wait(5)
        self._child.kill()
        self._child.wait()
        remove_abandoned()
        self._waiter.submit(self._close)  # after any exchange that is still reading
        self._waiter.shutdown(wait=False)

    def ask(self, method: str, *arguments: Any, answer: Callable[..., Any] | None = None) -> Any:
        """`answer` takes any `Question` that the process asks back."""
        if backends := self._backends:
            self._backends = {}
            self.ask("register", backends)
        seconds, left = self._timeouts.seconds, self._timeouts.deadline - time.time()
        self._is_idle = False
        try:
            result, failure = self._waiter.submit(self._exchange, (method, arguments), answer).result(
                min(seconds, left)
            )
        except TimeoutError:
            self._child.kill()
            raise FailedError(
                "the budget ended" if left < seconds else f"no answer in {seconds:g} s"
            ) from None
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._child.wait()
            raise FailedError(
                f"it crashed, with {f'signal {-status}' if status < 0 else f'status {status}'}"
            ) from None
        self._is_idle = True
        if failure is not None:
            raise FailedError(failure)
        return result

    def _exchange(self, message: Any, answer: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        while True:
            pickle.dump(message, self._child.stdin)
            self._child.stdin.flush()
            if not isinstance(reply := pickle.load(self._child.stdout), Question):
                return reply
            message = answer(*reply.arguments)

    def _close(self) -> None:
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
