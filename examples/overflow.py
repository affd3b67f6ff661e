"""Makes overflow.pt2 and .onnx, a tiny model that gives all zeros in float16, and batches. Needs torch."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import nn

WIDTH = 16


class RMSNorm(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        variance = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(variance + 1e-6)


class Block(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.norm = RMSNorm()
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.down.weight.data *= gain

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


class Net(nn.Module):
    """As in large transformers, the values grow from block to block, until their squares pass 65504."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(Block(gain=100), Block(gain=5000))
        self.norm = RMSNorm()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.blocks(x))


def main() -> None:
    torch.manual_seed(0)
    folder = Path(__file__).parent
    program = torch.export.export(Net().eval(), (torch.randn(4, WIDTH),))
    for node in program.graph.nodes:
        # Keep each operator's own source line, without the folders of the machine it was traced on.
        frames = re.findall(r'overflow\.py", line .*\n.*', node.meta.get("stack_trace") or "")
        node.meta["stack_trace"] = f'File "{frames[-1]}' if frames else None
        node.meta.pop("from_node", None)
    torch.export.save(program, folder / "overflow.pt2")
    torch.onnx.export(program, verbose=False).save(folder / "overflow.onnx")
    for number in (1, 2, 3):
        np.savez(folder / f"overflow-{number}.npz", x=torch.randn(4, WIDTH).numpy())


if __name__ == "__main__":
    main()
