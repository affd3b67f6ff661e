"""Runs a candidate in a process of its own, and turns a crash or a hang into an exception."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from compilespec.runtime.cache.scratch import remove_abandoned
from compilespec.spec.plug_ins import registered
from compilespec.tuning.candidates.worker import Question

_START = "from compilespec.tuning.candidates.worker import serve_requests; serve_requests()"


# What Dask's nanny gives each worker, and with a LocalCluster the caller's own process too.
_NANNY_SETS = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_TRIM = "MALLOC_TRIM_THRESHOLD_"
_NANNY_SETS[_TRIM] = "65536"


class FailedError(Exception):
    """A request failed, crashed or timed out. `path` is that of the setting at fault, if one is."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(f"{path}: {message}" if path else message)
        self.path = path


def thread_settings() -> dict[str, str]:
    """Gives the variables of this process that change a library's speed, without those that Dask set."""
    own = {name: os.environ[name] for name in _NANNY_SETS if name in os.environ}
    has_nanny = own.get(_TRIM) == _NANNY_SETS[_TRIM]
    return {name: value for name, value in own.items() if not (has_nanny and value == _NANNY_SETS[name])}


class Limits(NamedTuple):
    """The time and the threads that a candidate's process gets."""

    seconds: float  # for one request
    threads: Mapping[str, str]  # the caller's `thread_settings`, which replace those of an executor's worker
    deadline: float = float("inf")  # for all, by `time.time`, which other hosts have too


class Process:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._waiter = limits, ThreadPoolExecutor(1)
        self._is_idle = True
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))  # with any plug-in
        inherited = {name: value for name, value in os.environ.items() if name not in _NANNY_SETS}
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**inherited, **limits.threads, "PYTHONPATH": search_path},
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
        """Calls a method of its Worker. `answer` takes any `Question` that the process asks back."""
        if backends := self._backends:
            self._backends = {}
            self.ask("register", backends)
        seconds, left = self._limits.seconds, self._limits.deadline - time.time()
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
            raise FailedError(*failure)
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
