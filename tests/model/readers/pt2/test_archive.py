import json
import math
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from compilespec.model.graph import Graph, Named, Opaque, Ref
from compilespec.model.readers.opening import read_model
from compilespec.model.summary import summarize
from support.models import ARCHIVES, CUDA, archive, edit_program, model, repack


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.stem)
def test_an_archive_reads_as_torch_read_it(path):
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    del expected["torch"]
    if "subclass" in path.name:
        expected["weights"]["wrapped"]["absmax"] = None  # only the subclass's own code knows
    found = summarize(read_model(path))
    assert {key: found[key] for key in expected} == expected


def arguments(name, version="2.13"):
    return [argument.value for node in model(name, version).graph.nodes for argument in node.arguments]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("args", Named("dtype", "float16")),
        ("args", Named("device", "cpu")),
        ("args", Named("layout", "strided")),
        ("args", Named("memory_format", "channels_last")),
        ("args", (None, Ref("idx"))),
        ("args", (2.0, 1.5)),
        ("args", -math.inf),
        ("args", "floor"),
        ("args", None),
        ("complex", 1 + 2j),
        ("customop", (True, False)),
        ("customop", ("a", "b;c")),
        ("customop", (0.5, math.inf)),
        ("intlists", ((1, 2), (3,))),
        ("floatlists", ((0.5, 1.0), (2.5,))),
        ("nested", ((Ref("x"), Ref("y")), (Ref("y"),))),
        ("inplaceop_core", Named("operator", "demo::bump_")),
        ("dynamic", (Ref("mul"), 2)),
        ("symfloat", (Ref("item"), Ref("mul_1"))),
        ("symbool", (Ref("gt"), Ref("lt"))),
    ],
)
def test_each_kind_of_argument_is_read(name, value):
    assert value in arguments(name)


@pytest.mark.parametrize("version", ["2.4", "2.9", "2.13"])
def test_nan_is_read_in_each_spelling(version):
    assert any(isinstance(value, float) and math.isnan(value) for value in arguments("nan", version))


@pytest.mark.parametrize("version", ["2.4", "2.7", "2.13"])
def test_subgraphs_are_read_and_walked(version):
    branches = [value for value in arguments("cond", version) if isinstance(value, Graph)]
    assert [[node.op for node in branch.nodes] for branch in branches] == [
        ["aten::sin"],
        ["aten::cos", "aten::mul"],
    ]
    assert "aten::cos" in [node.op for _, node in model("cond", version).graph.walk()]


def test_metadata_and_extra_files_are_read():
    meta = model("meta")
    linear = meta.graph.nodes[0]
    assert linear.modules[-1] == ("parts.inner.layers.0", "torch.nn.modules.linear.Linear")
    assert linear.source_functions
    assert linear.torch_fn[-1].endswith(".linear")
    assert 'File "model.py"' in linear.stack_trace
    assert linear.custom == {"precision": "fp32", "tags": ["a;b", 1]}
    assert dict(meta.extra_files) == dict(model("meta", "2.4").extra_files) == {"note.txt": "hello"}


def test_a_module_path_may_hold_commas(tmp_path):
    def edit(program):
        stack = "root,,app.Net;key[0, 1],layers.slice(None, 2, None).0,app.Layer"
        program["graph_module"]["graph"]["nodes"][0]["metadata"]["nn_module_stack"] = stack

    node = read_model(edit_program(archive("block"), tmp_path / "m.pt2", edit)).graph.nodes[0]
    assert node.modules == (("", "app.Net"), ("layers.slice(None, 2, None).0", "app.Layer"))


@pytest.mark.parametrize("version", ["2.4", "2.8", "2.9", "2.13"])
def test_weights_that_are_views_have_their_own_values(version):
    values = {weight.name: weight.load() for weight in model("views", version).weights}
    assert values["middle"].tolist() == [2, 3, 4]
    assert values["evens"].tolist() == [0, 2, 4]
    assert values["turned"].tolist() == np.arange(6).reshape(2, 3).T.tolist()
    assert values["empty"].shape == (0, 3)


def test_an_archive_from_a_gpu_is_read():
    cuda = read_model(CUDA)
    assert cuda.inputs[0].type.device == "cuda:0"
    assert all(weight.load().shape == weight.type.shape for weight in cuda.weights)


@pytest.mark.parametrize("version", ["2.4", "2.8", "2.13"])
def test_an_archive_that_was_compressed_later_is_read(version, tmp_path):
    packed = repack(archive("dtypes", version), tmp_path / "m.pt2", compression=zipfile.ZIP_DEFLATED)
    assert summarize(read_model(packed)) == summarize(model("dtypes", version))


def test_kinds_from_a_newer_torch_stay_opaque_and_keep_their_edges(tmp_path):
    def edit(program):
        graph = program["graph_module"]["graph"]
        graph["nodes"][1]["inputs"].append({"name": "new", "arg": {"as_hologram": [{"name": "x"}, 7]}})
        graph["tensor_values"]["sum_1"]["dtype"] = 99

    graph = read_model(edit_program(archive("cond"), tmp_path / "m.pt2", edit)).graph
    assert graph.nodes[1].argument("new") == Opaque("as_hologram", (Ref("x"),))
    assert graph.nodes[1].inputs == ("sum_1", "x")
    assert graph.types["sum_1"].dtype == "unknown_99"


def test_reading_imports_no_torch_and_unpickles_nothing():
    script = f"""
import sys
from compilespec.model.readers.opening import read_model
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
model = read_model({str(archive("subclass", "2.8"))!r})
assert "numpy" not in sys.modules
assert [weight.load() is None for weight in model.weights] == [False, True]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_eight_bit_floats_and_made_up_names_agree_with_the_installed_torch(tmp_path):
    torch = pytest.importorskip("torch")
    dtypes = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]

    class Tables(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for dtype in dtypes:
                self.register_buffer(dtype, torch.arange(256).to(torch.uint8).view(getattr(torch, dtype)))

        def forward(self, x):
            return [getattr(self, dtype).float() + x.max(0)[0] for dtype in dtypes]

    path = tmp_path / "m.pt2"
    torch.export.save(torch.export.export(Tables(), (torch.ones(1),)), path)
    read, loaded = read_model(path), torch.export.load(path)
    for weight in read.weights:
        np.testing.assert_array_equal(weight.load(), loaded.state_dict[weight.name].float().numpy())
    calls = [node.name for node in loaded.graph.nodes if node.op == "call_function"]
    assert [node.name for node in read.graph.nodes] == calls
