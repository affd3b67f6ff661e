"""Glow's seven document types, `bc_version` 0. They never change."""

from compilespec.glow.compilation import (
    CompilationGroup,
    CompilationGroupSettings,
    CompilationSpec,
    CompilationSpecSettings,
    FuserSettings,
    InputSpec,
)
from compilespec.glow.loader import LoaderSettings

__all__ = [
    "CompilationGroup",
    "CompilationGroupSettings",
    "CompilationSpec",
    "CompilationSpecSettings",
    "FuserSettings",
    "InputSpec",
    "LoaderSettings",
]
