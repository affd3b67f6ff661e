"""One spec, applied to all the graphs of one module or method."""

import contextlib
import copy
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from compilespec.accuracy.batches import naming
from compilespec.compiler.calibration import calibration_files
from compilespec.compiler.check import Checked
from compilespec.compiler.in_place.calls import Call
from compilespec.compiler.in_place.counts import CallCounts
from compilespec.compiler.in_place.module_paths import ModulePaths
from compilespec.compiler.in_place.profiles import Profiles
from compilespec.compiler.in_place.reporting import joined_report
from compilespec.compiler.in_place.sites import Captured, Launch, Site
from compilespec.compiler.in_place.turns import turns
from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.report import Report, untold
from compilespec.core.settings import locate, located
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.runtime.libraries import failing_as, tracing_lock
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.scopes import launched_scopes


class Scope:
    """A copy of it starts afresh, with its own graphs."""

    def __init__(self, spec: CompileSpec, strict: bool, root: torch.nn.Module | None) -> None:
        self.spec, self._strict = spec, strict
        self._start(root)
        self._told = [*self._checked.diagnostics, *ModulePaths(root).faults(spec)]
        raise_or_warn(locate(spec, self._told), strict)

    def _start(self, root: torch.nn.Module | None) -> None:
        spec = self.spec
        self._root: Callable[[], torch.nn.Module | None] = (
            (lambda: None) if root is None else weakref.ref(root)
        )
        self._sites: dict[tuple[Captured, int, int | None], Site] = {}
        self._profiles, self.counts, self._is_announced = Profiles(spec), CallCounts(spec, self._strict), True
        files = (file for each in launched_scopes(spec) for file in calibration_files(spec.for_profile(each)))
        self.calibration: list[Path] = []
        self.calibrated: set[object] = set()  # the forms of call for which the batches have been run
        with contextlib.suppress(SpecError):  # The checks say why they cannot be read.
            self.calibration = list(dict.fromkeys(files))

    def __getstate__(self) -> Any:
        return self.spec, self._strict, self._told, self._root()

    def __setstate__(self, state: Any) -> None:
        self.spec, self._strict, self._told, root = state
        self._start(root)

    def copy_for(self, root: torch.nn.Module) -> "Scope":
        scope = copy.copy(self)
        scope._start(root)  # noqa: SLF001
        return scope

    @functools.cached_property
    def _checked(self) -> Checked:
        return Checked(self.spec, "launch", "torch")

    @functools.cached_property
    def _scratch(self) -> Path:
        held = contextlib.ExitStack()
        weakref.finalize(self, held.close)
        return held.enter_context(scratch_folder())

    def choose_profile(self, call: Call) -> None:
        with located(self.spec):
            self._profiles.choose(call)

    @contextlib.contextmanager
    def calibrating_on(self, file: str) -> Iterator[None]:
        path = ("quantization", "calibration")
        with located(self.spec), naming(file), failing_as("bad-calibration", "the module fails", path):
            yield

    def run(self, graph: Captured, values: Sequence[Any], call: Call) -> Any:
        """Runs one of Dynamo's graphs. Other threads go on with their own calls meanwhile."""
        call.graphs += 1
        if not graph.has_tensors:
            return graph.module(*values)
        if graph.enables_gradients or torch.is_grad_enabled():
            return self._run_in_torch(graph, values, call, "the module turns gradients on")
        if call.wants_gradients and any(
            getattr(values[index], "requires_grad", False) for index in graph.inputs
        ):
            message = "a tensor that needs gradients reaches the module inside an object, and would get none"
            raise SpecError(error("call-mismatch", message, hint="call the module under torch.no_grad()"))
        if (site := self._sites.get(key := (graph, id(call.module), call.profile))) is None:
            spec = self.spec.for_profile(call.profile)
            site = self._sites.setdefault(key, Site(graph, spec, ModulePaths(self._root()), call, values))
            call.has_compiled = True
        if call.is_calibrating:
            site.keep_for_calibration(values, self._scratch)
            return graph.module(*values)
        if site.outputs is None:
            call.at_end.append(functools.partial(site.name_outputs, outputs := graph.module(*values)))
            return outputs
        started = time.perf_counter()
        with turns.given_up(call):
            outputs = site.run(values, functools.partial(self._launch, call))
        if isinstance(outputs, str):
            return self._run_in_torch(graph, values, call, outputs)
        call.seconds_in_graphs += time.perf_counter() - started
        return outputs

    def _run_in_torch(self, graph: Captured, values: Sequence[Any], call: Call, why: str) -> Any:
        if why not in call.by_torch:
            self.counts.run_by_torch(why, is_counted=True)
            call.by_torch.add(why)
        return graph.module(*values)

    def _launch(self, call: Call, launch: Callable[..., Launch]) -> Launch:
        call.has_compiled, self._is_announced = True, False
        with tracing_lock, torch.inference_mode(False):
            return launch(self._strict, self._told)

    def finish(self, call: Call, result: Any, seconds: float, events: Sequence[str], is_whole: bool) -> None:
        """Selectors are judged once the module itself has been called, and not only a part of it."""
        for function in call.at_end:
            function(result)
        self.counts.finish(call, seconds, events)
        if is_whole:
            self.announce()

    def announce(self) -> None:
        """Gives each warning once. Under `strict`, it raises for as long as there is one."""
        if not self._is_announced:
            found = untold(self._report()[1], self._told)
            raise_or_warn(locate(self.spec, found), self._strict)
            self._told, self._is_announced = self._told + found, True

    def report(self) -> Report:
        return self._report()[0]

    def _report(self) -> tuple[Report, list[Diagnostic]]:
        sites = list(self._sites.copy().values())
        return joined_report(self._checked, sites, self._profiles.outcomes(), self.counts)
