import pytest

import compilespec
from compilespec import CompileSpec, Precision
from support.faults import ROOT, brief, faults

BASE = """
    backend: eager
    replicas: 2
    tolerance: 0.1
    backend_options: {a: 1, b: {c: 2}}
    precision: {compute: float16, clip: true}
    fusion:
      blocklist: [aten::add]
    """


@pytest.fixture
def over_base(write):
    write(BASE, "shared/base.yaml")
    return lambda text="": write(f"extends: shared/base.yaml\n{text}")


def origins(spec):
    return {row.path: row.origin.rpartition("/")[2] for row in compilespec.show(spec)}


def test_mappings_merge_and_lists_replace(over_base):
    spec = compilespec.load(over_base("backend_options: {b: {d: 3}}\nfusion: {blocklist: [aten::mul]}"))
    assert spec.to_dynamic()["backend_options"] == {"a": 1, "b": {"c": 2, "d": 3}}
    assert spec.to_dynamic()["fusion"]["blocklist"] == ["aten::mul"]


def test_null_resets_a_setting_or_section_and_removes_an_entry(over_base):
    spec = compilespec.load(
        over_base("replicas: null\ntolerance: ~\nprecision: null\nbackend_options: {b: null}")
    )
    assert (spec.replicas, spec.tolerance, spec.precision, spec.backend_options) == (
        1,
        None,
        Precision(),
        {"a": 1},
    )


@pytest.mark.parametrize("text", ["precision:", "precision: {}", "backend_options:", "fusion:\n  blocklist:"])
def test_an_empty_section_changes_nothing(over_base, text):
    assert compilespec.load(over_base(text)) == compilespec.load(over_base())


def test_each_layer_beats_those_below(over_base, monkeypatch):
    path = over_base("replicas: 3")
    monkeypatch.setenv("APP_REPLICAS", "4")
    assert compilespec.load(path).replicas == 3
    assert compilespec.load(path, env_prefix="APP").replicas == 4
    assert compilespec.load(path, env_prefix="APP", overrides=["replicas=6", "replicas=5"]).replicas == 5


def test_later_bases_win_and_a_shared_base_is_applied_once(write):
    write("backend: eager\nreplicas: 2\nlazy: true", "root.yaml")
    write("extends: ../root.yaml\nreplicas: 3\ntolerance: 1", "sub/a.yaml")
    write('{"extends": "root.yaml", "tolerance": 2}', "b.json")
    spec = compilespec.load(write("extends: [sub\\a.yaml, b.json]"))
    assert spec == CompileSpec(backend="eager", replicas=3, lazy=True, tolerance=2)


def test_a_spec_can_extend_a_glow_document(write):
    path = write(f"extends: {ROOT / 'examples/glow.json'}\nbackend: eager\nprecision: {{clip: false}}")
    spec = compilespec.load(path)
    assert (spec.backend, spec.precision) == ("eager", Precision(compute="float16"))
    assert origins(spec)["precision.compute"] == "glow.json:5"


def test_rules_run_on_the_merged_result_and_point_at_the_layer_that_gave_the_value(over_base):
    [fault] = faults(over_base("precision: {compute: float32}"))
    assert (fault.path, fault.file.endswith("base.yaml"), fault.line) == ("precision.clip", True, 5)
    [fault] = faults(over_base(), overrides=["fusion.blocklist+=aten::gleu"])
    assert (fault.path, fault.file) == ("fusion.blocklist[1]", "--set fusion.blocklist+=aten::gleu")


def test_a_value_that_every_profile_of_another_layer_overrides_is_reported():
    path = ROOT / "tests/data/released/v0/compilation_spec.json"
    assert brief(faults(path, overrides=["replicas=7"])) == [("no-effect", "replicas")]


@pytest.mark.parametrize(
    ("extends", "code"),
    [
        ("spec.yaml", "extends-cycle"),
        ("loop.yaml", "extends-cycle"),
        ("absent.yaml", "cannot-read"),
        ("[1]", "wrong-type"),
    ],
)
def test_a_bad_base_is_an_error_at_the_line_that_names_it(write, extends, code):
    write("lazy: true\nextends: ./spec.yaml", "loop.yaml")
    assert [(each.code, each.line) for each in faults(write(f"backend: x\nextends: {extends}"))] == [
        (code, 2)
    ]


def test_a_chain_holds_16_files(write):
    write("backend: eager", "0.yaml")
    paths = [write(f"extends: {number}.yaml", f"{number + 1}.yaml") for number in range(16)]
    assert faults(paths[14]) == []
    assert brief(faults(paths[15])) == [("over-limit", "extends")]


@pytest.mark.parametrize(
    ("flag", "key", "value"),
    [
        ("backend=1.10", "backend", "1.10"),
        ("lazy = yes", "lazy", True),
        ("tolerance=1e-4", "tolerance", 1e-4),
        ("tolerance=null", "tolerance", None),
        ("devices=cuda:0,cuda:1", "devices", ["cuda:0", "cuda:1"]),
        ("devices+=cuda:0", "devices", ["cpu", "cuda:0"]),
        ("backend_options=null", "backend_options", {}),
        ("backend_options.b=null", "backend_options", {"a": 1}),
        ("backend_options={b: x=y}", "backend_options", {"a": 1, "b": "x=y"}),
        ('backend_options["b.c"]=3', "backend_options", {"a": 1, "b": {"c": 2}, "b.c": 3}),
        ("backend_options.b.c=3", "backend_options", {"a": 1, "b": {"c": 3}}),
    ],
)
def test_a_flag_sets_one_value(over_base, flag, key, value):
    assert compilespec.load(over_base(), overrides=[flag]).to_dynamic()[key] == value


def test_appending_keeps_the_entries_below_and_their_origins(over_base):
    spec = compilespec.load(
        over_base(), overrides=["fusion.blocklist+=aten::gelu", "fusion.blocklist+={node: a}"]
    )
    assert spec.to_dynamic()["fusion"]["blocklist"] == ["aten::add", "aten::gelu", {"node": "a"}]
    assert origins(spec)["fusion.blocklist"].startswith("base.yaml:7, --set fusion.blocklist+=aten::gelu, ")


def test_a_flag_changes_one_entry_of_a_list_and_not_its_aliases(write):
    path = write("backend: CPU\nprofiles: [&p {replicas: 2}, *p]")
    spec = compilespec.load(path, overrides=["profiles[1].replicas=3", "profiles[1].precision.compute=half"])
    assert [(each.replicas, each.precision.compute) for each in spec.profiles] == [(2, None), (3, "float16")]


@pytest.mark.parametrize(
    ("flag", "code"),
    [
        ("precision.compte=fp16", "unknown-key"),
        ("replicas=two", "wrong-type"),
        ("replicas", "bad-override"),
        ("=1", "bad-override"),
        ("replicas=", "bad-override"),
        ("replicas+=1", "bad-override"),
        ("replicas.a=1", "bad-override"),
        ("profiles[0].name=a", "bad-override"),
        ("profiles.name=a", "bad-override"),
        ("backend_options.a.b=1", "bad-override"),
        ("backend_options.a+=1", "bad-override"),
        ("devices=[cpu", "syntax"),
        ("backend=\udcff", "bad-override"),
    ],
)
def test_a_bad_flag_is_named(over_base, flag, code):
    assert [(each.code, each.file) for each in faults(over_base(), overrides=[flag])] == [
        (code, f"--set {flag}")
    ]


def test_variables_reach_sections_maps_and_lists(over_base, monkeypatch):
    variables = {
        "PRECISION__CLIP": "off",
        "FUSION_MIN_GROUP_SIZE": "3",
        "BACKEND_OPTIONS__Key": "x",
        "LAZY": "",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"APP_{name}", value)
    spec = compilespec.load(over_base(), env_prefix="APP_")
    assert (spec.precision.clip, spec.fusion.min_group_size, spec.backend_options["Key"]) == (False, 3, "x")
    assert origins(spec)["precision.clip"] == "$APP_PRECISION__CLIP"


@pytest.mark.parametrize(("name", "severity"), [("APP_REPLICA", "error"), ("APP_SERVICE_HOST", "warning")])
def test_a_variable_that_names_no_setting_is_reported(over_base, monkeypatch, name, severity):
    monkeypatch.setenv(name, "1")
    assert [(each.severity, each.file) for each in faults(over_base(), env_prefix="APP")] == [
        (severity, f"${name}")
    ]


def test_show_gives_each_profile_its_values_in_force(over_base):
    spec = compilespec.load(over_base("profiles:\n  - replicas: 5"))
    values = {row.path: row.value for row in compilespec.show(spec)}
    assert (values["profiles[0].replicas"], values["profiles[0].backend_options.b.c"]) == (5, 2)
    assert [origins(spec)[f"profiles[0].{path}"] for path in ("replicas", "precision.clip", "devices")] == [
        "spec.yaml:3",
        "base.yaml:5",
        "default",
    ]
