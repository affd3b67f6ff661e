"""Whether each of a spec's devices can do what is asked of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compilespec.core.diagnostics import Diagnostic, error
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.shapes.signature import tensor_inputs
from compilespec.model.shapes.symbols import evaluate
from compilespec.runtime.backends import options_for
from compilespec.runtime.backends.devices import resolve_devices
from compilespec.runtime.backends.protocol import Backend, Demand, optional
from compilespec.runtime.jobs import Job
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.devices import ANY
from compilespec.spec.rules.purposes import except_for


class Needs(NamedTuple):
    """The part of a `Demand` that no setting gives."""

    copies: int
    dynamic_axes: Mapping[str, int | None]
    present: Sequence[str]  # on the host, if that is being checked


def _dynamic_axes(input_set: InputSet) -> dict[str, int | None]:
    return {
        f"axis {axis} of {name}": largest
        for name, traced in tensor_inputs(input_set.model).items()
        for axis, (size, largest) in enumerate(
            zip(traced.shape, input_set.extremes(traced.shape)[2], strict=True)
        )
        if evaluate(size, input_set.sizes) is None
    }


def objections(
    spec: CompileSpec, backend: Backend, profile: int | None, needs: Needs
) -> Iterator[Diagnostic]:
    """Reports what the devices cannot do. `any` fails only if all do, and gives the last one's reasons."""
    for index, device in enumerate(spec.value_in_force(profile, "devices")):
        choices = (
            (needs.present or backend.devices)
            if device == ANY
            else resolve_devices([device], needs.present, ())
        )
        found = [_objections_to(spec, backend, profile, each, needs) for each in choices]
        for setting, why in found[-1].items() if all(found) else ():
            key, _, rest = setting.partition(".")
            path = spec.path_in_force(profile, *filter(None, (key, rest)))
            code = "bad-option" if key == "backend_options" else "unsupported"
            message = f"{spec.backend} cannot do this on {choices[-1]}: {why}"
            yield error(code, message, (*path, index) if key == "devices" else path)


@except_for(tune="warning", dump="skip")  # Both run on the CPU, whatever the spec's devices.
def place_jobs(
    spec: CompileSpec, backend: Backend, jobs: Sequence[Job], present: Sequence[str]
) -> list[Diagnostic]:
    """Resolves each job's `any`, now that its shapes are known, and gives what its devices cannot do."""
    copies = sum(job.spec.replicas * job.share.groups for job in jobs)
    faults: list[Diagnostic] = []
    for job in jobs:
        profile, needs = job.input_set.profile, Needs(copies, _dynamic_axes(job.input_set), present)
        faults += objections(spec, backend, profile, needs)
        able = [each for each in present if not _objections_to(spec, backend, profile, each, needs)]
        job.devices = resolve_devices(job.devices, able or present, backend.devices)
    return list(dict.fromkeys(faults))


def _objections_to(
    spec: CompileSpec, backend: Backend, profile: int | None, device: str, needs: Needs
) -> Mapping[str, str]:
    def setting(*path: str) -> Any:
        return spec.value_in_force(profile, *path)

    demand = Demand(
        device=device,
        precision=setting("precision", "compute"),
        keeps_float32=bool(setting("precision", "keep_fp32")),
        options=options_for(backend, setting("backend_options")),
        copies=needs.copies,
        dynamic_axes=needs.dynamic_axes,
        on_host=bool(needs.present),
        activations=setting("quantization", "weights") and setting("quantization", "activations"),
    )
    found: Mapping[str, str] = optional(backend, "objections")(demand)
    return found
