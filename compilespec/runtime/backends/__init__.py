"""The backends, a file each, and how one is found by name. A file imports its library only to use it."""

import contextlib
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, warning
from compilespec.core.suggest import did_you_mean
from compilespec.model.graph import Format
from compilespec.runtime.backends.protocol import REQUIRED_MEMBERS, Backend, optional
from compilespec.runtime.libraries import failing_as
from compilespec.spec.backend_names import BUILT_IN_BACKENDS, GLOW_BACKENDS, canonical_backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "compilespec.backends"
PREPARED_WITH: dict[Format, tuple[str, ...]] = {"torch": ("torch",), "onnx": ("onnx", "onnx_ir")}
# The backend that runs what a plan leaves out, and its options.
FALLBACK_BACKENDS: dict[Format, tuple[str, dict[str, str]]] = {
    "torch": ("eager", {}),
    "onnx": ("onnxruntime", {"graph_optimization_level": "ORT_DISABLE_ALL"}),
}


def _plug_ins() -> "dict[str, EntryPoint]":
    """By the name that a loaded spec has for each: it spells `interpreter` as Glow does."""
    from importlib.metadata import entry_points

    return {canonical_backend(entry.name): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def is_glow_only(name: str) -> bool:
    return name in GLOW_BACKENDS and name not in _plug_ins()


def backend_names() -> list[str]:
    return list(dict.fromkeys((*BUILT_IN_BACKENDS, *sorted(_plug_ins()))))


def own_name(backend: object) -> str:
    """That of one of ours, and nothing for a plug-in."""
    package, _, name = type(backend).__module__.rpartition(".")
    return name if package == __name__ else ""


def find_backend(name: str) -> Backend:
    if name in BUILT_IN_BACKENDS:
        backend: Backend = importlib.import_module(f"{__name__}.{name}").Adapter()
        return backend
    if entry := _plug_ins().get(name):
        return _load_entry_point(name, entry)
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
    if name not in BUILT_IN_BACKENDS or not (entry := _plug_ins().get(name)):
        return []
    message = (
        f"{name} is compilespec's own, so the plug-in {entry.value}, which has that name too, is not used"
    )
    return [warning("name-taken", message, ("backend",), hint="register the plug-in under another name")]


def _load_entry_point(name: str, entry: "EntryPoint") -> Backend:
    with failing_as(
        "backend-unavailable", f"cannot load the backend {name} from {entry.value}", ("backend",)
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
    message = f"{name} cannot run here, for lack of {', '.join(missing)}"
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
    """What a compiled file is good for: one version of one backend, on one kind of processor."""
    import platform

    import numpy as np

    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return [name, backend.version(), platform.machine(), *extensions.get("found", ())]


def is_installed(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False
