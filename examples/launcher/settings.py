"""The launcher's settings, at their third version. schemas/ has the schema of each release."""

from collections.abc import Iterator
from datetime import timedelta
from typing import ClassVar, Literal

from pydantic import SecretStr

import compilespec
from compilespec import CompileSpec, Diagnostic, Document, RelativePath, Settings, setting


class Normalize(Settings):
    """Scales each vector to length 1."""

    kind: Literal["normalize"] = "normalize"


class Round(Settings):
    """Rounds each number."""

    kind: Literal["round"] = "round"
    digits: int = setting(4, ge=0)
    """How many decimals to keep."""


class Requests(Settings):
    count: int = setting(3, ge=1)
    """How many batches to run."""
    batch_size: int = setting(4, ge=1)
    """Sequences in each batch."""
    timeout: timedelta = timedelta(seconds=30)
    """A request that takes longer is reported as late."""


def group_request_settings(old: Document) -> Document:
    """Version 1 had `requests: 10` and `batch`, whose default was 1."""
    return old.move("requests", "requests.count").default("batch", 1).move("batch", "requests.batch_size")


def give_passes_their_own_settings(old: Document) -> Document:
    """Version 2 had `passes: [round]`, which kept two decimals, and a timeout in milliseconds."""
    old = old.move("passes[]", "passes[].kind").default("passes[kind=round].digits", 2)
    return old.move("requests.timeout_ms", "requests.timeout", lambda ms: f"{ms}ms")


class App(Settings):
    """Serves a model, and signs each result."""

    bc_version = 3
    migrations: ClassVar = {1: group_request_settings, 2: give_passes_their_own_settings}

    model: RelativePath
    """The .pt2 file to serve."""
    requests: Requests = Requests()
    passes: tuple[Normalize | Round, ...] = ()
    """What to do with each result, in order."""
    signing_key: SecretStr | None = None
    """Give it as $APP_SIGNING_KEY."""
    compile: CompileSpec

    def check(self) -> Iterator[Diagnostic]:
        if self.compile.replicas > self.requests.count:
            yield compilespec.warning("idle-replica", "some replicas get no request", "compile.replicas")
