"""The reader, against the onnx package, and on files that are damaged."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from compilespec import CompileSpec, SpecError, validate
from compilespec.model.readers.onnx.tensors import DTYPES
from compilespec.model.readers.opening import read_model
from support.faults import refusal

onnx = pytest.importorskip("onnx")

from onnx import helper, inliner  # noqa: E402

from support.onnx_cases import cases  # noqa: E402
from support.onnx_models import MODEL, branching, floats, parsed, two_layers  # noqa: E402

SHIPPED = sorted(Path(onnx.__file__).parent.glob("backend/test/data/**/*.onnx"))
HALF = CompileSpec(backend="onnxruntime", precision={"compute": "float16"})


def calls_in(graph):
    for node in graph.node:
        if node.op_type != "Constant":
            yield f"{node.domain or 'onnx'}::{node.op_type}"
        for attribute in node.attribute:
            yield from calls_in(attribute.g)


def assert_read_alike(path):
    theirs, ours = inliner.inline_local_functions(onnx.load(path)), read_model(path)
    operators = sorted((node for _, node in ours.graph.walk()), key=lambda node: node.place)
    assert [node.target for node in operators] == list(calls_in(theirs.graph))
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in theirs.graph.initializer}
    ports = [*(each for each in theirs.graph.input if each.name not in stored), *theirs.graph.output]
    required = [each for each in ours.inputs if each.default is None]
    for port in ours.inputs[len(required) :]:
        assert list(port.default) == stored.pop(port.name).ravel().tolist()
    for port, info in zip((*required, *ours.outputs), ports, strict=True):
        assert port.name == info.name
        if (tensor := info.type.tensor_type).HasField("shape"):
            sizes = [each.dim_value if each.HasField("dim_value") else None for each in tensor.shape.dim]
            assert [each if isinstance(each, int) else None for each in port.type.shape] == sizes
            assert port.type.dtype == DTYPES[tensor.elem_type]
    weights = {each.name: each for each in ours.weights}
    for name, values in stored.items():
        assert weights[name].type.shape == values.shape
        if values.dtype.kind in "biuf":
            np.testing.assert_array_equal(weights[name].load(), values)


@pytest.mark.parametrize("path", [MODEL, *SHIPPED], ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_shipped_model_reads_as_in_the_onnx_package(path):
    assert_read_alike(path)


@pytest.mark.sweep
def test_each_operators_case_reads_alike_and_its_types_are_inferred(write_onnx):
    checked = 0
    for name, case in cases().items():
        assert_read_alike(write_onnx(case.model))
        bare = onnx.ModelProto.FromString(case.model.SerializeToString())
        for output in bare.graph.output:
            output.ClearField("type")
        for port, info in zip(read_model(write_onnx(bare)).outputs, case.model.graph.output, strict=True):
            if info.type.HasField("tensor_type") and port.type.dtype != "unknown":
                assert port.type.dtype == DTYPES[info.type.tensor_type.elem_type], name
                checked += 1
    assert checked > len(cases())


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint8", "int64", "bool"])
@pytest.mark.parametrize("form", ["raw", "typed", "external"])
def test_a_weight_has_its_values_however_it_is_stored(write_onnx, dtype, form):
    values = (
        (np.arange(-60, 60).reshape(4, 30) * 1.5).astype("int16" if "int" in dtype else dtype).astype(dtype)
    )
    model = parsed("net () => (y) { y = Identity(w) }", w=values)
    if form == "typed":
        [weight] = model.graph.initializer
        weight.CopyFrom(helper.make_tensor("w", weight.data_type, values.shape, values.ravel()))
    [weight] = read_model(write_onnx(model, external=form == "external")).weights
    np.testing.assert_array_equal(weight.load(), values)


def test_functions_are_inlined_and_subgraphs_are_walked(write_onnx):
    assert_read_alike(path := write_onnx(branching()))
    graph = read_model(path).graph
    assert [node.name for node in graph.operators] == ["scale/times", "choose", "repeat"]
    assert graph.by_name["scale/times"].argument("other") == 3
    assert {"product", "sine", "squash"} < {node.name for _, node in graph.walk()}


def test_unnamed_axes_and_nodes_get_names_and_an_initializer_is_a_default(write_onnx):
    text = "net (float[?, ?] x, float[n] z, float[2] w) => (y) { a = Add(x, w) b = Add(a, z) y = Relu(b) }"
    model = read_model(write_onnx(text, w=floats(2)))
    assert [(port.name, [*map(str, port.type.shape)]) for port in model.inputs] == [
        ("x", ["x[0]", "x[1]"]),
        ("z", ["n"]),
        ("w", ["2"]),
    ]
    assert [node.name for node in model.graph.operators] == ["Add_0", "Add_1", "Relu_2"]
    assert model.inputs[2].default == tuple(floats(2)) and not model.weights


def test_checking_takes_the_base_install_alone(write):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnx_ir', 'onnxruntime']));"
        "from compilespec.cli.main import main; main()"
    )
    spec = write("{backend: openvino, precision: {compute: float16}, fusion: {blocklist: [onnx::Gelu]}}")
    for arguments in (["inspect"], ["init"], ["validate", spec, "--model"], ["plan", spec, "--model"]):
        assert subprocess.check_output([sys.executable, "-c", script, *arguments, MODEL])


def relocated(path, location):
    model = onnx.load(path, load_external_data=False)
    for weight in model.graph.initializer:
        weight.external_data[0].value = str(location)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "code", "cause"),
    [
        (lambda path, data: path.write_bytes(path.read_bytes()[:150]), "damaged-model", "truncated"),
        (lambda path, data: path.write_text("version https://git-lfs.github.com/"), "not-a-model", "Git LFS"),
        (
            lambda path, data: data.write_text("version https://git-lfs.github.com/"),
            "damaged-model",
            "Git LFS",
        ),
        (lambda path, data: data.write_bytes(data.read_bytes()[:-1]), "damaged-model", "truncated"),
        (lambda path, data: data.unlink(), "damaged-model", "is missing"),
        (lambda path, data: relocated(path, data), "damaged-model", "outside"),
        (
            lambda path, data: relocated(path, f"../{data.parent.name}/{data.name}"),
            "damaged-model",
            "outside",
        ),
        (
            lambda path, data: data.symlink_to(data.rename(data.parents[1] / "away")),
            "damaged-model",
            "outside",
        ),
    ],
)
def test_a_file_that_is_not_whole_gets_one_error(write_onnx, tmp_path, damage, code, cause):
    (tmp_path / "m").mkdir()
    damage(path := write_onnx(two_layers(), "m/model.onnx", external=True), path.with_name("weights.data"))
    [fault] = validate(HALF, path)
    assert (fault.code, fault.file) == (code, str(path)) and cause in fault.message


def test_a_function_that_calls_itself_is_refused(write_onnx):
    text = """net (float x) => (y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]> F (a) => (b) { c = local.F(a) b = local.F(c) }"""
    assert [each.code for each in refusal(read_model, write_onnx(text))] == ["model-too-large"]


@pytest.mark.parametrize("make", [two_layers, branching])
def test_any_damage_gives_a_model_or_a_diagnostic(make, tmp_path, cli):
    whole, rng, path, refused = make().SerializeToString(), random.Random(0), tmp_path / "m.onnx", 0
    for turn in range(600):
        data = bytearray(whole)
        for at in (rng.randrange(min(len(data), 900) - 8) for _ in range(rng.randint(1, 3))):
            data[at : at + rng.choice([1] * 8 + [0, 4])] = [
                rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])
            ]
        path.write_bytes(data[: rng.randrange(len(data))] if turn % 20 == 0 else data)
        try:
            read_model(path)
        except SpecError as failure:
            refused += len(failure.diagnostics) == 1
        else:
            validate(HALF, path)
            assert {cli(command, path).exit_code for command in ("inspect", "init")} <= {0, 1}
    assert 200 < refused < 600
