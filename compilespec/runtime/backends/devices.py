"""Which of a spec's devices are present on this host, and whether each can do what is asked of it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compilespec.core.diagnostics import Diagnostic, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.shapes.signature import tensor_inputs
from compilespec.model.shapes.symbols import evaluate
from compilespec.runtime.backends import options_for
from compilespec.runtime.backends.protocol import Backend, Demand, optional
from compilespec.runtime.jobs import Job
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.devices import ANY, split_device, with_index
from compilespec.spec.rules.purposes import except_for

_VARIABLE = "CUDA_VISIBLE_DEVICES"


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
    """`any` is at fault only if no device can do it, and then for the reasons of the last."""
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


def resolve_devices(devices: Sequence[str], present: Sequence[str], kinds: Sequence[str]) -> tuple[str, ...]:
    """`any` becomes the first present device of the best kind. `kinds` has the best first.

    Each is spelt as the backend spells it, which may be without the index 0.
    """
    if tuple(devices) != (ANY,):
        spellings = {with_index(each): each for each in present}
        return tuple(spellings.get(with_index(each), each) for each in devices)
    return tuple(device for kind in kinds for device in present if split_device(device)[0] == kind)[:1]


def absent_devices(
    name: str, backend: Backend, devices: Sequence[str], present: Sequence[str], path: KeyPath
) -> Iterator[Diagnostic]:
    kinds = backend.devices
    found = f"{name} finds {', '.join(present) or 'no device'} here"
    for index, device in enumerate(devices):
        kind, number = split_device(device)
        if device == ANY and not resolve_devices(devices, present, kinds):
            yield error("device-absent", f"no device can be used: {found}", (*path, index))
        elif kind in kinds and with_index(device) not in map(with_index, present):
            visible = sum(other.startswith("cuda:") for other in present)
            hint = explain_visible_devices(number or 0, visible) if kind == "cuda" else None
            hint = optional(backend, "why_absent")(device) or hint
            yield error("device-absent", f"{device} is not present: {found}", (*path, index), hint=hint)


def explain_visible_devices(wanted: int, visible: int) -> str | None:
    """What `CUDA_VISIBLE_DEVICES` has to do with `cuda:WANTED` being absent, when `visible` GPUs are seen."""
    value = os.environ.get(_VARIABLE)
    if value is None:
        return None if visible else "CUDA needs an NVIDIA driver, and a build of the backend that has CUDA"
    setting = f"{_VARIABLE} is {quoted(value)}"
    entries: list[str] = []
    for entry in (entry.strip() for entry in value.split(",")):
        digits = entry[: len(entry) - len(entry.lstrip("0123456789"))]  # CUDA drops what follows the digits
        if not digits and not entry.startswith(("GPU-", "MIG-")):
            break
        entries.append((digits.lstrip("0") or "0") if digits else entry)
    if not entries:
        return f"{setting}, which hides every GPU; it takes indices or UUIDs, as in 0,1"
    if len(set(entries)) < len(entries):
        return f"{setting}, and a repeated entry makes CUDA fail to start"
    numbering = f"{setting}, and the GPUs that it lists are numbered from 0"
    if str(wanted) in entries and entries.index(str(wanted)) != wanted:
        return f"{numbering}: write cuda:{entries.index(str(wanted))} for GPU {wanted}"
    if wanted >= len(entries):
        return f"{numbering}: the last is cuda:{len(entries) - 1}"
    return f"{numbering}; the list is cut at its first absent GPU, and the backend's build must have CUDA"
