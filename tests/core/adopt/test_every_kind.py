"""A class of any kind, as a root or a section, gets all that `Settings` has."""

import argparse
import dataclasses
import enum
import itertools
import json
import os
import pickle
import subprocess
import sys
import textwrap
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import compilespec
from compilespec import CompileSpec, RelativePath, SpecWarning
from compilespec.core.reference import markdown
from compilespec.core.text.text_file import TextFile
from support.faults import brief, faults, refusal
from support.formats import KINDS, REQUIRED, class_with

pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")
every_kind = pytest.mark.parametrize("kind", KINDS)


class Mode(enum.Enum):
    FAST = "8da4w"
    EXACT = 2


@pytest.fixture(params=list(itertools.product(KINDS, KINDS)), ids=" holding ".join)
def app(request):
    outer, inner = request.param
    pool = class_with(
        inner,
        {
            "max_workers": (int, 4),
            "mode": (Mode, Mode.FAST),
            "ops": (set[str], set()),
            "timeout": (timedelta, timedelta(seconds=1)),
            "password": (pydantic.SecretStr | None, None),
            "folder": (RelativePath | None, None),
            "compile": (CompileSpec | None, None),
        },
        "Pool",
    )
    return class_with(outer, {"the_pool": (pool, pool), "labels": (dict[str, str], {})}, "App")


def saved(value, path):
    compilespec.save(value, path)
    return TextFile.read(path).parse()[0]


def test_every_fault_is_located_in_one_pass(app, write):
    text = "the_pool:\n  max_wrokers: 8\n  max_workers: true\n  mode: fsat\n  timeout: soon\nlables: {}"
    assert sorted((each.line, each.code, each.path, each.hint) for each in faults(write(text), app)) == [
        (2, "unknown-key", "the_pool.max_wrokers", "did you mean 'max_workers'?"),
        (3, "wrong-type", "the_pool.max_workers", None),
        (4, "bad-value", "the_pool.mode", "did you mean 'FAST'?"),
        (5, "bad-value", "the_pool.timeout", None),
        (6, "unknown-key", "lables", "did you mean 'labels'?"),
    ]


def test_peoples_spellings_are_read(app, write):
    path = write("the-pool:\n  max-workers: '8'\n  mode: exact\n  timeout: 1m30s\n  ops:\nlabels: {a-b: c}")
    with pytest.warns(SpecWarning) as caught:
        loaded = compilespec.load(path, cls=app)
    assert [(each.message.diagnostic.path, each.message.diagnostic.line) for each in caught] == [
        ("the_pool.max_workers", 2)
    ]
    pool = loaded.the_pool
    assert (pool.max_workers, pool.mode, pool.timeout.seconds, loaded.labels) == (
        8,
        Mode.EXACT,
        90,
        {"a-b": "c"},
    )


def test_layers_keep_their_origins(app, write):
    base = write("the_pool: {max_workers: 2, mode: exact, folder: here}", "shared/base.yaml")
    path = write("extends: shared/base.yaml\nthe_pool:\n  mode: null\n  ops: [a]")
    parser = argparse.ArgumentParser()
    compilespec.add_arguments(parser, cls=app)
    flags = parser.parse_args(["--the-pool", '{"max-workers": 3}', "--labels", "{a: b}"])
    loaded = compilespec.load(
        path, cls=app, overrides=flags.overrides, env_prefix="A", env={"A_THE_POOL__TIMEOUT": "5s"}
    )
    rows = {row.path: (row.value, row.origin) for row in compilespec.show(loaded)}
    assert rows["the_pool.max_workers"] == (3, "--set the_pool=**********")  # It could hold the secret.
    assert rows["the_pool.mode"] == ("8da4w", f"{path}:3")
    assert rows["the_pool.timeout"] == ("PT5S", "$A_THE_POOL__TIMEOUT")
    assert rows["the_pool.folder"] == (str(base.with_name("here")), f"{base}:1")
    assert rows["the_pool.compile"] == (None, "default")


def test_a_save_is_short_and_keeps_all_but_the_secret(app, write, tmp_path):
    text = "the_pool: {max_workers: 8, mode: FAST, password: hunter2, folder: x, compile: {backend: eager}}"
    loaded = compilespec.load(write(text), cls=app)
    assert "hunter2" not in f"{compilespec.show(loaded)} {compilespec.to_dynamic(loaded)}"
    with pytest.warns(SpecWarning, match="the_pool.password: a secret is never written"):
        data = saved(loaded, tmp_path / "out.yaml")
    assert data == {
        "the_pool": {"max_workers": 8, "folder": "x", "compile": {"bc_version": 1, "backend": "eager"}}
    }
    jsonschema.validate(data, compilespec.json_schema(app))
    again = compilespec.load(tmp_path / "out.yaml", cls=app)
    assert [each.path for each in compilespec.diff(loaded, again)] == ["the_pool.password"]
    assert compilespec.from_dynamic(compilespec.to_dynamic(again), cls=app) == again
    assert "hunter2" not in str(faults(write("the_pool: {pasword: hunter2, max_workers: x}"), app)[0])


def test_a_spec_inside_is_checked_and_may_be_another_file(app, write):
    spec = write("backend: eager\nfusion: {blocklist: [aten::gleu]}", "prod.yaml")
    path = write("the_pool:\n  compile: {extends: prod.yaml, replicas: 2}")
    [fault] = compilespec.validate(path, cls=app)
    assert (fault.file, fault.line, fault.path) == (str(spec), 2, "the_pool.compile.fusion.blocklist[0]")
    spec.write_text("backend: egaer")
    loaded = compilespec.load(path, cls=app)
    assert loaded.the_pool.compile == CompileSpec(backend="egaer", replicas=2)
    assert [(each.file, each.line) for each in compilespec.validate(loaded)] == [(str(spec), 1)]


def test_a_version_bump_alone_breaks_nothing(app):
    def later(cls, **members):
        hints = {"__annotations__": dict.fromkeys(members, ClassVar), "__module__": __name__}
        return type("Later", (cls,), hints | members)

    bumped = later(app, bc_version=2, migrations={1: lambda old: old})
    assert [each for each in compilespec.compat(compilespec.json_schema(app), bumped) if each.breaking] == []
    assert "| `max_workers` | integer | `4` |" in markdown(compilespec.json_schema(bumped))


@every_kind
def test_old_files_are_migrated_upgraded_and_gated(kind, write):
    old = class_with(kind, {"time_out": (int, 1), "retries": (int, 3)})
    fields = {"timeout_ms": (int, 1000), "retries": (int, 0)}
    careless = {1: lambda old: old.move("time_out", "timeout_ms", lambda seconds: seconds * 1000)}
    new = class_with(
        kind, fields, bc_version=2, migrations={1: lambda old: careless[1](old).default("retries", 3)}
    )
    path = write("time-out: 5  # slow\n")
    before = compilespec.load(path, cls=new)
    assert (before.timeout_ms, before.retries) == (5000, 3)
    assert compilespec.upgrade(path, cls=new) == [path]
    assert path.read_text() == "bc_version: 2\ntimeout_ms: 5000  # slow\nretries: 3\n"
    for cls, broken in (new, []), (class_with(kind, fields, bc_version=2, migrations=careless), ["retries"]):
        assert [
            each.path for each in compilespec.compat(old, cls) if each.breaking and not each.covered
        ] == broken


@every_kind
def test_rules_and_deprecated_keys_are_class_members(kind, write):
    def check(self):
        if self.size > 8:
            yield compilespec.error("too-many", "too many", "size")

    cls = class_with(kind, {"size": (int, 1)}, check=check, deprecated={"max_threads": "size"})
    assert [(each.code, each.line) for each in faults(write("# old\nmax-threads: 9"), cls)] == [
        ("deprecated-key", 2),
        ("too-many", 2),
    ]


@pytest.mark.parametrize("raised", [ValueError, AssertionError, NotImplementedError])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_what_the_class_refuses_is_a_located_fault(kind, raised, write):
    def post_init(self):
        raise raised("no such thing")

    cls = class_with(
        kind, {"a": (int, 0), "b": (class_with(kind, {"x": (int, 0)}, post_init=post_init) | None, None)}
    )
    [fault] = faults(write("a: 1\nb: {x: 1}"), cls)
    assert (fault.path, fault.line, fault.message) == ("b", 2, "no such thing")


def deriving(kind):
    def post_init(self):
        values = {"queue": self.queue or 2 * self.size, "dtype": self.dtype.replace("auto", "float16")}
        for name, value in values.items():
            object.__setattr__(self, name, value)

    return class_with(
        kind, {"size": (int, 4), "queue": (int | None, None), "dtype": (str, "auto")}, post_init=post_init
    )


@every_kind
def test_a_derived_value_is_not_saved_as_set(kind, write, tmp_path):
    pool, out = deriving(kind), tmp_path / "out.yaml"
    app = class_with(kind, {"pool": (pool, pool), "others": (list[pool], [])})
    loaded = compilespec.load(
        write("pool: {size: 3, dtype: auto}\nothers: [{size: 1, queue: 2}, {}]"), cls=app
    )
    assert (loaded.pool.queue, loaded.pool.dtype) == (6, "float16")
    assert saved(loaded, out) == {"pool": {"size": 3}, "others": [{"size": 1, "queue": 2}, {}]}
    origins = {row.path: row.origin for row in compilespec.show(loaded)}
    assert (origins["pool.queue"], origins["pool.dtype"][:12]) == ("derived", "derived from")
    assert saved(app(pool=pool(size=3)), out) == {"pool": {"size": 3}}
    assert saved(app(pool=pool(size=3, queue=8)), out) == {"pool": {"size": 3, "queue": 8}}
    assert saved(app(), out) == {}


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_loaded_object_may_be_changed(kind, write, tmp_path):
    loaded = compilespec.load(write("size: 3"), cls=(cls := deriving(kind)))
    assert vars(loaded) == vars(cls(size=3))
    digest, loaded.size = compilespec.fingerprint(loaded), 5
    assert compilespec.fingerprint(loaded) != digest
    assert compilespec.show(loaded)[0].origin == "Python"
    assert saved(loaded, tmp_path / "out.yaml") == {"size": 5, "queue": 6}


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_value_that_the_class_changes_is_saved_as_it_was_given(kind, write, tmp_path):
    def post_init(self):
        self.size, self.run = 2 * self.size, self.run or uuid.uuid4().hex

    cls = class_with(kind, {"size": (int, 1), "run": (str, "")}, post_init=post_init)
    assert saved(compilespec.load(write("size: 3"), cls=cls), tmp_path / "out.yaml") == {"size": 3}


@pytest.mark.parametrize(("kind", "kept"), list(zip(KINDS, [9, 9, 1, 1], strict=True)))
def test_a_default_object_lends_its_values_as_its_kind_does(kind, kept, tmp_path):
    pool = class_with(kind, {"size": (int, 1), "queue": (int, 1)})
    app = class_with(kind, {"pool": (pool, pool(queue=9))})
    loaded = compilespec.from_dynamic({"pool": {"size": 2}}, cls=app)
    assert loaded.pool.queue == kept
    assert compilespec.load(None, cls=app, overrides=["pool.size=2"]).pool == pool(size=2, queue=9)
    for value in loaded, app(pool=pool()):
        assert compilespec.from_dynamic(saved(value, tmp_path / "out.json"), cls=app) == value


@every_kind
def test_a_python_object_is_passed_from_python_and_stops_nothing(kind, write, tmp_path):
    cls = class_with(
        kind, {"size": (int, 1), "hook": (Callable[[], int] | None, None), "mask": (np.ndarray | None, None)}
    )
    [fault] = faults(write("size: 2\nhook: print"), cls)
    assert (fault.line, fault.hint) == (2, "no file can give this: pass it from Python")
    values = [
        compilespec.load(write("size: 2"), cls=cls, overrides={"hook": hook, "mask": np.full(2, fill)})
        for hook, fill in [(lambda: 1, 0), (lambda: 1, 0), (lambda: 2, 0), (lambda: 1, 1)]
    ]
    first, *others = map(compilespec.fingerprint, values)
    assert [each == first for each in others] == [True, False, False]
    assert values[0].hook() == 1 and compilespec.to_dynamic(values[0]) == {"size": 2}
    assert [(each.path, each.old) for each in compilespec.diff(values[0], values[3])] == [
        ("mask", "<ndarray>")
    ]
    with pytest.warns(SpecWarning, match="no file can hold this Python object"):
        assert saved(values[0], tmp_path / "out.yaml").items() >= {"size": 2}.items()
    assert compilespec.json_schema(cls)["properties"].keys() == {"size", "extends"}


@pytest.mark.parametrize("kind", KINDS[1:])
def test_free_data_stays_plain_and_keeps_its_nulls(kind, write, tmp_path):
    cls = class_with(kind, {"extra": (dict[str, Any], {}), "any": (Any, 1), "limit": (float, float("inf"))})
    loaded = compilespec.load(write("extra: {a-b: [1], c: null, d: }\nany: null"), cls=cls)
    assert (loaded.extra, loaded.any) == ({"a-b": [1], "c": None}, None)
    assert compilespec.from_dynamic(saved(loaded, tmp_path / "out.json"), cls=cls) == loaded
    assert (
        compilespec.compat(json.loads(json.dumps(compilespec.json_schema(cls), allow_nan=False)), cls) == []
    )


@pytest.mark.parametrize("inner", KINDS[1:])
@every_kind
def test_a_union_goes_by_its_tag_or_else_its_keys(kind, inner, write, tmp_path):
    greedy, beam = (
        class_with(inner, {"kind": (Literal[tag], tag), "width": (int, 1)}, tag) for tag in ("greedy", "beam")
    )
    disk, bucket = (
        class_with(inner, {key: (str, REQUIRED), "size": (int, 1)}, key.title()) for key in ("path", "url")
    )
    cls = class_with(kind, {"decode": (greedy | beam, greedy), "store": (disk | bucket | int, 0)})
    loaded = compilespec.load(write("decode: {kind: BEAM}\nstore: {url: x}"), cls=cls)
    assert (loaded.decode, loaded.store) == (beam(), bucket(url="x"))
    assert compilespec.from_dynamic(saved(loaded, tmp_path / "out.yaml"), cls=cls) == loaded
    found = faults(write("decode: {kind: beam, widht: 2}\nstore: {url: x, size: big}"), cls)
    assert sorted(brief(found)) == [("unknown-key", "decode.widht"), ("wrong-type", "store.size")]


@every_kind
def test_a_new_optional_field_leaves_the_fingerprint(kind):
    digests = {
        compilespec.fingerprint(class_with(kind, {"part": (part, part)})(part=part(rate=rate)))
        for rate, more in [(2, {}), (2.0, {"new": (int, 1)})]
        for part in [class_with(kind, {"rate": (float, 1.0), **more})]
    }
    assert len(digests) == 1


def test_the_fingerprint_is_the_same_in_every_process_unless_a_derived_value_is_not():
    program = """
        from __future__ import annotations
        import dataclasses, os, typing, compilespec
        if typing.TYPE_CHECKING:
            import torch
        @dataclasses.dataclass(slots=True)
        class Pool:
            ops: set[str] = dataclasses.field(default_factory=set)
            dtype: torch.dtype | str = "auto"
            size: int = None
            def __post_init__(self):
                self.size = self.size or int(os.environ["SIZE"])
        @dataclasses.dataclass
        class App:
            pool: Pool = dataclasses.field(default_factory=Pool)
            spare: Pool = dataclasses.field(default_factory=Pool)
        app = compilespec.from_dynamic({"pool": {"ops": [*"abcdef"], "size": 1}}, cls=App)
        print(compilespec.fingerprint(app))
    """
    one, same, other = (
        subprocess.check_output(
            [sys.executable, "-c", textwrap.dedent(program)],
            env={**os.environ, "PYTHONHASHSEED": seed, "SIZE": size},
        )
        for seed, size in ["12", "22", "23"]
    )
    assert one == same != other


@dataclasses.dataclass(slots=True)
class Engine:
    """It has fields with the names of our class members, and a constructor's own argument."""

    seed: dataclasses.InitVar[int] = 0
    check: bool = False
    extends: str = ""
    deprecated: dict = dataclasses.field(default_factory=dict)
    child: "Engine | None" = None
    state: int = dataclasses.field(init=False)

    def __post_init__(self, seed):
        self.state = seed + 1


def test_a_dataclass_may_use_all_that_dataclasses_offer(write, tmp_path):
    path = write("seed: 4\ncheck: on\nextends: Base\nchild: {seed: 1}")
    loaded = compilespec.load(path, cls=Engine)
    assert loaded == Engine(4, True, "Base", child=Engine(1)) == pickle.loads(pickle.dumps(loaded))
    assert compilespec.show(loaded)[0].origin == f"{path}:2"
    assert compilespec.from_dynamic(saved(loaded, tmp_path / "out.yaml"), cls=Engine) == loaded
    assert compilespec.fingerprint(loaded) != compilespec.fingerprint(
        Engine(5, True, "Base", child=Engine(1))
    )
    assert brief(faults(write("state: 1"), Engine)) == [("unknown-key", "state")]


def test_quoted_names_are_found_beside_a_local_class_or_said_to_be_missing(write):
    @dataclasses.dataclass
    class Inner:
        size: int = 1

    @dataclasses.dataclass
    class Outer:
        inner: "Inner | None" = None
        lora: "Elsewhere | None" = None  # noqa: F821

    assert compilespec.load(write("inner: {size: 2}"), cls=Outer) == Outer(Inner(2))
    assert "Elsewhere, a name that is not defined" in faults(write("lora: {rank: 2}"), Outer)[0].message


def test_another_class_is_refused_plainly():
    with pytest.raises(TypeError, match="dict is not a dataclass"):
        compilespec.load(None, cls=dict)


def test_a_suffix_that_promises_another_format_is_refused(tmp_path):
    assert (
        refusal(compilespec.save, CompileSpec(backend="eager"), tmp_path / "x.toml")[0].code == "cannot-write"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_section_beside_a_map_gets_its_own_keys(kind, write):
    part = class_with(kind, {"max_size": (int, 1)})
    cls = class_with(
        kind, {"a": (part | dict[str, Any] | None, None), "b": (CompileSpec | dict | None, None)}
    )
    write("backend: eager", "prod.yaml")
    loaded = compilespec.load(write("a: {max-size: 3}\nb: {extends: prod.yaml}"), cls=cls)
    assert compilespec.to_dynamic(loaded)["a"] == {"max_size": 3}
    assert compilespec.to_dynamic(loaded)["b"]["backend"] == "eager"
    loaded = compilespec.load(None, cls=cls, env_prefix="X", env={"X_A__MAX_SIZE": "2"})
    assert compilespec.to_dynamic(loaded)["a"] == {"max_size": 2}


@pytest.mark.parametrize("kind", KINDS[1:])
def test_free_data_keeps_a_number_for_a_key(kind, write, tmp_path):
    cls = class_with(kind, {"overrides": (dict[str, Any], {})})
    loaded = compilespec.load(write("overrides: {id2label: {0: a, '1': b}}"), cls=cls)
    compilespec.save(loaded, tmp_path / "out.yaml")
    assert compilespec.load(tmp_path / "out.yaml", cls=cls).overrides == {"id2label": {0: "a", "1": "b"}}
    assert refusal(compilespec.save, loaded, tmp_path / "out.json")[0].code == "cannot-write"


@every_kind
def test_text_in_a_flag_needs_no_quotes_in_a_union(kind):
    cls = class_with(kind, {"a": (bool | str, ""), "b": (int | str, ""), "c": (str | list[str], "")})
    for texts, values in [
        (("12", "12", "x"), ["12", 12, "x"]),
        (("true", "x #2", "x,y"), [True, "x #2", ["x", "y"]]),
    ]:
        loaded = compilespec.load(None, cls=cls, overrides=map("{}={}".format, "abc", texts))
        assert list(compilespec.to_dynamic(loaded).values()) == values


def test_what_is_left_of_an_argument_is_in_the_fingerprint():
    cls = class_with(
        "dataclass",
        {"seed": (dataclasses.InitVar[int], 0)},
        post_init=lambda self, seed: setattr(self, "state", seed),
    )
    assert compilespec.fingerprint(cls(seed=1)) != compilespec.fingerprint(cls(seed=2))
