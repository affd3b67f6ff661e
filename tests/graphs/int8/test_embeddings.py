"""Where only tables are quantised, the settings for products have no effect."""

import numpy as np
import pytest

import compilespec
from compilespec import SpecWarning
from support.faults import brief
from support.launching import spec
from support.onnx_models import floats

LOOKUP = "net (int64[2] at) => (float[2, 32] y) { rows = Gather(table, at) y = MatMul(rows, w) }"


@pytest.mark.parametrize(("setting", "value"), [("reduce_range", True), ("activations", "dynamic")])
def test_validate_and_launch_both_say_so(write_onnx, setting, value):
    model, path = write_onnx(LOOKUP, table=floats(64, 32), w=floats(32, 32)), f"quantization.{setting}"
    given = spec(
        "onnxruntime", quantization={"weights": "int8", "keep_float": ["onnx::MatMul"], setting: value}
    )
    assert brief(compilespec.validate(given, model)) == [("no-effect", path)]
    with pytest.warns(SpecWarning, match=setting):
        report = compilespec.launch(given, model).report
    assert (report["quantization.weights"].note[:12], report[path].status) == ("1 embedding;", "no-effect")


def test_a_launch_says_so_where_only_the_weights_values_show_it(write_onnx):
    model = write_onnx(LOOKUP, table=floats(64, 32), w=np.full((32, 32), -1e9, np.float32))
    given = spec("onnxruntime", quantization={"weights": "int8", "reduce_range": True})
    with pytest.warns(SpecWarning, match="an embedding always has 8 bits"):
        assert compilespec.launch(given, model).report["quantization.reduce_range"].status == "no-effect"
