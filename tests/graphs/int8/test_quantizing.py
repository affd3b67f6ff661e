"""`quantization` on the real backends, judged against the module and against ONNX Runtime's own quantiser."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import compilespec
from compilespec import SpecWarning
from support.faults import ROOT, brief, refusal
from support.launching import ONNX_BACKENDS, inputs, launch, spec
from support.onnx_cases import stock
from support.onnx_models import floats, two_layers
from support.outliers import with_outlier

EXAMPLES = ROOT / "examples"
MODELS = (EXAMPLES / "model.pt2", EXAMPLES / "model.onnx")
IDS = np.load(EXAMPLES / "inputs.npz")["input_ids"]


def int8(activations="dynamic", *files, **more):
    calibration = (
        [str(each) for each in files or [EXAMPLES / "inputs.npz"]] if activations == "static" else []
    )
    return {
        "weights": "int8",
        "activations": activations,
        "calibration": calibration,
        **more,
    }


def result(runner, *values):
    found = runner(*values)
    return found[0] if isinstance(found, dict) else found


def kinds_in(report):
    return report["quantization.weights"].note.partition(";")[0]


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def expected():
    return torch.export.load(MODELS[0]).module()(torch.from_numpy(IDS)).detach().numpy()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.inner = nn.Conv2d(16, 16, 3, padding=1)
        self.last = nn.Conv2d(16, 16, 1, bias=False)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.last(torch.relu(x + self.inner(x))).mean((2, 3)))


@pytest.fixture
def residual(tmp_path):
    torch.manual_seed(0)
    module, x = Residual().eval(), floats(4, 3, 16, 16)
    np.savez(tmp_path / "x.npz", x=x)
    return (
        torch.export.export(module, (torch.from_numpy(x),)),
        x,
        module(torch.from_numpy(x)).detach().numpy(),
    )


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.suffix)
@pytest.mark.parametrize(
    ("backend", "activations"),
    [(each, mode) for each in ONNX_BACKENDS for mode in ("float", "dynamic", "static")],
)
@pytest.mark.usefixtures("shared_cache")
def test_it_is_near_the_module_and_the_report_has_what_ran(model, backend, activations, expected):
    runner = launch(model, backend, strict=True, quantization=int8(activations))
    assert 1e-3 < distance(result(runner, IDS), expected) < 0.04
    assert kinds_in(runner.report) == "6 MatMuls, 1 embedding"
    assert runner.report["quantization"].status == "confirmed"
    assert ("6 of 6 MatMuls" in runner.report["quantization.activations"].note) == (activations != "float")


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_int8_that_runs_in_float_is_substituted(activations):
    settings = {
        "backend_options": {"graph_optimization_level": "ORT_DISABLE_ALL"},
        "quantization": int8(activations),
    }
    [fault] = refusal(launch, MODELS[1], "onnxruntime", strict=True, **settings)
    assert (fault.code, fault.path) == (
        "substituted",
        "quantization.activations",
    ) and "0 of 6" in fault.message


def test_fixed_shapes_run_as_integers_too():
    profiles = [{"input_sets": [inputs(IDS.shape, dtype="int64")]}]
    runner = launch(MODELS[0], "onnxruntime", strict=True, quantization=int8("static"), profiles=profiles)
    assert "6 of 6 MatMuls" in runner.report["quantization.activations"].note


@pytest.mark.parametrize(
    ("backend", "activations"),
    [("onnxruntime", "static"), ("openvino", "static"), ("onnxruntime", "dynamic")],
)
@pytest.mark.usefixtures("shared_cache")
def test_convolutions_run_as_integers(residual, tmp_path, backend, activations):
    program, x, wanted = residual
    runner = launch(program, backend, strict=True, quantization=int8(activations, tmp_path / "x.npz"))
    assert 1e-4 < distance(runner(x), wanted) < 0.03
    assert "1 of 1 MatMul, 3 of 3 convolutions" in runner.report["quantization.activations"].note


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.suffix)
@pytest.mark.usefixtures("shared_cache")
def test_what_is_kept_is_exact_and_an_idle_entry_is_warned_of(model, expected):
    kept = [{"module": "layers.*"}, {"module_class": "Embedding"}]
    with pytest.warns(SpecWarning, match="quantization.*no effect"):
        runner = launch(model, "onnxruntime", quantization=int8(keep_float=kept))
    assert distance(result(runner, IDS), expected) < 1e-5

    some = spec("onnxruntime", quantization=int8(keep_float=[{"module": "layers.0.mlp"}, "aten::gelu"]))
    assert brief(compilespec.validate(some, model)) == [("no-effect", "quantization.keep_float[1]")]
    with pytest.warns(SpecWarning, match=r"keep_float\[1\]"):
        assert kinds_in(compilespec.launch(some, model).report) == "4 MatMuls, 1 embedding"


def test_an_operator_is_kept_by_its_own_name_whatever_is_folded_into_it(tmp_path):
    class Folded(nn.Sequential):
        def forward(self, x):
            return self[3](self[2](self[1](self[0](x)).flatten(1)).view(2, 1, 8)).view(2, 8)

    torch.manual_seed(0)
    x = torch.randn(2, 3, 2, 2)
    module = Folded(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Linear(16, 8), nn.Linear(8, 8, False)).eval()
    program, wanted = torch.export.export(module, (x,)), module(x).detach().numpy()
    for kept in (["0", "2"], ["0", "3"], ["2", "3"]):
        given = spec(
            "onnxruntime", quantization=int8("float", keep_float=[{"module": each} for each in kept])
        )
        dumped = compilespec.dump(given, program, tmp_path / "out.onnx", strict=True)
        runner = compilespec.launch(given, program, strict=True)
        left = "1 MatMul" if "0" in kept else "1 convolution"
        assert kinds_in(runner.report) == kinds_in(dumped) == left
        assert distance(runner(x.numpy()), wanted) < 0.02


def test_one_call_of_a_shared_weight_can_be_kept_even_inside_a_block():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.other = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            first = self.shared(x)
            with torch.no_grad():
                inside = self.other(x)
            return first, self.shared(x * 2), inside

    module, x = Twice(), torch.randn(3, 8)
    program = torch.export.export(module, (x,))
    for kept, exact in (
        ({"node": "linear"}, [True, False, False]),
        ({"module": "other"}, [False, False, True]),
    ):
        found = launch(program, "onnxruntime", strict=True, quantization=int8(keep_float=[kept]))(x)
        assert [torch.allclose(*pair, atol=1e-5) for pair in zip(found, module(x), strict=True)] == exact


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.suffix)
@pytest.mark.usefixtures("shared_cache")
def test_each_group_of_a_cut_graph_is_calibrated(model, expected):
    runner = launch(model, "onnxruntime", quantization=int8("static"), fusion={"blocklist": ["aten::gelu"]})
    assert distance(result(runner, IDS), expected) < 0.04
    assert "6 of 6 MatMuls" in runner.report["quantization.activations"].note


@pytest.mark.parametrize("activations", ["float", "dynamic", "static"])
def test_an_old_opset_and_a_mask_and_a_dead_channel(write_onnx, tmp_path, activations):
    text = """net (float[2, 64] x, int64[2] at) => (float[2, 32] y) {
        p = Gemm <transB = 1> (x, w, b) m = Gather(mask, at) s = Add(p, m) y = Softmax(s) }"""
    w, mask = floats(32, 64) / 8, np.triu(np.full((32, 32), -1e9, np.float32), 1) + floats(32, 32)
    w[3] = 0
    path, values = write_onnx(text, opset=9, w=w, b=floats(32), mask=mask), [floats(2, 64), np.array([9, 31])]
    np.savez(tmp_path / "x.npz", *values)
    runner = launch(path, "onnxruntime", strict=True, quantization=int8(activations, tmp_path / "x.npz"))
    assert kinds_in(runner.report) == "1 MatMul"
    assert distance(result(runner, *values), stock(path, values)[0]) < 0.03


def test_the_cache_follows_the_content_of_a_calibration_file(write_onnx, tmp_path):
    path, x, file = write_onnx(two_layers()), floats(8, 16), tmp_path / "x.npz"
    errors = []
    for seen in (x * 100, x):
        np.savez(file, x=seen)
        found = result(launch(path, "onnxruntime", quantization=int8("static", file)), x)
        errors.append(distance(found, stock(path, [x])[0]))
    assert errors[0] > 0.3 > 0.05 > errors[1]


@pytest.mark.usefixtures("shared_cache")
def test_a_profile_overrides_it_key_by_key(expected):
    profiles = [
        {"input_sets": [inputs([1, 8], dtype="int64")], "quantization": {"weights": "int8"}},
        {"input_sets": [inputs(["batch", 8], dtype="int64")]},
    ]
    runner = launch(MODELS[0], "onnxruntime", quantization={"activations": "dynamic"}, profiles=profiles)
    assert distance(runner(IDS), expected) < 1e-5 < distance(runner(IDS[:1]), expected[:1])


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"backend": "eager", "quantization": int8()}, ("unsupported", "quantization.weights")),
        (
            {"quantization": int8(), "precision": {"compute": "float16"}},
            ("contradiction", "precision.compute"),
        ),
        ({"quantization": {"activations": "dynamic"}}, ("no-effect", "quantization.activations")),
        ({"quantization": int8(calibration=["x.npz"])}, ("no-effect", "quantization.calibration")),
        ({"quantization": int8("static", calibration=[])}, ("bad-calibration", "quantization.activations")),
        ({"quantization": int8("static", "absent.npz")}, ("bad-calibration", "quantization.calibration[0]")),
    ],
)
def test_validate_needs_no_model_for_these(settings, found):
    assert brief(compilespec.validate(compilespec.CompileSpec(**{"backend": "onnxruntime", **settings}))) == [
        found
    ]


def test_calibration_files_must_fit_and_serve_every_input_set():
    other = spec(
        "onnxruntime", quantization=int8("static", EXAMPLES / "inputs.npz", EXAMPLES / "overflow-1.npz")
    )
    assert brief(compilespec.validate(other, MODELS[0])) == [
        ("bad-calibration", "quantization.calibration[1]")
    ]
    sets = [inputs([1, 8], dtype="int64"), inputs(["batch", 8], dtype="int64")]
    [fault] = compilespec.validate(
        spec("onnxruntime", quantization=int8("static"), profiles=[{"input_sets": sets}]), MODELS[0]
    )
    assert "profiles[0].input_sets[0]" in fault.message


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
@pytest.mark.usefixtures("shared_cache")
def test_a_build_is_served_without_its_calibration_files(tmp_path, backend, expected):
    file = shutil.copy(EXAMPLES / "inputs.npz", tmp_path / "real.npz")
    given = spec(backend, tolerance=0.05, quantization=int8("static", file))
    report = compilespec.build(given, MODELS[0], folder := tmp_path / "built", strict=True)
    assert report["quantization"].status == "confirmed"
    assert not any(b"real.npz" in each.read_bytes() for each in folder.rglob("*") if each.is_file())
    np.savez(file, input_ids=IDS[:2])
    assert brief(refusal(compilespec.launch, given, folder)) == [
        ("needs-new-build", "quantization.calibration")
    ]
    file.unlink()
    runner = compilespec.launch(folder, strict=True)
    assert 1e-3 < distance(runner(IDS), expected) < 0.04
    assert "6 of 6 MatMuls" in runner.report["quantization.activations"].note


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.suffix)
@pytest.mark.parametrize("activations", ["float", "dynamic", "static"])
def test_a_dump_runs_on_stock_onnx_runtime_and_launches_as_its_own_model(
    tmp_path, model, activations, expected
):
    given = spec(
        "onnxruntime",
        tolerance=0.05,
        quantization=int8(activations, keep_float=[{"module": "layers.0.mlp.up"}]),
    )
    report = compilespec.dump(given, model, file := tmp_path / "small.onnx", batches=[(IDS,)], strict=True)
    assert kinds_in(report) == "5 MatMuls, 1 embedding"
    onnx.checker.check_model(file, full_check=True)
    assert b"inputs.npz" not in file.read_bytes() and compilespec.validate(file) == []
    assert 1e-3 < distance(stock(file, [IDS])[0], expected) < 0.04
    assert compilespec.launch(file, strict=True).report["quantization.activations"].status == "confirmed"


def test_a_dump_folds_batch_norm_and_is_no_archive(residual, tmp_path):
    program, x, wanted = residual
    given = spec(
        "onnxruntime", quantization=int8("static", tmp_path / "x.npz", keep_float=[{"module": "head"}])
    )
    compilespec.dump(given, program, file := tmp_path / "small.onnx", strict=True)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(file).graph.node}
    assert distance(stock(file, [x])[0], wanted) < 0.03
    assert brief(refusal(compilespec.dump, given, program, tmp_path / "a.pt2")) == [
        ("unsupported", "quantization.weights")
    ]


def test_a_missed_tolerance_points_to_tune_and_so_does_bisect():
    tight = spec("onnxruntime", tolerance=1e-4, quantization=int8())
    [at_call], [of_bisect] = (
        refusal(compilespec.launch(tight, MODELS[1]), IDS),
        refusal(compilespec.bisect, tight, MODELS[1]),
    )
    assert "compilespec tune" in at_call.hint and "compilespec tune" in of_bisect.hint


def test_batch_norms_are_folded_in_an_onnx_file_too(write_onnx, tmp_path):
    text = """net (float[2, 8, 6, 6] x) => (float[2, 8, 4, 4] y) {
        c = Conv(x, w)
        y = BatchNormalization(c, scale, bias, mean, variance)
    }"""
    norm = {
        name: floats(8, seed=seed) ** 2 + 0.5
        for seed, name in enumerate(["scale", "bias", "mean", "variance"])
    }
    model, x = write_onnx(text, w=floats(8, 8, 3, 3), **norm), floats(2, 8, 6, 6)
    given = spec("onnxruntime", quantization={"weights": "int8"}, tolerance=0.02)
    compilespec.build(given, model, folder := tmp_path / "built", batches=[x])
    ops = {node.op_type for node in onnx.load(folder / "parts/0-0.onnx").graph.node}
    assert "Conv" in ops and "BatchNormalization" not in ops


def test_a_dump_keeps_in_float_what_a_launch_leaves_out(tmp_path):
    model, files = with_outlier(tmp_path, batches=1)
    dynamic = {"weights": "int8", "activations": "dynamic"}
    given = spec("onnxruntime", quantization=dynamic, fusion={"blocklist": [{"module": "fragile"}]})
    compilespec.dump(given, model, file := tmp_path / "dump.onnx", strict=True)
    x = np.load(files[0])["x"]
    dumped = compilespec.launch(spec("onnxruntime"), file)(x).y
    assert distance(dumped, compilespec.launch(given, model)(x).y) < 1e-3
