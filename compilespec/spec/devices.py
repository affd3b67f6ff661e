"""Device names: `cpu`, `cuda:1`, `any`."""

import re
from typing import Any

from compilespec.core.diagnostics import SpecError, error, quoted

ANY = "any"
KINDS = ("cpu", "cuda", "xpu", "mps", "npu")
_SINGLE = ("cpu", "mps", ANY)
_OWN_KIND = r"[a-z][a-z0-9_]{0,30}(-[a-z][a-z0-9_]{0,30}){0,3}(:(0|[1-9][0-9]{0,2}))?"  # such as local-task
_MAX_INDEX = 127  # torch keeps the index in a signed byte, so that cuda:256 silently becomes cuda:0.
_OTHER_NAMES = {"auto": ANY, "xpux": ANY, "cpux": "cpu"}
TORCHS_NAMES = {"rocm": "cuda", "hip": "cuda", "metal": "mps"}  # A plug-in may have these kinds as they are.


def split_device(device: str) -> tuple[str, int | None]:
    kind, _, index = device.partition(":")
    return kind, int(index) if index else None


def with_index(device: str) -> tuple[str, int]:
    """Gives the same for a device that is written with the index 0, and without it."""
    return split_device(device)[0], split_device(device)[1] or 0


def _refusal(value: Any, problem: str, hint: str | None = None) -> SpecError:
    return SpecError(error("bad-device", f"{quoted(value)} {problem}", hint=hint))


def canonical_device(value: Any) -> Any:
    if isinstance(value, dict) and len(value) == 1:
        hint = "write it with no space after the colon, as in cuda:0"
        raise _refusal(value, "is no device", hint)
    if type(value) is int:
        raise _refusal(value, "does not say what kind of device it is", "write it as in cuda:0")
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"([a-z][a-z_]{0,30}?)(?:([:._ ]*)(-?[0-9]{1,30}))?", value.strip().lower())
    if match is None and re.fullmatch(_OWN_KIND, value.strip().lower()):
        return value.strip().lower()
    if match is None:
        raise _refusal(
            value, "is no device", "give each device its own entry, as in [cpu] or [cuda:0, cuda:1]"
        )
    kind, separator, digits = match.groups()
    index = int(digits or 0)
    if kind in ("gpu", "gpux"):
        hint = f"write cuda:{index} for NVIDIA or AMD, xpu:{index} for Intel, or mps for Apple"
        raise _refusal(value, "means different things to different tools", hint)
    if not 0 <= index <= (0 if kind in _SINGLE else _MAX_INDEX):
        hint = f"write {kind}" if kind in _SINGLE else f"an index runs from 0 to {_MAX_INDEX}"
        raise _refusal(value, "has an impossible index", hint)
    meant = _OTHER_NAMES.get(kind, kind)
    name = meant if meant in _SINGLE or (kind == "metal" and not digits) else f"{meant}:{index}"
    if meant != kind or (digits and (separator != ":" or digits != str(index) or kind == ANY)):
        raise _refusal(value, "is not how a device is spelt here", f"write {name}")
    return name
