import json
import warnings

import pytest

import compilespec
from compilespec import SpecWarning, glow
from support.faults import ROOT, brief, faults, refusal


def cases(name):
    return [json.loads(line) for line in (ROOT / "tests/data/glow" / name).read_text("utf-8").splitlines()]


def each(selected):
    return pytest.mark.parametrize("case", selected, ids=lambda case: case["id"])


def class_of(case):
    return getattr(glow, case["class"].removeprefix("GlowPyTorch"))


def with_sorted_op_set(document):
    document["_object"].get("opBlocklistStrVec", []).sort()
    return document


def envelope(**content):
    return {"_bc_version": 0, "_object": content}


def compilation_spec(settings=None, group=None):
    return envelope(
        compilation_groups=[envelope(settings=envelope(**group or {}), input_sets=[])],
        settings=envelope(glow_backend="CPU", **settings or {}),
        fuser_settings=envelope(),
        default_compilation_group_settings=envelope(),
    )


VECTORS = cases("vectors.jsonl")
IGNORED = [case for case in VECTORS if case.get("quirk") == "unknown key ignored"]


@each([case for case in VECTORS if case["accepted"] and "quirk" not in case])
def test_what_glow_accepts_is_written_as_glow_writes_it(case):
    with warnings.catch_warnings(action="error"):
        written = class_of(case).from_dynamic(case["input"]).to_dynamic()
    assert json.dumps(written, sort_keys=True) == json.dumps(
        with_sorted_op_set(case["output"]), sort_keys=True
    )


@each([case for case in VECTORS if (not case["accepted"] or "quirk" in case) and case not in IGNORED])
def test_what_glow_refuses_or_takes_by_accident_is_refused_by_field(case):
    found = refusal(class_of(case).from_dynamic, case["input"])
    assert case.get("field", "") in found[0].path


@each(IGNORED)
def test_an_unknown_key_is_a_warning(case):
    with pytest.warns(SpecWarning) as caught:
        document = class_of(case).from_dynamic(case["input"])
    assert caught[0].message.diagnostic.path.endswith(case["field"])
    assert document.to_dynamic() == case["output"]


@each(cases("applied.jsonl"))
def test_resolve_gives_the_loader_settings_that_glow_would(case):
    spec = glow.CompilationSpec.from_dynamic(case["input"])
    assert spec.resolve().to_dynamic() == with_sorted_op_set(case["base"])
    groups = [spec.resolve(index).to_dynamic() for index in range(len(spec.compilation_groups))]
    assert groups == [with_sorted_op_set(group) for group in case["groups"]]


@pytest.mark.parametrize("index", [-1, 1])
def test_resolving_a_group_that_is_not_there_is_refused(index):
    spec = glow.CompilationSpec.from_dynamic(compilation_spec())
    assert brief(refusal(spec.resolve, index)) == [("bad-value", "compilation_groups")]


def test_values_that_would_wrap_when_resolved_are_refused():
    document = compilation_spec({"apl_num_parallel_chunks": 2**31}, {"num_devices_to_use": 2**32})
    assert [each.path for each in refusal(glow.CompilationSpec.from_dynamic, document)] == [
        "_object.settings._object.apl_num_parallel_chunks",
        "_object.compilation_groups[0]._object.settings._object.num_devices_to_use",
    ]


def test_a_boolean_word_is_no_boolean_to_glow():
    found = refusal(glow.LoaderSettings.from_dynamic, envelope(clipFP16="yes"))
    assert brief(found) == [("wrong-type", "_object.clipFP16")]


def test_a_glow_class_loads_and_saves_files_with_located_faults(write, tmp_path):
    loader = glow.LoaderSettings(clipFP16=True, backendSpecificOpts={"a": "1"})
    compilespec.save(loader, tmp_path / "loader.json")
    assert compilespec.load(tmp_path / "loader.json", cls=glow.LoaderSettings) == loader
    path = write('{"_bc_version": 0,\n "_object": {"clipFP16": 1,\n "numDevices": null}}', "bad.json")
    assert sorted(each.line for each in faults(path, glow.LoaderSettings)) == [2, 3]
