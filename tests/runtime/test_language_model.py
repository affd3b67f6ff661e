"""A decoder with a cache, from a spec with globs."""

import collections
import dataclasses
import re

import numpy as np
import pytest
import torch

import compilespec
from compilespec.graphs.torch.describing import interface_of
from compilespec.model.readers.opening import read_model
from support.faults import refusal
from support.launching import assert_close, export, spec

PAST = ["past_0", "past_1", "past_2"]


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 4)

    def forward(self, ids, past_0, past_1, past_2, past_scale=0.5):
        hidden, present = self.table(ids), []
        for past in (past_0, past_1, past_2):
            present.append(torch.cat([past, hidden], 1))
            hidden = (hidden @ present[-1].transpose(1, 2) * past_scale).softmax(-1) @ present[-1]
        return hidden, *present


def profiles(glob="past_*"):
    def profile(tokens, past):
        ids = {"name": "ids", "dtype": "int64", "shape": [1, tokens]}
        return {"input_sets": [[{"name": glob, "dtype": "float32", "shape": [1, past, 4]}, ids]]}

    return [profile("sequence", 0), profile(1, "past")]


SPEC = spec("onnxruntime", profiles=profiles())
DECODER = Decoder().eval()


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoder") / "decoder.pt2"
    example = (torch.zeros(1, 3, dtype=torch.int64), *(torch.randn(1, 5, 4) for _ in PAST))
    axes = [{1: torch.export.Dim("n", min=1, max=8)}, *[{1: torch.export.Dim("p", min=0, max=64)}] * 3]
    torch.export.save(torch.export.export(DECODER, example, dynamic_shapes=axes), path)
    return path


def assert_decodes(runner):
    past = [torch.zeros(1, 0, 4)] * 3
    for ids in map(torch.tensor, ([[1, 2, 3]], [[4]], [[5]])):
        found = runner(ids, *past)
        found = tuple(found.values() if isinstance(found, dict) else found)
        assert_close(found, DECODER(ids, *past))
        past = found[1:]


def test_a_build_prefills_an_empty_cache_and_decodes(archive, tmp_path, cli):
    compilespec.build(SPEC, archive, tmp_path / "build", strict=True)
    runner = compilespec.launch(tmp_path / "build", strict=True)
    assert_decodes(runner)
    assert "output_3" in cli("inspect", tmp_path / "build").stdout
    assert runner.report["profiles[0].input_sets[0]"].actual.endswith("], past_*: float32[1, 0, 4]")


def test_a_dump_keeps_the_names_that_a_glob_matches_and_launches_with_it(archive, tmp_path):
    path = tmp_path / "decoder.onnx"
    free = [
        [{**each, "shape": [1, "n" if each["name"] == "ids" else "p", *each["shape"][2:]]} for each in one]
        for one in profiles()[0]["input_sets"]
    ]
    compilespec.dump(spec("onnxruntime", profiles=[{"input_sets": free}]), archive, path, strict=True)
    assert [port.name for port in read_model(path).inputs] == ["ids", *PAST]
    assert_decodes(compilespec.launch(SPEC, path, strict=True))


def test_a_glob_matches_the_tensor_parameters_of_a_module():
    assert_decodes(compilespec.launch(spec(profiles=profiles()), DECODER, strict=True))
    (fault,) = refusal(compilespec.launch, spec(profiles=profiles("cache_*")[:1]), DECODER)
    assert (fault.code, fault.path) == ("input-name", "profiles[0].input_sets[0][0].name")


def test_a_glob_goes_by_traced_names_and_reaches_keyword_only_parameters():
    class Sum(torch.nn.Module):
        def forward(self, Past_K, *, past_v):
            return Past_K - past_v

    entry = {"name": "past_*", "dtype": "float32", "shape": [2]}
    runner = compilespec.launch(spec(profiles=[{"input_sets": [[entry]]}]), Sum(), strict=True)
    assert runner(torch.zeros(2), past_v=torch.ones(2)).tolist() == [-1, -1]


def test_a_call_with_one_fault_in_every_layer_is_told_of_it_once(archive):
    runner, ids = (
        compilespec.launch(spec(profiles=profiles(), lazy=True), archive),
        np.zeros((1, 1), np.int64),
    )
    for wrong in (None, np.zeros((1, 2, 4), np.float64), np.zeros((1, 2, 5), np.float32)):
        (fault,) = refusal(runner, ids, *[wrong] * 3)
        assert fault.message.endswith("; likewise for past_1 and past_2")


def test_what_init_writes_passes_strict(archive, cli):
    starter = cli("init", archive).stdout
    assert "{name: past_*, dtype: float32, shape: [1, past, 4]}" in starter
    assert cli("validate", "-", "--model", archive, "--strict", input=starter).exit_code == 0
    assert re.search(
        r"output_3 +float32 +\[1, (past \+ sequence|sequence \+ past), 4]", cli("inspect", archive).stdout
    )


Pair = collections.namedtuple("Pair", "left right")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.decoder.Pair")


@dataclasses.dataclass
class Record:
    left: torch.Tensor
    right: torch.Tensor | None = None


torch.export.register_dataclass(Record, serialized_type_name="tests.decoder.Record")


@pytest.mark.parametrize(
    "result",
    [
        lambda x: {"a": x, 2: -x},
        lambda x: {"a": [x], "b": -x},
        lambda x: collections.OrderedDict(a=x),
        lambda x: Pair(x, -x),
        lambda x: Record(x, -x),
        lambda x: Record(x),
    ],
)
def test_an_archive_is_read_for_the_names_that_run_gives_its_outputs(result, tmp_path):
    program = export(lambda self, x: result(x + 1), torch.ones(2))
    torch.export.save(program, tmp_path / "model.pt2")
    assert (
        read_model(tmp_path / "model.pt2").output_names == interface_of(program).result.names["output_names"]
    )
