"""The calls for a program that keeps its own module."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from compilespec.api.sources import spec_of
from compilespec.core.declare.classes import untracked
from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.files import StrPath
from compilespec.core.tracking.reads import outcomes_of, report_into
from compilespec.spec.compile_spec import CompileSpec

if TYPE_CHECKING:
    from compilespec.core.report import Report

M = TypeVar("M")
Spec = CompileSpec | StrPath


def compile(module: M, spec: Spec | Mapping[str, Spec], *, strict: bool = False) -> M:
    """Compile an nn.Module in place, and return it. It keeps its class, its attributes and its methods.

    `spec` is a spec or a build, or a mapping to those from the dotted names of submodules and methods. Each
    graph is compiled when a call first reaches it. Under `strict`, a setting that does not take full effect
    is an error, and so is a call that torch would have to run.
    """
    _require_module(target := cast(Any, module))
    from compilespec.compiler.in_place.installing import install

    specs = {
        name: spec_of(each) for name, each in (spec if isinstance(spec, Mapping) else {"": spec}).items()
    }
    if not specs:
        raise SpecError(error("no-match", "this mapping names nothing to compile", file="compile"))
    for name, scope in install(
        target, {name: untracked(each) for name, each in specs.items()}, strict
    ).items():
        report_into(specs[name], lambda scope=scope: outcomes_of(scope.report()))  # type: ignore[misc]
    return module


def report_of(module: Any) -> "Report":
    """Report on a module that was compiled in place, over all the graphs that it has had so far.

    The row `graphs` counts those, and says what ran outside them.
    """
    from compilespec.compiler.in_place.installing import report_of

    return report_of(module)


def record(
    module: Any, folder: StrPath, *, max_batches: int = 256, max_bytes: int = 2**30
) -> contextlib.AbstractContextManager[list[Path]]:
    """Save each distinct call of `module` in a `with` block as a batch in `folder`, up to these limits.

    The folder then serves wherever batches or calibration files are taken. The block gets the list of files.
    """
    _require_module(module)
    from compilespec.compiler.in_place.recording import record

    return record(module, folder, max_batches, max_bytes)


def torch_backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend of `torch.compile(module, backend="compilespec", options={"spec": ...})`."""
    from compilespec.compiler.in_place.installing import backend

    options = options or {}
    if mode is not None or "spec" not in options or options.keys() - {"spec", "strict"}:
        message = 'this backend takes options={"spec": ...}, and perhaps "strict", but no mode'
        raise SpecError(error("bad-option", message, file="torch.compile"))
    if not isinstance(strict := options.get("strict", False), bool):
        message = f"expected True or False for strict, got {quoted(strict)}"
        raise SpecError(error("bad-option", message, file="torch.compile"))
    return backend(graph, untracked(spec_of(options["spec"])), strict)


def _require_module(module: Any) -> None:
    from compilespec.graphs import is_module

    if not is_module(module):
        hint = "give its `model`" if is_module(getattr(module, "model", None)) else None
        raise SpecError(error("not-a-model", f"expected an nn.Module, got {quoted(module)}", hint=hint))
