"""A group as a build stores it: torch's JSON graph, with its weights in the shared file, and no pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.formats.torch.graph import Draft, as_bytes, is_dense
from compilespec.runtime.formats.torch.private import SerializedArtifact, deserialize, graph_json
from compilespec.runtime.formats.torch.saving.metadata import clean_metadata
from compilespec.runtime.manifest import WEIGHTS_FILE, Place
from compilespec.runtime.noise import quietly


@quietly()
def write_group(program: ExportedProgram, path: Path, place: Place) -> None:
    draft = Draft(program)
    clean_metadata(draft, keep_traces=False)
    bare = draft.finish()

    def stored(name: str, weight: Any) -> dict[str, Any]:
        if not is_dense(weight):
            message = f"a build holds only dense tensors, and {name} is a {type(weight).__name__}"
            raise SpecError(error("export-failed", message))
        order = sorted(range(weight.dim()), key=lambda axis: -weight.stride()[axis])  # as it lies in memory
        return {
            "offset": place(as_bytes(weight.permute(order))),
            "dtype": str(weight.dtype).removeprefix("torch."),
            "shape": list(weight.shape),
            "order": order,
            "is_parameter": isinstance(weight, torch.nn.Parameter),
        }

    document = {
        "program": json.loads(graph_json(bare)),
        "state": {name: stored(name, each) for name, each in bare.state_dict.items()},
        "constants": {name: stored(name, each) for name, each in bare.constants.items()},
    }
    path.write_text(json.dumps(document))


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
