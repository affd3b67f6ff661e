"""Finds where a 16-bit type breaks a model, and the `keep_fp32` entries that repair it."""

from collections.abc import Iterable
from typing import Any

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.backends import is_installed
from compilespec.runtime.tune.result import Finding, Peak, Tuning
from compilespec.spec.compile_spec import CompileSpec

__all__ = ["Finding", "Peak", "Tuning", "tune"]


def tune(spec: CompileSpec, model: Any, batches: Iterable[Any], *, tolerance: float | None = None) -> Tuning:
    if not is_installed("torch"):
        message = "tune cannot run here, for lack of torch"
        raise SpecError(error("missing-package", message, hint="pip install 'compilespec[torch]'"))
    from compilespec.runtime.tune.steps import run

    return run(spec, model, batches, tolerance)
