"""The backends, a file each, and how one is found by name. A file imports its library only to use it."""

import contextlib
import functools
import importlib
import importlib.util
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, under, warning
from compilespec.core.report import plain
from compilespec.core.suggest import did_you_mean
from compilespec.model.graph import Format
from compilespec.runtime.backends.protocol import REQUIRED_MEMBERS, Backend, optional
from compilespec.runtime.libraries import failing_as
from compilespec.runtime.records import Record
from compilespec.spec.backend_names import BUILT_IN_BACKENDS, GLOW_BACKENDS, canonical_backend
from compilespec.spec.plug_ins import PlugIn, class_of_options, plug_ins, registered, typed_options

_VECTOR_EXTENSIONS = (
    "sse",
    "ssse",
    "avx",
    "fma",
    "f16c",
    "amx",
    "asimd",
    "sve",
    "sme",
    "i8mm",
    "bf16",
    "fphp",
)
PREPARED_WITH: dict[Format, tuple[str, ...]] = {"torch": ("torch",), "onnx": ("onnx", "onnx_ir")}
# The backend that runs what a plan leaves out, and its options.
FALLBACK_BACKENDS: dict[Format, tuple[str, dict[str, str]]] = {
    "torch": ("eager", {}),
    "onnx": ("onnxruntime", {"graph_optimization_level": "ORT_DISABLE_ALL"}),
}


def register_backend(name: str, backend: Any) -> None:
    """Make `backend: NAME` work in this process.

    `backend` is a class that follows `compilespec.Backend`, or whatever `torch.compile` takes as one: a
    function of a graph module and example inputs, or the name of one of torch's.
    """
    if not isinstance(name, str) or not name.strip() or not (callable(backend) or isinstance(backend, str)):
        raise TypeError("register_backend takes a name, and then a Backend class or a function")
    if (name := canonical_backend(name)) in BUILT_IN_BACKENDS:
        raise SpecError(error("name-taken", f"{name} is compilespec's own", hint="choose another name"))
    origin = getattr(backend, "__qualname__", None) or repr(backend)
    # Nothing says when a function's code has changed, so no earlier verdict on it is taken from the cache.
    registered[name] = PlugIn(origin, functools.partial(_maker_of, backend, os.urandom(4).hex()))


def _maker_of(backend: Any, version: str) -> Any:
    if isinstance(backend, type):
        return backend
    from compilespec.runtime.backends.function import FunctionBackend

    return functools.partial(FunctionBackend, backend, version)


def options_for(backend: Backend, options: Mapping[str, Any]) -> Any:
    """Gives a spec's `backend_options` as a `Target` has them."""
    if (cls := class_of_options(backend)) is None:
        if isinstance(options, Record):
            return plain(options)
        from compilespec.core.declare.dynamic import revealed, unmasked
        from compilespec.core.declare.forms import FREE

        return revealed(unmasked(options, "all", FREE))
    typed, faults = typed_options(cls, options)
    if typed is None:
        raise SpecError(under(("backend_options",), each) for each in faults)
    return typed


def is_glow_only(name: str) -> bool:
    return name in GLOW_BACKENDS and name not in plug_ins()


def backend_names() -> list[str]:
    return list(dict.fromkeys((*BUILT_IN_BACKENDS, *sorted(plug_ins()))))


def own_name(backend: object) -> str:
    """Gives the name of a built-in backend, and "" for a plug-in."""
    package, _, name = type(backend).__module__.rpartition(".")
    return name if package == __name__ else ""


def find_backend(name: str) -> Backend:
    if name in BUILT_IN_BACKENDS:
        backend: Backend = importlib.import_module(f"{__name__}.{name}").Adapter()
        return backend
    if entry := plug_ins().get(name):
        return _load(name, entry)
    names = backend_names()
    those_that_run = f"the backends that run are {', '.join(names)}"
    if name in GLOW_BACKENDS:
        message = f"{name} is one of Glow's backends, which compilespec cannot launch"
        raise SpecError(error("backend-unavailable", message, ("backend",), hint=those_that_run))
    hint = did_you_mean(name, (*names, *GLOW_BACKENDS)) or those_that_run
    raise SpecError(
        error("unknown-backend", f"there is no backend called {quoted(name)}", ("backend",), hint=hint)
    )


def name_clashes(name: str) -> list[Diagnostic]:
    if name not in BUILT_IN_BACKENDS or not (entry := plug_ins().get(name)):
        return []
    message = (
        f"{name} is compilespec's own, so the plug-in {entry.origin}, which has that name too, is not used"
    )
    return [warning("name-taken", message, ("backend",), hint="register the plug-in under another name")]


def _load(name: str, entry: PlugIn) -> Backend:
    with failing_as(
        "backend-unavailable", f"cannot load the backend {name} from {entry.origin}", ("backend",)
    ):
        backend: Backend = entry.load()()
        if lacking := [member for member in REQUIRED_MEMBERS if member not in dir(backend)]:
            raise TypeError(f"it lacks {', '.join(lacking)}")
        if backend.arrays not in ("numpy", "torch"):
            raise TypeError(f'its arrays must be "numpy" or "torch", not {quoted(backend.arrays)}')
    return backend


def needed_modules(backend: Backend, model_format: Format) -> list[str]:
    own = PREPARED_WITH[model_format]
    if model_format == "torch" and "onnx" in optional(backend, "formats"):
        own += ("onnx", "onnxscript")  # to export it
    return list(dict.fromkeys((*own, *backend.requires)))


def lacking_packages(name: str, backend: Backend, model_format: Format) -> list[Diagnostic]:
    missing = [module for module in needed_modules(backend, model_format) if not is_installed(module)]
    if not missing:
        return []
    hint = install_command(name, backend)
    lacks_only_ours = set(missing) <= set(PREPARED_WITH[model_format])
    if model_format == "onnx" and (own_name(backend) or lacks_only_ours):
        hint = f"pip install 'compilespec[onnx]' {own_name(backend)}".strip()
    elif lacks_only_ours and not own_name(backend):
        hint = "pip install 'compilespec[torch]'"
    message = f"{name} cannot run here without {', '.join(missing)}"
    return [error("backend-unavailable", message, ("backend",), hint=hint)]


def install_command(name: str, backend: Backend) -> str:
    extra = optional(backend, "extra")
    return f"pip install 'compilespec[{extra}]'" if extra else f"install what the package of {name} needs"


def backends_for(model_format: Format) -> list[str]:
    def takes_it(name: str) -> bool:
        with contextlib.suppress(SpecError):
            return model_format in optional(find_backend(name), "formats")
        return False

    return list(filter(takes_it, backend_names()))


def serves_with(backend: Backend) -> list[str]:
    modules = optional(backend, "serves_with")
    return list(backend.requires if modules is None else modules)


def compiles_for(name: str, backend: Backend) -> list[str]:
    """Identifies what a compiled file suits: one version of one backend, on one kind of processor."""
    return [name, backend.version(), platform.machine(), *_instruction_sets()]


@functools.cache
def _instruction_sets() -> list[str]:
    """Gives the processor's vector extensions on Linux, and elsewhere its model."""
    with (
        contextlib.suppress(OSError),
        Path("/proc/cpuinfo").open(encoding="ascii", errors="replace") as lines,
    ):
        for line in lines:
            if line.startswith(("flags", "Features")):
                return sorted(each for each in line.split() if each.startswith(_VECTOR_EXTENSIONS))
    return [platform.processor()]


def is_installed(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False
