"""`tune` on a quantised spec."""

import numpy as np
import pytest

import compilespec
from compilespec import Selector
from support.faults import ROOT
from support.launching import inputs, spec
from support.onnx_cases import stock
from support.onnx_models import floats
from support.outliers import with_outlier


@pytest.mark.parametrize(("backend", "activations"), [("onnxruntime", "dynamic"), ("openvino", "static")])
def test_it_keeps_the_one_product_that_int8_ruins(tmp_path, cli, write, backend, activations):
    model, files = with_outlier(tmp_path)
    calibration = "\n  calibration: [0.npz, 1.npz, 2.npz]" if activations == "static" else ""
    settings = f"quantization:\n  weights: int8\n  activations: {activations}{calibration}\n"
    given = write(f"backend: {backend}  # mine\n{settings}")
    batches = [each for file in files for each in ("--inputs", file)]
    result = cli(
        "tune", given, "--model", model, *batches, "--tolerance", 0.08, "-o", tuned := tmp_path / "tuned.yaml"
    )
    assert result.exit_code == 0 and "In int8: 66.6% of the weights" in result.output, result.output
    assert "# mine" in tuned.read_text() and "# rounding: in int8, /fragile/MatMul" in tuned.read_text()
    assert compilespec.load(tuned).quantization.keep_float == (Selector(module="fragile"),)
    x = floats(16, 64, seed=99)
    found, [wanted] = compilespec.launch(tuned, model, strict=True)(x)[0], stock(model, [x])
    assert np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 0.08


def test_one_selector_serves_every_layer_of_an_archive_beside_a_float16_profile():
    rng = np.random.default_rng(0)
    profiles = [
        {"input_sets": [inputs([1, 8], dtype="int64")], "precision": {"compute": "float16"}},
        {"input_sets": [inputs(["batch", 8], dtype="int64")], "quantization": {"weights": "int8"}},
    ]
    batches = [(rng.integers(64, size=(size, 8)),) for size in (1, 1, 4, 4)]
    model = ROOT / "examples/model.pt2"
    tuned = compilespec.tune(spec("onnxruntime", profiles=profiles), model, batches, tolerance=0.004)
    assert tuned.met and tuned.error_before > 0.004 and 0 < tuned.weight_share < 1
    assert 0 < len(tuned.spec.quantization.keep_float) <= 2
