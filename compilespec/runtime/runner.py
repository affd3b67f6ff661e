"""A launched model."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from compilespec.core.diagnostics import SpecError
from compilespec.core.settings import locate
from compilespec.runtime.deployment import Deployment
from compilespec.runtime.report import Report, Row
from compilespec.spec.compile_spec import CompileSpec

_Deploy = Callable[[Sequence[Any], Mapping[str, Any]], Deployment]


class Runner:
    """What `launch` returns. Call it as you would the model, from any thread."""

    def __init__(self, spec: CompileSpec, deployment: Deployment | _Deploy) -> None:
        """A function stands for a deployment that can only be made from the first call's arguments."""
        self._spec, self._deployment = spec, deployment
        self._deploying = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """NumPy arrays in, NumPy arrays out; torch tensors in, torch tensors out."""
        with located(self._spec):
            with self._deploying:
                if not isinstance(self._deployment, Deployment):
                    self._deployment = self._deployment(args, kwargs)
            return self._deployment.call(args, kwargs)

    @property
    def report(self) -> Report:
        """Each setting, with what is in force now."""
        if isinstance(self._deployment, Deployment):
            return self._deployment.report
        settings = self._spec.to_dynamic()
        del settings["bc_version"]
        note = "the module is traced at the first call"
        return Report(Row(name, value, None, "pending", note) for name, value in settings.items())


@contextmanager
def located(spec: CompileSpec) -> Iterator[None]:
    """Gives each fault the file and line of the setting that it is about, if there is one."""
    try:
        yield
    except SpecError as refusal:
        placed = [locate(spec, [each])[0] if each.path else each for each in refusal.diagnostics]
        raise SpecError(placed) from refusal.__cause__
