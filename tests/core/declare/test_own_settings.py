import dataclasses
import enum
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

import jsonschema
import pytest

import compilespec
from compilespec import CompileSpec, Settings, SpecWarning, setting
from support.faults import brief, faults, refusal


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Pool(Settings):
    size: int = setting(1, ge=1)
    queue: int = 8

    def check(self):
        if self.queue < self.size:
            yield compilespec.error("short-queue", "too short", "queue")


class App(Settings):
    bc_version = 1
    deprecated: ClassVar = {"threads": "pool.size"}

    compile: CompileSpec = CompileSpec(backend="eager")
    pool: Pool = Pool(queue=32)
    spares: tuple[Pool, ...] = ()
    named: Mapping[str, Pool] = {}
    limits: Mapping[str, int] = setting({"a": 1})
    level: Literal[0, 1, 2] = 0
    colour: Colour = Colour.RED
    folder: Path = Path("out")
    tags: frozenset[str] = frozenset()
    timeout: "float | None" = 5.0
    verbose: bool = setting(False, fingerprint=False)


def test_plain_annotations_are_strict_but_take_peoples_spellings(write):
    app = compilespec.load(write("verbose: on\ncolour: Blue\nfolder: a/b\ntimeout: 2"), cls=App)
    assert app == App(verbose=True, colour=Colour.BLUE, folder=Path("a/b"), timeout=2.0)
    found = faults(write("verbose: 1\nlevel: true\npool: {size: '2x'}\nlimits: {a: 1.0}\ncolour: bleu"), App)
    assert sorted(each.line for each in found) == [1, 2, 3, 4, 5]


def test_own_settings_are_frozen_hashable_and_saved_whole(tmp_path):
    app = App(
        pool=Pool(), named={"x": Pool(size=2)}, limits={}, tags={"b", "a"}, timeout=None, folder=Path("x")
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        app.level = 1
    assert {app} == {pickle.loads(pickle.dumps(app))} == {App.from_dynamic(app.to_dynamic())}
    compilespec.save(app, tmp_path / "app.yaml")
    assert compilespec.load(tmp_path / "app.yaml", cls=App) == app
    jsonschema.validate(app.to_dynamic(), App.json_schema())


def test_a_partly_given_section_keeps_the_rest_of_its_default():
    app = App.from_dynamic({"pool": {"size": 2}, "compile": {"lazy": True}})
    assert (app.pool, app.compile) == (Pool(size=2, queue=32), CompileSpec(backend="eager", lazy=True))


def test_what_would_not_load_back_is_not_saved(tmp_path):
    class Larger(Pool):
        extra: int = 0

    assert (
        refusal(compilespec.save, App(pool=Larger(extra=1)), tmp_path / "app.yaml")[0].code == "cannot-write"
    )


def test_a_default_outside_its_range_is_named():
    class Careless(Settings):
        size: int = setting(0, ge=1)

    assert brief(refusal(Careless.from_dynamic, {})) == [("bad-value", "size")]


def test_text_in_a_flag_needs_no_quotes_in_a_list_or_a_path():
    app = compilespec.load(None, cls=App, overrides=["tags=007, no", "tags+=1", "folder=123"])
    assert (app.tags, app.folder) == ({"007", "no", "1"}, Path("123"))


def test_two_variables_for_one_setting_are_refused(monkeypatch):
    monkeypatch.setenv("APP_POOL__SIZE", "2")
    monkeypatch.setenv("APP_POOL_SIZE", "3")
    assert brief(faults(None, App, env_prefix="APP")) == [("duplicate-key", "pool.size")]


def test_a_constructor_refuses_with_a_spec_error():
    assert brief(refusal(dataclasses.replace, Pool(), size=0)) == [("bad-value", "size")]
    assert brief(refusal(Pool, sise=1)) == [("unknown-key", "sise")]


def test_the_rules_of_every_nested_section_run_and_are_located(write):
    text = "spares: [{}, {size: 9, queue: 2}]\nnamed:\n  a.b: {size: 9}\ncompile:\n  devices: [cpu, cpu]"
    assert sorted((each.line, each.path) for each in faults(write(text), App)) == [
        (1, "spares[1].queue"),
        (3, 'named["a.b"].queue'),
        (5, "compile.devices[1]"),
    ]


def test_a_nested_spec_keeps_its_own_version(write):
    glow = "compile:\n  _bc_version: 0\n  _object:\n    lazyCompile: true\n    clipFP16: true"
    with pytest.warns(SpecWarning) as caught:
        app = compilespec.load(write(glow), cls=App)
    assert (app.compile.lazy, caught[0].message.diagnostic.line) == (True, 5)
    assert app.to_dynamic()["compile"]["bc_version"] == 1
    [fault] = faults(write("level: 1\ncompile: {bc_version: 2, new: 1}"), App)
    assert (fault.code, fault.path, fault.line) == ("unsupported-version", "compile.bc_version", 2)


def test_a_nested_spec_checked_alone_still_gives_lines(write):
    app = compilespec.load(write("level: 1\ncompile:\n  backend: egaer"), cls=App)
    assert [(each.path, each.line) for each in compilespec.validate(app.compile)] == [("backend", 3)]
    assert [(each.path, each.line) for each in compilespec.validate(app)] == [("compile.backend", 3)]


def test_a_deprecated_key_sets_its_replacement_in_any_layer(write, monkeypatch):
    monkeypatch.setenv("APP_THREADS", "4")
    for path, options in [
        (write("threads: 4"), {}),
        (None, {"overrides": ["threads=4"]}),
        (None, {"env_prefix": "APP"}),
    ]:
        with pytest.warns(SpecWarning, match=r"pool\.size"):
            assert compilespec.load(path, cls=App, **options).pool.size == 4
    assert faults(write("level: 1\nthreads: 0"), App)[-1].line == 2
    assert brief(faults(write("threads: 4\npool: {size: 2}"), App)) == [("cannot-migrate", "threads")]
    assert App.json_schema()["properties"]["threads"]["minimum"] == 1


@pytest.mark.parametrize(
    "namespace",
    [
        {"bc_version": 0},
        {"bc_version": "1"},
        {"bc_version": 2},
        {"bc_version": 4, "migrations": {1: id, 3: id}},
        {"bc_version": 1, "migrations": {1: id}},
        {"deprecated": {"old": "nowhere"}},
        {"__annotations__": {"bc_version": int}, "bc_version": 1},
        {"__annotations__": {"extends": str}},
        {"size": 2},
        {"__annotations__": {"either": Pool | App}},
        {"__annotations__": {"either": Pool | Mapping[str, int]}},
        {"__annotations__": {"later": "Undefined"}},
    ],
)
def test_a_faulty_declaration_fails_when_the_class_is_defined(namespace):
    with pytest.raises(TypeError, match="Faulty"):
        type("Faulty", (Pool,), namespace)


@pytest.mark.parametrize("source", ["x = 1", "# a comment", "class Other:\n    a: int\n    'Wrong.'"])
def test_a_class_made_at_run_time_takes_nothing_from_the_source_at_its_bases_line(monkeypatch, source):
    monkeypatch.setattr("inspect.getsource", lambda cls: source)
    made = type("Made", (Settings,), {"__annotations__": {"a": int}, "a": 1})
    assert "description" not in made.json_schema()["properties"]["a"]
