"""An ONNX file on each backend, judged by stock ONNX Runtime."""

import json
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import compilespec
from support.building import build
from support.faults import brief, refusal
from support.launching import ONNX_BACKENDS, inputs, launch, spec
from support.onnx_cases import cases, judge, stock
from support.onnx_models import MODEL, branching, floats, two_layers

IDS = np.arange(24).reshape(3, 8)
each_backend = pytest.mark.parametrize("backend", ONNX_BACKENDS)


def assert_as_stock(runner, path, *values):
    for found, expected in zip(runner(*values).values(), stock(path, values), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


WITHOUT = """
import json, sys
modules, commands = json.load(sys.stdin)
sys.modules.update(dict.fromkeys(modules))
from click.testing import CliRunner
from compilespec.cli.main import main
results = [CliRunner().invoke(main, each, catch_exceptions=False) for each in commands]
print(json.dumps([dict(exit_code=r.exit_code, stdout=r.stdout, stderr=r.stderr) for r in results]))
"""


def without(modules, *commands):
    """The result of each command, in one new process that cannot import these modules."""
    request = json.dumps([modules.split(), commands], default=str)
    reply = subprocess.check_output([sys.executable, "-c", WITHOUT], input=request, text=True)
    return [SimpleNamespace(**each) for each in json.loads(reply)]


@each_backend
@pytest.mark.parametrize("fusion", [{}, {"blocklist": ["onnx::Softmax"]}, {"max_group_size": 3}])
def test_it_gives_what_stock_onnx_runtime_gives(backend, fusion):
    for _ in ("cold", "warm"):
        runner = launch(MODEL, backend, strict=True, fusion=fusion, tolerance=1e-5)
        assert_as_stock(runner, MODEL, IDS)
        assert_as_stock(runner, MODEL, IDS[:1])
        assert {row.status for row in runner.report} == {"confirmed"}


@each_backend
@pytest.mark.parametrize("blocklist", [[], ["onnx::Sin"], ["onnx::Tanh", "local::Scaled"]])
def test_branches_loops_and_functions_run(backend, blocklist, write_onnx):
    path = write_onnx(branching())
    runner = launch(path, backend, strict=True, fusion={"blocklist": blocklist})
    for flag in (True, False):
        assert_as_stock(runner, path, floats(3, 8), np.array(flag))


@each_backend
def test_outputs_go_by_name_or_position_whatever_gives_them(backend, write_onnx):
    text = """net (float[2] "in:0", float[2] idle) => (float[2] y, float[2] "in:0", float[2] w) {
        y = Neg("in:0") }"""
    x, w = floats(2), floats(2, seed=1)
    result = launch(write_onnx(text, w=w), backend)(**{"idle": w, "in:0": x})
    np.testing.assert_array_equal([result["y"], result[1], result.w], [-x, x, w])


@each_backend
def test_an_input_set_fixes_the_shapes(backend, write_onnx):
    path = write_onnx(two_layers())
    runner = launch(path, backend, profiles=[{"input_sets": [inputs((2, 16)), inputs((5, 16))]}])
    assert_as_stock(runner, path, floats(5, 16))
    assert len(refusal(runner, floats(3, 16))) == len(refusal(runner, floats(2, 16).astype("int64"))) == 1


@each_backend
def test_new_external_weights_are_not_served_from_the_cache(backend, write_onnx):
    path = write_onnx(two_layers(), external=True)
    assert_as_stock(launch(path, backend), path, floats(2, 16))
    data = path.with_name("weights.data")
    data.write_bytes((np.fromfile(data, np.float32) * 2).tobytes())
    assert_as_stock(launch(path, backend), path, floats(2, 16))


def test_a_blocklisted_node_is_kept_from_every_fusion(write_onnx):
    """This option makes ONNX Runtime's optimiser replace Gelu with its approximation."""
    path = write_onnx("net (float[64] x) => (float[64] y) { g = com.microsoft.Gelu(x) y = Neg(g) }")
    x, options = floats(64) * 2, {"optimization.enable_gelu_approximation": True}
    given = spec("onnxruntime", backend_options=options, tolerance=1e-6)
    assert brief(refusal(compilespec.launch(given, path), x)) == [("tolerance-exceeded", "tolerance")]
    found = compilespec.bisect(given, path, [[x]])
    assert [each.op for each in found.culprits] == ["com.microsoft::Gelu"]
    assert_as_stock(compilespec.launch(found.spec, path, strict=True), path, x)


def test_bisect_finds_a_fusion_of_several_nodes(write_onnx):
    text = """net (float[1, 2, 8] x) => (float[1, 2, 8] y) {
        p = MatMul(x, w) h = Add(p, b) g = com.microsoft.Gelu(h) y = Tanh(g) }"""
    path, x = write_onnx(text, w=floats(8, 8), b=floats(8)), floats(1, 2, 8)
    given = spec(
        "onnxruntime", backend_options={"optimization.enable_gelu_approximation": True}, tolerance=2e-6
    )
    found = compilespec.bisect(given, path, [[x]])
    assert found.error_before > 2e-6 >= found.error_after and len(found.selectors) == 1


@each_backend
def test_a_build_is_served_with_no_model_and_no_onnx_package(backend, write_onnx, tmp_path):
    path, x = write_onnx(two_layers(), external=True), floats(3, 16)
    folder = build(
        tmp_path / "b", path, backend, batches=[[x]], tolerance=1e-5, fusion={"blocklist": ["onnx::Relu"]}
    )
    assert_as_stock(compilespec.launch(folder, strict=True), path, x)
    path.unlink(), path.with_name("weights.data").unlink()
    [result] = without("torch onnx onnx_ir", ["run", folder, "--strict"])
    assert "stored inputs" in result.stdout


def test_no_command_imports_torch(write, tmp_path):
    np.savez(batch := tmp_path / "ids.npz", IDS)
    given = [write(f"{{backend: openvino, model: {MODEL}, tolerance: 0.01}}"), "--inputs", batch]
    commands = [
        ["run", "--set", "fusion.blocklist=[onnx::Gelu]"],
        ["bisect"],
        ["tune", "-o", tmp_path / "tuned.yaml"],
        ["dump", "-o", tmp_path / "out.onnx", "--set", "precision.compute=float16"],
        ["build", "-o", tmp_path / "out"],
    ]
    for result in without("torch onnxscript", *([*each, *given] for each in commands)):
        assert result.exit_code == 0, result.stderr


def test_an_openvino_user_needs_onnx_runtime_only_for_the_reference_or_a_blocklist(write):
    given = write(f"{{backend: openvino, model: {MODEL}}}")
    run = ["run", given, "--strict"]
    needy = [
        [*run, "--set", "tolerance=0.1"],
        [*run, "--set", "fusion.blocklist=[onnx::Gelu]"],
        ["bisect", given],
    ]
    plain, *refused = without("torch onnxruntime", run, *needy)
    assert plain.exit_code == 0
    assert ["pip install onnxruntime" in each.stderr for each in refused] == [True] * 3
    assert "compilespec[onnx]" in without("onnx_ir", run)[0].stderr


def test_a_node_that_openvino_cannot_load_is_left_to_onnx_runtime(write_onnx):
    text = "net (float[2] x) => (float[2] y) { b = ai.onnx.ml.Binarizer(x) y = Add(b, x) }"
    with pytest.warns(compilespec.SpecWarning, match="ONNX Runtime will run Binarizer_0"):
        assert_as_stock(launch(path := write_onnx(text), "openvino"), path, floats(2))


def test_a_dump_has_the_input_sets_shapes_and_launches_by_itself(write_onnx, tmp_path):
    path, out = write_onnx(two_layers(), external=True), tmp_path / "dumped/out.onnx"
    out.parent.mkdir()
    given = spec("onnxruntime", profiles=[{"input_sets": [[{"name": "rows", **inputs((3, 16))[0]}]]}])
    compilespec.dump(given, path, out, output_names=["scores"], batches=[[floats(3, 16)]])
    onnx.checker.check_model(dumped := onnx.load(out), full_check=True)
    ports = (*dumped.graph.input, *dumped.graph.output)
    assert [(each.name, [size.dim_value for size in each.type.tensor_type.shape.dim]) for each in ports] == [
        ("rows", [3, 16]),
        ("scores", [3, 4]),
    ]
    assert_as_stock(compilespec.launch(compilespec.load(out), out, strict=True), path, floats(3, 16))
    assert [each.code for each in refusal(compilespec.dump, given, path, tmp_path / "out.pt2")] == [
        "dump-output"
    ]


def test_a_randomized_dump_holds_no_true_weight(write_onnx, tmp_path):
    model, out = branching(), tmp_path / "out.onnx"
    compilespec.dump(spec("onnxruntime"), write_onnx(model), out, randomize_weights=True)
    assert not any(row.tobytes() in out.read_bytes() for row in floats(8, 8))
    assert np.isfinite(stock(out, [floats(2, 8), np.array(True)])[0]).all()


@pytest.mark.parametrize(
    "name",
    [
        "affine_grid_2d_expanded",  # integers that ONNX Runtime hands to OpenVINO
        "attention_4d_with_qk_matmul",  # results that are left out
        "dropout_default",  # an input that OpenVINO renames
        "dropout_default_mask",
        "isinf_positive",
        "rotary_embedding",  # a layer that a blob changes
    ],
)
def test_openvino_is_right_where_the_way_to_it_matters(name, tmp_path):
    assert judge(name, tmp_path, spec("openvino"))[0] in ("right", "left to ONNX Runtime")


@pytest.mark.parametrize(
    "name", ["bitcast_float32_to_int32", "linear_attention_delta", "linear_attention_delta_expanded"]
)
def test_float16_keeps_the_types_that_a_node_depends_on(name, tmp_path):
    assert judge(name, tmp_path, spec("onnxruntime", precision={"compute": "float16"}), 0.05) == ("right", "")


@pytest.mark.parametrize("name", ["affine_grid_2d_expanded", "rotary_embedding_expanded"])
def test_a_case_of_many_nodes_is_right_when_it_is_cut(name, tmp_path):
    fusion = {"blocklist": ["onnx::Reshape"], "max_group_size": 9}
    assert judge(name, tmp_path, spec("onnxruntime", fusion=fusion)) == ("right", "")


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"backend": "openvino"}, 1e-3),
        ({"backend": "onnxruntime", "fusion": {"blocklist": ["onnx::Reshape"], "max_group_size": 9}}, 1e-3),
        ({"backend": "onnxruntime", "precision": {"compute": "float16"}}, 0.05),
    ],
    ids=["openvino", "cut", "float16"],
)
@pytest.mark.sweep
def test_a_seeded_sample_of_onnxs_cases_is_never_wrong(settings, tolerance, tmp_path):
    names = random.Random(0).sample(sorted(cases()), 60)
    found = {name: judge(name, tmp_path, spec(**settings), tolerance) for name in names}
    assert {name: verdict for name, verdict in found.items() if verdict and verdict[0] == "wrong"} == {}
    assert list(found.values()).count(("right", "")) > 15
