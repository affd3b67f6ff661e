"""`precision`, observed in the numbers that come out."""

import io

import numpy as np
import onnx
import onnx.reference
import onnx_ir
import pytest
import torch

from compilespec.graphs import open_program
from compilespec.graphs.torch.exporting.to_onnx import to_onnx
from compilespec.model.magnitudes import numpy_dtype
from compilespec.runtime.torch.graph import run_flat
from support.faults import brief, refusal
from support.launching import assert_close, export, launch, spec
from support.models import archive

pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")

THOUSAND = torch.full((2, 2), 1000.0)
LOWEST = torch.finfo(torch.float32).min


def half(**settings):
    return {"compute": "float16", **settings}


def square_and_back(self, x):
    return x * x / x


def lowered(program, **settings):
    return open_program(program).lower(spec(precision=half(**settings)).precision, {})[0].exported


def test_float16_overflows_as_it_would_on_a_gpu():
    output = launch(export(square_and_back, THOUSAND), precision=half())(THOUSAND)
    assert output.dtype == torch.float32
    assert output.isinf().all()


def test_bfloat16_keeps_the_range_and_loses_digits():
    x = torch.full((2, 2), 1001.0)
    output = launch(export(square_and_back, x), precision={"compute": "bfloat16"})(x)
    assert output.tolist() == (x.bfloat16() * x.bfloat16() / x.bfloat16()).tolist() != x.tolist()


def test_clip_saturates_instead():
    output = launch(export(lambda self, x: x * x, THOUSAND), precision=half(clip=True))(THOUSAND)
    assert (output == 65504).all()


def test_kept_neighbours_exchange_float32_even_through_a_view():
    program = export(lambda self, x: (x * x).t().flatten() / 1000, THOUSAND)
    assert launch(program, precision=half(keep_fp32=["aten::mul"]))(THOUSAND).isinf().all()
    assert (launch(program, precision=half(keep_fp32=["aten::mul", "aten::div"]))(THOUSAND) == 1000).all()


def test_keeping_every_operator_gives_the_float32_result():
    x = torch.randn(2, 5, 8)
    kept = launch(archive("block"), precision=half(keep_fp32=[{"node": "*"}]))
    assert torch.equal(kept(x), launch(archive("block"))(x))


def test_a_kept_operators_weight_stays_float32_and_the_others_are_stored_in_float16():
    fine = torch.full((2, 2), 1 + 2**-20)
    program = export(lambda self, x: x @ self.kept.t() + self.other, THOUSAND, kept=fine, other=fine.clone())
    weights = lowered(program, keep_fp32=["aten::matmul"]).state_dict
    assert torch.equal(weights["kept"], fine)
    assert weights["other"].dtype == torch.float16


def test_tied_weights_are_cast_once_and_keep_their_names():
    weights = lowered(archive("tied")).state_dict
    assert weights["embed.weight"].dtype == torch.float16
    assert weights["embed.weight"].data_ptr() == weights["out.weight"].data_ptr()


@pytest.mark.parametrize(
    "mask",
    [
        lambda self, x, pad: x.masked_fill(pad, LOWEST),
        lambda self, x, pad: x + pad.float() * LOWEST,
        lambda self, x, pad: x - 1e9 * pad.float(),
        lambda self, x, pad: x + torch.where(pad, LOWEST, 0.0),
        lambda self, x, pad: x + self.mask,
    ],
)
@pytest.mark.parametrize("compute", ["float16", "bfloat16"])
def test_a_mask_saturates_so_a_fully_padded_row_stays_finite(mask, compute):
    x, pad = torch.zeros(2, 2), torch.tensor([[False, True], [True, True]])
    buffers = {"mask": pad * LOWEST}
    program = export(lambda *args: mask(*args).softmax(-1), x, pad, buffers=buffers)
    before_softmax = [f"aten::{op}" for op in ("masked_fill", "add", "sub", "mul", "where")]
    for kept in ([], before_softmax):
        runner = launch(program, precision={"compute": compute, "keep_fp32": kept})
        assert runner(x, pad).tolist() == [[1, 0], [0.5, 0.5]]


def test_a_large_scalar_that_is_no_mask_keeps_its_value():
    program = export(lambda self, x: (x / 1e6, x * 1e5), THOUSAND)
    small, large = launch(program, precision=half())(THOUSAND)
    assert_close(small, THOUSAND / 1e6, 1e-6)
    assert large.isinf().all()


def test_dtypes_written_into_the_graph_follow_the_precision():
    def function(self, x):
        y = x.to(torch.float32) + torch.ones(2, dtype=torch.float32) + torch.arange(2) / 2
        return y.softmax(-1, dtype=torch.float32) @ y, y.sum(dtype=torch.float64)

    product, total = launch(export(function, THOUSAND), precision=half(keep_io_types=False))(THOUSAND)
    assert (product.dtype, total.dtype) == (torch.float16, torch.float64)


def test_precision_and_selectors_reach_inside_a_branch():
    program = export(lambda self, x: torch.cond(x.sum() > 0, lambda t: t * t / t, torch.neg, (x,)), THOUSAND)
    assert launch(program, precision=half())(THOUSAND).isinf().all()
    assert (launch(program, precision=half(keep_fp32=["aten::mul", "aten::div"]))(THOUSAND) == 1000).all()


def test_a_write_through_a_view_survives_the_casts_around_it():
    def function(self, x):
        y = x + 1
        y[0].mul_(2)
        return y

    x = torch.ones(2, 2)
    assert launch(export(function, x), precision=half(keep_fp32=["aten::mul_"]))(x).tolist() == [
        [4, 4],
        [2, 2],
    ]


@pytest.mark.parametrize("compute", ["float16", "bfloat16"])
def test_without_keep_io_types_numpy_arrays_go_in_and_out_in_the_low_type(compute):
    x = np.ones((2, 2), numpy_dtype(compute))
    precision = {"compute": compute, "keep_io_types": False}
    runner = launch(export(lambda self, x: x * 3, THOUSAND), precision=precision)
    assert runner(x).dtype == runner(x.astype(np.float32)).dtype == x.dtype
    assert runner(x).astype(np.float32).tolist() == [[3, 3], [3, 3]]


def test_an_op_without_a_float16_kernel_is_an_error_until_it_is_kept():
    x = torch.eye(2)
    program = export(lambda self, x: torch.linalg.inv(x) + 1, x)
    assert brief(refusal(launch(program, precision=half()), x)) == [("call-failed", "backend")]
    assert_close(launch(program, precision=half(keep_fp32=["aten::linalg_inv"]))(x), x + 1)


def test_the_result_saves_as_an_archive_and_exports_to_valid_onnx():
    program, x = lowered(archive("block"), keep_fp32=["aten::softmax"]), torch.randn(2, 7, 8)
    (expected,) = run_flat(program, [x])
    saved = io.BytesIO()
    torch.export.save(program, saved)
    assert torch.equal(torch.export.load(saved).module()(x), expected)
    model = onnx_ir.to_proto(to_onnx(program))
    onnx.checker.check_model(model, full_check=True)
    assert_close(onnx.reference.ReferenceEvaluator(model).run(None, {"x": x.numpy()})[0], expected, 1e-2)


def test_the_callers_autocast_does_not_change_float32():
    x = torch.randn(2, 5, 8)
    runner = launch(archive("block"))
    expected = runner(x)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert torch.equal(runner(x), expected)
