"""Each `metric`, against figures worked out by torch or on paper, and in the commands that use it."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import compilespec
from compilespec.accuracy.metrics import largest_error
from support.faults import ROOT, brief, refusal
from support.launching import export, launch, spec

METRICS = ("relative_l2", "max_abs", "cosine", "top1")
WANTED, NOISE = torch.randn(2, 40, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
FOUND = WANTED + NOISE / 3


def error(found, wanted, metric):
    return largest_error([np.array(found)], [np.array(wanted)], metric)


@pytest.mark.parametrize(
    ("metric", "figure"),
    [
        ("relative_l2", (FOUND - WANTED).norm() / WANTED.norm()),
        ("max_abs", (FOUND - WANTED).abs().max()),
        ("cosine", 1 - F.cosine_similarity(FOUND, WANTED).min()),
        ("top1", (FOUND.argmax(1) != WANTED.argmax(1)).double().mean()),
    ],
)
def test_each_agrees_with_torch(metric, figure):
    assert largest_error([FOUND], [WANTED], metric) == pytest.approx(figure.item())


@pytest.mark.parametrize("metric", METRICS)
def test_none_passes_a_nan_another_shape_or_a_wrong_lone_value(metric):
    assert error([1, math.nan], [1.0, 0.0], metric) == error([[1.0, 0.0]], [1.0, 0.0], metric) == math.inf
    assert error([[3.0]], [[1.0]], metric) == 2
    assert error([-math.inf, -2.0, 0.0], [-math.inf, -2.0, 0.0], metric) == error([], [], metric) == 0


def test_a_column_of_scores_is_one_row_and_labels_are_compared_as_they_are():
    assert error([[1.0], [2.0]], [[2.0], [1.0]], "top1") == 1
    assert error([[1.0], [2.0]], [[2.0], [1.0]], "cosine") == pytest.approx(0.2)
    assert error([7, 1, 2, 3], [7, 1, 2, 4], "top1") == 0.25
    assert error([[0.0, 0.0], [1, 1]], [[1.0, 0.0], [1, 1]], "cosine") == 1


def test_a_launch_holds_its_first_call_to_the_metric():
    x = torch.tensor([[1000.3, 2.0], [3.0, 2000.6]])
    settings = {"precision": {"compute": "float16"}, "tolerance": 0.01}
    runners = {
        metric: launch(export(lambda self, x: x * 1.5, x), metric=metric, **settings) for metric in METRICS
    }
    assert brief(refusal(runners.pop("max_abs"), x)) == [("tolerance-exceeded", "tolerance")]
    for runner in runners.values():
        runner(x)
        assert runner.report["metric"].status == "confirmed"


def test_tune_judges_by_the_metric():
    batches = sorted(ROOT.glob("examples/overflow-*.npz"))
    given = spec(precision={"compute": "float16"}, metric="top1", model=str(ROOT / "examples/overflow.pt2"))
    result = compilespec.tune(given, batches=batches)
    assert result.met and result.error_before in (0.75, 1) and result.error_after == 0


def test_a_metric_without_a_tolerance_has_no_effect():
    assert brief(compilespec.validate(spec(metric="cosine"))) == [("no-effect", "metric")]
