"""Launching: builds each job into the cache, a stage at a time, and hands that to a Runner.

A stage's key is its input's key, its tools' versions and the settings that it reads. Everything is made on
demand, so when the cache has all that a backend asks for, the model is never loaded.
"""

import dataclasses
import functools
import itertools
import json
import logging
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.settings import locate, located
from compilespec.runtime import calls
from compilespec.runtime.arrays import is_array, to_numpy
from compilespec.runtime.backends.compiling import Groups
from compilespec.runtime.backends.protocol import Backend, Target
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.check import Checked, check
from compilespec.runtime.compare import relative_error, sample_inputs
from compilespec.runtime.formats import Program, is_module
from compilespec.runtime.formats.lowering import LOWER
from compilespec.runtime.jobs import Job
from compilespec.runtime.manifest import Manifest
from compilespec.runtime.noise import reason
from compilespec.runtime.report import Outcome, Report, untold
from compilespec.runtime.runner import Runner
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)

_TOOLS = ("compilespec", "torch", "onnx", "onnxscript", "onnx-ir")


def launch(spec: CompileSpec, model: Any, *, strict: bool, cache: bool) -> Runner:
    with located(spec):
        return Runner(spec, _CachedBuild(spec, model, strict, cache), strict)


def run_once(
    spec: CompileSpec, model: Any, arrays: Mapping[str, Any] | None, *, strict: bool, cache: bool
) -> tuple[Report, dict[str, Any], list[str]]:
    """What `run` does: the report, the first call's outputs by name, and the origin of any inputs made up.

    Without `arrays`, every job is called once, so that each is compiled and checked.
    """
    with located(spec):
        build = _CachedBuild(spec, model, strict, cache)
        runner, ports = Runner(spec, build, strict), build.program.model.inputs
        results, origins = [], []
        if arrays is not None:
            results.append(runner._serve(build.interface.flatten(ports, (), calls.by_input(arrays, ports))))
        for job in build.jobs if arrays is None else ():
            values, is_seeded = sample_inputs(build.program, job.input_set)
            results.append(runner._serve(values, job))
            origin = "seeded random inputs" if is_seeded else "the archive's sample inputs"
            origins.append(f"{origin} for {job.input_set}" if build.jobs[1:] else origin)
    tree = build.interface.result
    names = [f"output_{index}" for index in range(tree.size)]
    if len(tree.keys) == tree.size and all(child.kind == "leaf" for child in tree.children):
        names = [str(key) for key in tree.keys]
    outputs = zip(names, results[0], strict=True)
    numeric = {
        name: np.asarray(to_numpy(each))
        for name, each in outputs
        if is_array(each) or isinstance(each, int | float)
    }
    return runner.report, numeric, origins


@functools.cache
def _tool_versions() -> dict[str, str]:
    """Of everything that shapes a cached file, but for the backend. Nothing is imported."""
    from importlib.metadata import distributions

    return {name: found.version for name in _TOOLS for found in itertools.islice(distributions(name=name), 1)}


class _CachedBuild:
    backend: Backend
    program: Program

    def __init__(self, spec: CompileSpec, model: Any, strict: bool, use_cache: bool) -> None:
        is_waiting = is_module(model) and not any(profile.input_sets for profile in spec.profiles)
        self._module, self._strict = model if is_waiting else None, strict
        self.backend_name = spec.backend
        self._is_live = not isinstance(model, str | os.PathLike)  # its classes are the caller's own
        self._checked = check(spec, None if is_waiting else model, "launch")
        self._told: list[Diagnostic] = []
        self.jobs: Sequence[Job] = []
        self.cache, self.cache_use = Cache(use_cache, is_shared=False), ""
        self._accept(self._checked)

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self.jobs:
            self._checked.add_model(self._module, [(args, kwargs)])
            self._accept(self._checked)

    def _accept(self, checked: Checked) -> None:
        found = checked.diagnostics
        raise_or_warn(locate(checked.spec, [each for each in found if each not in self._told]), self._strict)
        self._told = found
        if checked.backend is not None and checked.program is not None:
            self.backend, self.program, self._module = checked.backend, checked.program, None
            is_shared = self.cache.is_enabled and self.program.digest is not None
            self.cache = Cache(self.cache.is_enabled, is_shared)
            self.key = make_key(self.program.digest if is_shared else None, _tool_versions())
            self.jobs = checked.jobs
        elif self._module is None:
            raise SpecError(error("not-a-model", "a launch needs a model, and None is not one"))

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        report, warnings = self._checked.report(outcomes)
        return report, untold(warnings, self._told)

    @functools.cached_property
    def interface(self) -> calls.Interface:
        """It takes the model's framework to work out, so it is cached."""
        program = self.program
        if self._is_live or self.cache.folder is None:
            return program.interface

        def write(path: Path) -> None:
            path.write_text(
                json.dumps(program.interface.to_dynamic() if program.interface.is_portable else None)
            )

        stored = json.loads(
            self.cache.file(make_key(self.key, "interface"), "interface.json", write).read_text()
        )
        return (
            program.interface if stored is None or program.is_loaded else calls.Interface.from_dynamic(stored)
        )

    def groups(self, job: Job) -> tuple[Manifest, Groups]:
        cut = _Cut(self, job)
        return cut.manifest, functools.partial(_Group, cut)

    def state(self) -> dict[str, Any]:
        weights = self.program.weights()
        return {name: weights[name].detach().clone() for name in self.interface.state}

    def error(self, values: Sequence[Any], state: Mapping[str, Any], outputs: Sequence[Any]) -> float:
        log.info("Comparing with eager float32")
        try:
            expected = self.program.run(self.program.as_traced(values), state)
        except SpecError:
            raise
        except Exception as exception:
            message = f"cannot compare with eager float32, which fails on this call: {reason(exception)}"
            raise SpecError(error("call-failed", message, ("tolerance",))) from exception
        return relative_error(outputs, expected)


class _Cut:
    """One job, lowered and cut into its groups."""

    def __init__(self, build: _CachedBuild, job: Job) -> None:
        self.build, self._job = build, job
        steps = [(step.nodes, step.compiled) for step in job.plan.steps]
        self._key = make_key(build.key, LOWER.key(job.spec), job.input_set.shapes, steps)
        self._programs: dict[int, Any] = {}

        def write(path: Path) -> None:
            path.write_text(self._made[0].to_json())

        self.manifest = Manifest.from_json(build.cache.file(self._key, "manifest.json", write).read_text())

    @functools.cached_property
    def _made(self) -> tuple[Manifest, Callable[[int], Any]]:
        job = self._job
        lowered, outcomes = self.build.program.lower(LOWER.of(job.spec).precision, job.input_set.sizes)
        log.info("Cutting the graph into its groups")
        manifest, programs = lowered.cut(job.plan)
        return dataclasses.replace(manifest, outcomes=outcomes), programs

    def program(self, index: int) -> Any:
        if index not in self._programs:
            self._programs[index] = self._made[1](index)
        return self._programs[index]

    def example_inputs(self, index: int) -> list[Any]:
        """What reaches this group when the model runs eagerly on sample inputs."""
        from compilespec.runtime.formats.torch.graph import run_flat

        values = self._example_values
        for earlier, entry in enumerate(self.manifest.groups[:index]):
            if any(name not in values for name in entry.outputs):
                outputs = run_flat(self.program(earlier), [values[name] for name in entry.inputs])
                values.update(zip(entry.outputs, outputs, strict=True))
        return [values[name] for name in self.manifest.groups[index].inputs]

    @functools.cached_property
    def _example_values(self) -> dict[str, Any]:
        program, input_set = self.build.program, self._job.input_set
        inputs = calls.lowered(input_set, sample_inputs(program, input_set)[0])
        return program.weights() | dict(zip(self.build.interface.inputs, inputs, strict=True))

    def file(self, parts: Sequence[object], name: str, write: Callable[[Path], object]) -> Path:
        build = self.build

        def write_anew(path: Path) -> None:
            build.cache_use = build.cache_use and "compiled anew"
            write(path)

        if build.cache.folder is not None:
            build.cache_use = build.cache_use or "from the cache"
        return build.cache.file(make_key(self._key, *parts, name), name, write_anew)


@dataclass(frozen=True)
class _Group:
    _cut: _Cut
    _index: int
    _target: Target

    def program(self) -> Any:
        return self._cut.program(self._index)

    def example_inputs(self) -> list[Any]:
        return self._cut.example_inputs(self._index)

    def onnx_file(self) -> Path:
        def write(path: Path) -> None:
            program = self.program()
            from compilespec.runtime.formats.torch.to_onnx import save_group

            log.info("Exporting to ONNX")
            save_group(program, path)

        return self._cut.file([self._index], "model.onnx", write)

    def cached_file(self, name: str, write: Callable[[Path], object]) -> Path:
        build = self._cut.build
        backend = [build.backend_name, build.backend.version(), platform.machine()]
        return self._cut.file([self._index, backend, vars(self._target)], name, write)
