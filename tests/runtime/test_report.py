"""No setting is silently ignored: each is in the report, and in the cache key."""

import dataclasses
import json

import numpy as np
import pytest

import compilespec
from compilespec import CompileSpec, Fusion, GlowSettings, Input, Precision, Profile
from support.launching import faults, inputs, launch, refusal
from support.models import archive

BLOCK = archive("block")
X = np.ones((2, 5, 8), np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")

# A value other than the one in BASE, for each setting. A new setting fails the first test until it has one.
BASE = {"backend": "recorder", "precision": {"compute": "float16"}}
CHANGES = {
    "backend": "eager",
    "backend_options": {"level": 1},
    "devices": ["npu:0"],
    "replicas": 2,
    "lazy": True,
    "tolerance": 0.5,
    "precision.compute": "float32",
    "precision.keep_io_types": False,
    "precision.clip": True,
    "precision.keep_fp32": ["aten::gelu"],
    "fusion.blocklist": ["aten::gelu"],
    "fusion.min_group_size": 2,
    "fusion.max_group_size": 8,
    "fusion.start_index": 1,
    "fusion.end_index": 9,
    "profiles": [{"input_sets": [inputs(X.shape)]}],
    "glow": {"dump_glow_dag": True},
}


def names(section):
    return [field.name for field in dataclasses.fields(section)]


def changed(path):
    section, _, key = path.partition(".")
    value = {**BASE.get(section, {}), key: CHANGES[path]} if key else CHANGES[path]
    return {**BASE, section: value}


def test_every_setting_is_covered_here():
    sections = {"precision": Precision, "fusion": Fusion}
    settings = {f"{name}.{key}" for name, section in sections.items() for key in names(section)}
    assert settings | (set(names(CompileSpec)) - set(sections)) == set(CHANGES)
    overrides = {"precision", "devices", "replicas", "backend_options", "glow"}
    assert set(names(Profile)) == {"name", "input_sets", *overrides}
    # scale and offset belong to quantised types, which no exported program takes: the checks refuse them.
    assert set(names(Input)) == {"name", "dtype", "shape", "scale", "offset"}


@pytest.mark.parametrize("path", CHANGES)
def test_a_changed_setting_changes_its_row_and_the_cache_key(recorder, cache_folder, path):
    def rows(settings):
        runner = launch(BLOCK, **settings)
        runner(X)
        found = [row for row in runner.report if row.path.startswith(path)]
        assert found
        assert all(row.status != "pending" for row in found)
        return [(row.path, row.requested) for row in found], set(cache_folder.iterdir())

    (before, entries), (after, more_entries) = rows(BASE), rows(changed(path))
    assert before != after
    assert entries < more_entries


@pytest.mark.parametrize("path", [path for path in CHANGES if path.partition(".")[0] in names(Profile)])
def test_an_override_is_reported_where_it_is_written(recorder, path):
    section = path.partition(".")[0]
    report = launch(BLOCK, "recorder", profiles=[{section: changed(path)[section]}]).report
    assert any(row.path.startswith(f"profiles[0].{path}") for row in report)


def test_every_glow_setting_is_reported_as_without_effect():
    def other(value):
        return {bool: not value, str: "x", tuple: [0]}.get(type(value), 3)

    glow = {name: other(getattr(GlowSettings(), name)) for name in names(GlowSettings)}
    report = launch(BLOCK, glow=glow).report
    assert {row.path for row in report if row.status == "no-effect"} == {f"glow.{name}" for name in glow}


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"glow": {"dump_glow_dag": True}}, "glow.dump_glow_dag"),
        ({"precision": {"clip": True}}, "precision.clip"),
        ({"fusion": {"blocklist": ["aten::gelu", "aten::conv2d"]}}, "fusion.blocklist[1]"),
        ({"replicas": 2, "profiles": [{"replicas": 1}]}, "replicas"),
    ],
)
def test_a_setting_without_effect_is_one_warning_and_under_strict_an_error(settings, path):
    with pytest.warns(compilespec.SpecWarning) as caught:
        assert launch(BLOCK, **settings).report[path].status == "no-effect"
    assert [each.message.diagnostic.path for each in caught] == [path]
    assert [(each.severity, each.path) for each in refusal(launch, BLOCK, strict=True, **settings)] == [
        ("error", path)
    ]


def test_under_strict_a_lazy_substitution_refuses_every_call():
    runner = launch(archive("meta"), "onnxruntime", strict=True, lazy=True, precision={"compute": "float16"})
    for _ in range(2):
        assert faults(refusal(runner, X[0, :2, :3])) == [("substituted", "precision.compute")]


def test_the_report_is_plain_data():
    rows = json.loads(
        json.dumps(launch(BLOCK, fusion={"blocklist": [{"module": "mlp"}]}).report.to_dynamic())
    )
    assert all(row.keys() == {"path", "requested", "actual", "status", "note"} for row in rows)
