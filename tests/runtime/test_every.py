"""`verify.every`, and `Runner.stats`."""

import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import compilespec
from compilespec import SpecWarning, Stats
from support.building import build, serve
from support.faults import brief, refusal
from support.launching import export, launch, spec
from support.onnx_models import floats, saved, two_layers

ONES = np.ones(3, np.float32)
USUAL = floats(8, 16)
UNUSUAL = USUAL * 50  # which static int8 clamps


def wrong_above(limit, device=None):
    def spoil(outputs, inputs, where):
        if max(each.max() for each in inputs) > limit and device in (None, where):
            for each in outputs:
                each.fill(0)

    return spoil


def doubling():
    return export(lambda self, x: x * 2, torch.ones(3))


@pytest.fixture(params=["launch", "build"])
def start(request, faulty, tmp_path):
    faulty(wrong_above(100))

    def started(model, strict=False, **settings):
        if request.param == "launch":
            return launch(model, "faulty", strict=strict, tolerance=0.01, **settings)
        return serve(build(tmp_path / "built", model, "faulty", tolerance=0.01, **settings), strict=strict)

    return started


def test_one_call_in_so_many_is_compared_and_a_wrong_one_gets_the_references_result(start):
    runner = start(doubling(), verify={"every": 3})
    before = runner.stats
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [runner(ONES * value)[0] for value in (1, 2, 3, 200, 200, 5, 300, 6, 7, 8)]
    assert results == [2, 4, 6, 400, 0, 10, 600, 12, 14, 16]
    assert (before, runner.stats) == (Stats(), Stats(calls=10, verified=4, exceeded=2, worst=1))
    assert brief(each.message.diagnostic for each in caught) == [("tolerance-exceeded", "tolerance")]
    assert runner.report["tolerance"].status == "substituted"
    assert "on 4 calls" in runner.report["tolerance"].note
    assert runner.report["verify.every"].note == "compared 4 of 10 calls, with 2 beyond the tolerance"


def test_calls_are_compared_until_one_has_passed(start):
    runner = start(doubling(), verify={"every": 100})
    with pytest.warns(SpecWarning, match="reference's result"):
        assert [runner(ONES * value)[0] for value in (200, 300, 1, 200)] == [400, 600, 2, 0]


def test_under_strict_each_such_call_raises(start):
    runner = start(doubling(), strict=True, verify={"every": 1})
    for _ in range(2):
        assert brief(refusal(runner, ONES * 200)) == [("tolerance-exceeded", "tolerance")]
        assert runner(ONES)[0] == 2
    assert runner.stats == Stats(calls=4, verified=4, exceeded=2, worst=1)


def test_an_even_number_does_not_skip_the_second_device(start, faulty):
    runner = start(doubling(), verify={"every": 2}, devices=["npu:0", "npu:1"])
    runner(ONES)
    faulty(wrong_above(0, "npu:1"))
    with pytest.warns(SpecWarning):
        for _ in range(7):
            runner(ONES)
    assert (runner.stats.verified, runner.stats.exceeded) == (4, 2)


def test_the_references_writes_are_applied_too(start):
    def step(self, x):
        self.total.add_(x)
        x.mul_(2)
        return self.total + 0

    runner = start(export(step, torch.ones(3), buffers={"total": torch.zeros(3)}), verify={"every": 1})
    given = [ONES * value for value in (1, 200, 2)]
    with pytest.warns(SpecWarning):
        assert [runner(each)[0] for each in given] == [1, 201, 203]
    assert [each[0] for each in given] == [2, 400, 4]


def test_the_result_has_the_type_that_any_other_has(start):
    runner = start(doubling(), verify={"every": 1}, precision={"compute": "float16", "keep_io_types": False})
    with pytest.warns(SpecWarning):
        results = [runner(torch.full((3,), value)) for value in (1.0, 200.0)]
    assert [(each.dtype, each[0]) for each in results] == [(torch.float16, 2), (torch.float16, 400)]


def test_no_call_is_lost_among_threads(start):
    runner = start(doubling(), verify={"every": 10}, replicas=2)
    runner(ONES)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(runner, [ONES] * 199))
    assert runner.stats == Stats(calls=200, verified=20)


def test_without_the_key_only_the_first_call_is_compared():
    runner = launch(doubling(), tolerance=0.01)
    for _ in range(5):
        runner(ONES)
    assert runner.stats == Stats(calls=5, verified=1)


def test_it_needs_a_tolerance():
    assert brief(compilespec.validate(spec(verify={"every": 5}))) == [("no-effect", "verify.every")]


SERVER = """
import json, sys, warnings, numpy, compilespec
sys.modules.update(torch=None, onnx=None, onnx_ir=None)
warnings.simplefilter("ignore")
runner = compilespec.launch(sys.argv[1])
result = runner(numpy.load(sys.argv[2]))
print(json.dumps([numpy.ravel(getattr(result, "y", result)).tolist(), runner.stats.exceeded]))
"""


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("kind", ["pt2", "onnx"])
def test_an_int8_build_falls_back_to_its_float_graph_with_no_torch(tmp_path, backend, kind):
    up, down = floats(16, 32), floats(32, 4)
    weights = {"up": torch.tensor(up), "down": torch.tensor(down)}
    model = export(lambda self, x: (x @ self.up).relu() @ self.down, torch.tensor(USUAL), **weights)
    model = model if kind == "pt2" else saved(tmp_path / "model.onnx", two_layers())
    np.savez(usual := tmp_path / "usual.npz", USUAL)
    np.save(unusual := tmp_path / "unusual.npy", UNUSUAL)
    static = {"weights": "int8", "activations": "static", "calibration": [str(usual)], "reduce_range": True}
    settings = {"quantization": static, "tolerance": 0.1, "verify": {"every": 1}}
    folder = build(tmp_path / "built", model, backend, batches=[usual], **settings)
    result, exceeded = json.loads(subprocess.check_output([sys.executable, "-c", SERVER, folder, unusual]))
    np.testing.assert_allclose(result, (np.maximum(UNUSUAL @ up, 0) @ down).ravel(), rtol=1e-4, atol=1e-2)
    assert exceeded == 1
    assert not compilespec.evaluate(folder, batches=[UNUSUAL]).met


def test_a_build_has_the_reference_only_with_the_key_and_loads_it_only_then(tmp_path, monkeypatch):
    import onnxruntime

    model = saved(tmp_path / "model.onnx", two_layers())
    plain = build(tmp_path / "plain", model, tolerance=0.01)
    checked = build(tmp_path / "checked", model, tolerance=0.01, verify={"every": 5})
    assert not list(plain.glob("parts/reference*"))
    assert (checked / "parts/weights.bin").read_bytes() == (plain / "parts/weights.bin").read_bytes()
    assert brief(refusal(serve, plain, "verify.every=5")) == [("needs-new-build", "verify.every")]

    opened, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda file, *a, **k: opened.append(str(file)) or session(file, *a, **k),
    )
    for override, verified in (("verify.every=null", 0), ("verify.every=2", 2)):
        runner = serve(checked, override, strict=True)
        for _ in range(4):
            runner(USUAL)
        assert (runner.stats.verified, any("parts/reference" in each for each in opened)) == (
            verified,
            bool(verified),
        )


def test_a_model_that_onnx_cannot_hold_keeps_torch_for_its_reference(tmp_path):
    model = export(lambda self, x: torch.special.i0(x) + 1, torch.ones(3))
    with pytest.warns(SpecWarning, match="left-to-torch"):
        runner = serve(build(tmp_path / "built", model, tolerance=1e-4, verify={"every": 1}))
    np.testing.assert_allclose(runner(ONES * 2), np.i0(ONES * 2) + 1, rtol=1e-5)
    assert runner.stats == Stats(calls=1, verified=1)
