"""Makes model.pt2 and model.onnx, a tiny transformer encoder with random weights. Needs torch."""

import re
from pathlib import Path

import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH = 64, 16, 8


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        return torch.softmax(query @ key.transpose(1, 2) / WIDTH**0.5, dim=-1) @ value


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.activation = nn.GELU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.activation(self.up(x)))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = FeedForward()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(x + self.attention(x))
        return x + self.mlp(x)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = layer(x)
        return x


def main() -> None:
    torch.manual_seed(0)
    input_ids = torch.randint(VOCABULARY, (2, LENGTH))
    batch = torch.export.Dim("batch", min=1, max=64)
    program = torch.export.export(Encoder().eval(), (input_ids,), dynamic_shapes=({0: batch},))
    for node in program.graph.nodes:
        # Keep each operator's own source line, without the folders of the machine it was traced on.
        frames = re.findall(r'export_model\.py", line .*\n.*', node.meta.get("stack_trace") or "")
        node.meta["stack_trace"] = f'File "{frames[-1]}' if frames else None
        node.meta.pop("from_node", None)
    torch.export.save(program, Path(__file__).with_name("model.pt2"))
    torch.onnx.export(program, verbose=False).save(Path(__file__).with_name("model.onnx"))


if __name__ == "__main__":
    main()
