"""Rules of a spec against what its backend declares, and against this host. Neither compiles anything."""

from collections.abc import Iterator, Sequence

from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors, warning
from compilespec.model.graph import Model
from compilespec.model.outputs import SKIP
from compilespec.runtime.backends import backends_for, is_installed, options_for, own_name
from compilespec.runtime.backends.demands import Needs, objections
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.runtime.libraries import reason
from compilespec.spec.backend_names import BUILT_IN_BACKENDS
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.devices import ANY, KINDS, split_device
from compilespec.spec.plug_ins import class_of_options
from compilespec.spec.rules.options import of_their_class
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import launched_scopes, options_to_check, written


@except_for(dump="warning")  # the file may be meant for another machine
def fit(spec: CompileSpec, backend: Backend | SpecError, present: Sequence[str] = ()) -> Iterator[Diagnostic]:
    """Whether there is such a backend, with the devices, precisions and options that the spec asks for.

    Its library is only asked where it has started, and found these devices `present`.
    """
    if isinstance(backend, SpecError):
        yield from backend.diagnostics
    else:
        found = [*dict.fromkeys(_unsupported(spec, backend)), *_option_faults(spec, backend, present)]
        yield from found
        if not has_errors(found) and not has_errors(of_their_class(spec)):  # The spec's rules tell of those.
            yield from dict.fromkeys(_objections(spec, backend, present))


@except_for(dump="warning", tune="warning")
def takes(spec: CompileSpec, backend: Backend, model: Model) -> Iterator[Diagnostic]:
    if model.format not in optional(backend, "formats"):
        message = f"{spec.backend} cannot run {'an ONNX' if model.format == 'onnx' else 'a torch'} model"
        yield error(
            "unsupported", message, ("backend",), hint=f"use {' or '.join(backends_for(model.format))}"
        )


def own_rules(spec: CompileSpec, backend: Backend, model: Model | None) -> list[Diagnostic]:
    """Runs the backend's own `check`, if its options are sound."""
    if has_errors(of_their_class(spec)):
        return []
    try:
        found = optional(backend, "check")(spec, model) or ()
        return [each for each in found if isinstance(each, Diagnostic)]
    except SpecError as refusal:
        return refusal.diagnostics
    except Exception as exception:
        return [
            error(
                "backend-unavailable",
                f"the rules of {spec.backend} failed: {reason(exception)}",
                ("backend",),
            )
        ]


def _objections(spec: CompileSpec, backend: Backend, present: Sequence[str]) -> Iterator[Diagnostic]:
    for profile in launched_scopes(spec):
        yield from objections(
            spec, backend, profile, Needs(spec.value_in_force(profile, "replicas"), {}, present)
        )


def _unsupported(spec: CompileSpec, backend: Backend) -> Iterator[Diagnostic]:
    for path, devices in written(spec, "devices"):
        for index, device in enumerate(devices):
            kind = split_device(device)[0]
            # The spec's own rules report a kind that no built-in backend has.
            is_reported = kind not in KINDS and spec.backend in BUILT_IN_BACKENDS
            if kind not in (*backend.devices, ANY) and not is_reported:
                hint = f"it runs on {', '.join(backend.devices)}"
                yield error("unsupported", f"{spec.backend} cannot run on {kind}", (*path, index), hint=hint)
    for path, compute in written(spec, "precision", "compute"):
        if compute not in backend.precisions:
            hint = f"it has {', '.join(backend.precisions)}"
            yield error("unsupported", f"{spec.backend} cannot compute in {compute}", path, hint=hint)
    if spec.padding.skip and "onnx" not in optional(backend, "formats"):
        yield error(
            "unsupported", f"{spec.backend} cannot skip padding", SKIP, hint="use onnxruntime or openvino"
        )
    modes = optional(backend, "quantisations")
    for scope in (
        each for each in launched_scopes(spec) if spec.value_in_force(each, "quantization", "weights")
    ):
        if not modes:
            path, hint = spec.path_in_force(scope, "quantization", "weights"), "use onnxruntime or openvino"
            yield error("unsupported", f"{spec.backend} cannot run int8 weights", path, hint=hint)
        elif (mode := spec.value_in_force(scope, "quantization", "activations")) not in modes:
            path, hint = (
                spec.path_in_force(scope, "quantization", "activations"),
                f"it has {', '.join(modes)}",
            )
            yield error("unsupported", f"{spec.backend} has no {mode} activations", path, hint=hint)


def _option_faults(spec: CompileSpec, backend: Backend, present: Sequence[str]) -> Iterator[Diagnostic]:
    places = options_to_check(spec)
    # Ours require no option, which spares importing jsonschema, and for some backends their library.
    if class_of_options(backend) or (own_name(backend) and not any(places.values())):
        return
    from compilespec.runtime.backends.options import check_options

    try:
        schema = optional(backend, "options_schema")
    except SpecError as refusal:
        yield from refusal.diagnostics
        return
    except ImportError:
        missing = ", ".join(module for module in backend.requires if not is_installed(module))
        message = f"these options cannot be checked without {missing or spec.backend}"
        yield from (warning("options-unchecked", message, path) for path in places if places[path])
        return
    listed = optional(backend, "listed_names") if present else tuple
    for path, options in places.items():
        yield from check_options(spec.backend, schema, options_for(backend, options), path, listed)
