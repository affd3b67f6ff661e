"""`reduce_range` among several profiles. With float activations, 8 bits beat 7 on any processor."""

import pytest

import compilespec
from compilespec import SpecWarning
from support.launching import inputs, spec
from support.onnx_models import floats
from support.outliers import with_outlier

KEPT = {"keep_float": [{"module": "fragile"}]}


def with_profiles(top, *overrides):
    """The first takes one row, and the second two."""
    profiles = [
        {"input_sets": [inputs([rows, 64])], "quantization": each} for rows, each in enumerate(overrides, 1)
    ]
    return spec("onnxruntime", quantization={"weights": "int8", **KEPT, **top}, profiles=profiles)


def batches(*sizes):
    return [(floats(rows, 64, seed=seed),) for rows in sizes for seed in (1, 2)]


def ranges(tuned):
    return [tuned.spec.for_profile(index).quantization.reduce_range for index in (0, 1)]


def test_profiles_that_share_a_list_are_each_tried_with_their_own_range(tmp_path):
    model, _ = with_outlier(tmp_path, batches=0)
    tuned = compilespec.tune(with_profiles({}, {}, {"reduce_range": True}), model, batches(1, 2), tolerance=1)
    assert ranges(tuned) == [False, False] and tuned.batches_held_out == 2
    assert tuned.error_before > max(tuned.error_after, tuned.error_held_out)


def test_a_range_is_changed_at_the_top_only_if_that_reaches_no_other_list(tmp_path):
    model, _ = with_outlier(tmp_path, batches=0)
    top = {"reduce_range": True}
    shared = compilespec.tune(with_profiles(top, {}, {}), model, batches(1, 2), tolerance=1)
    assert shared.spec == with_profiles({"reduce_range": False}, {}, {})
    with pytest.warns(SpecWarning, match="not-tuned"):
        apart = compilespec.tune(with_profiles(top, {}, KEPT), model, batches(1), tolerance=1)
    assert ranges(apart) == [False, True]
    apart.save(tmp_path / "tuned.yaml")
    assert compilespec.load(tmp_path / "tuned.yaml") == apart.spec
