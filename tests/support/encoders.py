"""A tiny text encoder, in the spellings that models have."""

import torch
from torch import nn

from support.onnx_models import exported


class Encoder(nn.Module):
    def __init__(self, head="tokens"):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.embedding, self.positions = head, nn.Embedding(64, 32), nn.Embedding(64, 32)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.mix = nn.Conv1d(32, 32, 3, padding=1)

    def forward(self, ids, mask):
        x = self.embedding(ids) + self.positions(torch.arange(ids.shape[1]))
        for layer in self.layers:
            x = layer(x, mask.bool()[:, None, None, :])
        if self.head == "convolution":  # It reads the neighbours, padding or not.
            return self.mix(x.transpose(1, 2)).transpose(1, 2)
        return x[:, 0] if self.head == "first" else x.mean(1) if self.head == "mean" else x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.up, self.down, self.norm = nn.Linear(32, 64), nn.Linear(64, 32), nn.LayerNorm(32)

    def forward(self, x, mask):
        heads = (
            each(x).view(*x.shape[:2], 4, 8).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).reshape(x.shape)
        x = self.norm(x + self.out(mixed))
        return self.norm(x + self.down(nn.functional.gelu(self.up(x))))


def batch(*rows):
    """Each row is a mask, written as its digits."""
    mask = torch.tensor([list(map(int, each)) for each in rows])
    return torch.randint(64, mask.shape, generator=torch.Generator().manual_seed(len(rows))), mask


def saved_encoder(folder, head="tokens", suffix=".pt2"):
    """Gives the module and its file. An old `.14.onnx` has no shapes, and its norms are spelt out."""
    module, given, path = Encoder(head).eval(), batch("11111", "11100"), folder / f"{head}{suffix}"
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=64)}
    if suffix == ".pt2":
        torch.export.save(torch.export.export(module, given, dynamic_shapes=(axes, axes)), path)
    elif suffix == ".onnx":
        exported(path, module, *given, dynamic_shapes=(axes, axes), external_data=False)
    else:
        named = {name: {0: "batch", 1: "tokens"} for name in ("ids", "mask")}
        exported(
            path, module, *given, dynamo=False, opset_version=14, input_names=list(named), dynamic_axes=named
        )
    return module, path
