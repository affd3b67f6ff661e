"""Reads a group from a build: torch's JSON graph, with its weights in the shared file, and no pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from compilespec.runtime.libraries import quietly
from compilespec.runtime.steps import WEIGHTS_FILE
from compilespec.runtime.torch.private import SerializedArtifact, deserialize


@quietly()
def read_group(path: Path) -> ExportedProgram:
    document, file = json.loads(path.read_bytes()), path.with_name(WEIGHTS_FILE)
    mapped = np.memmap(file, mode="c") if file.stat().st_size else None

    def weight(offset: int, dtype: str, shape: list[int], order: list[int], is_parameter: bool) -> Any:
        empty = torch.empty([shape[axis] for axis in order], dtype=getattr(torch, dtype))
        if empty.numel() and mapped is not None:
            empty = (
                torch.from_numpy(mapped[offset : offset + empty.nbytes]).view(empty.dtype).view(empty.shape)
            )
        tensor = empty.permute([order.index(axis) for axis in range(len(order))])
        return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

    weights: Any = [
        {name: weight(**each) for name, each in document[key].items()} for key in ("state", "constants")
    ]
    graph = json.dumps(document["program"]).encode()
    return deserialize(SerializedArtifact(graph, weights[0], weights[1], b""))
