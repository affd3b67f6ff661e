"""An ONNX file that stock ONNX Runtime runs is launched, built and dumped."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import compilespec
from compilespec.model.readers.opening import read_model
from support.building import build
from support.faults import refusal
from support.launching import ONNX_BACKENDS, inputs, launch, spec
from support.onnx_cases import stock
from support.onnx_models import floats, parsed, two_layers

pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
X = floats(3, 16)


def with_sparse_weights():
    model = parsed("net (float[n, 16] x) => (float[n, 16] y) { h = MatMul(x, w) y = Add(h, bias) }")
    values = numpy_helper.from_array(floats(2), "w")
    places = numpy_helper.from_array(np.array([[0, 1], [5, 3]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [16, 16]))
    bias = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([0, 5])), [16])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["bias"], sparse_value=bias))
    return model


def with_appended_weights():
    """Two messages, one after the other, are one."""
    model, rest = two_layers(), onnx.ModelProto()
    rest.graph.initializer.append(model.graph.initializer.pop())
    return model.SerializeToString() + rest.SerializeToString()


def splitting(count):
    parts = ", ".join(f"p{index}" for index in range(count))
    text = f"net (float[{count}] x) => (float[1] y) {{ {parts} = Split(x, sizes) y = Sum({parts}) }}"
    return parsed(text, sizes=np.ones(count, np.int64))


NORM = {"gain": floats(16), "w": floats(16, 4)}
CLASSIFIER = """net (float[n, 2] x) => ({label}[n] label, seq(map({label}, float)) scores) {{
    label, p = ai.onnx.ml.LinearClassifier<{key}={labels}, coefficients=[1.0, 2.0, -1.0, 0.5],
    intercepts=[0.0, 0.0]>(x)
    scores = ai.onnx.ml.ZipMap<{map_key}={labels}>(p)
}}"""
CASES = {
    "stale shape": (
        lambda: parsed(
            """net (float[n, 16] x) => (float[n, 16] y) <float[1, 16] h> {
                h = Relu(x) s = Shape<end=1>(h) count = Cast<to=1>(s) y = Div(h, count) }"""
        ),
        {"x": X},
    ),
    "one name for two lengths": (
        lambda: parsed(
            "net (float[n, 16] x, float[n, 16] z) => (float[n, n] y) { t = Transpose(z) y = MatMul(x, t) }"
        ),
        {"x": X, "z": floats(5, 16)},
    ),
    "early layer norm": (
        lambda: parsed(
            """net (float[n, 16] x) => (float[n, 4] y) {
                h = LayerNormalization(x, gain, gain) y = MatMul(h, w) }""",
            14,
            **NORM,
        ),
        {"x": X},
    ),
    "simplified layer norm": (
        lambda: parsed(
            """net (float[n, 16] x) => (float[n, 4] y) {
                h = SimplifiedLayerNormalization(x, gain) y = MatMul(h, w) }""",
            **NORM,
        ),
        {"x": X},
    ),
    **{
        name: (
            lambda: parsed(
                """net (float[16] gain, float[n, 16] x) => (float[n, 4] y) {
                    h = Mul(x, gain) y = MatMul(h, w) }""",
                **NORM,
            ),
            given,
        )
        for name, given in (("default", {"x": X}), ("overridden", {"x": X, "gain": floats(16, seed=3)}))
    },
    "unknown rank": (
        lambda: parsed("net (float[] x) => (float[] y) { y = MatMul(x, w) }", w=NORM["w"]),
        {"x": floats(2, 3, 16)},
    ),
    "sparse": (with_sparse_weights, {"x": X}),
    "appended": (with_appended_weights, {"x": X}),
    "function of another opset": (
        lambda: parsed(
            """net (float[n, 16] x) => (float[n, 4] y) { h = local.F(x) y = MatMul(h, w) }
            <domain: "local", opset_import: ["": 17]> F (a) => (b) { b = Relu(a) }""",
            18,
            w=NORM["w"],
        ),
        {"x": X},
    ),
    "many sizes": (lambda: splitting(140), {"x": floats(140)}),
    "int8 weights": (
        lambda: parsed(
            """net (float[n, 256] x) => (float[n, 64] y) {
                w = DequantizeLinear<axis=1>(q, s) y = MatMul(x, w) }""",
            q=(floats(256, 64) * 30).astype(np.int8),
            s=np.full(64, 0.01, np.float32),
        ),
        {"x": floats(4, 256) ** 5},
    ),
    "integer sums": (
        lambda: parsed(
            """net (float[n, 384] x) => (float[n, 8] y) {
                q, step, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w,
                zero) wide = Cast<to=1>(sums)
                both = Mul(step, scale) h = Mul(wide, both) y = Softplus(h) }""",
            w=np.abs(floats(384, 8) * 15).astype(np.int8),
            scale=np.float32(1e-3),
        ),
        {"x": np.abs(floats(4, 384))},
    ),
    "scores by number": (
        lambda: parsed(
            CLASSIFIER.format(
                label="int64", key="classlabels_ints", map_key="classlabels_int64s", labels=[0, 1]
            )
        ),
        {"x": floats(4, 2)},
    ),
    "scores by text": (
        lambda: parsed(
            CLASSIFIER.format(
                label="string",
                key="classlabels_strings",
                map_key="classlabels_strings",
                labels='["no", "yes"]',
            )
        ),
        {"x": floats(4, 2)},
    ),
    "sequence": (
        lambda: parsed(
            """net (float[n, 16] x) => (seq(float[]) y) {
                h = MatMul(x, w) y = SplitToSequence<axis=1>(h, sizes) }""",
            w=NORM["w"],
            sizes=np.array([1, 3]),
        ),
        {"x": X},
    ),
    "text": (
        lambda: parsed(
            """net (string[n] word) => (float[n] y) {
                h = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_floats=[1.0,
                2.0]>(word) y = Exp(h) }"""
        ),
        {"word": np.array(["b", "a", "c"])},
    ),
}


def unoptimised(file, given):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(file, options).run(None, given)


def assert_alike(found, expected, tolerance):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_alike(np.array(list(found.values())), np.array(list(expected.values())), tolerance)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max(), rtol=0)
    else:
        assert found.tolist() == expected.tolist()


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    make, given = CASES[request.param]
    model = make()
    (file := tmp_path / "model.onnx").write_bytes(
        model if isinstance(model, bytes) else model.SerializeToString()
    )
    return file, given, unoptimised(file, given)


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_it_is_launched_and_built(case, backend, tmp_path):
    file, given, expected = case
    folder = build(tmp_path / "built", file, backend, batches=[given], tolerance=1e-4, verify={"every": 1})
    for runner in (launch(file, backend, tolerance=1e-4), compilespec.launch(folder)):
        assert_alike(list(runner(**given).values()), expected, 1e-4)
        assert runner.stats.verified - runner.stats.exceeded == 1


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-5),
        ({"precision": {"compute": "float16"}}, 0.01),
        ({"quantization": {"weights": "int8"}}, 0.03),
    ],
    ids=["float32", "float16", "int8"],
)
def test_it_is_converted_and_dumped(case, settings, tolerance, tmp_path):
    file, given, expected = case
    converted = spec("onnxruntime", tolerance=tolerance, **settings)
    compilespec.dump(converted, file, output := tmp_path / "dump.onnx", batches=[given])
    assert_alike(unoptimised(output, given), expected, tolerance)
    assert_alike(list(compilespec.launch(converted, file)(**given).values()), expected, tolerance)


def test_input_sets_may_give_one_name_two_lengths_and_leave_out_what_has_a_default(write_onnx):
    text = """net (float[n, 2] x, float gain, float[n, 2] z) => (float[m, 2] y) {
        both = Concat<axis=0>(x, z) y = Mul(both, gain) }"""
    sets = [inputs((1, 2), (rows, 2)) for rows in (3, "more")]
    runner = launch(
        write_onnx(text, gain=np.float32(2)), "openvino", strict=True, profiles=[{"input_sets": sets}]
    )
    for rows in (3, 5):
        assert runner(np.ones((1, 2), np.float32), np.ones((rows, 2), np.float32)).y.sum() == 4 * (1 + rows)


def test_weights_that_are_all_listed_as_inputs_stay_weights(write_onnx):
    text = "net (float[n, 16] x, float[16, 4] w, float[4] b) => (float[n, 4] y) { y = Gemm(x, w, b) }"
    model = write_onnx(text, w=NORM["w"], b=floats(4))
    assert (
        launch(model, "onnxruntime", quantization={"weights": "int8"}).report["quantization.weights"].note
        == "1 MatMul; 94.1% of the weights"
    )


def test_a_float16_file_needs_no_setting(write_onnx):
    text = "net (float16[n, 16] x) => (float16[n, 4] y) { y = MatMul(x, w) }"
    model, x = write_onnx(text, w=NORM["w"].astype(np.float16)), X.astype(np.float16)
    for backend in ONNX_BACKENDS:
        assert_alike(launch(model, backend, strict=True)(x).y, stock(model, [x])[0], 0.01)


def test_the_newest_types_have_names_and_the_oldest_files_a_reason(write_onnx):
    model = two_layers()
    model.graph.input[0].type.tensor_type.elem_type = 28
    assert read_model(write_onnx(model)).inputs[0].type.dtype == "float6_e3m2fn"
    model.ir_version = 1
    del model.opset_import[:]
    assert "IR version 1" in refusal(read_model, write_onnx(model))[0].message


BRANCH = """
    v = If<then_branch = a () => (float[n, 16] p) { p = Tanh(x) },
        else_branch = b () => (float[n, 16] q) { q = Neg(x) }>(flag)
    y = Tanh(v)
    t = Transpose(y)
    s = MatMul(y, t)
    o = MatMul(s, y)
"""


@pytest.mark.parametrize(
    "body",
    [
        f"{BRANCH} out = Identity(o)",
        f"out = If<then_branch = c () => (float[n, 16] o) {{ {BRANCH} }},"
        "else_branch = d () => (float[n, 16] w) { w = Neg(x) }>(flag)",
    ],
    ids=["at the top", "in another"],
)
def test_a_branchs_result_survives_the_first_call_at_a_larger_size(write_onnx, body):
    file = write_onnx(f"net (float[n, 16] x, bool flag) => (float[n, 16] out) {{ {body} }}")
    runner = compilespec.launch(compilespec.CompileSpec(backend="openvino"), file, strict=True)
    for rows in 2, 48, 200:
        given = {
            "x": np.random.default_rng(0).standard_normal((rows, 16), np.float32),
            "flag": np.array(True),
        }
        np.testing.assert_allclose(
            runner(**given)["out"], onnxruntime.InferenceSession(file).run(None, given)[0], atol=1e-2
        )
