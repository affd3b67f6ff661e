"""Checks of a spec against what its backend declares, and against this host. Neither compiles anything."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from compilespec.core.declare.dynamic import plain
from compilespec.core.diagnostics import Diagnostic, SpecError, error, warning
from compilespec.runtime.backends import find_backend, is_glow_only, is_installed, require_installed
from compilespec.runtime.devices import absent_devices
from compilespec.runtime.noise import reason
from compilespec.runtime.protocol import Backend
from compilespec.spec.devices import ANY, KINDS, split_device
from compilespec.spec.rules.scopes import launched_scopes, written

if TYPE_CHECKING:
    from compilespec.model.graph import Model
    from compilespec.spec.compile_spec import CompileSpec


def check_backend(spec: CompileSpec) -> list[Diagnostic]:
    """The backend's name, and whether it has the devices, precisions and options that the spec asks for."""
    if is_glow_only(spec.backend):
        return []
    try:
        backend = find_backend(spec.backend)
    except SpecError as refusal:
        return refusal.diagnostics
    return [*_unsupported(spec, backend), *_option_faults(spec, backend)]


def check_host(spec: CompileSpec) -> list[Diagnostic]:
    """Whether the backend is installed and the devices are present. Repeats nothing from `check_backend`."""
    try:
        backend = find_backend(spec.backend)
    except SpecError as refusal:
        return refusal.diagnostics if is_glow_only(spec.backend) else []
    try:
        require_installed(spec.backend, backend)
        present = backend.find_devices()
    except SpecError as refusal:
        return refusal.diagnostics
    except Exception as exception:  # such as a shared library that does not load
        return [
            error("backend-unavailable", f"{spec.backend} cannot start: {reason(exception)}", ("backend",))
        ]
    in_force = {
        spec.path_in_force(index, "devices"): spec.value_in_force(index, "devices")
        for index in launched_scopes(spec)
    }
    return [
        fault
        for path, devices in in_force.items()
        for fault in absent_devices(spec.backend, devices, present, backend.devices, path)
    ]


def describe(model: object) -> Model:
    """An ExportedProgram as the checks see it."""
    from compilespec.runtime.source import is_exported

    if not is_exported(model):
        message = f"a model to check is a path or an ExportedProgram, not a {type(model).__name__}"
        raise SpecError(error("not-a-model", message, hint="export a module with torch.export.export"))
    from compilespec.runtime import tracing

    return tracing.describe(model)


def _unsupported(spec: CompileSpec, backend: Backend) -> Iterator[Diagnostic]:
    for path, devices in written(spec, "devices"):
        for index, device in enumerate(devices):
            kind = split_device(device)[0]
            # The spec's own rules report a kind that no built-in backend has.
            is_reported = kind not in KINDS and type(backend).__module__.startswith("compilespec.")
            if kind not in (*backend.devices, ANY) and not is_reported:
                hint = f"it runs on {', '.join(backend.devices)}"
                yield error("unsupported", f"{spec.backend} cannot run on {kind}", (*path, index), hint=hint)
    for path, compute in written(spec, "precision", "compute"):
        if compute not in backend.precisions:
            hint = f"it has {', '.join(backend.precisions)}"
            yield error("unsupported", f"{spec.backend} cannot compute in {compute}", path, hint=hint)


def _option_faults(spec: CompileSpec, backend: Backend) -> Iterator[Diagnostic]:
    places = [(path, options) for path, options in written(spec, "backend_options") if options]
    if not places:  # spares importing jsonschema, and for some backends their library
        return
    from compilespec.runtime.options import check_options

    try:
        schema = backend.options_schema
    except ImportError:
        missing = ", ".join(module for module in backend.requires if not is_installed(module))
        message = f"these options cannot be checked without {missing or spec.backend}"
        yield from (warning("options-unchecked", message, path) for path, _ in places)
        return
    for path, options in places:
        yield from check_options(spec.backend, schema, plain(options), path)
