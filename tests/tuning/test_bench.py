"""`bench`. The plug-in's pauses are long enough for their order to hold on a busy machine."""

import json
import sys

import pytest

import compilespec
from compilespec.tuning.candidates.timing import Timing
from support.faults import ROOT, brief, refusal
from support.launching import spec
from support.outliers import with_outlier
from support.paced import hanging, paced  # noqa: F401


@pytest.mark.usefixtures("forked_candidates")
def test_each_variant_is_a_row_and_the_plot_is_drawn(tmp_path, cli, write):
    model, files = with_outlier(tmp_path, width=256)
    given = write(f"backend: onnxruntime\ntolerance: 0.01\nmodel: {model.name}")
    vary = ("--vary", "quantization.weights=null,int8", "--vary", "backend=onnxruntime,eager")
    outputs = ("--plot", plot := tmp_path / "a.svg", "--format", "json")
    result = cli("bench", given, "--inputs", files[0], *vary, "--rounds", 5, *outputs)
    exact, refused, small, _ = json.loads(result.stdout)
    assert result.exit_code == 0 and "Round 5 of 5" in result.stderr
    assert exact["error"] < 1e-5 < small["error"] and small["size"] < exact["size"] / 2
    assert "cannot run an ONNX model" in refused["failure"] and refused["median"] is None
    assert all(exact[key] > 0 for key in ("median", "p95", "throughput", "peak_memory", "first_result"))
    assert "3. quantization.weights=int8 backend=onnxruntime" in plot.read_text()


@pytest.mark.usefixtures("paced", "forked_candidates")
@pytest.mark.slow
def test_a_crash_or_a_hang_is_one_row(tmp_path, hanging):  # noqa: F811
    model, files = with_outlier(tmp_path)
    vary = {"backend_options": [{"pause": 0.1}, {"crash": True}, hanging, {"pause": 0.01}]}
    slow, crashed, hung, fast = compilespec.bench(
        spec("paced", replicas=2), model, files[:1], vary=vary, rounds=5, timeout=20
    )
    assert (crashed.failure, hung.failure) == ("it crashed, with signal 9", "no answer in 20 s")
    assert fast.speedup > 2 and not fast.ties and slow.median >= 0.1
    assert slow.throughput > 1.2 / slow.median


def test_a_build_and_a_model_are_run_on_the_same_inputs(tmp_path, cli, write):
    given = write(f"backend: openvino\nmodel: {ROOT / 'examples/model.onnx'}")
    compilespec.build(given, output=tmp_path / "built")
    result = cli("bench", tmp_path / "built", given, "--rounds", 5)
    assert result.exit_code == 0 and result.stdout.count(" MiB") == 4 and "failed" not in result.stdout


@pytest.mark.parametrize(
    ("rounds", "is_tie"),
    [([1.01] * 9, True), ([2, 2, 2, 2, 2, 2, 0.9, 0.9, 2], True), ([2, 2, 2, 2, 2, 2, 0.9, 2, 2], False)],
)
def test_a_difference_within_the_noise_is_a_tie(rounds, is_tie):
    one, other = (Timing("", None, "", (), rounds=each) for each in ([1.0] * 9, rounds))
    assert one.speed_over(other).is_tie == is_tie


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ({"vary": {"replica": [1]}}, "unknown-key"),
        ({"vary": {"replicas": 2}}, "bad-value"),
        ({"vary": {"replicas": list(range(1, 40))}}, "bad-value"),
        ({"rounds": 1}, "bad-value"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(more, code):
    assert brief(refusal(compilespec.bench, spec("onnxruntime"), "absent.onnx", **more))[0][0] == code


def test_a_package_that_the_reference_lacks_is_not_blamed_on_the_inputs(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    [fault] = refusal(compilespec.bench, spec("onnxruntime"), ROOT / "examples/model.onnx")
    assert (fault.code, fault.hint) == ("missing-package", "pip install 'compilespec[onnx]' onnxruntime")
