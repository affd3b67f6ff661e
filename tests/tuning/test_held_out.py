"""An error is called held out only if its batch had no part in calibration."""

import dataclasses
import re
import warnings

import pytest

import compilespec
from compilespec import SpecWarning
from support.launching import spec
from support.outliers import with_outlier

pytestmark = pytest.mark.usefixtures("forked_candidates")
STATIC = {"weights": "int8", "activations": "static"}
ONE_THREAD = {"intra_op_num_threads": 1}
ONLY_STATIC = {
    "backend": ["onnxruntime"],
    "precision.compute": ["float32"],
    **{f"quantization.{key}": [value] for key, value in STATIC.items()},
}


def test_a_batch_that_is_given_twice_is_still_held_out(tmp_path):
    model, files = with_outlier(tmp_path, batches=2)
    given = spec("onnxruntime", backend_options=ONE_THREAD)
    with pytest.warns(SpecWarning, match="same batch"):
        found = compilespec.search(given, model, [*files, files[1]], tolerance=5, vary=ONLY_STATIC)
    assert found.spec.quantization.calibration == (files[0],) and found.error_held_out > 0


@pytest.mark.parametrize(
    ("command", "more"), [(compilespec.search, {"vary": ONLY_STATIC}), (compilespec.tune, {})]
)
def test_one_in_the_specs_own_calibration_is_not(tmp_path, command, more):
    model, files = with_outlier(tmp_path, batches=2)
    quantization = STATIC | {"calibration": list(map(str, files))}
    given = spec("onnxruntime", backend_options=ONE_THREAD, quantization=quantization)
    with pytest.warns(SpecWarning, match="nothing-held-out"):
        assert command(given, model, files, tolerance=5, **more).error_held_out is None


@pytest.mark.parametrize(
    ("command", "more"), [(compilespec.search, {"vary": ONLY_STATIC}), (compilespec.tune, {})]
)
@pytest.mark.parametrize(("tolerance", "warned"), [(0.5, []), (0.05, ["only 16 rows"])])
def test_a_share_that_the_held_out_rows_cannot_show_is_warned_of(tmp_path, command, more, tolerance, warned):
    model, files = with_outlier(tmp_path, batches=2)
    exact = {"weights": "int8", "keep_float": ["onnx::MatMul"]}
    given = spec("onnxruntime", backend_options=ONE_THREAD, metric="top1", quantization=exact)
    with warnings.catch_warnings(record=True, action="always") as caught:
        command(dataclasses.replace(given, tolerance=tolerance), model, files, **more)
    assert re.findall(r"only \d+ rows", " ".join(str(each.message) for each in caught)) == warned
