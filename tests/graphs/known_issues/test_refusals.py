"""What the source model refuses or keeps, so does the compiled one: in a launch, a build and a dump."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import compilespec
from compilespec.runtime.backends import openvino
from support.building import build
from support.faults import brief, refusal
from support.launching import ONNX_BACKENDS, assert_close, export, launch, spec
from support.onnx_cases import stock
from support.onnx_models import floats, two_layers

pytestmark = pytest.mark.usefixtures("shared_cache")
each_backend = pytest.mark.parametrize("backend", ONNX_BACKENDS)
TABLE, FAILED = torch.arange(20.0).reshape(5, 4), [("call-failed", "backend")]
LOWEST = torch.finfo(torch.float32).min
LOOKUPS = {
    "embedding": lambda table, at: F.embedding(at, table),
    "index_select": lambda table, at: table.index_select(0, at),
    "gather": lambda table, at: table.gather(0, at[:, None].expand(2, 4)),
    "scatter": lambda table, at: table.scatter(0, at[None], table[:1, :2] + 1),
    "index": lambda table, at: table[at, at],
    "index_put": lambda table, at: table.index_put((at,), table[:2] + 1),
}


@each_backend
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_is_refused_where_torch_refuses_it(backend, name):
    runner = launch(
        export(lambda self, *given: LOOKUPS[name](*given), TABLE, torch.tensor([0, 1])), backend, strict=True
    )
    for at in map(torch.tensor, ([3, 0], [0, 5], [-1, 0], [-6, 0], [10**6, 1], [1, 2])):
        try:
            expected = LOOKUPS[name](TABLE, at)
        except (IndexError, RuntimeError):
            assert brief(refusal(runner, TABLE, at)) == FAILED
        else:
            assert_close(runner(TABLE, at), expected)


def test_an_onnx_models_negative_index_counts_from_the_end_even_in_a_build(write_onnx, tmp_path):
    model = write_onnx("net (int64[n] at) => (float[n, 4] y) { y = Gather(table, at) }", table=TABLE.numpy())
    runner = compilespec.launch(build(tmp_path / "built", model, "openvino"), strict=True)
    assert runner(np.array([-5, 4])).y[:, 0].tolist() == [0, 16]
    assert runner(np.array([], np.int64)).y.shape == (0, 4)
    for at in (5, -6):
        assert "out of range" in refusal(runner, np.array([0, at]))[0].message


def asserting(self, x):
    torch._assert_async((x >= 0).all(), "x must not be negative")
    return x.sqrt(), x > 1


def checking(self, x):
    torch._check(x.min().long().item() >= 0)
    return x.sqrt(), x > 1


@pytest.mark.parametrize("function", [asserting, checking])
def test_an_assertion_on_values_is_kept(function, tmp_path):
    program, good = export(function, torch.ones(2)), torch.tensor([0.0, 4.0])
    for backend in ONNX_BACKENDS:
        runner = launch(program, backend, strict=True)
        assert_close(runner(good), function(None, good))
        assert "assertion failed" in refusal(runner, -torch.ones(2))[0].message
    compilespec.dump(spec(), program, file := tmp_path / "dump.onnx", strict=True)
    assert stock(file, [good.numpy()])[0].tolist() == [0, 2]
    with pytest.raises(Exception, match="assertion failed"):
        stock(file, [-np.ones(2, np.float32)])


def test_a_float_that_becomes_too_large_an_integer_is_refused_until_the_hint_is_followed(write_onnx):
    model = write_onnx("net (float[2] x) => (int64[2] y) { n = Cast<to=7>(x) y = Div(n, k) }", k=np.int64(3))
    runner, x = launch(model, "openvino"), np.array([5e9, 1], np.float32)
    assert runner(np.array([-7.5, 1e6], np.float32)).y.tolist() == [-2, 333_333]
    assert "fusion.blocklist" in refusal(runner, x)[0].message
    kept = launch(model, "openvino", fusion={"blocklist": ["onnx::Cast", "onnx::Div"]})
    assert kept(x).y.tolist() == [1_666_666_666, 0]


@each_backend
@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.exp,
        torch.sign,
        lambda x: x.clamp(-1, 1),
        lambda x: F.max_pool1d(x, 2),
        lambda x: x.amax(-1),
    ],
)
def test_a_nan_comes_out_or_is_refused(backend, function, tmp_path):
    program, x = export(lambda self, x: function(x * 2), torch.ones(1, 1, 16)), torch.ones(1, 1, 16)
    x[..., 4] = math.nan
    for runner in (launch(program, backend), compilespec.launch(build(tmp_path / "built", program, backend))):
        try:
            assert_close(runner(x), function(x * 2))
        except compilespec.SpecError as refused:
            assert "holds a NaN" in str(refused) and "refuses a NaN" in runner.report["backend"].note


@each_backend
def test_a_model_that_fills_in_missing_values_still_takes_them(backend):
    def function(self, x):
        return F.max_pool1d(torch.where(x.isnan(), 0.5, x).relu(), 2)

    x = torch.tensor([[math.nan, -1, 2, math.nan]])
    assert launch(export(function, torch.ones(1, 4)), backend)(x).tolist() == [[0.5, 2]]


class Masked(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.register_buffer("stored", torch.tensor([[0, 0, LOWEST, LOWEST], [LOWEST] * 4]))

    def forward(self, scores, keep, given):
        return self.attend(self, scores, keep, given) + 0 * (keep.sum() + given.max())


MASKINGS = {
    "computed": lambda self, scores, keep, given: (scores + (1 - keep) * LOWEST).softmax(-1),
    "subtracted": lambda self, scores, keep, given: (scores - (1 - keep) * 1e30).softmax(-1),
    "stored": lambda self, scores, keep, given: (scores + self.stored).softmax(-1),
    "given": lambda self, scores, keep, given: (given[None] + scores).softmax(-1),
    "attention": lambda self, scores, keep, given: F.scaled_dot_product_attention(
        scores[None] / 9, torch.eye(4)[None], torch.eye(4)[None], given
    ),
}


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
@pytest.mark.parametrize("compute", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MASKINGS)
def test_a_row_that_is_masked_throughout_is_uniform_in_16_bits_too(name, compute, tmp_path):
    module, keep = Masked(MASKINGS[name]).eval(), torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0]])
    given = torch.tensor([[1.0, 2, 3, 4], [-40, -50, 60, 90]]), keep, module.stored.clone()
    program, expected = torch.export.export(module, given), module(*given)
    assert_close(launch(program, precision={"compute": compute})(*given), expected, 0.02)
    if compute == "float16" and name != "attention":
        compilespec.dump(spec(), program, file := tmp_path / "model.onnx")
        half = spec("onnxruntime", precision={"compute": compute}, tolerance=0.01)
        report = compilespec.dump(
            half, file, tmp_path / "half.onnx", batches=[[each.numpy() for each in given]]
        )
        assert report["tolerance"].actual < 0.01


def test_the_maximum_of_a_row_of_minus_infinity_is_that(write_onnx):
    text = """net (float[2, 3] x, bool[2, 3] keep) => (float[2, 1] top, bool[2, 1] is_blind) {
        masked = Where(keep, x, infinity)
        top = ReduceMax(masked, last)
        is_blind = Equal(top, infinity)
    }"""
    model = write_onnx(text, infinity=np.float32(-np.inf), last=np.array([-1]))
    given = np.full((2, 3), LOWEST, np.float32), np.array([[True, False, False], [False] * 3])
    found = launch(model, "openvino", strict=True)(*given)
    assert (found.top.ravel().tolist(), found.is_blind.ravel().tolist()) == ([LOWEST, -np.inf], [False, True])


class Embedder(torch.nn.Module):
    def forward(self, x, scale, normalize=False, **more):
        return (F.normalize(x) if normalize else x) * scale + more.get("offset", 0)


@pytest.mark.parametrize("traced", [{"normalize": True}, {"offset": 1}, {"normalize": False}])
def test_an_argument_may_be_left_out_only_if_it_was_traced_with_its_default(traced, tmp_path):
    module, x = Embedder().eval(), torch.full((1, 2), 3.0)
    folder = build(tmp_path / "built", module, batches=[{"x": x, "scale": 2, **traced}])
    for runner in (launch(module, lazy=True), compilespec.launch(folder)):
        assert_close(runner(x=x, scale=2, **traced), module(x, 2, **traced))
        if any(traced.values()):
            assert brief(refusal(runner, x=x, scale=2)) == [("call-mismatch", "")]
        else:
            assert_close(runner(x=x), module(x, 2))


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
def test_openvino_gets_no_draws_and_no_cropping_pad(write_onnx):
    text = """net (float[1, 6] x) => (float[1, 6] a, float[1, 6] b, float[1, n] c) {
        a = RandomNormalLike(x)
        b = RandomNormalLike(x)
        c = Pad(x, pads)
    }"""
    found = launch(write_onnx(text, pads=np.array([0, -2, 0, -4])), "openvino")(floats(1, 6))
    assert not np.array_equal(found.a, found.b) and found.c.shape == (1, 0)


@each_backend
def test_a_model_that_magnifies_any_rounding_is_not_blamed_on_its_backend(backend, write_onnx, tmp_path):
    text = (
        "net (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) t = Tanh(h) g = Mul(t, k) y = Sin(g) }"
    )
    model = write_onnx(text, w=floats(64, 64) / 8, k=np.float32(1e6))
    assert launch(model, backend, strict=True).report["backend"].note.startswith("4 of 4 operators")
    if backend == "onnxruntime":  # It has the reference's own kernels.
        return
    with pytest.warns(compilespec.SpecWarning, match="magnifies any rounding"):
        compilespec.build(spec(backend), model, tmp_path / "built", batches=[[floats(2, 64)]])
    with pytest.warns(compilespec.SpecWarning, match="where it was built"):
        compilespec.launch(tmp_path / "built")


def test_inductor_refuses_a_negative_index_too():
    program = export(lambda self, table, at: table.index_select(0, at), TABLE, torch.tensor([0, 1]))
    runner = launch(program, "inductor")
    assert_close(runner(TABLE, torch.tensor([4, 0])), TABLE[[4, 0]])
    assert brief(refusal(runner, TABLE, torch.tensor([-1, 0]))) == FAILED


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
@pytest.mark.parametrize("function", [asserting, checking])
def test_executorch_leaves_an_assertion_to_torch(function):
    pytest.importorskip("executorch")
    runner = launch(export(function, torch.ones(2)), "executorch")
    assert runner(torch.full((2,), 4.0))[0].tolist() == [2, 2]
    assert brief(refusal(runner, -torch.ones(2))) == FAILED


def test_a_split_openvino_build_keeps_a_constant_that_is_not_among_its_weights(write_onnx, tmp_path):
    text = "net (float[n, 64] x, int64 i) => (float[n, 8] y, int64 z) { y = MatMul(x, w) z = Add(i, k) }"
    model = write_onnx(text, w=floats(64, 8), k=np.int64(7))
    built = build(tmp_path / "built", model, "openvino", fusion={"blocklist": ["onnx::MatMul"]})
    assert compilespec.launch(built, strict=True)(floats(2, 64), np.array(5)).z == 12


def spoil_openvino(monkeypatch, when):
    real = openvino.Adapter.compile

    def compile_wrongly(self, group, target):
        compiled = real(self, group, target)
        factor = 50 if when(group, target) else 1
        return dataclasses.replace(
            compiled, run=lambda values: [each * factor for each in compiled.run(values)]
        )

    monkeypatch.setattr(openvino.Adapter, "compile", compile_wrongly)


def test_what_a_backend_gets_wrong_only_in_int8_falls_back(write_onnx, monkeypatch):
    spoil_openvino(
        monkeypatch, lambda group, target: target.activations and b"down" in group.onnx_file().read_bytes()
    )
    model, x = write_onnx(two_layers()), floats(3, 16)
    with pytest.warns(compilespec.SpecWarning, match="/down/MatMul.* gets it wrong"):
        runner = launch(model, "openvino", cache=False, quantization={"weights": "int8"})
    np.testing.assert_allclose(runner(x).y, stock(model, [x])[0], atol=0.5)


def test_a_build_with_no_real_inputs_is_refused_by_a_host_that_gets_it_wrong(
    write_onnx, tmp_path, monkeypatch
):
    built = build(tmp_path / "built", write_onnx(two_layers()), "openvino")
    spoil_openvino(monkeypatch, lambda group, target: True)
    assert brief(refusal(compilespec.launch, built)) == [("wrong-result", "backend")]


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
def test_openvino_gets_no_pad_whose_amounts_are_computed(write_onnx):
    text = "net (float[1, 6] x, int64[4] pads) => (float[m, n] y) { h = Neg(x) y = Pad(h, pads) }"
    assert launch(write_onnx(text), "openvino")(floats(1, 6), np.array([0, -2, 0, -4])).y.shape == (1, 0)


@pytest.mark.parametrize(
    ("x", "integers", "scale"),
    [([0, 2, -3, -2.5, 1.34, 0.5], [153, 255, 0, 26, 221, 179], 5 / 255), ([0] * 6, [0] * 6, 1)],
)
def test_openvino_quantises_ties_and_zeros_as_onnx_does(write_onnx, x, integers, scale):
    text = "net (float[6] x) => (uint8[6] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    found = launch(write_onnx(text), "openvino", strict=True)(np.array(x, np.float32))
    assert (found.y.tolist(), found.s) == (integers, np.float32(scale))
