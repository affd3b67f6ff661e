"""Writes a group as a build stores it, for `runtime.torch.groups` to read."""

import json
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.torch.saving.metadata import clean_metadata
from compilespec.runtime.libraries import quietly
from compilespec.runtime.steps import StoreWeight
from compilespec.runtime.torch.graph import Draft, as_bytes, is_dense
from compilespec.runtime.torch.private import graph_json


@quietly()
def write_group(program: ExportedProgram, path: Path, store: StoreWeight) -> None:
    draft = Draft(program)
    clean_metadata(draft, keep_traces=False)
    bare = draft.finish()

    def stored(name: str, weight: Any) -> dict[str, Any]:
        if not is_dense(weight):
            message = f"a build holds only dense tensors, and {name} is a {type(weight).__name__}"
            raise SpecError(error("export-failed", message))
        order = sorted(range(weight.dim()), key=lambda axis: -weight.stride()[axis])  # as it lies in memory
        return {
            "offset": store(as_bytes(weight.permute(order))),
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
