"""A row is confirmed only on evidence, and `validate`, `launch` and `dump` agree on what has no effect."""

import dataclasses
import json
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.export import Dim

import compilespec
from compilespec import CompileSpec, GlowSettings, Precision
from support.faults import brief, refusal
from support.launching import export, inputs, launch, spec
from support.models import archive

BLOCK = archive("block")
X = np.ones((2, 5, 8), np.float32)
HALF = {"compute": "float16"}
pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")


def warned(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments)
    return result, brief(
        each.message.diagnostic for each in caught if each.category is compilespec.SpecWarning
    )


def assert_all_three_say(expected, settings, model, folder):
    runner, at_launch = warned(compilespec.launch, settings, model)
    dumped, at_dump = warned(compilespec.dump, settings, model, folder / "out.pt2")
    assert brief(compilespec.validate(settings, model)) == at_launch == at_dump == expected
    for code, path in expected:
        assert runner.report[path].status == dumped[path].status == code


class NewPrecision(Precision):
    stochastic: bool = False


class NewSpec(CompileSpec):
    warmups: int = 3
    precision: NewPrecision = NewPrecision()


@pytest.mark.parametrize(
    ("given", "path"),
    [({"warmups": 5}, "warmups"), ({"precision": {"stochastic": True}}, "precision.stochastic")],
)
def test_a_field_that_nothing_applies_is_a_warning_everywhere(tmp_path, given, path):
    forgotten = NewSpec.from_dynamic({"backend": "eager", **given})
    assert_all_three_say([("no-effect", path)], forgotten, BLOCK, tmp_path)
    assert brief(compilespec.validate(forgotten)) == [("no-effect", path)]
    assert brief(refusal(compilespec.launch, forgotten, BLOCK, strict=True)) == [("no-effect", path)]


def test_such_a_field_at_its_default_is_no_warning_and_is_not_confirmed():
    assert (
        compilespec.launch(NewSpec(backend="eager"), BLOCK, strict=True).report["warmups"].status == "passed"
    )


def linear(self, x):
    return (x @ self.weight).t().relu()


def ranks(self, ids):
    return self.weight[ids + 1].argmax(-1)


FLOATS, IDS = torch.ones(2, 2), torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("function", "x", "precision", "paths"),
    [
        (linear, FLOATS, {"keep_fp32": ["aten::t"]}, ["keep_fp32[0]"]),
        (linear, FLOATS, {"keep_fp32": ["aten::relu", "aten::t"]}, ["keep_fp32[1]"]),
        (ranks, IDS, {"keep_fp32": ["aten::add"]}, ["keep_fp32[0]"]),
        (ranks, IDS, {"keep_io_types": False}, ["keep_io_types"]),
        (linear, FLOATS, {"keep_fp32": ["aten::matmul", "aten::relu"], "clip": True}, ["compute", "clip"]),
        (lambda self, ids: ids + 1, IDS, {}, ["compute"]),
        (lambda self, x: x.t(), FLOATS, {}, ["compute"]),
        (lambda self, x: x.pow(2).sqrt(), FLOATS.half(), {"keep_fp32": ["aten::pow"]}, ["keep_fp32[0]"]),
        (lambda self, x: x.t(), FLOATS, {"keep_io_types": False}, []),
        (lambda self, ids: ids.float(), IDS, {"clip": True}, ["compute", "clip"]),
        (lambda self, x: (x + 1, self.weight.t()), FLOATS, {"keep_fp32": ["aten::t"]}, []),
    ],
)
def test_a_precision_setting_that_changes_no_operator_has_no_effect(tmp_path, function, x, precision, paths):
    program = export(function, x, weight=torch.rand(2, 2))
    expected = [("no-effect", f"precision.{path}") for path in paths]
    assert_all_three_say(expected, spec(precision=HALF | precision), program, tmp_path)


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
def test_a_model_traced_in_another_type_is_a_substitution(tmp_path, compute):
    program = export(lambda self, x: x + 1, FLOATS.half())
    assert_all_three_say(
        [("substituted", "precision.compute")], spec(precision={"compute": compute}), program, tmp_path
    )


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"glow": {"dump_glow_dag": True}}, "glow.dump_glow_dag"),
        ({"profiles": [{"glow": {"num_traces_per_dump": 2}}]}, "profiles[0].glow.num_traces_per_dump"),
        ({"precision": {"clip": True}}, "precision.clip"),
        ({"precision": {"keep_fp32": ["aten::gelu"]}}, "precision.keep_fp32"),
        ({"replicas": 2, "profiles": [{"replicas": 1}]}, "replicas"),
        ({"precision": HALF, "profiles": [{"precision": {"compute": "float32"}}]}, "precision.compute"),
    ],
)
def test_a_setting_without_effect_is_one_warning_and_under_strict_an_error(tmp_path, settings, path):
    assert_all_three_say([("no-effect", path)], spec(**settings), BLOCK, tmp_path)
    assert brief(compilespec.validate(spec(**settings))) == [("no-effect", path)]
    assert [(each.severity, each.path) for each in refusal(launch, BLOCK, strict=True, **settings)] == [
        ("error", path)
    ]


@pytest.mark.parametrize(
    ("fusion", "code", "path"),
    [
        ({"blocklist": ["aten::gelu", "aten::conv2d"]}, "absent-op", "fusion.blocklist[1]"),
        ({"end_index": 500}, "index-past-end", "fusion.end_index"),
    ],
)
def test_a_rules_own_warning_stands_for_its_row(fusion, code, path):
    runner, found = warned(lambda: launch(BLOCK, fusion=fusion))
    assert (found, runner.report[path].status) == ([(code, path)], "no-effect")


@settings(max_examples=25)
@given(
    kept=st.lists(st.sampled_from(["add", "index", "t", "mul", "cos", "to", "sum"]), unique=True, max_size=7),
    keep_io_types=st.booleans(),
)
def test_what_is_reported_without_effect_can_be_removed_and_changes_no_bit(kept, keep_io_types):
    def function(self, ids):
        return ((self.weight[ids + 1].t() * 1.1).cos() * ids.to(torch.float32)).sum()

    def launched(ops):
        return launch(
            program, precision={**HALF, "keep_io_types": keep_io_types, "keep_fp32": ops}, cache=False
        )

    ids, ops = torch.tensor([0, 1]), [f"aten::{op}" for op in kept]
    program = export(function, ids, weight=torch.linspace(0.1, 2.9, 6).view(3, 2))
    runner = launched(ops)
    idle = {row.path: row.requested for row in runner.report if row.status == "no-effect"}
    # A cast from integers stays in float32 by itself, where its user does.
    assert {op for op in ops if op in idle.values()} - {"aten::to"} == {"aten::add", "aten::t"}.intersection(
        ops
    )
    assert torch.equal(runner(ids), launched([op for op in ops if op not in idle.values()])(ids))
    assert ("precision.compute" in idle) <= torch.equal(runner(ids), program.module()(ids))
    predicted = compilespec.validate(runner._verifier.dispatcher.spec, program)
    assert {each.path for each in predicted} == idle.keys() - {"precision.keep_fp32"}


@pytest.mark.parametrize(
    ("earlier", "later", "is_reached"),
    [
        ([("b", "n")], None, False),
        (None, [("b", "n")], False),
        ([(1, "n"), (2, "n")], None, False),
        ([(1, "n")], None, True),
        ([("n", "n")], None, True),
        (None, [(2, 3)], True),
    ],
)
def test_a_profile_that_no_call_reaches_has_no_effect_and_is_not_compiled(
    recorder, earlier, later, is_reached
):
    def profile(shapes):
        return {"input_sets": [inputs(shape) for shape in shapes or ()]}

    dynamic = ({0: Dim("b", min=1, max=2), 1: Dim("n", min=1, max=4)},)
    program = export(lambda self, x: x * x, torch.ones(2, 3), dynamic=dynamic)
    settings = spec("recorder", profiles=[profile(earlier), profile(later) | {"precision": HALF}])
    runner, found = warned(compilespec.launch, settings, program)
    calls = (torch.full((b, n), 1000.0) for b in (1, 2) for n in (1, 2, 3, 4))
    assert any(runner(x).isinf().any() for x in calls) == is_reached
    path = "profiles[1].input_sets[0]" if later else "profiles[1]"
    assert found == brief(compilespec.validate(settings, program))
    assert (("no-effect", path) in found) == (not is_reached)
    assert (runner.report["profiles[1].precision.compute"].status == "no-effect") == (not is_reached)
    assert len(recorder.groups) == len(earlier or [None]) + is_reached


def test_a_value_that_every_profile_repeats_is_in_force():
    report = launch(BLOCK, strict=True, precision=HALF, profiles=[{"precision": HALF}]).report
    assert report["precision.compute"].status == report["profiles[0].precision.compute"].status == "confirmed"


@pytest.mark.parametrize(
    ("override", "path", "status"),
    [
        ({"devices": ["npu:0"]}, "devices", "passed"),
        ({"replicas": 2}, "replicas", "confirmed"),
        ({"backend_options": {"level": 1}}, "backend_options.level", "passed"),
        ({"precision": {"compute": "float16"}}, "precision.compute", "passed"),
        ({"precision": {"compute": "float16", "clip": True}}, "precision.clip", "confirmed"),
    ],
)
def test_an_override_is_reported_where_it_is_written_and_an_echo_is_passed(recorder, override, path, status):
    assert launch(BLOCK, "recorder", profiles=[override]).report[f"profiles[0].{path}"].status == status


def test_a_bound_on_groups_is_confirmed_with_what_was_measured():
    report = launch(BLOCK, strict=True, fusion={"min_group_size": 2, "max_group_size": 900}).report
    assert report["fusion.min_group_size"].status == report["fusion.max_group_size"].status == "confirmed"
    assert "largest group" in report["fusion.max_group_size"].note


def test_every_glow_setting_is_reported_as_without_effect():
    def other(value):
        return {bool: not value, str: "x", tuple: [0]}.get(type(value), 3)

    glow = {field.name: other(field.default) for field in dataclasses.fields(GlowSettings)}
    report = launch(BLOCK, glow=glow).report
    assert {row.path for row in report if row.status == "no-effect"} == {f"glow.{name}" for name in glow}


def test_a_lazy_module_has_every_row_before_its_first_call():
    settings = {"precision": HALF, "backend_options": {"intra_op_num_threads": 1}, "tolerance": 0.1}
    runner = launch(torch.nn.Linear(8, 2), "onnxruntime", lazy=True, **settings)
    before = runner.report
    assert {row.status for row in before} == {"pending"}
    assert before["precision"].requested["compute"] == before["precision.compute"].requested == "float16"
    runner(X)
    assert [row.path for row in before] == [row.path for row in runner.report]
    assert "pending" not in {row.status for row in runner.report}
    with pytest.raises(KeyError):
        before["precis"]


def test_under_strict_a_lazy_substitution_refuses_every_call():
    runner = launch(archive("meta"), "onnxruntime", strict=True, lazy=True, precision=HALF)
    for _ in range(2):
        assert brief(refusal(runner, X[0, :2, :3])) == [("substituted", "precision.compute")]


def test_a_warm_launch_has_the_cold_ones_evidence_in_any_order_of_selectors(recorder):
    program = export(linear, FLOATS, weight=torch.rand(2, 2))
    launch(program, "recorder", precision={**HALF, "keep_fp32": ["aten::relu", "aten::t"]})
    report = launch(program, "recorder", precision={**HALF, "keep_fp32": ["aten::t", "aten::relu"]}).report
    assert "from the cache" in report["backend"].note
    assert (report["precision.keep_fp32"].actual, report["precision.keep_fp32[0]"].status) == (
        ["aten::relu"],
        "no-effect",
    )


def test_the_report_is_plain_data():
    rows = json.loads(
        json.dumps(launch(BLOCK, fusion={"blocklist": [{"module": "mlp"}]}).report.to_dynamic())
    )
    assert all(row.keys() == {"path", "requested", "actual", "status", "note"} for row in rows)
