"""Each type is read, saved, shown, hashed and described in the schema."""

import collections
import dataclasses
import enum
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence, Set as AbstractSet
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NewType, Optional

import jsonschema
import pydantic
import pytest
from omegaconf import OmegaConf
from typing_extensions import TypeAliasType

import compilespec
from compilespec import RelativePath, Settings, SpecWarning, setting
from compilespec.core.text.text_file import TextFile
from support.faults import brief, faults, refusal
from support.formats import format_with, holding


class Mode(enum.Enum):
    NONE = 0
    FULL = 2
    MIXED = (2, 0)
    OBJECT = object()
    UNSET = None


class Crossed(enum.Enum):
    A = "b"
    B = "a"


class Fold(Settings):
    kind: Literal["fold"] = "fold"
    depth: int = setting(1, ge=1)


class Convert(Settings):
    kind: Literal["convert", "export"] = "convert"
    opset: int = 17

    def check(self):
        if self.opset < 9:
            yield compilespec.error("old-opset", "too old", "opset")


class Tree(Settings):
    label: str = ""
    children: tuple["Tree", ...] = ()
    next: Optional["Tree"] = None


class Leaf(Settings):
    op: Literal["leaf"] = "leaf"


class Sum(Settings):
    op: Literal["sum"] = "sum"
    terms: "tuple[Leaf | Sum, ...]" = ()


Hex = Annotated[
    int,
    pydantic.BeforeValidator(lambda v: int(v, 16) if isinstance(v, str) else v),
    pydantic.PlainSerializer(hex),
]


@pytest.mark.parametrize(
    ("annotation", "default", "text", "value", "saved"),
    [
        (Mode, Mode.NONE, "full", Mode.FULL, 2),
        (Mode, Mode.NONE, "2", Mode.FULL, 2),
        (Mode, Mode.NONE, "MIXED", Mode.MIXED, "MIXED"),
        (Mode, Mode.NONE, "object", Mode.OBJECT, "OBJECT"),
        (Mode, Mode.NONE, "unset", Mode.UNSET, "UNSET"),
        (Crossed, Crossed.A, "A", Crossed.B, "a"),
        (Literal[Mode.FULL, Mode.MIXED], Mode.FULL, "mixed", Mode.MIXED, "MIXED"),
        (bool | str, False, '"NO"', "NO", "NO"),
        (bool | int, False, "on", True, True),
        (bool | Literal["auto"], False, "yes", True, True),
        (Mapping[str, bool | int | str], {}, "{k: 'on'}", {"k": "on"}, {"k": "on"}),
        (int | bool, 1, "true", True, True),
        (Sequence[int], (), "[1, 2]", [1, 2], [1, 2]),
        (Sequence[Literal["x"]], (), "[X]", ["x"], ["x"]),
        (Collection[str], (), "[b, a]", ["b", "a"], ["b", "a"]),
        (AbstractSet[Mode], frozenset(), "[mixed, 2]", {Mode.FULL, Mode.MIXED}, ["MIXED", 2]),
        (collections.Counter[str], {}, "{x: 2}", {"x": 2}, {"x": 2}),
        (dict[int, float], {}, "{1: 0.5, '8': 2}", {1: 0.5, 8: 2.0}, {"1": 0.5, "8": 2.0}),
        (Mapping[Mode, int], {}, "{mixed: 1, 2: 3}", {Mode.MIXED: 1, Mode.FULL: 3}, {"MIXED": 1, "2": 3}),
        (tuple[Fold, int], (Fold(), 0), "[{depth: null}, 2]", (Fold(), 2), [{}, 2]),
        (timedelta, timedelta(0), "1h30m", timedelta(minutes=90), "PT1H30M"),
        (timedelta, timedelta(0), "250ms", timedelta(seconds=0.25), "PT0.25S"),
        (timedelta | str, "", "90s", "90s", "90s"),
        (pydantic.ByteSize, 0, "2KiB", 2048, 2048),
        (pydantic.ImportString, "math.sin", "math:cos", math.cos, "math.cos"),
        (Hex, 0, "'ff'", 255, "0xff"),
        (Annotated[int, pydantic.PlainSerializer(lambda n: f"{n:,}")], 0, "1000", 1000, 1000),
        (Fold | Convert, Fold(), "{kind: CONVERT}", Convert(), {"kind": "convert"}),
        (Fold | Convert, Fold(depth=3), "{depth: 1}", Fold(), {"kind": "fold", "depth": 1}),
        (Fold | Convert | str | None, None, "{kind: fold}", Fold(), {"kind": "fold"}),
        (
            Annotated[Fold | Convert, pydantic.Field(discriminator="kind")],
            Fold(),
            "{kind: export}",
            Convert(kind="export"),
            {"kind": "export"},
        ),
        (
            Fold | Convert,
            pydantic.Field(Fold(), discriminator="kind"),
            "{kind: convert}",
            Convert(),
            {"kind": "convert"},
        ),
        (Fold | tuple[Fold, ...], (), "[{depth: 2}]", (Fold(depth=2),), [{"depth": 2}]),
        (
            Tree,
            Tree(),
            "{children: [{next: {label: x}}]}",
            Tree(children=(Tree(next=Tree(label="x")),)),
            {"children": [{"next": {"label": "x"}}]},
        ),
        (
            Sum,
            Sum(),
            "{terms: [{op: sum}, {op: leaf}]}",
            Sum(terms=(Sum(), Leaf())),
            {"terms": [{"op": "sum"}, {"op": "leaf"}]},
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_value_goes_all_the_way_round(write, tmp_path, annotation, default, text, value, saved):
    cls = holding(annotation, default)
    loaded = compilespec.load(write(f"a: {text}"), cls=cls)
    assert loaded.a == value and isinstance(loaded.a, bool) == isinstance(value, bool)
    assert loaded.fingerprint() != cls().fingerprint()
    assert compilespec.diff(cls(), loaded) and compilespec.show(loaded)
    assert cls.from_dynamic(loaded.to_dynamic()) == loaded
    for name in ("out.yaml", "out.json"):
        compilespec.save(loaded, tmp_path / name)
        data = TextFile.read(tmp_path / name).parse()[0]
        assert data == {"bc_version": 1, "a": saved}
        assert compilespec.load(tmp_path / name, cls=cls).fingerprint() == loaded.fingerprint()
    if annotation is not Hex:
        jsonschema.validate(data, cls.json_schema())
    assert compilespec.compat(cls, cls) == []


Count = NewType("Count", int)


@pytest.mark.parametrize(
    "annotation",
    [
        list[int],
        Sequence[int],
        list[Count],
        Final[list[int]],
        TypeAliasType("Counts", list[int]),
        list[int] | None,
    ],
)
def test_one_rule_for_numbers_holds_in_every_container(write, annotation):
    cls, path = holding(annotation, []), write("a:\n- '2'\n- true\n- 3")
    assert [(each.severity, each.path, each.line) for each in faults(path, cls)] == [
        ("warning", "a[0]", 2),
        ("error", "a[1]", 3),
    ]
    with pytest.warns(SpecWarning) as caught:
        assert cls(a=["2", 3]).a == compilespec.load(write("a: ['2', 3]"), cls=cls).a == [2, 3]
    assert len(caught) == 2


def test_text_stays_text_where_a_type_or_a_validator_takes_it(write):
    cls = format_with({"a": (int | str, 0), "b": (Hex, 0), "c": (int, 0)})
    with pytest.warns(SpecWarning, match="c: expected a number"):
        assert repr(cls(a="1", b="10", c="10")) == "Format(a='1', b=16, c=10)"


def test_glows_classes_take_no_text_for_a_number():
    assert brief(refusal(compilespec.glow.LoaderSettings, minFusionGroupSize="2"))[0][0] == "wrong-type"


def test_a_boolean_is_no_amount(write):
    assert brief(faults(write("a: true"), holding(timedelta, 0))) == [("bad-value", "a")]


def test_a_sequence_keeps_settings_hashable():
    cls = holding(Sequence[int], ())
    assert {cls(a=[])} == {cls()}


@pytest.mark.parametrize("annotation", [Sequence[Convert], tuple[Convert, int], tuple[Fold | Convert, ...]])
def test_rules_run_in_every_container(write, annotation):
    text = "a: [{kind: convert, opset: 1}" + (", 1]" if annotation == tuple[Convert, int] else "]")
    assert brief(faults(write(text), holding(annotation | None, None))) == [("old-opset", "a[0].opset")]


def test_a_constructor_warns_of_an_entry_that_a_map_cannot_hold():
    with pytest.warns(SpecWarning) as caught:
        holding(Mapping[str, Any], {})(a={"k": None, "deep": [{"j": None}], "fine": [None]})
    assert [each.message.diagnostic.path for each in caught] == ["a.k", "a.deep[0].j"]


def test_two_spellings_of_one_key_are_refused(write):
    assert brief(faults(write("a: {1: 1, '01': 2}"), holding(dict[int, int], {}))) == [("bad-value", "a")]
    assert brief(faults(write("a: {one: 1}"), holding(dict[int, int], {}))) == [("wrong-type", "a.one")]


def test_a_fault_is_reported_in_the_chosen_variant_only(write):
    text = "a:\n- {kind: fold, depth: 0}\n- {kind: fold, opset: 1}\n- {kind: fodl}\n- {depth: 2}\n- 7"
    found = faults(write(text), holding(tuple[Fold | Convert, ...], ()))
    assert [(each.line, each.code, each.path, each.hint) for each in found] == [
        (2, "bad-value", "a[0].depth", None),
        (3, "unknown-key", "a[1].opset", "that is a setting for kind: convert"),
        (4, "bad-value", "a[2].kind", "did you mean 'fold'?"),
        (5, "missing-key", "a[3].kind", None),
        (6, "wrong-type", "a[4]", None),
    ]


def test_the_schema_ties_each_variants_keys_to_its_tag():
    validator = jsonschema.Draft202012Validator(holding(tuple[Fold | Convert, ...], ()).json_schema())
    entries = [{"kind": "fold", "depth": 2}, {"kind": "fold", "opset": 2}, {"depth": 2}]
    assert [validator.is_valid({"a": [entry]}) for entry in entries] == [True, False, False]


def test_another_tag_starts_afresh_and_the_same_tag_merges(write):
    cls = holding(Fold | Convert, Fold())
    write("a: {kind: convert, opset: 11}", "base.yaml")

    def loaded(text, *overrides):
        return compilespec.load(write(f"extends: base.yaml\n{text}"), cls=cls, overrides=overrides).a

    assert loaded("a: {kind: export}") == Convert(kind="export", opset=11)
    assert loaded("a: {kind: fold}") == loaded("", "a.kind=fold") == Fold()
    assert loaded("", "a.depth=2", "a.kind=fold") == loaded("", "a.kind=fold", "a.depth=2") == Fold(depth=2)


def test_an_alias_is_the_key_in_every_file(write, tmp_path):
    cls = format_with({"x": (int, pydantic.Field(1, alias="y"))})
    loaded = compilespec.load(write("y: 2"), cls=cls, overrides=["y=3"])
    compilespec.save(loaded, tmp_path / "out.yaml")
    assert compilespec.load(tmp_path / "out.yaml", cls=cls).x == 3
    assert cls.json_schema()["properties"]["y"]["default"] == 1


def test_a_default_from_the_environment_is_saved_and_hashed_by_value(tmp_path):
    (tmp_path / "app.py").write_text(
        "import dataclasses, os, sys, compilespec\n"
        "class Pool(compilespec.Settings):\n"
        "    size: int = dataclasses.field(default_factory=lambda: int(os.environ['SIZE']))\n"
        "class App(compilespec.Settings):\n"
        "    pool: Pool = Pool()\n"
        "if not os.path.exists('app.yaml'): compilespec.save(App(), 'app.yaml')\n"
        "saved = compilespec.load('app.yaml', cls=App)\n"
        "print(App().fingerprint(), saved.pool.size, hash(str(App.json_schema())))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "app.py"],
            cwd=tmp_path,
            env={**os.environ, "SIZE": size, "PYTHONHASHSEED": "0"},
            text=True,
        ).split()
        for size in "12"
    )
    assert first[0] != second[0]
    assert first[1:] == second[1:] and first[1] == "1"


@pytest.mark.parametrize(
    ("annotation", "factory"),
    [
        (dict, dict),
        (list[int], lambda: [1]),
        (Fold, Fold),
        (Fold, lambda: Fold(depth=2)),
        (Mode, lambda: Mode.FULL),
        (Path, lambda: Path("x")),
        (dict, {"a": 1}.copy),
        (collections.deque, lambda: collections.deque(["a", "b"])),
    ],
)
def test_a_constant_factory_stays_out_of_the_fingerprint(annotation, factory):
    assert (
        holding(annotation, dataclasses.field(default_factory=factory))().fingerprint()
        == format_with({})().fingerprint()
    )


def test_a_relative_path_follows_the_file_that_gave_it(write, tmp_path, monkeypatch):
    cls = format_with(
        {
            "model": (RelativePath, setting()),
            "data": (tuple[RelativePath | Literal["none"], ...], ()),
            "out": (Path, Path()),
        }
    )
    write("model: ..\\models\\a.pt2\nout: here", "shared/base.yaml")
    path = write("extends: ../shared/base.yaml\ndata: [x.npz, none]", "team/app.yaml")
    monkeypatch.chdir(tmp_path / "shared")
    loaded = compilespec.load(path, cls=cls, overrides=["data+=y.npz"])
    assert loaded.model == tmp_path / "models/a.pt2"
    assert loaded.data == (tmp_path / "team/x.npz", "none", tmp_path / "shared/y.npz")
    assert loaded.out == Path("here")
    compilespec.save(loaded, tmp_path / "saved.yaml")
    assert "model: models/a.pt2" in (tmp_path / "saved.yaml").read_text()
    assert compilespec.load(tmp_path / "saved.yaml", cls=cls) == loaded


def test_a_docstring_under_a_field_documents_it():
    class Base(Settings):
        size: int = 1
        """How many.

        At once."""
        both: int = setting(1, doc="This wins.")
        """This does not."""

    class Derived(Base):
        name: str = ""

    described = {key: each.get("description") for key, each in Derived.json_schema()["properties"].items()}
    assert (described["size"], described["both"], described["name"]) == (
        "How many.\n\nAt once.",
        "This wins.",
        None,
    )


def test_hydras_config_goes_straight_in(write):
    cls = format_with({"a": (tuple[Fold | Convert, ...], ()), "b": (Convert, Convert()), "c": (str, "")})
    config = OmegaConf.create({"a": [{"kind": "fold", "depth": "${b.opset}"}], "b": {"opset": 11}})
    expected = cls(a=(Fold(depth=11),), b=Convert(opset=11))
    assert cls.from_dynamic(config) == compilespec.load(None, cls=cls, overrides=config) == expected
    loaded = compilespec.load(write("b: {kind: export}"), cls=cls, overrides={"b.opset": 12, "c": "null"})
    assert (loaded.b, loaded.c) == (Convert(kind="export", opset=12), "null")
    [fault] = refusal(compilespec.load, None, cls=cls, overrides={"b": {"opest": 1}})
    assert (fault.path, fault.file) == ("b.opest", "overrides['b.opest']")


def test_a_variable_takes_1_and_0_for_a_boolean(monkeypatch):
    monkeypatch.setenv("APP_A", "1")
    monkeypatch.setenv("APP_B", "0")
    monkeypatch.setenv("APP_C", "1")
    cls = format_with({"a": (bool, False), "b": (bool | None, True), "c": (int | bool, 0)})
    assert repr(compilespec.load(None, cls=cls, env_prefix="APP")) == "Format(a=True, b=False, c=1)"


def test_show_gives_each_entry_of_a_map_its_own_origin(write):
    cls = holding(Mapping[str, int], {"x": 1})
    with warnings.catch_warnings(action="error"):
        flagged, path = compilespec.load(None, cls=cls, overrides=["a.y=2"]), write("a: {y: 2}")
    assert [(row.path, row.origin) for row in compilespec.show(flagged)] == [
        ("a.x", "default"),
        ("a.y", "--set a.y=2"),
    ]
    assert [(row.path, row.origin) for row in compilespec.show(compilespec.load(path, cls=cls))] == [
        ("a.y", f"{path}:1")
    ]


def test_a_field_that_the_constructor_does_not_take_is_no_setting(tmp_path):
    class Derived(Settings):
        size: int = 1
        double: int = dataclasses.field(default=0, init=False)

        def __post_init__(self):
            object.__setattr__(self, "double", 2 * self.size)

    compilespec.save(Derived(size=2), tmp_path / "out.yaml")
    assert compilespec.load(tmp_path / "out.yaml", cls=Derived).double == 4
    assert Derived().to_dynamic() == {"size": 1}


def test_a_mapping_of_overrides_reaches_integer_keys(write):
    cls = holding(Mapping[int, float], {})
    assert compilespec.load(write("a: {1: 1, 2: 2}"), cls=cls, overrides={"a": {1: 0.5, 2: None}}).a == {
        1: 0.5
    }
