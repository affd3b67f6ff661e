"""Holds float32 to float32. Some of torch's process-wide switches lower it, on CUDA by default."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_backends: Any = torch.backends
_LIBRARIES = {
    "cpu": (_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
    "cuda": (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
}
_SWITCHES = (*_LIBRARIES["cpu"], *_LIBRARIES["cuda"])
_lock = threading.Lock()
_restore = contextlib.ExitStack()
_holders = 0


@contextlib.contextmanager
def exact_float32(kind: str = "cpu") -> Iterator[None]:
    """Switches TF32 and bfloat16 shortcuts off, until the last thread has left the block."""
    global _holders
    with _lock:
        if any(each.fp32_precision in ("tf32", "bf16") for each in _LIBRARIES.get(kind, ())):
            _pin()
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _restore.close()


def _pin() -> None:
    for switch in _SWITCHES:
        _restore.callback(_put_back, switch, switch.fp32_precision)
    # torch's older switches must agree with these, or reading one raises. It may do so already.
    with contextlib.suppress(RuntimeError):
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(RuntimeError):
        before, _backends.cudnn.allow_tf32 = _backends.cudnn.allow_tf32, False
        _restore.callback(setattr, _backends.cudnn, "allow_tf32", before)  # only if it could be set
    for switch in _SWITCHES:
        switch.fp32_precision = "ieee"


def _put_back(switch: Any, precision: str) -> None:
    switch.fp32_precision = "none"  # If it followed a more general switch, it goes on doing so.
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
