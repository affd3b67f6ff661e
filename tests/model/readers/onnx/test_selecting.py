"""What a spec's selectors and input sets mean on an ONNX file."""

import json

import numpy as np
import pytest

from compilespec import CompileSpec, validate
from compilespec.model.readers.opening import read_model
from compilespec.spec.selectors import Selector
from support.faults import brief
from support.models import EXAMPLE

torch = pytest.importorskip("torch")

from support.onnx_models import MODEL, branching, exported, floats, two_layers  # noqa: E402


def blocking(*selectors, **settings):
    return CompileSpec(backend="onnxruntime", fusion={"blocklist": list(selectors)}, **settings)


def selected(path, **conditions):
    return [node for _, node in read_model(path).graph.walk() if Selector(**conditions).matches(node)]


@pytest.mark.parametrize(
    "conditions",
    [
        {"op": "aten::gelu"},
        {"op": "aten::linear", "module": "layers.1.**"},
        {"op": "aten::add.Tensor"},
        {"module": "layers.*.mlp"},
        {"module_class": "LayerNorm"},
        {"module_class": "Attention", "op": "aten::softmax"},
    ],
)
def test_a_selector_means_the_same_on_an_archive_and_on_its_export(conditions):
    of_archive, of_export = (
        {(node.module, node.origin or node.target) for node in selected(path, **conditions)}
        for path in (EXAMPLE, MODEL)
    )
    assert of_archive == of_export != set()


def test_the_torchscript_exporter_records_modules_and_no_classes(tmp_path):
    inner = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    module = torch.nn.Sequential()
    module.blocks = torch.nn.Sequential(inner, torch.nn.Tanh())
    path = exported(tmp_path / "old.onnx", module, torch.ones(1, 4), dynamo=False)
    assert [node.op for node in selected(path, module="blocks.0")] == ["onnx::Gemm", "onnx::Relu"]
    assert [node.op for node in selected(path, module="blocks.0.1")] == ["onnx::Relu"]
    by_class, by_op = validate(blocking({"module_class": "Linear"}, "aten::relu"), path)
    assert "records no classes" in by_class.message and by_class.path == "fusion.blocklist[0]"
    assert "records no aten ops" in by_op.message and "onnx::Relu" in by_op.hint


@pytest.mark.parametrize(
    ("selector", "repaired"),
    [
        ({"node": "r"}, "/act/Relu"),
        ({"node": "/act/Relu_output_0"}, "/act/Relu"),
        ({"node": "/act/Rellu"}, "/act/Relu"),
        ({"node": "up"}, "module: up"),
        ("onnx::Matmul", "onnx::MatMul"),
        ("onnx::MatMull", "onnx::MatMul"),
        ("MatMul", "onnx::MatMul"),
    ],
)
def test_a_wrong_name_gets_the_right_one(write_onnx, selector, repaired):
    [fault] = validate(blocking(selector), write_onnx(two_layers()))
    assert fault.severity == "error" and repaired in fault.hint


def test_other_domains_functions_and_subgraphs_are_selected(write_onnx, write, cli):
    contrib = write_onnx("net (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }", "contrib.onnx")
    assert [each.code for each in validate(blocking("com.microsoft::Gelu"), contrib)] == ["nothing-compiled"]
    spec = write("{backend: openvino, fusion: {blocklist: [local::Scaled, onnx::Sin]}}")
    plan = json.loads(cli("plan", spec, "--model", write_onnx(branching()), "--format", "json").stdout)
    assert ([each["name"] for each in plan["left_out"]], plan["groups"]) == (
        ["scale/times", "choose"],
        [["repeat"]],
    )


def test_an_input_set_is_held_to_the_files_axes(write_onnx):
    path = write_onnx("net (float[n, 3] a, float[n, ?] b) => (y) { y = Concat <axis = 1> (a, b) }")

    def faults(*shapes):
        entries = [{"dtype": "float32", "shape": shape} for shape in shapes]
        return [each.code for each in validate(blocking(profiles=[{"input_sets": [entries]}]), path)]

    assert faults([1, 3], [1, 9]) == faults(["batch", 3], ["batch", "width"]) == []
    assert faults([1, 4], [1, 9]) == ["input-shape"]


def test_the_float16_scan_finds_a_large_weight_and_passes_a_mask(write_onnx):
    text = "net (float[2] x, bool[2] m) => (y) { [big] a = Mul(x, w) b = Where(m, a, low) y = Softmax(b) }"
    path = write_onnx(text, w=floats(2) * 1e6, low=np.finfo("float32").min)
    half = {"compute": "float16"}
    [fault] = validate(blocking(precision=half), path)
    assert brief([fault]) == [("fp16-overflow", "precision.compute")] and "big" in fault.hint


def test_a_torch_backend_names_those_that_would_work():
    [fault] = validate(CompileSpec(backend="inductor"), MODEL)
    assert (fault.code, fault.hint) == ("unsupported", "use onnxruntime or openvino")
