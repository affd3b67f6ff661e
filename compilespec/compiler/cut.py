"""The `lower` and `cut` stages of one job, and the files that a backend asks of its groups."""

import dataclasses
import functools
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.made_up import sample_inputs
from compilespec.core.report import Outcome
from compilespec.graphs import Program
from compilespec.graphs.lowering import LOWER
from compilespec.model.graph import Format, TensorType
from compilespec.model.plan import Plan
from compilespec.runtime import calls
from compilespec.runtime.backends import compiles_for
from compilespec.runtime.backends.compiling import CompiledJob, Groups
from compilespec.runtime.backends.protocol import Backend, Group, Target, Write, target_key
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.steps import GroupEntry, JobSteps
from compilespec.runtime.tensors import to_torch

log = logging.getLogger(__name__)

_TOOLS = {
    "torch": ("compilespec", "torch", "onnx", "onnxscript", "onnx-ir"),
    "onnx": ("compilespec", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu"),
}


@functools.cache
def tool_versions(model_format: Format) -> dict[str, str]:
    """Gives the versions of the libraries that shape a cached file, but for the backend's.

    It imports none.
    """
    from importlib.metadata import distributions

    tools = _TOOLS[model_format]
    return {name: found.version for name in tools for found in itertools.islice(distributions(name=name), 1)}


def key_of(program: Program, cache: Cache) -> str:
    return make_key(program.digest if cache.folder else None, tool_versions(program.model.format))


@dataclass(eq=False)
class JobFiles:
    """What a job's cuts share, whatever their plans."""

    job: PlannedJob
    backend: Backend
    cache: Cache
    interface: calls.Interface
    state_names: Sequence[str]

    @functools.cached_property
    def key(self) -> str:
        input_set = self.job.input_set
        sizes = input_set.shapes, input_set.ranges, input_set.typical
        return make_key(key_of(self.job.program, self.cache), sizes, self.state_names)

    @functools.cached_property
    def backend_key(self) -> list[str]:
        return compiles_for(self.job.spec.backend, self.backend)

    @functools.cached_property
    def lowered(self) -> tuple[Program, list[Outcome]]:
        job = self.job
        return job.program.lower(LOWER.of(job.spec).precision, job.input_set)


class Cut:
    """One job, lowered and cut into the groups of a plan."""

    def __init__(self, files: JobFiles, plan: Plan) -> None:
        self.files, self.plan, self.cache = files, plan, files.cache
        steps = [(step.nodes, step.compiled) for step in plan.steps]
        self.key = make_key(files.key, LOWER.key(files.job.spec), steps)
        self._programs: dict[int, Any] = {}

    @functools.cached_property
    def manifest(self) -> JobSteps:
        def write(path: Path) -> None:
            path.write_text(self._made[0].to_json())

        return JobSteps.from_json(self.files.cache.file(self.key, "manifest.json", write).read_text())

    def compile(self, device: str, groups: Groups | None = None) -> CompiledJob:
        """Compiles the job for a device.

        `groups` replaces the cut's own, to see what the backend asks of them.
        """
        files = self.files
        groups, use_cache = groups or self.group, self.cache.is_enabled
        return CompiledJob(
            files.job, files.interface, files.backend, self.manifest, groups, device, use_cache
        )

    def group(self, index: int, target: Target) -> Group:
        return _Group(self, index, target)

    @functools.cached_property
    def _made(self) -> tuple[JobSteps, Callable[[int], Any]]:
        lowered, outcomes = self.files.lowered
        log.info("Cutting the graph into its groups")
        manifest, programs = lowered.cut(self.plan, self.files.state_names)
        groups = list(map(self.with_shapes, manifest.groups))
        return dataclasses.replace(manifest, groups=groups, outcomes=outcomes), programs

    def with_shapes(self, group: GroupEntry) -> GroupEntry:
        """Adds the least, typical and largest shape of each input, as `axes` bounds them."""
        input_set = self.files.job.input_set
        kinds = map(input_set.model.graph.types.get, group.inputs if input_set.bounded else ())
        found: Any = [
            input_set.extremes(each.shape) if isinstance(each, TensorType) else [] for each in kinds
        ]
        shapes: Any = [[] if any(None in shape for shape in each) else each for each in found]
        return dataclasses.replace(group, shapes=shapes)

    def program(self, index: int) -> Any:
        if index not in self._programs:
            self._programs[index] = self._made[1](index)
        return self._programs[index]

    def example_inputs(self, index: int) -> list[Any]:
        """Gives a group's inputs when the model runs eagerly on its sample inputs."""
        return self.reaching(index, self._example_values)

    def reaching(self, index: int, values: dict[str, Any]) -> list[Any]:
        """Computes a group's inputs from the model's. `values` gains the results of the groups before it."""
        for earlier, entry in enumerate(self.manifest.groups[:index]):
            if any(name not in values for name in entry.outputs):
                inputs = [values[name] for name in entry.inputs]
                outputs = self.files.job.program.run_group(self.program(earlier), inputs)
                values.update(zip(entry.outputs, outputs, strict=True))
        return [values[name] for name in self.manifest.groups[index].inputs]

    def onnx_file(self, index: int) -> Path:
        def write(path: Path) -> None:
            self.files.job.program.save_group(self.program(index), path)

        return self.file([index], "model.onnx", write)

    @functools.cached_property
    def _example_values(self) -> dict[str, Any]:
        program, input_set = self.files.job.program, self.files.job.input_set
        inputs = calls.lowered(input_set, sample_inputs(program, input_set)[0])
        return program.weights() | dict(zip(self.files.interface.inputs, inputs, strict=True))

    def file(self, parts: Sequence[object], name: str, write: Write) -> Path:
        """Gives a cached file for a backend, and notes for the report whether it had to be made."""
        cache = self.cache

        def write_anew(path: Path) -> None:
            cache.use = cache.use and "compiled anew"
            write(path)

        if cache.folder is not None:
            cache.use = cache.use or "from the cache"
        return cache.file(make_key(self.key, *parts, name), name, write_anew)


class RewrittenCut(Cut, ABC):
    """A cut that rewrites another cut's ONNX files, and so never exports again."""

    def __init__(self, source: Cut, key: str) -> None:
        super().__init__(source.files, source.plan)
        self.source, self.key = source, key

    @abstractmethod
    def write(self, index: int, path: Path) -> None:
        """Writes the ONNX file of a group that the backend compiles."""

    def program(self, index: int) -> Any:
        if self.source.manifest.groups[index].compiled:
            raise TypeError("a group that is quantised, or skips padding, has only its `onnx_file`")
        return self.source.program(index)

    def onnx_file(self, index: int) -> Path:
        if not self.source.manifest.groups[index].compiled:
            return self.source.onnx_file(index)
        return self.file([index], "model.onnx", functools.partial(self.write, index))


@dataclass(frozen=True)
class _Group:
    _cut: Cut
    _index: int
    _target: Target

    def program(self) -> Any:
        self._require_torch()
        return self._cut.program(self._index)

    def example_inputs(self) -> list[Any]:
        self._require_torch()
        return list(map(to_torch, self._cut.example_inputs(self._index)))

    def _require_torch(self) -> None:
        if self._cut.files.job.input_set.model.format != "torch":
            raise TypeError("a group of an ONNX model has only its `onnx_file`")

    def onnx_file(self) -> Path:
        return self._cut.onnx_file(self._index)

    def cached_file(self, name: str, write: Write) -> Path:
        return self._cut.file(
            [self._index, self._cut.files.backend_key, target_key(self._target)], name, write
        )

    def host_file(self, name: str, write: Write) -> None:
        """The trials of a search would fill the cache with these."""
