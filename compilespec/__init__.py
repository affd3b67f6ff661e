"""Typed, versioned settings for ML compilers. No setting is silently ignored.

The names here and in `compilespec.glow` are the public API. They are imported on first use, so that
`import compilespec` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compilespec.api import *  # noqa: F403

__version__ = "0.1.0"

_HOMES = {
    "api": "add_arguments compat dump launch load save to_glow tune validate",
    "core.compat": "Change",
    "core.diagnostics": "Diagnostic SpecError SpecWarning error warning",
    "core.effective": "Difference Effective diff show",
    "core.fields": "setting",
    "core.migration": "Document",
    "core.settings": "Settings",
    "spec.compile_spec": "CompileSpec",
    "spec.glow_section": "GlowSettings",
    "spec.sections": "Fusion GlowOverrides Input Precision PrecisionOverrides Profile",
    "spec.selectors": "Selector",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "glow":
        return importlib.import_module("compilespec.glow")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'compilespec' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"compilespec.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
