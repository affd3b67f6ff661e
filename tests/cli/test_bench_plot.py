"""The plot of `bench` accounts for every candidate."""

import math

import pytest

from compilespec import CompileSpec
from compilespec.cli.plots import draw_measurements
from compilespec.tuning.bench import Measurement

pytest.importorskip("matplotlib")


def test_each_is_numbered_legibly_or_named_with_why_it_is_not_drawn(tmp_path):
    spec, errors = CompileSpec(backend="onnxruntime"), [0.0, 1e-3, 1.01e-3, math.inf, None]
    results = [Measurement(name="ran", spec=spec, error=each, median=0.01, p95=0.02) for each in errors]
    draw_measurements(
        [*results, Measurement(name="hung", spec=spec, failure="no answer")], tmp_path / "a.svg"
    )
    drawn = (tmp_path / "a.svg").read_text()
    assert "<!-- 1 -->" in drawn and "<!-- 2, 3 -->" in drawn
    assert "4. ran (not drawn: its error is infinite)" in drawn
    assert "5. ran (not drawn: its error is unknown)" in drawn
    assert "6. hung (not drawn: it failed)" in drawn
