"""`${...}` and `???` are OmegaConf's, on request."""

import dataclasses
import os

import pytest
from omegaconf import II, MISSING, OmegaConf

import compilespec
from compilespec import CompileSpec, SpecWarning
from support.faults import brief, faults, refusal
from support.formats import class_with


@dataclasses.dataclass
class Export:
    max_length: int = 128
    context: int = II(".max_length")
    name: str = ""
    fast: bool = False
    sizes: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class App:
    weights: str = MISSING
    export: Export = dataclasses.field(default_factory=Export)
    spare: Export | None = None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "name: m-${export.max_length}-${weights}",
        "name: ${.max_length}",
        "max_length: ${oc.env:LENGTH}\n  fast: ${oc.env:FAST}",
        "name: ${oc.env:ABSENT,none}\n  sizes: [1, '${..context}']",
        "name: \\${kept}",
        "sizes: ${oc.decode:'[1, 2]'}\nspare: ${export}",
    ],
)
def test_it_gives_what_omegaconf_gives(write, monkeypatch, text):
    variables, path = {"LENGTH": "64", "FAST": "true"}, write(f"weights: w\nexport:\n  {text}")
    from_mapping = compilespec.load(path, cls=App, interpolate=True, env=variables)
    monkeypatch.setattr(os, "environ", variables)
    expected = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(App), OmegaConf.load(path)))
    assert compilespec.load(path, cls=App, interpolate=True) == from_mapping == expected


def test_a_reference_sees_every_layer_and_either_spelling(write):
    write("weights: w\nexport: {name: '${export.max-length}'}", "base.yaml")
    path = write("extends: base.yaml\nweights: ???")
    app = compilespec.load(path, cls=App, interpolate=True, overrides=["export.max_length=5"])
    assert (app.weights, app.export.name, app.export.context) == ("w", "5", 5)


def test_a_sections_base_refers_to_its_own_keys_first(write):
    cls = dataclasses.make_dataclass(
        "Server", [("replicas", int), ("threads", int), ("compile", CompileSpec)]
    )
    write("backend: x\nreplicas: 2\nbackend_options: {a: '${replicas}', b: '${threads}'}", "prod.yaml")
    path = write("replicas: 9\nthreads: 4\ncompile: {extends: prod.yaml}")
    assert compilespec.load(path, cls=cls, interpolate=True).compile.backend_options == {"a": 2, "b": 4}


def test_each_fault_is_on_its_line_and_none_follows_from_another(write):
    text = """
        weights: ???
        export:
          max_length: ${nope}
          name: ${oc.env:ABSENT}
          fast: ${a b
          sizes: ['${.0}']
    """
    assert sorted((each.line, each.code) for each in faults(write(text), App, interpolate=True)) == [
        (1, "missing-key"),
        *((line, "bad-interpolation") for line in (3, 4, 5, 6)),
    ]
    assert brief(faults(None, App, interpolate=True)) == [("missing-key", "weights")]


def test_references_that_multiply_are_refused(write):
    lines = [f"  a{n}: ${{.a{n - 1}}}${{.a{n - 1}}}" for n in range(1, 40)]
    path = write("\n".join(["backend: x", "backend_options:", "  a0: ''", *lines]))
    assert [each.code for each in faults(path, interpolate=True)] == ["over-limit"]


def test_otherwise_it_stays_text_with_a_warning(write, cli, monkeypatch):
    path = write("backend: eager\nverify: {outputs: ['${backend}', '???']}\ntolerance: 1  # ${not.this}")
    with pytest.warns(SpecWarning, match="interpolate=True") as caught:
        assert compilespec.load(path).verify.outputs == ("${backend}", "???")
    assert len(caught) == 2
    monkeypatch.setenv("APP_VERIFY__OUTPUTS__1", "second")
    assert compilespec.validate(path, interpolate=True, env_prefix="APP") == []
    assert cli("validate", path, "--strict", "--interpolate", "--env-prefix", "APP").exit_code == 0
    assert cli("validate", path, "--interpolate").exit_code == 1


def test_variables_that_nothing_would_read_are_refused():
    with pytest.raises(TypeError, match="env_prefix"):
        compilespec.load(None, env={"A": "1"})


def test_a_default_that_is_a_template_is_warned_of_too():
    assert brief(faults(None, App)) == [
        ("not-interpolated", "weights"),
        ("not-interpolated", "export.context"),
    ]


def test_a_reference_to_a_derived_value_is_refused(write):
    def post_init(self):
        self.blocks = self.blocks or 64 // self.size

    cls = class_with("dataclass", {"size": (int, 1), "blocks": (int, 0), "n": (int, 0)}, post_init=post_init)
    assert brief(faults(write("n: ${blocks}"), cls, interpolate=True)) == [("bad-interpolation", "n")]


def test_a_migration_converts_a_quoted_number_and_no_template(write):
    migrations = {1: lambda old: old.move("pairs", "size", lambda pairs: pairs * 2)}
    cls = class_with("dataclass", {"size": (int, 0)}, bc_version=2, migrations=migrations)
    with pytest.warns(SpecWarning, match="migrated as a number"):
        assert compilespec.load(write("pairs: '4'"), cls=cls).size == 8
    path = write("pairs: ${oc.env:PAIRS,4}")
    assert brief(faults(path, cls, interpolate=True)) == [("cannot-migrate", "size")]
    assert brief(refusal(compilespec.upgrade, path, cls=cls)) == [("cannot-migrate", "size")]
