import dataclasses
import json

import pytest
from hypothesis import given

import compilespec
from compilespec import CompileSpec, GlowSettings, SpecWarning, glow, to_glow
from compilespec.spec.glow_table import HOMES
from support import strategies
from support.faults import ROOT, brief, faults, refusal

RELEASED = ROOT / "tests/data/released/v0"
UNRESOLVED_FLAGS = (
    "enable_convert_8bit_fused_to_fp32",
    "enable_convert_4bit_fused_to_fp32",
    "skip_bias_fp32tofp16_convert",
)


def meaning(spec):
    groups = [spec.default_compilation_group_settings, *(group.settings for group in spec.compilation_groups)]
    return (
        [spec.resolve(index) for index in (None, *range(len(spec.compilation_groups)))],
        [group.input_sets for group in spec.compilation_groups],
        [[getattr(group, flag) for flag in UNRESOLVED_FLAGS] for group in groups],
        spec.settings,
    )


@given(strategies.any_glow(glow.LoaderSettings))
def test_loader_settings_go_there_and_back(loader):
    assert to_glow(CompileSpec.from_dynamic(loader.to_dynamic()), glow.LoaderSettings) == loader


@given(strategies.glow_specs)
def test_a_compilation_spec_goes_there_and_back_with_its_meaning(original):
    spec = CompileSpec.from_dynamic(original.to_dynamic())
    written = to_glow(spec, glow.CompilationSpec)
    assert meaning(written) == meaning(original)
    assert CompileSpec.from_dynamic(written.to_dynamic()) == spec


def test_every_recorded_document_goes_there_and_back():
    lines = [
        (ROOT / "tests/data/glow" / name).read_text("utf-8") for name in ("vectors.jsonl", "applied.jsonl")
    ]
    seen = set()
    for case in map(json.loads, "".join(lines).splitlines()):
        name = case.get("class", "CompilationSpec")
        if case.get("accepted", True) and "quirk" not in case and name.endswith(("LoaderSettings", "nSpec")):
            cls = getattr(glow, name.removeprefix("GlowPyTorch"))
            same = meaning if cls is glow.CompilationSpec else lambda loader: loader
            back = to_glow(CompileSpec.from_dynamic(case["input"]), cls)
            assert same(back) == same(cls.from_dynamic(case["input"])), case["id"]
            seen.add(cls)
    assert len(seen) == 2


def test_every_setting_of_glow_has_one_home():
    def names(cls):
        return sorted(field.name for field in dataclasses.fields(cls))

    assert len(names(glow.LoaderSettings)) == 53
    assert sorted(home.loader_key for home in HOMES if home.loader_key) == names(glow.LoaderSettings)
    assert sorted(home.steps[1] for home in HOMES if home.steps[0] == "glow") == names(GlowSettings)
    parts = {"settings": glow.CompilationSpecSettings, "fuser_settings": glow.FuserSettings}
    for part, cls in {**parts, "group": glow.CompilationGroupSettings}.items():
        assert sorted(home.spec_key for home in HOMES if home.part == part) == names(cls)


def test_glows_defaults_are_ours():
    assert CompileSpec.from_dynamic(glow.LoaderSettings().to_dynamic()) == CompileSpec(backend="Interpreter")


def test_a_group_does_not_inherit_the_default_groups_precision():
    original = compilespec.load(RELEASED / "compilation_spec.json", cls=glow.CompilationSpec)
    half = glow.CompilationGroupSettings(convert_to_fp16=True, num_devices_to_use=3)
    spec = CompileSpec.from_dynamic(
        dataclasses.replace(original, default_compilation_group_settings=half).to_dynamic()
    )
    assert spec.precision.compute == "float16"
    assert (spec.for_profile(1).precision.compute, spec.for_profile(1).glow.saturate_k_devices) == (
        "float32",
        3,
    )


def test_writing_back_names_each_setting_that_would_be_lost(write):
    spec = compilespec.load(
        write("""
        backend: CPU
        backend_options: {ratio: 1.10, count: 3}
        tolerance: 0.1
        lazy: true
        precision: {compute: bfloat16, keep_fp32: [aten::add]}
        fusion: {blocklist: [aten::mul, aten::add.Tensor, {module: a}]}
        glow: {saturate_host: false, enable_serialize: true}
        profiles:
          - name: a
            devices: [cuda:0]
            input_sets: [[{name: x, dtype: int64, shape: [n]}]]
        """)
    )
    shared = {"backend_options.ratio", "tolerance", "precision.compute", "precision.keep_fp32"}
    shared |= {"fusion.blocklist[1]", "fusion.blocklist[2]"}
    lost = refusal(to_glow, spec, glow.LoaderSettings)
    assert {each.path for each in lost} == shared | {"profiles", "glow.enable_serialize"}
    assert all(each.code == "lost-in-glow" and each.line for each in lost)
    in_profile = {
        f"profiles[0].{key}" for key in ("name", "devices", "input_sets[0][0].name", "input_sets[0][0].shape")
    }
    lost = refusal(to_glow, spec, glow.CompilationSpec)
    assert {each.path for each in lost} == shared | in_profile | {"lazy", "glow.saturate_host"}


def test_saturation_that_nobody_chose_is_only_a_warning():
    with pytest.warns(SpecWarning, match="saturate_host"):
        assert to_glow(CompileSpec(backend="CPU"), glow.CompilationSpec).resolve().saturateHost


def test_a_fault_in_a_migrated_document_points_at_glows_line(write):
    path = write(
        """
        {"_bc_version": 0, "_object": {
          "opBlocklistStrVec": ["aten::mul",
             "aten::gleu"],
          "clipFP16": true,
          "convertToFp16": true}}
        """,
        "glow.json",
    )
    assert {(each.code, each.line) for each in faults(path)} == {
        ("misspelt-op", 3),
        ("no-effect", 4),
        ("unknown-key", 5),
    }


def test_a_fault_in_a_migrated_input_points_at_glows_line(write):
    text = (RELEASED / "compilation_spec.json").read_text().replace('"offset": 128', '"offset": 300')
    [fault] = faults(write(text, "glow.json"))
    assert fault.path == "profiles[1].input_sets[0][0].offset"
    assert fault.source_line[fault.column - 1 :].startswith("300")


def test_glows_sizes_get_a_warning_on_another_backend_until_they_are_restated():
    path = RELEASED / "loader_settings.json"
    assert faults(path) == []
    assert brief(faults(path, overrides=["backend=eager"])) == [
        ("glow-counts-constants", "fusion.min_group_size")
    ]
    assert faults(path, overrides=["backend=eager", "fusion.min_group_size=3"]) == []


@pytest.mark.parametrize("data", [{"bc_version": 0, "backend": "CPU"}, {"_bc_version": 1, "_object": {}}])
def test_an_envelope_is_only_ever_version_0(data):
    assert [each.code for each in refusal(CompileSpec.from_dynamic, data)] == ["unsupported-version"]
