"""A launcher's settings and a backend, written against the manual of 0.1.0."""

import datetime
import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic

from compilespec import Compiled, CompileSpec, Settings, setting


class Level(enum.Enum):
    QUIET = "quiet"
    LOUD = "loud"


class Priority(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Pool(Settings):
    size: int = setting(2, doc="Worker threads.", ge=1)
    queue: int = 16


class Route(Settings):
    shorthand = "prefix"

    prefix: str
    weight: float = setting(1.0, gt=0)


class Server(Settings):
    bc_version = 2
    migrations = {1: lambda old: old.move("workers", "pool.size")}
    deprecated = {"verbosity": "level"}

    compile: CompileSpec
    pool: Pool = Pool()
    spare: Pool | None = None
    mode: Literal["latency", "throughput"] = "latency"
    level: Level = Level.QUIET
    priority: Priority = Priority.LOW
    routes: tuple[Route, ...] = setting((), ordered=False)
    labels: Mapping[str, str] = setting({}, fingerprint=False)
    limits: Mapping[str, int] = setting({"requests": 100})
    extra: Mapping[str, Any] = setting({})
    tags: frozenset[str] = frozenset()
    size: tuple[int, int] = (1, 1)
    ratio: int | float = setting(1, ge=0)
    timeout: datetime.timedelta = datetime.timedelta(seconds=30)
    memory: pydantic.ByteSize = pydantic.ByteSize(1024)
    log: Path | None = None


class Interpreter:
    requires = ("torch",)
    arrays = "torch"
    devices = ("cpu",)
    precisions = ("float32", "float16")
    options_schema = {"properties": {"free_early": {"type": "boolean"}}, "additionalProperties": False}

    def version(self):
        return "1"

    def find_devices(self):
        return ["cpu"]

    def compile(self, group, target):
        import torch

        interpreter = torch.fx.Interpreter(group.program().module(), target.options.get("free_early", True))
        return Compiled(
            run=torch.no_grad()(lambda inputs: interpreter.run(*inputs)),
            device="cpu",
            precision=target.precision,
            options={"free_early": interpreter.garbage_collect_values},
        )
