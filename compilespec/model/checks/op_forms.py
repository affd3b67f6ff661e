"""The other forms that an op may have in a traced model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compilespec.model.graph import Node

# What an op becomes in `run_decompositions()`, or in an older torch's export.
_DECOMPOSED = {
    "adaptive_avg_pool2d": ("_adaptive_avg_pool2d",),
    "batch_norm": (
        *("_native_batch_norm_legit_no_training", "_native_batch_norm_legit_functional"),
        *("_native_batch_norm_legit", "native_batch_norm"),
    ),
    "chunk": ("split_with_sizes", "split"),
    "contiguous": ("clone",),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), ("convolution",)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), ("convolution",)),
    "dropout": ("native_dropout",),
    "flatten": ("view",),
    "group_norm": ("native_group_norm",),
    "layer_norm": ("native_layer_norm",),
    "linear": ("addmm", "mm"),
    "log_softmax": ("_log_softmax",),
    "masked_fill": ("where",),
    "matmul": ("bmm", "mm"),
    "max_pool2d": ("max_pool2d_with_indices",),
    "max_pool3d": ("max_pool3d_with_indices",),
    "pad": ("constant_pad_nd",),
    "reshape": ("view", "_unsafe_view"),
    "softmax": ("_softmax",),
    "split": ("split_with_sizes",),
    "t": ("permute",),
    "to": ("_to_copy",),
    "transpose": ("permute",),
}


@dataclass(frozen=True)
class OpForm:
    description: str  # completes "the model has only ..."
    nodes: list[Node]


def other_forms(op: str, operators: Sequence[Node]) -> Iterator[OpForm]:
    """Yields the forms that the model has of an op that it lacks, the likeliest first."""
    namespace, _, name = op.rpartition("::")
    plain = name.removesuffix("_")

    def having(*names: str) -> list[Node]:
        ops = {f"{namespace}::{other}" for other in names}
        return [node for node in operators if node.op in ops]

    forms = [
        OpForm("its in-place form", having(f"{name}_")),
        OpForm("its out-of-place form", having(plain)),
        # Tracing notes the function that the user called, whatever it turned into.
        OpForm(
            "its decomposed form", [node for node in operators if _called_function(node) in (name, plain)]
        ),
        OpForm("its decomposed form", having(*_DECOMPOSED.get(plain, ()))),
        OpForm(
            "what it is a decomposition of",
            having(*(whole for whole, parts in _DECOMPOSED.items() if name in parts)),
        ),
    ]
    return (form for form in forms if form.nodes)


def _called_function(node: Node) -> str:
    return node.torch_fn[-1].rpartition(".")[2] if node.torch_fn and not node.is_bookkeeping else ""
