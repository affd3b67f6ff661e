"""Typed, versioned settings for ML compilers. No setting is silently ignored.

The names here and in `compilespec.glow` are the public API. They are imported on first use, so that
`import compilespec` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compilespec import glow as glow
    from compilespec.api import (
        add_arguments,
        bench,
        bisect,
        build,
        compat,
        dump,
        launch,
        load,
        save,
        search,
        to_glow,
        tune,
        upgrade,
        validate,
    )
    from compilespec.core.compat import Change
    from compilespec.core.declare.fields import setting
    from compilespec.core.declare.types import RelativePath
    from compilespec.core.diagnostics import Diagnostic, SpecError, SpecWarning, error, warning
    from compilespec.core.effective import Difference, Effective, diff, show
    from compilespec.core.load.document import Document
    from compilespec.core.settings import Settings
    from compilespec.runtime.backends.protocol import Backend, Compiled, Group, Target
    from compilespec.runtime.report import Report
    from compilespec.runtime.runner import Runner
    from compilespec.spec.compile_spec import CompileSpec
    from compilespec.spec.glow_section import GlowSettings
    from compilespec.spec.sections import (
        Fusion,
        GlowOverrides,
        Input,
        Precision,
        PrecisionOverrides,
        Profile,
        Quantization,
        QuantizationOverrides,
    )
    from compilespec.spec.selectors import Selector
    from compilespec.tuning.bench import Measurement
    from compilespec.tuning.bisect import Bisection
    from compilespec.tuning.result import Tuning
    from compilespec.tuning.search import Search

__version__ = "0.2.0"

# fmt: off
__all__ = [
    "Backend", "Bisection", "Change", "CompileSpec", "Compiled", "Diagnostic", "Difference", "Document",
    "Effective", "Fusion", "GlowOverrides", "GlowSettings", "Group", "Input", "Measurement", "Precision",
    "PrecisionOverrides", "Profile", "Quantization", "QuantizationOverrides", "RelativePath", "Report",
    "Runner", "Search", "Selector", "Settings", "SpecError", "SpecWarning", "Target", "Tuning",
    "add_arguments", "bench", "bisect", "build", "compat", "diff", "dump", "error", "launch", "load", "save",
    "search", "setting", "show", "to_glow", "tune", "upgrade", "validate", "warning",
]
# fmt: on

_HOMES = {
    "api": "add_arguments bench bisect build compat dump launch load save search to_glow tune "
    "upgrade validate",
    "core.compat": "Change",
    "core.diagnostics": "Diagnostic SpecError SpecWarning error warning",
    "core.effective": "Difference Effective diff show",
    "core.declare.fields": "setting",
    "core.declare.types": "RelativePath",
    "core.load.document": "Document",
    "core.settings": "Settings",
    "runtime.backends.protocol": "Backend Compiled Group Target",
    "runtime.bench.comparing": "Measurement",
    "runtime.bench.searching": "Search",
    "runtime.report": "Report",
    "runtime.runner": "Runner",
    "runtime.tune.bisect": "Bisection",
    "runtime.tune.result": "Tuning",
    "spec.compile_spec": "CompileSpec",
    "spec.glow_section": "GlowSettings",
    "spec.sections": "Fusion GlowOverrides Input Precision PrecisionOverrides Profile Quantization "
    "QuantizationOverrides",
    "spec.selectors": "Selector",
}

if not TYPE_CHECKING:  # Or a checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "glow":
            return importlib.import_module("compilespec.glow")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"compilespec.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'compilespec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
