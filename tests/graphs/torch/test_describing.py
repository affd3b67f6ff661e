import dataclasses

import pytest
import torch

from compilespec.graphs import open_program
from compilespec.graphs.torch import operators
from compilespec.model.effects import only_moves_data
from compilespec.model.graph import Node
from compilespec.model.readers.opening import read_model
from compilespec.model.summary import summarize
from compilespec.spec.ops import catalogue
from support.models import archive


@pytest.mark.parametrize("name", ["block", "cond", "dtypes", "kwargs", "multi", "tied", "views"])
def test_a_live_program_is_described_as_its_archive_is(tmp_path, name):
    program = torch.export.load(archive(name))
    torch.export.save(program, tmp_path / "saved.pt2")
    live, saved = open_program(program).model, read_model(tmp_path / "saved.pt2")
    assert summarize(live) == summarize(saved)
    assert dataclasses.replace(live, extra_files={}) == dataclasses.replace(saved, extra_files={})


def test_what_the_model_takes_for_a_mere_move_is_one_to_torch_too():
    graph, differing = torch.fx.Graph(), []
    for op, overloads in catalogue().items():
        if only_moves_data(Node("n", op)) and not op.endswith("_"):
            packet = getattr(torch.ops.aten, op.removeprefix("aten::"))
            calls = (graph.call_function(getattr(packet, overload)) for overload in overloads)
            differing += [] if any(map(operators.only_moves_data, calls)) else [op]
    assert differing == []
