"""Plain PyTorch: the reference, with true 16-bit arithmetic. It also runs what a plan leaves out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from compilespec.runtime.backends.protocol import Compiled, Group, Target

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_PRODUCTS = ("linear", "matmul", "mm", "attention", "einsum")


class Adapter:
    requires = ("torch",)
    arrays: Literal["torch"] = "torch"
    devices = ("cuda", "xpu", "mps", "cpu")
    precisions = ("float32", "float16", "bfloat16")

    @property
    def options_schema(self) -> Mapping[str, Any]:
        return {"type": "object", "additionalProperties": False}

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

    def compile(self, group: Group, target: Target) -> Compiled:
        from compilespec.runtime.formats.torch.graph import move_to_device, weights_of

        program = move_to_device(group.program(), target.device)
        forward = functools.partial(program.graph_module.forward, *weights_of(program).values())
        return Compiled(
            run=in_inference(forward, target.device),
            device=target.device,
            precision=precision_in_force(program, target),
        )


def in_inference(forward: Callable[..., Any], device: str) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Without gradients, and without the caller's autocast, which would override the spec's precision."""
    import torch

    kind = torch.device(device).type

    def run(inputs: Sequence[Any]) -> Any:
        with torch.no_grad():
            if not torch.is_autocast_enabled(kind):
                return forward(*inputs)
            with torch.autocast(kind, enabled=False):
                return forward(*inputs)

    return run


def precision_in_force(program: ExportedProgram, target: Target) -> str:
    """torch has process-wide switches that lower float32 products and convolutions, such as to TF32."""
    import torch

    from compilespec.runtime.formats.torch.operators import op_name

    backends: Any = torch.backends
    products, convolutions = backends.mkldnn.matmul, backends.mkldnn.conv
    if target.device.startswith("cuda"):
        products, convolutions = backends.cuda.matmul, backends.cudnn.conv
    ops = {op_name(node) for node in program.graph.nodes}
    for switch, words in ((products, _PRODUCTS), (convolutions, ("conv",))):
        lowered = {"tf32": "tensorfloat32", "bf16": "bfloat16"}.get(switch.fp32_precision)
        if lowered and target.precision == "float32" and any(word in op for op in ops for word in words):
            return lowered
    return target.precision
