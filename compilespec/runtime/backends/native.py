"""`native_options`: what a spec asks of a backend, for a launcher that calls that backend by itself."""

from typing import Any

from compilespec.core.diagnostics import SpecError, error, raise_or_warn, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.report import Outcome
from compilespec.core.settings import locate
from compilespec.runtime.backends import find_backend, is_installed, lacking_packages, options_for
from compilespec.runtime.backends.devices import check_devices, resolve_devices
from compilespec.runtime.backends.protocol import Target, optional
from compilespec.runtime.backends.rules import fit
from compilespec.runtime.libraries import failing_as
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.globs import is_glob
from compilespec.spec.scopes import input_set_places
from compilespec.spec.sections import Axis


def only_profile(spec: CompileSpec) -> int | None:
    """Finds the profile to take when none is named. Of several, none may differ in what a backend is told."""
    told = ("backend_options", "devices", "precision", "quantization", "axes")
    if spec.profiles[1:] and (
        spec.axes or any(path[0] in told for each in spec.profiles for path in each._overrides)
    ):
        fault = error(
            "no-such-input-set", "the options differ among the profiles", ("profiles",), hint="pass profile="
        )
        raise SpecError(locate(spec, [fault]))
    return 0 if len(spec.profiles) == 1 else None


def native_options(spec: CompileSpec, device: str | None) -> tuple[dict[str, Any], list[Outcome]]:
    """Gives the keyword arguments, and what they do with each setting. The spec has at most one profile."""
    backend = find_backend(spec.backend)
    if (translate := optional(backend, "native_options")) is None:
        message = f"{spec.backend} has no entry point that takes these options"
        raise SpecError(error("unsupported", message, ("backend",), hint="use `launch`"))
    if not all(map(is_installed, backend.requires)):
        raise SpecError(lacking_packages(spec.backend, backend, "onnx"))
    present, faults = check_devices(spec, backend)
    raise_or_warn(locate(spec, [*fit(spec, backend, present), *faults]))
    devices = resolve_devices(spec.devices, present, backend.devices)
    [chosen] = resolve_devices([device], present, backend.devices) if device else devices[:1]
    shapes, described = _shapes(spec)
    target = Target(
        device=chosen if chosen in devices else devices[0],
        precision=spec.precision.compute,
        keeps_float32=bool(spec.precision.keep_fp32),
        options=options_for(backend, spec.backend_options),
        use_cache=True,
        activations=spec.quantization.activations if spec.quantization.weights else None,
        shapes=shapes,
    )
    with failing_as("bad-option", f"{spec.backend} refuses these options", ("backend_options",)):
        keywords, applies, idle = translate(target)
    if chosen not in devices or ("device" in applies and devices[1:] and not device):
        message = f"these options are for one device, which must be one of {', '.join(devices)}"
        raise SpecError(error("bad-device", message, ("devices",), hint=f"pass device={devices[0]!r}"))
    settings: dict[str, list[KeyPath]] = {
        "device": [("devices", devices.index(chosen)) if devices[1:] else ("devices",)],
        "precision": [("precision", "compute")],
        "shapes": described,
    }
    paths = [("backend",), *(path for each in applies for path in settings[each])]
    paths += (("backend_options", name) for name in spec.backend_options if name not in idle)
    outcomes = [Outcome(path, None, "handed-over", "in native_options") for path in paths]
    outcomes += (Outcome(("backend_options", name), note=why) for name, why in idle.items())
    unused = (
        warning("no-effect", f"this has no effect: {why}", ("backend_options", name))
        for name, why in idle.items()
    )
    raise_or_warn(locate(spec, unused))
    return keywords, outcomes


def _shapes(spec: CompileSpec) -> tuple[dict[str, list[list[int]]], list[KeyPath]]:
    """Gives the shapes that span the input sets, for each named input, and the settings that gave them."""
    found: dict[str, list[list[list[int]]]] = {}
    paths: list[KeyPath] = []
    for _, path, entries in input_set_places(spec):
        for entry in (each for each in entries or () if each.name and not is_glob(each.name)):
            sizes = [_extremes(size, spec.axes.get(str(size))) for size in entry.shape]
            if sizes and all(sizes):
                found.setdefault(str(entry.name), []).append(sizes)
                paths += [path, *(("axes", size) for size in entry.shape if isinstance(size, str))]
    shapes = {}
    for name, sets in found.items():
        axes = [list(zip(*axis, strict=True)) for axis in zip(*sets, strict=True)]
        shapes[name] = [
            [min(each[0]) for each in axes],
            [each[1][0] for each in axes],
            [max(each[2]) for each in axes],
        ]
    return shapes, paths


def _extremes(size: int | str, axis: Axis | None) -> list[int]:
    if isinstance(size, int):
        return [size] * 3
    if axis is None or axis.max is None:
        return []
    return [1 if axis.min is None else axis.min, axis.max if axis.typical is None else axis.typical, axis.max]
