"""What int8 promises of any model, with no setting but the mode."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import compilespec
from compilespec import SpecWarning
from support.faults import brief, refusal
from support.launching import ONNX_BACKENDS, launch, spec
from support.onnx_cases import stock
from support.onnx_models import floats

pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")
PRODUCT = "net (float[rows, 64] x) => (float[rows, 64] y) { y = MatMul(x, w) }"
CONVOLUTION = "net (float[rows, 3, 8, 8] x) => (float[rows, 8, 6, 6] y) { y = Conv(x, w) }"
MODES = ("float", "dynamic", "static")


@pytest.fixture
def int8(tmp_path):
    """Gives the settings for a mode, which is calibrated on these batches if it is static."""

    def settings(mode, *batches, **more):
        for number, batch in enumerate(batches):
            np.savez(tmp_path / f"{number}.npz", *(batch if isinstance(batch, list) else [batch]))
        files = [tmp_path / f"{number}.npz" for number in range(len(batches) * (mode == "static"))]
        return {"quantization": {"weights": "int8", "activations": mode, "calibration": files, **more}}

    return settings


def distance(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("text", "shapes"), [(PRODUCT, [(64, 64), (8, 64)]), (CONVOLUTION, [(8, 3, 3, 3), (2, 3, 8, 8)])]
)
def test_no_sum_saturates_without_vnni(write_onnx, int8, tmp_path, text, shapes):
    w, x = (1 + abs(floats(*each)) / 20 for each in shapes)
    model = write_onnx(text, w=w)
    compilespec.save(spec("openvino", tolerance=0.01, **int8("static", x)), tmp_path / "spec.yaml")
    run = ["run", "spec.yaml", "--model", model, "--inputs", "0.npz", "--strict"]
    avx2 = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run([sys.executable, "-m", "compilespec", *run], cwd=tmp_path, env=avx2, check=False)
    assert done.returncode == 0


def test_a_long_sum_fits_32_bits(write_onnx, int8):
    w, x = np.tile(np.float32([[1], [0]]), (75_000, 2)), np.ones((2, 150_000), np.float32)
    model = write_onnx("net (float[2, 150000] x) => (float[2, 2] y) { y = MatMul(x, w) }", w=w)
    assert distance(launch(model, "onnxruntime", **int8("static", x))(x).y, x @ w) < 0.01


@pytest.mark.parametrize(
    ("backend", "text", "shapes"),
    [
        *((each, PRODUCT, [(64, 64), (5, 64)]) for each in ONNX_BACKENDS),
        ("onnxruntime", CONVOLUTION, [(8, 3, 3, 3), (5, 3, 8, 8)]),
    ],
)
def test_a_dynamic_row_owes_nothing_to_its_batch(write_onnx, int8, backend, text, shapes):
    model, x = write_onnx(text, w=floats(*shapes[0])), floats(*shapes[1], seed=1)
    runner = launch(model, backend, **int8("dynamic"))
    x[1] *= 1000
    x[2].flat[40], x[3], x[4].flat[7] = np.nan, 0, np.inf
    together = runner(x).y
    np.testing.assert_allclose(together[:1], runner(x[:1]).y, rtol=1e-6)
    assert distance(together[1], stock(model, [x])[0][1]) < 0.02
    assert np.isnan(together[2]).all() and not together[3].any() and not np.isfinite(together[4]).any()
    assert runner(x[:0]).y.shape == together[:0].shape


@pytest.mark.parametrize(("mode", "outputs"), [("dynamic", 64), ("static", 256), ("static", 64)])
def test_a_few_large_channels_cost_less_than_with_onnx_runtimes_quantiser(
    write_onnx, int8, tmp_path, mode, outputs
):
    from onnxruntime.quantization import quantize_dynamic

    gain = np.where(np.arange(256) % 100 == 3, 60, 1).astype(np.float32)
    text = f"net (float[rows, 256] x) => (float[rows, {outputs}] y) {{ y = MatMul(x, w) }}"
    model = write_onnx(text, w=floats(256, outputs) / np.sqrt(gain)[:, None])
    seen, x = (floats(64, 256, seed=seed) * gain + gain for seed in (1, 2))
    quantize_dynamic(model, tmp_path / "peer.onnx", per_channel=True, reduce_range=True)
    [exact], [peer] = (stock(each, [x]) for each in (model, tmp_path / "peer.onnx"))
    assert (
        distance(launch(model, "onnxruntime", **int8(mode, seen))(x).y, exact) < distance(peer, exact) * 0.7
    )


@pytest.mark.parametrize(
    "batch",
    [
        np.zeros((0, 64), np.float32),
        np.full((2, 64), np.nan, np.float32),
        np.full((2, 64), np.inf, np.float32),
    ],
)
def test_calibration_that_is_empty_or_not_finite_is_refused(write_onnx, int8, batch):
    model = write_onnx(PRODUCT, w=floats(64, 64))
    [fault] = refusal(launch, model, "onnxruntime", **int8("static", floats(2, 64), batch))
    assert fault.code == "bad-calibration" and fault.message.startswith("1.npz")


def test_a_value_that_was_only_ever_zero_stays_in_float(write_onnx, int8):
    text = """net (float[2, 16] x) => (float[2, 16] y) {
        r = Relu(x) h = MatMul(r, w) m = MatMul(x, v) y = Add(h, m) }"""
    model, x = (
        write_onnx(text, w=floats(16, 16) * 10, v=floats(16, 16, seed=1)),
        floats(2, 16).clip(-2, 2) / 4,
    )
    runner = launch(model, "onnxruntime", **int8("static", -abs(x) * 4))
    assert distance(runner(x).y, stock(model, [x])[0]) < 0.15
    assert "1 value stayed in float" in runner.report["quantization.activations"].note


def test_a_call_far_outside_the_calibration_is_counted_and_checked(write_onnx, int8, tmp_path):
    model, x = write_onnx(PRODUCT, w=(w := floats(64, 64))), floats(8, 64, seed=1)
    runner = launch(model, "onnxruntime", **int8("static", x))
    runner(floats(8, 64, seed=2))
    with pytest.warns(SpecWarning, match="out-of-range|reference's result"):
        assert distance(runner(x * 20).y, x * 20 @ w) < 1e-5
    assert np.isnan(runner(x * np.nan).y).all()
    assert (runner.stats.calls, runner.stats.out_of_range) == (3, 2)
    compilespec.build(spec("onnxruntime", **int8("static", x)), model, tmp_path / "built")
    assert brief(refusal(compilespec.launch(tmp_path / "built", strict=True), x * 20)) == [
        ("out-of-range", "quantization.activations")
    ]


FORMS = {
    "a broadcast": (
        "(float[3, 32] x) => (float[1, 3, 16] y) { h = MatMul(x, w) y = Add(h, b) }",
        {"w": (32, 16), "b": (1, 1, 16)},
    ),
    "one column": (
        "(float[3, 32] x) => (float[3, 16] y) { h = MatMul(x, w) y = Add(b, h) }",
        {"w": (32, 1), "b": (16,)},
    ),
    "a vector": (
        "(float[32] x) => (float[16] y) { h = MatMul(x, w) y = Add(b, h) }",
        {"w": (32, 16), "b": (16,)},
    ),
    "a scaled Gemm": (
        """(float[32, 3] x) => (float[3, 16] y) {
            y = Gemm <alpha = 0.5, beta = 2.0, transA = 1, transB = 1> (x, w, b) }""",
        {"w": (16, 32), "b": (16,)},
    ),
    "a rearranged weight": (
        """(float[3, 32] x) => (float[3, 16] y) {
            s = Constant <value_ints = [16, 32]> () r = Reshape(w, s) t = Transpose(r) y = MatMul(x, t) }""",
        {"w": (512,)},
    ),
    "an LSTM": (
        """(float[3, 1, 32] x) => (float[3, 1, 4] y) { l = LSTM <hidden_size = 16> (x, w, r)
            o = Constant <value_ints = [1]> () h = Squeeze(l, o) y = MatMul(h, v) }""",
        {"w": (1, 64, 32), "r": (1, 64, 16), "v": (16, 4)},
    ),
}


@pytest.mark.parametrize(
    ("backend", "mode"), [*(("onnxruntime", each) for each in MODES), ("openvino", "static")]
)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_quantised_and_keeps_its_shape(write_onnx, int8, form, backend, mode):
    text, shapes = FORMS[form]
    model = write_onnx(
        f"net {text}", **{name: floats(*each, seed=len(name)) / 5 for name, each in shapes.items()}
    )
    x = floats(
        *(each.dim_value for each in onnx.load(model).graph.input[0].type.tensor_type.shape.dim), seed=3
    )
    runner = launch(model, backend, **int8(mode, x))
    assert 0 < distance(runner(x).y, stock(model, [x])[0]) < 0.04
    assert "in float32" not in runner.report["quantization.weights"].note or form == "a broadcast"


def test_the_weights_of_torchs_lstm_become_int8():
    module, x = torch.nn.LSTM(64, 64).eval(), torch.randn(3, 1, 64)
    runner = launch(torch.export.export(module, (x,)), "onnxruntime", quantization={"weights": "int8"})
    assert runner.report["quantization.weights"].note.startswith("1 recurrent layer; 98.")
    assert 0 < distance(runner(x)[0].numpy(), module(x)[0].detach().numpy()) < 0.02


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"fusion": {"blocklist": [{"module": "1"}]}}, "the plan leaves it out"), ({}, "it is kept in float")],
)
def test_the_report_names_the_largest_weight_that_is_left(int8, settings, why):
    module = torch.nn.Sequential(torch.nn.Linear(10, 10, False), torch.nn.Linear(10, 30, False))
    kept = int8("float", keep_float=[] if settings else [{"module": "1"}])
    note = (
        launch(torch.export.export(module, (torch.ones(1, 10),)), "onnxruntime", **kept, **settings)
        .report["quantization.weights"]
        .note
    )
    assert note.startswith("1 MatMul; 25% of the weights; the largest") and note.endswith(
        f"(300 values), as {why}"
    )


@pytest.mark.parametrize("mode", MODES)
def test_stock_onnx_runtime_gives_a_dump_the_result_of_a_launch(write_onnx, int8, tmp_path, mode):
    text = """net (float[2, 8, 8, 8] x) => (float[2, 8, 8, 8] y, float[2, 8, 8, 8] z) {
        a = Conv(x, w) ["/kept/Conv"] b = Conv(a, v) y = Conv(b, w) z = MatMul(x, m) }"""
    model = write_onnx(text, w=floats(8, 8, 1, 1), v=floats(8, 8, 1, 1, seed=1), m=floats(8, 8))
    given = spec("onnxruntime", **int8(mode, x := floats(2, 8, 8, 8), keep_float=[{"module": "kept"}]))
    compilespec.dump(given, model, file := tmp_path / "dump.onnx")
    for dumped, launched in zip(
        stock(file, [x * 1.4]), compilespec.launch(given, model)(x * 1.4).values(), strict=True
    ):
        assert distance(dumped, launched) < 1e-5


@pytest.mark.parametrize("bounds", [(-1, 1), (1, 4), (0, 6)])
def test_a_convolution_before_any_clip_runs_as_integers(write_onnx, int8, bounds):
    text = "net (float[2, 3, 8, 8] x) => (float[2, 8, 6, 6] y) { c = Conv(x, w) y = Clip(c, low, high) }"
    model = write_onnx(text, w=floats(8, 3, 3, 3) / 2, low=np.float32(bounds[0]), high=np.float32(bounds[1]))
    runner = launch(model, "onnxruntime", strict=True, **int8("static", x := floats(2, 3, 8, 8)))
    assert distance(runner(x).y, stock(model, [x])[0]) < 0.03


def test_tensorrt_is_known_to_refuse_a_zero_point():
    options = {"backend_options": {"providers": ["TensorrtExecutionProvider"]}, "devices": ["cuda:0"]}
    found = compilespec.validate(
        spec("onnxruntime", quantization={"weights": "int8", "activations": "dynamic"}, **options)
    )
    assert [each.path for each in found] == ["quantization.activations"]


def test_a_weight_in_a_constant_node_counts_like_any_other(write_onnx, int8):
    values = ", ".join(map(str, floats(64)))
    text = f"""net (float[2, 8] x) => (float[2, 8] y) {{
        w = Constant <value = float[8, 8] {{{values}}}> () y = MatMul(x, w) }}"""
    report = launch(write_onnx(text), "onnxruntime", **int8("dynamic")).report
    assert report["quantization.weights"].note == "1 MatMul; 100% of the weights"


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_that_layers_share_is_stored_once(write_onnx, int8, tmp_path, mode):
    text = "net (float[4, 128] x) => (float[4, 128] y) { a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }"
    model, x = write_onnx(text, w=floats(128, 128) / 8), floats(4, 128) ** 3
    compilespec.dump(spec("onnxruntime", **int8(mode, x)), model, file := tmp_path / "dump.onnx")
    assert file.stat().st_size < 0.5 * model.stat().st_size
    assert distance(stock(file, [x])[0], stock(model, [x])[0]) < 0.05


def test_a_feature_that_calibration_never_saw_still_counts(write_onnx, int8):
    model = write_onnx("net (float[2, 64] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(w := floats(64, 4)))
    one_hot = np.eye(64, dtype=np.float32)
    assert (
        distance(launch(model, "onnxruntime", **int8("static", one_hot[:2]))(one_hot[2:4]).y, w[2:4]) < 0.05
    )
