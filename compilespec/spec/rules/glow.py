"""Rules that come from how Glow itself behaves."""

from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, error, warning
from compilespec.spec.backend_names import GLOW_BACKENDS
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import Spec, scopes_that_set

_DEVICE_KEYS = ("num_devices", "scan_devices", "available_devices", "saturate_host", "saturate_k_devices")
_DUMP_KEYS = ("write_to_onnx", "randomize_constants", "write_without_randomize")


def device_settings(spec: Spec) -> Iterator[Diagnostic]:
    scopes = scopes_that_set(spec, *(("glow", key) for key in _DEVICE_KEYS))
    yield from dict.fromkeys(fault for scope in scopes for fault in _device_faults(spec, scope))


@except_for(dump="skip")  # Glow's dump settings play no part in ours
def true_weights(spec: Spec) -> Iterator[Diagnostic]:
    for scope in scopes_that_set(spec, *(("glow", key) for key in _DUMP_KEYS)):
        writes, randomises, permitted = (spec.value_in_force(scope, "glow", key) for key in _DUMP_KEYS)
        if writes and not randomises and not permitted:
            hint = "set glow.randomize_constants, or glow.write_without_randomize to allow it"
            path = spec.path_in_force(scope, "glow", "write_to_onnx")
            yield error(
                "dumps-true-weights", "Glow refuses to dump the true weights unasked", path, hint=hint
            )


def counted_differently(spec: Spec) -> Iterator[Diagnostic]:
    if spec.backend in GLOW_BACKENDS:
        return
    neutral = {
        "min_group_size": (0, 1),
        "max_group_size": (None,),
        "start_index": (None, 0),
        "end_index": (None,),
    }
    for key, values in neutral.items():
        origin = spec.origin_of(("fusion", key))
        if origin is not None and origin.bc_version == 0 and getattr(spec.fusion, key) not in values:
            message = f"Glow counted constants too, and {spec.backend} counts only operators"
            hint = "check the groups with `compilespec plan`, and write the value in your own spec"
            yield warning("glow-counts-constants", message, ("fusion", key), hint=hint)


def _device_faults(spec: Spec, scope: int | None) -> Iterator[Diagnostic]:
    created, scans, available, saturates, wanted = (
        spec.value_in_force(scope, "glow", key) for key in _DEVICE_KEYS
    )
    count = None if scans or created < 0 else created
    if count == 0:
        yield error(
            "glow-devices", "Glow would have no device", spec.path_in_force(scope, "glow", "num_devices")
        )
        return
    usable = set()
    for index, position in enumerate(available):
        here = (*spec.path_in_force(scope, "glow", "available_devices"), index)
        if position < 0 or (count is not None and position >= count):
            known = "positions start at 0" if position < 0 else f"glow.num_devices is {count}"
            yield error("glow-devices", f"Glow would silently skip device {position}: {known}", here)
        elif position in usable:
            yield warning("repeated-device", f"device {position} is listed twice", here)
        elif position > 0 and count is None and not scans:
            message = f"device {position} exists only if earlier code created it; by itself Glow creates one"
            yield warning("glow-devices", message, here, hint="set glow.num_devices or glow.scan_devices")
        usable.add(position)
    present = len(usable) or count
    if saturates and present is not None and wanted > present:
        path = spec.path_in_force(scope, "glow", "saturate_k_devices")
        yield warning("glow-devices", f"Glow cannot saturate {wanted} devices, as it has {present}", path)
