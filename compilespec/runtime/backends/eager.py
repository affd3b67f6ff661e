"""Plain PyTorch: the reference, with true 16-bit arithmetic. It also runs what a plan leaves out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from compilespec.runtime.backends.protocol import Compiled, Group, NativeOptions, Target


class Adapter:
    requires = ("torch",)
    extra = "torch"
    arrays: Literal["torch"] = "torch"
    devices = ("cuda", "xpu", "mps", "cpu")
    precisions = ("float32", "float16", "bfloat16")

    def version(self) -> str:
        import torch

        return str(torch.__version__)

    def find_devices(self) -> list[str]:
        import torch

        return [
            *(
                f"cuda:{index}"
                for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
            ),
            *(f"xpu:{index}" for index in range(torch.xpu.device_count())),
            *(["mps"] if torch.backends.mps.is_available() else []),
            "cpu",
        ]

    def native_options(self, target: Target) -> NativeOptions:
        return NativeOptions({"backend": "eager"})

    def compile(self, group: Group, target: Target) -> Compiled:
        from compilespec.runtime.torch.graph import move_to_device, weights_of

        program = move_to_device(group.program(), target.device)
        forward = functools.partial(program.graph_module.forward, *weights_of(program).values())
        return Compiled(
            run=in_inference(forward, target.device), device=target.device, precision=target.precision
        )


def in_inference(forward: Callable[..., Any], device: str) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Wraps a call to run without gradients, autocast or TF32, which would override the precision."""
    import torch

    from compilespec.runtime.torch.exact_float32 import exact_float32

    kind = torch.device(device).type

    def run(inputs: Sequence[Any]) -> Any:
        with torch.no_grad(), exact_float32(kind):
            if not torch.is_autocast_enabled(kind):
                return forward(*inputs)
            with torch.autocast(kind, enabled=False):
                return forward(*inputs)

    return run
