"""The graph that a dump holds: shapes, devices, weights and precision."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.export.passes import move_to_device_pass

import compilespec
from compilespec import dump
from compilespec.accuracy.metrics import largest_error
from compilespec.model.readers.opening import read_model
from support.dumping import (
    assert_same,
    both_formats,
    dump_errors,
    dump_warning,
    export,
    make_spec,
    run_file,
    tensor,
    weights,
)
from support.models import CUDA, EXAMPLE, archive, edit_program

PROFILES = [
    {"name": "open", "input_sets": [[tensor(["batch", 8], "input_ids", "int64")]]},
    {"name": "fixed", "input_sets": [[tensor([size, 8], dtype="int64")] for size in (1, 5)]},
]


def input_shapes(path):
    if path.suffix == ".pt2":
        return [
            [size if isinstance(size, int) else str(size) for size in port.type.shape]
            for port in read_model(path).inputs
        ]
    values = onnx.load(path).graph.input
    return [[dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values]


def operators(path):
    if path.suffix == ".pt2":
        return {node.op.partition("::")[2] for _, node in read_model(path).graph.walk()}
    return {node.op_type.lower() for node in onnx.load(path).graph.node}


@both_formats
def test_inputs_take_the_shapes_of_the_chosen_input_set(tmp_path, extension):
    spec, output = make_spec(profiles=PROFILES), tmp_path / f"out.{extension}"
    ids = torch.randint(64, (5, 8))
    expected = torch.export.load(EXAMPLE).module()(ids)

    dump(spec, EXAMPLE, output, profile="fixed", input_set=1)
    assert input_shapes(output) == [[5, 8]]
    assert_same(run_file(output, ids), expected)

    dump(spec, EXAMPLE, output)
    assert input_shapes(output) == [["batch" if extension == "onnx" else "s_batch", 8]]
    assert_same(run_file(output, ids), expected)


def test_a_dimension_that_follows_from_another_keeps_its_name_in_onnx(tmp_path):
    n = Dim("n", max=16)
    program = export(
        lambda _, x, y: torch.cat([x, x]) + y,
        torch.ones(3),
        torch.ones(6),
        dynamic_shapes=({0: n}, {0: 2 * n}),
    )
    dump(make_spec([tensor(["half"]), tensor(["whole"])]), program, tmp_path / "out.onnx")
    assert input_shapes(tmp_path / "out.onnx") == [["half"], ["whole"]]


def test_one_name_for_two_free_dimensions_ties_them_in_an_archive(tmp_path):
    dynamic = ({0: Dim("n", max=16)}, {0: Dim("m", max=8)})
    program = export(lambda _, x, y: torch.cat([x, y]), torch.ones(3), torch.ones(4), dynamic_shapes=dynamic)
    output = tmp_path / "out.pt2"
    dump(make_spec([tensor(["units"]), tensor(["units"])]), program, output)
    assert run_file(output, torch.ones(5), torch.ones(5))[0].shape == (10,)
    for sizes in ((5, 6), (9, 9)):
        with pytest.raises(AssertionError, match="Guard failed"):
            run_file(output, *map(torch.ones, sizes))


@both_formats
def test_a_model_from_a_gpu_dumps_here_and_matches_the_gpu(tmp_path, extension):
    recorded = json.loads(CUDA.with_suffix(".values.json").read_text())
    output = tmp_path / f"out.{extension}"
    dump(make_spec(), CUDA, output)
    (found,) = run_file(output, torch.tensor(recorded["input"]))
    np.testing.assert_allclose(found, np.reshape(recorded["outputs"], found.shape), atol=1e-5, rtol=0)
    for placement in (b"cuda", b"as_device") if extension == "pt2" else (b"cuda", b"cpu"):
        assert placement not in output.read_bytes()


def test_the_tensors_that_an_archive_makes_follow_its_inputs_to_another_device(tmp_path):
    def forward(self, x):
        made = (
            torch.arange(4, device="cpu")
            + torch.full((4,), 2.0)
            + torch.eye(4)[0]
            + torch.ones_like(x, device="cpu")
        )
        with torch.autocast("cpu", dtype=torch.bfloat16):
            product = x @ self.square
        return torch.cat([made, x.to("cpu", torch.float64), x.cpu(), product])

    program, output = export(forward, torch.rand(4), square=torch.eye(4)), tmp_path / "out.pt2"
    dump(make_spec(), program, output)
    x = torch.rand(4)
    assert_same(run_file(output, x), program.module()(x))
    assert "wrap_with_autocast" not in operators(output)
    assert torch.export.load(output).module().to("meta")(x.to("meta")).device.type == "meta"
    assert move_to_device_pass(torch.export.load(output), "meta").module()(x.to("meta")).device.type == "meta"


@both_formats
def test_weights_keep_their_traced_names_and_values(tmp_path, extension):
    def forward(self, x):
        return self.head(self.norm(self.conv(x)).mean((2, 3))) * self.scale

    members = {"conv": nn.Conv2d(1, 2, 1), "norm": nn.BatchNorm2d(2), "head": nn.Linear(2, 2, bias=False)}
    program = export(forward, torch.rand(1, 1, 2, 2), scale=torch.ones(1), **members)
    dump(make_spec(), program, tmp_path / f"out.{extension}")
    stored = weights(tmp_path / f"out.{extension}")
    for name, weight in program.state_dict.items():
        if name != "norm.num_batches_tracked":
            np.testing.assert_array_equal(stored[name], weight.detach())


@both_formats
@pytest.mark.parametrize("compute", ["float32", "float16"])
def test_tied_weights_are_stored_once(tmp_path, extension, compute):
    embedding, head, transposed = nn.Embedding(400, 200), nn.Linear(200, 400), nn.Linear(400, 200)
    head.weight, transposed.weight = embedding.weight, nn.Parameter(embedding.weight.detach().t())
    ids = torch.tensor([[1, 2]])
    program = export(
        lambda self, ids: self.c(self.b(self.a(ids)) / 100), ids, a=embedding, b=head, c=transposed
    )
    torch.export.save(program, tmp_path / "tied.pt2")
    output = tmp_path / f"out.{extension}"
    dump(make_spec(precision={"compute": compute}), tmp_path / "tied.pt2", output)
    assert output.stat().st_size < 1.3 * embedding.weight.to(getattr(torch, compute)).nbytes
    assert largest_error(run_file(output, ids), [program.module()(ids).detach()]) < 1e-2


@both_formats
def test_what_no_output_needs_is_left_out(tmp_path, extension):
    def forward(self, x, unused):
        torch.exp(self.dead(x) + unused + torch.rand(4))
        return torch.cond(x.sum() > 0, lambda x: (x.exp(), x.sin())[1], lambda x: x.cos(), (x * self.part,))

    whole = torch.rand(50_000)
    program = export(forward, torch.rand(4), torch.rand(4), dead=nn.Linear(4, 4), part=whole[8:12])
    output = tmp_path / f"out.{extension}"
    dump(make_spec(), program, output)
    assert not operators(output) & {"exp", "linear", "gemm", "matmul", "rand", "randomuniform"}
    assert not any(name.startswith("dead") for name in weights(output))
    assert output.stat().st_size < whole.nbytes / 4
    x = torch.rand(4)
    assert_same(run_file(output, x, x), (x * whole[8:12]).sin())


def test_a_tiny_epsilon_stays_in_the_onnx_graph(tmp_path):
    dump(make_spec(), export(lambda _, x: x / (x.abs() + 1e-9), torch.ones(2)), tmp_path / "out.onnx")
    assert_same(run_file(tmp_path / "out.onnx", torch.zeros(2)), torch.zeros(2))


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout(0.5)], ids=["batch norm", "dropout"])
def test_training_mode_is_refused(tmp_path, layer):
    program = torch.export.export(nn.Sequential(layer).train(), (torch.rand(3, 4),))
    assert dump_errors(make_spec(), program, tmp_path / "out.onnx") == [("training-mode", "backend")]
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    "without_values", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"]
)
def test_a_weight_without_values_is_refused(tmp_path, without_values):
    with without_values():
        layer, x = nn.Linear(4, 4), torch.rand(4)
    program = torch.export.export(layer, (x,))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "empty.pt2")
    assert dump_errors(make_spec(), tmp_path / "empty.pt2", tmp_path / "out.pt2") == [("no-source", "")]


def test_a_value_that_nothing_defines_is_refused(tmp_path):
    broken = edit_program(
        EXAMPLE, tmp_path / "broken.pt2", lambda data: data["graph_module"]["graph"]["nodes"].pop(0)
    )
    assert dump_errors(make_spec(), broken, tmp_path / "out.onnx") == [("damaged-model", "")]


@pytest.mark.parametrize(
    ("precision", "low", "tolerance"),
    [
        ({"compute": "float16", "clip": True}, onnx.TensorProto.FLOAT16, 2e-3),
        ({"compute": "float16", "keep_io_types": False}, onnx.TensorProto.FLOAT16, 2e-3),
        ({"compute": "bfloat16"}, onnx.TensorProto.BFLOAT16, 3e-2),
    ],
)
def test_mixed_precision_is_valid_onnx_and_agrees_with_the_eager_backend(tmp_path, precision, low, tolerance):
    spec = make_spec(precision={**precision, "keep_fp32": ["aten::layer_norm"]})
    output, ids = tmp_path / "out.onnx", torch.randint(64, (3, 8))
    dump(spec, EXAMPLE, output)
    onnx.checker.check_model(output, full_check=True)
    graph = onnx.load(output).graph
    types = {weight.name: weight.data_type for weight in graph.initializer}
    assert (types["layers.0.mlp.up.weight"], types["layers.0.norm.weight"]) == (low, onnx.TensorProto.FLOAT)
    assert graph.output[0].type.tensor_type.elem_type == (
        onnx.TensorProto.FLOAT if spec.precision.keep_io_types else low
    )
    found = ReferenceEvaluator(str(output)).run(None, {"input_ids": ids.numpy()})
    assert largest_error(found, [compilespec.launch(spec, EXAMPLE)(ids)]) < tolerance


def test_an_archive_has_the_precision_of_its_profile(tmp_path):
    spec = make_spec(profiles=[{"precision": {"compute": "float16", "keep_io_types": False}}])
    program, output = export(lambda _, x: x * x / x, torch.ones(2)), tmp_path / "out.pt2"
    assert dump(spec, program, output)["profiles[0].precision.compute"].status == "confirmed"
    assert torch.export.load(output).example_inputs[0][0].dtype is torch.float16
    assert np.isinf(run_file(output, torch.full((2,), 1000, dtype=torch.float16))[0]).all()


def test_an_operator_that_onnx_lacks_in_bfloat16_is_widened(tmp_path):
    x, output = torch.tensor([1.0, 4.0, 2.0]), tmp_path / "out.onnx"
    dump(make_spec(precision={"compute": "bfloat16"}), export(lambda _, x: tuple(x.topk(2)), x), output)
    onnx.checker.check_model(output, full_check=True)
    assert_same(ReferenceEvaluator(str(output)).run(None, {"x": x.numpy()}), tuple(x.topk(2)))


def test_state_lives_on_in_an_archive_and_onnx_refuses_it(tmp_path):
    def forward(self, x):
        self.total.add_(x)
        return x.mul_(2) + self.total

    program = export(forward, torch.ones(2), total=torch.zeros(2))
    spec = make_spec([tensor([2], "step")])
    assert dump_errors(spec, program, tmp_path / "out.onnx") == [("state-dropped", "")]
    assert dump_warning(spec, program, tmp_path / "out.pt2")[1] == []
    module, x = torch.export.load(tmp_path / "out.pt2").module(), torch.ones(2)
    assert [module(x)[0].item(), module(x)[0].item(), x[0].item()] == [3, 7, 4]


def test_an_archive_needs_none_of_the_models_own_classes(tmp_path):
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    torch.export.register_dataclass(Pair, serialized_type_name="private_library.Pair")
    program = export(lambda _, pair: Pair(pair.right * 2, pair.left + 1), Pair(torch.ones(2), torch.ones(3)))
    dump(make_spec(), program, tmp_path / "out.pt2")
    assert b"private_library" not in (tmp_path / "out.pt2").read_bytes()
    result = torch.export.load(tmp_path / "out.pt2").module()({"left": torch.ones(2), "right": torch.ones(3)})
    assert {key: value.tolist() for key, value in result.items()} == {"left": [2, 2, 2], "right": [2, 2]}


def test_a_module_is_traced_with_the_specs_input_sets(tmp_path):
    layer, x = nn.Linear(4, 2).eval(), torch.rand(7, 4)
    dump(make_spec([tensor(["batch", 4], "features")]), layer, tmp_path / "out.pt2")
    assert_same([torch.export.load(tmp_path / "out.pt2").module()(x).detach()], layer(x))


@pytest.mark.parametrize(
    "name", ["args", "cond", "dynamic", "intinput", "kwargs", "multi", "unbacked", "views", "while"]
)
def test_an_archive_of_each_kind_gives_the_same_results_once_dumped(tmp_path, name):
    source = torch.export.load(archive(name))
    dump(make_spec(), archive(name), tmp_path / "out.pt2")
    args, kwargs = source.example_inputs
    found = torch.export.load(tmp_path / "out.pt2").module()(*args, **kwargs)
    torch.testing.assert_close(found, source.module()(*args, **kwargs), equal_nan=True)


def test_a_graph_that_onnx_cannot_hold_is_refused(tmp_path):
    assert dump_errors(make_spec(), archive("map"), tmp_path / "out.onnx") == [("export-failed", "")]
