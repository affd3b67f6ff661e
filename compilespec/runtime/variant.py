"""The model as compiled for one input set."""

from __future__ import annotations

import functools
import itertools
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.keypath import KeyPath
from compilespec.model.plan import Plan
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.input_sets import InputSet
from compilespec.runtime.interface import Interface
from compilespec.runtime.pieces import Pieces
from compilespec.runtime.protocol import Backend
from compilespec.runtime.replica import Replica
from compilespec.runtime.source import Source
from compilespec.spec.compile_spec import CompileSpec

_TOOLS = ("compilespec", "torch", "onnx", "onnxscript", "onnx-ir")


@functools.cache
def tool_versions() -> dict[str, str]:
    """Of everything that shapes a cached file, but for the backend. Nothing is imported."""
    from importlib.metadata import distributions

    return {name: found.version for name in _TOOLS for found in itertools.islice(distributions(name=name), 1)}


@dataclass(eq=False)
class Variant:
    spec: CompileSpec  # with the profile's overrides applied
    input_set: InputSet
    devices: tuple[str, ...]
    devices_path: KeyPath
    replicas: list[Replica] = field(default_factory=list)  # empty until it is compiled
    is_ready: bool = False  # compiled, and with nothing in its report that `strict` refuses
    cache_use: str = ""
    error: float | None = None  # against eager float32, once that has been measured
    turns: Iterator[int] = field(default_factory=itertools.count)

    def compile(
        self, backend: Backend, source: Source, interface: Interface, plan: Plan, cache: Cache
    ) -> None:
        key = make_key(
            self.spec.fingerprint(),
            self.input_set.shapes,
            [(step.nodes, step.compiled) for step in plan.steps],
            source.digest if cache.folder else None,
            tool_versions(),
            backend.version(),
            self.devices,
            platform.machine(),
        )
        pieces = Pieces(source, interface, self.input_set, self.spec.precision, plan, cache, key)
        # Devices alternate, so that consecutive calls go to different ones.
        devices = self.devices * self.spec.replicas
        replicas = [Replica(self.spec, backend, pieces, device, cache.is_enabled) for device in devices]
        for index, replica in enumerate(replicas):
            for stage in replica.stages:
                if stage.compiled.device not in (None, stage.target.device):
                    message = (
                        f"{self.spec.backend} put the model on {stage.compiled.device}, not {replica.device}"
                    )
                    hint = "its libraries for that device may have failed to load"
                    path = (*self.devices_path, index % len(self.devices))
                    raise SpecError(error("device-absent", message, path, hint=hint))
        if cache.folder is not None and pieces.files_asked:
            self.cache_use = "compiled anew" if pieces.files_made else "from the cache"
        self.replicas = replicas

    def next_replica(self) -> Replica:
        return self.replicas[next(self.turns) % len(self.replicas)]
