"""`precision` and `tune` on an ONNX file, judged by onnx.reference, which rounds after every node."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import compilespec
from compilespec import Selector
from support.faults import ROOT, refusal
from support.launching import ONNX_BACKENDS, launch, spec
from support.onnx_cases import stock
from support.onnx_models import MODEL, OVERFLOW, branching, floats, parsed, saved, two_layers

BATCHES = sorted(ROOT.glob("examples/overflow-*.npz"))
SQUARES = "net (float[2] x) => (float[2] y) { [square] s = Mul(x, x) [root] r = Sqrt(s) [flip] y = Neg(r) }"


@pytest.fixture
def lowered(tmp_path):
    def lower(path, compute="float16", **precision):
        compilespec.dump(
            spec("openvino", precision={"compute": compute, **precision}), path, tmp_path / "low.onnx"
        )
        onnx.checker.check_model(model := onnx.load(tmp_path / "low.onnx"), full_check=True)
        return model

    return lower


def truly(model, *values):
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(model)
        return evaluator.run(None, dict(zip(evaluator.input_names, values, strict=True)))[0]


def types_of(model):
    return {
        each.name: onnx.helper.tensor_dtype_to_np_dtype(each.data_type).name
        for each in model.graph.initializer
    }


@pytest.mark.parametrize(("compute", "bound"), [("float16", 0.01), ("bfloat16", 0.1)])
def test_the_result_is_rounded_and_near(lowered, compute, bound):
    ids, model = np.arange(16).reshape(2, 8), lowered(MODEL, compute)
    assert set(types_of(model).values()) == {compute}
    assert 1e-5 < np.abs(truly(model, ids) - stock(MODEL, [ids])[0]).max() < bound


def test_a_value_must_be_kept_until_it_is_small_again(lowered, write_onnx):
    path, x = write_onnx(SQUARES), np.float32([1, 1000])
    assert truly(lowered(path), x).tolist() == [-1, -np.inf]
    assert truly(lowered(path, keep_fp32=[{"node": "square"}]), x).tolist() == [-1, -np.inf]
    assert truly(lowered(path, keep_fp32=["onnx::Mul", "onnx::Sqrt"]), x).tolist() == [-1, -1000]
    assert truly(lowered(path, clip=True), x).tolist() == [-1, -np.sqrt(np.float16(65504))]


def test_a_kept_operators_weights_are_not_rounded(lowered, write_onnx):
    model = lowered(write_onnx(two_layers()), keep_fp32=[{"module": "down"}])
    assert types_of(model) == {"up": "float16", "down": "float32"}


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
def test_without_keep_io_types_the_ports_are_float16(backend, write_onnx):
    path, x = write_onnx(two_layers()), floats(2, 16)
    precision = {"compute": "float16", "keep_io_types": False}
    for fusion in ({}, {"blocklist": ["onnx::Relu"]}):
        found = launch(path, backend, precision=precision, fusion=fusion)(x)["y"]
        assert found.dtype == np.float16
        np.testing.assert_allclose(found, stock(path, [x])[0], atol=0.2)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("low", [np.finfo("float32").min, np.float32(-1e9)])
def test_a_mask_saturates(lowered, write_onnx, low, clip):
    text = "net (float[3] x, float[3] h) => (float[3] y) { m = Mul(h, low) s = Add(x, m) y = Softmax(s) }"
    found = truly(lowered(write_onnx(text, low=low), clip=clip), np.float32([1, 1, 9]), np.float32([0, 0, 1]))
    assert found.tolist() == [0.5, 0.5, 0]


def test_clip_leaves_the_models_own_infinity(lowered, write_onnx):
    path = write_onnx(
        "net (float[2] x, bool[2] m) => (float[2] y) { y = Where(m, x, low) }", low=np.float32("-inf")
    )
    assert truly(lowered(path, clip=True), np.float32([1e6, 1]), np.array([True, False])).tolist() == [
        65504,
        -np.inf,
    ]


def test_scales_and_sizes_stay_float32(lowered, write_onnx):
    text = """net (float[1, 1, 1, n] x) => (float[1, 1, 1, m] y, int64[4] size) {
        r = Resize(x, "", scales) y = Relu(r)
        s = Shape(y) f = Cast <to = 1> (s) c = Ceil(f) size = Cast <to = 7> (c) }"""
    path, x = write_onnx(text, scales=np.float32([1, 1, 1, 1.0003])), floats(1, 1, 1, 9001)
    model = lowered(path)
    assert types_of(model) == {"scales": "float32"}
    assert stock(model.SerializeToString(), [x])[1].tolist() == [1, 1, 1, 9003]


def test_subgraphs_are_lowered_or_kept_whole(lowered, write_onnx):
    path, values = write_onnx(branching()), (floats(2, 8), np.array(True))
    assert types_of(lowered(path, keep_fp32=[{"node": "choose"}]))["w"] == "float32"
    model = lowered(path)
    assert types_of(model)["w"] == "float16"
    np.testing.assert_allclose(stock(model.SerializeToString(), values), stock(path, values), atol=0.05)


def test_a_dump_that_overflows_is_refused_though_onnx_runtime_would_hide_it(tmp_path):
    given = spec("onnxruntime", precision={"compute": "float16"}, tolerance=0.01)
    [fault] = refusal(compilespec.dump, given, OVERFLOW, tmp_path / "out.onnx", batches=BATCHES)
    assert fault.code == "tolerance-exceeded" and "tune" in fault.hint


def test_tune_finds_what_it_finds_in_the_archive(tmp_path):
    result = compilespec.tune(spec("onnxruntime", precision={"compute": "float16"}), OVERFLOW, BATCHES)
    assert result.met and result.error_before > 0.9 and result.weight_share == 1
    assert result.spec.precision.keep_fp32 == (Selector(module_class="RMSNorm"),)
    assert result.findings[0].kind == "overflow" and "x.pow(2)" in result.findings[0].source
    compilespec.dump(result.spec, OVERFLOW, out := tmp_path / "out.onnx")
    x = floats(4, 16)
    np.testing.assert_allclose(truly(onnx.load(out), x), stock(OVERFLOW, [x])[0], atol=0.02)


def test_tune_selects_by_node_where_nothing_else_is_recorded(write_onnx):
    path, batches = write_onnx(SQUARES), [[np.float32([n, 1000])] for n in range(3)]
    result = compilespec.tune(spec("onnxruntime", precision={"compute": "float16"}), path, batches)
    assert result.met and {each.node for each in result.findings} == {"square", "root"}
    assert compilespec.validate(result.spec, path) == []


def test_a_flat_signal_that_only_the_checker_refuses_is_dumped(lowered, tmp_path):
    text = "net (float[1, 32] x) => (float[1, 7, 5, 2] y) { y = STFT(x, step, window) }"
    path = saved(tmp_path / "flat.onnx", parsed(text, step=np.int64(4), window=np.ones(8, np.float32)))
    with pytest.raises(onnx.shape_inference.InferenceError):
        onnx.checker.check_model(path, full_check=True)
    found = stock(lowered(path, "float32").SerializeToString(), [floats(1, 32)])
    np.testing.assert_array_equal(found, stock(path, [floats(1, 32)]))
