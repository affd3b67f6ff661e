"""Which of a spec's devices are present on this host."""

import os
from collections.abc import Iterator, Sequence

from compilespec.core.diagnostics import Diagnostic, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.spec.devices import ANY, split_device

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def resolve_devices(devices: Sequence[str], present: Sequence[str], kinds: Sequence[str]) -> tuple[str, ...]:
    """`any` becomes the first present device of the best kind. `kinds` has the best first."""
    if tuple(devices) != (ANY,):
        return tuple(devices)
    return tuple(device for kind in kinds for device in present if split_device(device)[0] == kind)[:1]


def absent_devices(
    backend: str, devices: Sequence[str], present: Sequence[str], kinds: Sequence[str], path: KeyPath
) -> Iterator[Diagnostic]:
    found = f"{backend} finds {', '.join(present) or 'no device'} here"
    for index, device in enumerate(devices):
        kind, number = split_device(device)
        if device == ANY and not resolve_devices(devices, present, kinds):
            yield error("device-absent", f"no device can be used: {found}", (*path, index))
        elif kind in kinds and device not in present:
            visible = sum(other.startswith("cuda:") for other in present)
            hint = explain_visible_devices(number or 0, visible) if kind == "cuda" else None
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
