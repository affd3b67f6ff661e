"""Finds the backends of other packages. A spec needs them too, as one may have a class for its options."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compilespec.core.diagnostics import Diagnostic
from compilespec.spec.backend_names import BUILT_IN_BACKENDS, canonical_backend

ENTRY_POINT_GROUP = "compilespec.backends"


class PlugIn(NamedTuple):
    origin: str  # as in "my_package:Backend"
    load: Callable[[], Callable[[], Any]]  # gives what makes the backend


registered: dict[str, PlugIn] = {}  # by `register_backend`, in this process


def plug_ins() -> dict[str, PlugIn]:
    """Finds the installed and registered backends, by their names as a loaded spec spells them."""
    return _installed(tuple(map(_stamp_of, sys.path))) | registered


def _stamp_of(folder: str) -> tuple[object, ...]:
    """Gives what changes when a package is installed in the folder, or removed from it."""
    try:
        status = os.stat(folder or os.curdir)  # noqa: PTH116
    except (OSError, TypeError, ValueError):
        return ()
    return folder, status.st_ino, status.st_mtime_ns


@functools.lru_cache(maxsize=1)
def _installed(stamps: object) -> dict[str, PlugIn]:
    """Reads the metadata of every package, which takes far longer than loading a spec."""
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    return {canonical_backend(each.name): PlugIn(each.value, each.load) for each in installed}


def options_class(backend: object) -> type | None:
    """Gives the settings class of a plug-in's options, if it is installed and has one."""
    if not isinstance(backend, str) or (name := canonical_backend(backend)) in BUILT_IN_BACKENDS:
        return None
    with contextlib.suppress(Exception):  # Checking the backend says why it does not load.
        return class_of_options((registered.get(name) or plug_ins()[name]).load()())
    return None


def class_of_options(backend: object) -> type | None:
    """Gives a backend's `options` if that is a settings class. An older plug-in's may be anything."""
    if (cls := getattr(backend, "options", None)) is None:
        return None
    from compilespec.core.declare.classes import kind_of

    return cls if kind_of(cls) else None


def typed_options(cls: type, options: Mapping[str, Any], rules: bool = False) -> tuple[Any, list[Diagnostic]]:
    """Makes the class's object of a spec's `backend_options`, unless they are at fault."""
    from compilespec.core.declare.types import section_of
    from compilespec.core.load.building import build_from_data, run_rules
    from compilespec.core.load.typed_maps import as_data_for

    return build_from_data(section_of(cls), as_data_for(cls, options), run_rules if rules else None)
