"""A dump with inputs is run as it was written, with true rounding. And other tools can use it."""

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

import compilespec
from support.dumping import (
    assert_same,
    both_formats,
    dump_errors,
    export,
    make_spec,
    run_file,
    tensor,
    weights,
)
from support.faults import ROOT

OVERFLOW, BATCHES = ROOT / "examples/overflow.pt2", sorted(ROOT.glob("examples/overflow-*.npz"))
HALF = {"precision": {"compute": "float16"}}


@both_formats
def test_a_file_that_returns_zeros_is_refused_and_the_earlier_one_stays(tmp_path, extension):
    (output := tmp_path / f"out.{extension}").write_text("earlier")
    spec = make_spec(tolerance=0.01, **HALF)
    assert dump_errors(spec, OVERFLOW, output, batches=BATCHES) == [("tolerance-exceeded", "tolerance")]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    assert dump_errors(make_spec(**HALF), OVERFLOW, output, batches=BATCHES) == [
        ("wrong-result", "precision.compute")
    ]
    tuned = compilespec.tune(spec, OVERFLOW, BATCHES).spec
    row = compilespec.dump(tuned, OVERFLOW, output, batches=BATCHES, strict=True)["tolerance"]
    assert row.status == "confirmed" and 1e-5 < row.actual < 0.01


@pytest.mark.parametrize("compute", ["float16", "bfloat16"])
def test_the_error_is_that_of_onnxs_own_evaluator(tmp_path, compute):
    x = torch.linspace(-3, 3, 50)
    program = export(lambda self, x, n: ((x * x + self.bias).sin() * n, None), x, 3, bias=x / 7)
    spec = make_spec(tolerance=0.5, metric="max_abs", precision={"compute": compute})
    report = compilespec.dump(spec, program, output := tmp_path / "out.onnx", batches=[(x, 3)], strict=True)
    [found] = onnx.reference.ReferenceEvaluator(str(output)).run(None, {"x": x.numpy()})
    measured = np.abs(found - program.module()(x, 3)[0].numpy()).max()
    assert report["tolerance"].actual == pytest.approx(measured, rel=0.02)


def test_inputs_that_cannot_be_used_are_told_of(tmp_path, cli, write):
    model, output, ids = ROOT / "examples/model.pt2", tmp_path / "out.onnx", ROOT / "examples/inputs.npz"
    assert dump_errors(make_spec([tensor([1, 8], dtype="int64")]), model, output, batches=[ids]) == [
        ("call-mismatch", "")
    ]
    result = cli(
        "dump",
        write("backend: eager"),
        "--model",
        model,
        "-o",
        output,
        "--inputs",
        ids,
        "--randomize-weights",
    )
    assert "--inputs" in result.stderr and "no-effect" in result.stderr


def test_an_untied_weight_is_not_behind_a_transpose_and_no_path_is_left(tmp_path):
    torch.manual_seed(0)
    ids, table, inner = torch.tensor([[1, 2, 3]]), torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8)

    def forward(self, ids):
        return torch.nn.functional.linear(self.inner(self.inner(self.table(ids))), self.table.weight)

    program = export(forward, ids, table=table, inner=inner)
    compilespec.dump(make_spec(), program, output := tmp_path / "out.onnx")
    assert_same(run_file(output, ids), program.module()(ids))
    assert {name for name in weights(output) if "val_" not in name} == {
        "table.weight",
        "inner.weight",
        "inner.bias",
    }
    assert b"test_file_check.py" in output.read_bytes() and str(ROOT).encode() not in output.read_bytes()
    quantize_dynamic(output, tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    products = [
        node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node if "MatMul" in node.op_type
    ]
    assert products == ["MatMulInteger", "MatMulInteger", "MatMul"]
