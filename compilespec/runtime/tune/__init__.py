"""Finds where a 16-bit type breaks a model, and the `keep_fp32` entries that repair it."""

from collections.abc import Iterable
from typing import Any

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.backends import is_installed
from compilespec.runtime.tune.result import Finding, Peak, Tuning
from compilespec.spec.compile_spec import CompileSpec

__all__ = ["Finding", "Peak", "Tuning", "tune"]


def tune(spec: CompileSpec, model: Any, batches: Iterable[Any], *, tolerance: float | None = None) -> Tuning:
    """Extend `keep_fp32` until the model is within `tolerance` of eager float32 on these batches.

    A batch is a mapping by input name, a sequence by position, or the path of an .npz file. The tolerance
    defaults to the spec's, or else 0.01. Missing it raises nothing: see `Tuning.met`.
    """
    if not is_installed("torch"):
        message = "tune cannot run here, for lack of torch"
        raise SpecError(error("backend-unavailable", message, hint="pip install 'compilespec[torch]'"))
    from compilespec.runtime.tune.session import run_session

    return run_session(spec, model, batches, tolerance)
