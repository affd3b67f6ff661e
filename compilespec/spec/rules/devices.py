"""Rules for `devices` and `replicas`."""

from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, error
from compilespec.core.suggest import did_you_mean
from compilespec.spec.backend_names import BUILT_IN_BACKENDS, GLOW_BACKENDS
from compilespec.spec.devices import ANY, KINDS, TORCHS_NAMES, split_device, with_index
from compilespec.spec.scopes import Spec, written

_MAX_REPLICAS = 1024


def device_lists(spec: Spec) -> Iterator[Diagnostic]:
    # A backend from another package may bring kinds of its own.
    kinds_are_known = spec.backend in (*BUILT_IN_BACKENDS, *GLOW_BACKENDS)
    for path, devices in written(spec, "devices"):
        seen = set()
        for index, device in enumerate(devices):
            kind, here = split_device(device)[0], (*path, index)
            if with_index(device) in seen:
                yield error(
                    "repeated-device", f"{device} is listed twice", here, hint="for more copies, set replicas"
                )
            elif device == ANY and len(set(devices)) > 1:
                hint = "every listed device is used, so this is not a list of fallbacks"
                yield error("any-with-devices", "any cannot be listed with other devices", here, hint=hint)
            elif kinds_are_known and kind not in (*KINDS, ANY):
                hint = did_you_mean(kind, KINDS) or f"the kinds are {', '.join(KINDS)}"
                if meant := TORCHS_NAMES.get(kind):
                    hint = f"write {device.replace(kind, meant)}"
                yield error("bad-device", f"there is no kind of device called {kind!r}", here, hint=hint)
            seen.add(with_index(device))


def replica_counts(spec: Spec) -> Iterator[Diagnostic]:
    for path, replicas in written(spec, "replicas"):
        if replicas > _MAX_REPLICAS:
            yield error(
                "too-many-replicas", f"a device takes at most {_MAX_REPLICAS} copies, not {replicas}", path
            )
