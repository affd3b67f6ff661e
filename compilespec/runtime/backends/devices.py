"""Which of a spec's devices are present on this host."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.runtime.libraries import reason
from compilespec.spec.devices import ANY, split_device, with_index
from compilespec.spec.scopes import launched_scopes

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def check_devices(spec: CompileSpec, backend: Backend) -> tuple[Sequence[str], list[Diagnostic]]:
    """The devices that are present, and those that this host lacks. The backend must be installed."""
    try:
        present = backend.find_devices()
    except SpecError as refusal:
        return (), refusal.diagnostics
    except Exception as exception:  # such as a shared library that does not load
        return (), [
            error("backend-unavailable", f"{spec.backend} cannot start: {reason(exception)}", ("backend",))
        ]
    in_force = {
        spec.path_in_force(index, "devices"): spec.value_in_force(index, "devices")
        for index in launched_scopes(spec)
    }
    return present, [
        fault
        for path, devices in in_force.items()
        for fault in absent_devices(spec.backend, backend, devices, present, path)
    ]


def resolve_devices(devices: Sequence[str], present: Sequence[str], kinds: Sequence[str]) -> tuple[str, ...]:
    """Replaces `any` by the first present device of the best kind. `kinds` has the best first.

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
    return f"{numbering}; CUDA stops at the first absent GPU, and the backend must be built with CUDA"
