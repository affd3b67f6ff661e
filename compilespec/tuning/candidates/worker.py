"""A candidate's own process. It imports little, as its start and its memory are measured."""

import dataclasses
import os
import pickle
import re
import select
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.accuracy.batches import Batch
from compilespec.accuracy.samples import CALL, Results
from compilespec.core.diagnostics import SpecError
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.stored import StoredBuild
from compilespec.runtime.dispatcher import Build
from compilespec.runtime.libraries import reason
from compilespec.runtime.runner import Runner
from compilespec.runtime.verifier import Verifier
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build
from compilespec.spec.plug_ins import PlugIn, registered

Inputs = Mapping[str, Any]  # by their traced names
_TURN, _UNDER_LOAD = 0.05, 0.5  # seconds, at the least


class Question(NamedTuple):
    """A call of the parent's metric function, which may be a lambda that cannot be sent."""

    arguments: tuple[Any, ...]


class Worker:
    """Answers the parent's requests. Each public method is one."""

    def __init__(self, ask_parent: Callable[..., Any]) -> None:
        self._ask_parent = ask_parent

    def register(self, backends: Mapping[str, bytes]) -> None:
        """Registers plug-ins.

        Each is unpickled when it is used, so one that cannot be imported fails only then.
        """
        for name, pickled in backends.items():
            registered[name] = PlugIn("the parent process", lambda data=pickled: pickle.loads(data).load())  # type: ignore[misc]

    def build(self, spec: CompileSpec, model: str, folder: str) -> None:
        from compilespec.compiler.build.writing import build
        from compilespec.compiler.calibration import calibration_files

        if calibration_files(spec):  # Its error on those is measured, and must not stop it.
            spec = dataclasses.replace(spec, tolerance=sys.float_info.max)
        build(spec, model, folder, None, strict=False, cache=True)

    def tune(
        self,
        spec: CompileSpec,
        model: str,
        batches: Sequence[Inputs],
        tolerance: float,
        deadline: float,
        asks: bool,
    ) -> Any:
        from compilespec.tuning.tune import tune

        tuned = tune(
            spec, model, batches, tolerance, self._ask_parent if asks else None, deadline, hold_out=False
        )
        return tuned.spec, tuned.reasons

    def launch(self, spec: CompileSpec, model: str, first: Inputs) -> None:
        """Launches a candidate, and calls it once. Only a build checks its samples, as a server's does."""
        build: Build[Any]
        if is_build(model):
            build = StoredBuild(spec, Folder(model), False, True, is_served=False)
        else:
            from compilespec.compiler.cached import CachedBuild

            build = compiled = CachedBuild(spec, model, False, True)
            compiled.is_measured = True
        verifier = Verifier(spec, build, False, checks_samples=is_build(model))
        self._dispatcher, self._runner = verifier.dispatcher, Runner(verifier)
        self._runner(**first)

    def results(self, inputs: Inputs) -> list[Results]:
        """Makes a first call on each device, whatever earlier ones have written."""
        job, values = self._dispatcher.bind(Batch(CALL, (), inputs))
        state = self._dispatcher.build.state()
        return [copy.call(values, state).in_numpy() for copy in self._dispatcher.copies(job)]

    def substitutions(self) -> dict[str, str]:
        """Describes each setting that is not in force, by its path."""
        report = self._runner.report
        rows = [row for row in report if row.status == "substituted"]
        rows += (
            row
            for row in report
            if row.path == "padding.skip" and row.requested and row.status == "no-effect"
        )
        return {
            row.path: f"{row.path} is {row.actual}" + (f": {row.note}" if row.note else "") for row in rows
        }

    def set_batches(self, batches: Sequence[Inputs]) -> None:
        self._batches = batches

    def turn(self) -> list[float]:
        """Times calls, in whole passes over the batches. One call first warms the caches."""
        self._runner(**self._batches[-1])
        return self._calls(_TURN)

    def throughput(self) -> float:
        """Calls in a second, with a thread for each replica on each device."""
        threads = max(job.spec.replicas * len(job.devices) for job in self._dispatcher.jobs)
        with ThreadPoolExecutor(threads) as pool:
            return sum(len(times) / sum(times) for times in pool.map(self._calls, [_UNDER_LOAD] * threads))

    def peak_memory(self) -> int | None:
        """Gives the peak resident memory, on Linux only. `getrusage` would count the parent's too."""
        status = Path("/proc/self/status")
        found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
        return int(found[1]) * 1024 if found else None

    def _calls(self, seconds: float) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            for batch in self._batches:
                start = time.perf_counter()
                self._runner(**batch)
                times.append(time.perf_counter() - start)
        return times


def serve_requests() -> None:
    """Answers requests until the parent closes its end. What a library prints is kept out of the replies."""

    def send(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    def ask_parent(*arguments: Any) -> Any:
        send(Question(arguments))
        return pickle.load(sys.stdin.buffer)

    replies, worker = os.fdopen(os.dup(1), "wb"), Worker(ask_parent)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    if hasattr(select, "poll"):
        threading.Thread(target=_end_when_unheard, args=(os.dup(replies.fileno()),), daemon=True).start()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        result, failure = None, None
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
            result = getattr(worker, method)(*arguments)
        except SpecError as refusal:
            fault = next(each for each in refusal.diagnostics if each.severity == "error")
            failure = fault.message, fault.path
        except Exception as exception:
            failure = reason(exception), ""
        send((result, failure))


def _end_when_unheard(replies: int) -> None:
    """A request may take minutes, or hang, and a parent that was killed cannot cut it short."""
    watch = select.poll()
    watch.register(replies, select.POLLERR)
    watch.poll()
    os._exit(1)
