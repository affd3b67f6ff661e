"""Plain attention, a classifier's one token, and `padding.skip`, judged against the module."""

import functools
import gc
import json
import warnings

import numpy as np
import pytest
import torch

import compilespec
from compilespec.runtime.backends import onnxruntime
from support.encoders import Encoder, batch, saved_encoder
from support.faults import brief, refusal
from support.launching import ONNX_BACKENDS, launch, spec

pytestmark = [
    pytest.mark.filterwarnings("error::compilespec.SpecWarning"),
    pytest.mark.usefixtures("shared_cache"),
]
SKIP = {"mask": "mask", "skip": True}
RAGGED = batch("1111111", "1110000", "0001111", "1010110", "0000000")
KEPT = 7 + 3 + 5 + 4 + 7  # Each row keeps its first position, and an empty one keeps all.


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return functools.cache(functools.partial(saved_encoder, tmp_path_factory.mktemp("encoders")))


def result(runner, given=RAGGED):
    found = runner(*(each.numpy() for each in given))
    return found if isinstance(found, np.ndarray) else found[0]


def profiled(model, folder, **settings):
    """Gives a call's result, and the operators that ONNX Runtime ran, each with its first input's shape."""
    options = {"enable_profiling": True, "profile_file_prefix": str(folder / "trace")}
    found = result(launch(model, "onnxruntime", backend_options=options, **settings))
    gc.collect()  # A session writes its trace as it ends.
    events = (each for file in folder.glob("trace*") for each in json.loads(file.read_text() or "[]"))
    runs = [each["args"] for each in events if each.get("cat") == "Node"]
    return found, {(each["op_name"], *next(iter(each["input_type_shape"][0].values()))) for each in runs}


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_attention_is_plain_and_a_masked_row_keeps_its_meaning(encoder, tmp_path, suffix):
    module, model = encoder("tokens", suffix)
    found, ran = profiled(model, tmp_path)
    expected = (
        module(*RAGGED)
        if suffix == ".pt2"
        else result(launch(model, "onnxruntime", fusion={"blocklist": ["onnx::Softmax"]}))
    )
    np.testing.assert_allclose(found, torch.as_tensor(expected).detach(), atol=1e-5)
    assert {op for op, *shape in ran if shape == [5, 4, 7, 7]} == {"Add", "Softmax", "MatMul"}
    assert "SkipLayerNormalization" not in {op for op, *_ in ran}


@pytest.mark.parametrize("suffix", [".pt2", ".14.onnx"])
def test_a_classifiers_last_layer_computes_one_token(encoder, tmp_path, suffix):
    module, model = encoder("first", suffix)
    found, ran = profiled(model, tmp_path)
    np.testing.assert_allclose(found[:4], module(*RAGGED).detach()[:4], atol=1e-5)
    assert ("MatMul", 5, 1, 64) in ran


@pytest.mark.parametrize("suffix", [".pt2", ".onnx", ".14.onnx"])
def test_only_real_tokens_are_computed(encoder, tmp_path, suffix):
    module, model = encoder("tokens", suffix)
    found, ran = profiled(model, tmp_path, padding=SKIP)
    np.testing.assert_allclose(found, (module(*RAGGED) * RAGGED[1][..., None]).detach(), atol=1e-5)
    assert ("MatMul", 1, KEPT, 64) in ran and ("MatMul", 5, 7, 64) not in ran


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
@pytest.mark.parametrize(
    ("head", "settings", "bound"),
    [
        ("first", {}, 1e-5),
        ("tokens", {"fusion": {"blocklist": ["aten::layer_norm"]}}, 1e-5),
        ("tokens", {"precision": {"compute": "float16", "keep_fp32": ["aten::layer_norm"]}}, 0.02),
        ("tokens", {"quantization": {"weights": "int8", "activations": "dynamic"}}, 0.1),
    ],
)
def test_it_holds_in_every_precision_and_across_groups(encoder, backend, head, settings, bound):
    module, model = encoder(head, ".pt2")
    with warnings.catch_warnings(action="ignore"):  # A CPU has few kernels for float16.
        runner = launch(model, backend, padding=SKIP, **settings)
    expected = module(*RAGGED).detach() * (RAGGED[1][..., None] if head == "tokens" else 1)
    np.testing.assert_allclose(result(runner), expected, atol=bound)
    assert runner.report["padding"].status == "confirmed"
    assert runner.report["padding.skip"].note.startswith("12 of 12" if head == "tokens" else "9 of 12")


@pytest.mark.parametrize("head", ["mean", "convolution"])
def test_padding_that_reaches_real_positions_is_an_error(encoder, head):
    assert brief(refusal(launch, encoder(head, ".pt2")[1], "onnxruntime", padding=SKIP)) == [
        ("wrong-result", "padding.skip")
    ]


def test_a_group_that_gains_the_mask_keeps_the_shapes_of_its_axes(encoder, monkeypatch):
    targets, compile = [], onnxruntime.Adapter.compile
    monkeypatch.setattr(
        onnxruntime.Adapter, "compile", lambda *given: targets.append(given[2]) or compile(*given)
    )
    inputs = [{"name": name, "dtype": "int64", "shape": ["rows", "length"]} for name in ("ids", "mask")]
    launch(
        encoder("tokens", ".pt2")[1],
        "onnxruntime",
        padding=SKIP,
        fusion={"blocklist": ["aten::layer_norm"]},
        profiles=[{"input_sets": [inputs]}],
        axes={"rows": {"min": 2, "typical": 3, "max": 8}, "length": {"min": 2, "typical": 5, "max": 16}},
    )
    assert {name: list(each[-1]) for name, each in targets[-1].shapes.items()} == {
        "input:0": [8, 16, 32],
        "input:1": [8, 16],
    }


def test_a_pooled_output_as_wide_as_the_mask_gets_no_zeros():
    module, given = Encoder("first").eval(), batch("1" * 32, "1" * 9 + "0" * 23)
    found = launch(torch.export.export(module, given), "onnxruntime", padding=SKIP)(*given)
    torch.testing.assert_close(found, module(*given).detach(), atol=1e-5, rtol=0)


def test_a_nan_stays_in_its_own_request():
    module = Encoder().eval()
    module.embedding.weight.data[63] = torch.nan
    ids, mask = batch("1111", "0011", "1100")
    ids = (ids % 63).index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(63))
    found = launch(torch.export.export(module, (ids % 63, mask)), "onnxruntime", padding=SKIP)(ids, mask)
    assert found[0].isnan().all() and found[1:].isfinite().all()


def test_a_static_build_skips_and_cannot_be_told_otherwise(encoder, tmp_path):
    module, model = encoder("first", ".pt2")
    np.savez(tmp_path / "seen.npz", *RAGGED)
    static = {"weights": "int8", "activations": "static", "calibration": [tmp_path / "seen.npz"]}
    compilespec.build(
        spec("onnxruntime", padding=SKIP, quantization=static),
        model,
        built := tmp_path / "built",
        strict=True,
    )
    np.testing.assert_allclose(
        result(compilespec.launch(built, strict=True)), module(*RAGGED).detach(), atol=0.1
    )
    other = compilespec.load(built / "spec.yaml", overrides=["padding.skip=false"])
    assert brief(refusal(compilespec.launch, other)) == [("needs-new-build", "padding.skip")]


def test_a_module_in_place_skips_too():
    module = Encoder().eval()
    expected = module(*RAGGED).detach() * RAGGED[1][..., None]
    compilespec.compile(module, spec("onnxruntime", padding=SKIP), strict=True)
    torch.testing.assert_close(module(*RAGGED), expected, atol=1e-5, rtol=0)
    assert compilespec.report_of(module)["padding.skip"].status == "confirmed"


@pytest.mark.parametrize(
    ("given", "code"),
    [
        (spec("onnxruntime", padding={"skip": True}), "missing-key"),
        (spec("eager", padding=SKIP), "unsupported"),
    ],
)
def test_validate_knows_where_it_cannot_apply(given, code):
    assert brief(compilespec.validate(given)) == [(code, "padding.skip")]


def test_a_mask_that_is_only_indexed_gets_the_axes_that_its_batches_show(tmp_path):
    class Indexing(torch.nn.Linear):
        def forward(self, ids, mask):
            rows, tokens = map(torch.arange, ids.shape)
            return super().forward(ids[..., None].float()) * mask[rows[:, None], tokens][..., None]

    given, batches = spec("onnxruntime", padding=SKIP), [RAGGED, batch("111", "100")]
    report = compilespec.build(given, Indexing(1, 8).eval(), tmp_path / "built", batches=batches)
    assert report["padding.skip"].status == "confirmed"
    ids, mask = (each.numpy() for each in RAGGED)
    with pytest.raises(compilespec.SpecError, match="mask"):
        compilespec.launch(tmp_path / "built")(ids[:2], mask)


def test_a_graph_with_nothing_to_skip_says_so():
    class Scaled(torch.nn.Module):
        def forward(self, ids, mask):
            return ids * 2.0 * mask

    found = refusal(launch, torch.export.export(Scaled(), RAGGED), "onnxruntime", strict=True, padding=SKIP)
    assert ("no-effect", "padding.skip") in brief(found)


def test_an_authors_own_guard_against_nan_stays(write_onnx):
    text = """net (float[3, 4] q, float[4, 3] k, float[3, 4] v) => (float[3, 4] y) {
        s = MatMul(q, k) p = Softmax(s) n = IsNaN(p) g = Where(n, zero, p) y = MatMul(g, v) }"""
    runner, ones = launch(write_onnx(text, zero=np.float32(0)), "onnxruntime"), np.ones((3, 4), np.float32)
    assert not runner(ones * np.nan, ones.T, ones).y.any()
