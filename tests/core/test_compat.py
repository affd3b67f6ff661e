import enum
import json
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import ByteSize

import compilespec
from compilespec import CompileSpec, setting
from support.faults import brief, refusal
from support.formats import format_with, holding, section_with


def changes(old, new):
    return [(each.path, each.kind, each.breaking) for each in compilespec.compat(old, new)]


@pytest.mark.parametrize(
    ("wide", "narrow", "path", "what"),
    [
        ((float, 1), (int, 1), "a", "type"),
        ((int | str, 1), (int, 1), "a", "type"),
        ((int | None, setting()), (int, setting()), "a", "type"),
        ((Any, 1), (int, 1), "a", "type"),
        ((tuple[int | str, ...], ()), (tuple[int, ...], ()), "a[]", "type"),
        ((Mapping[str, float], {}), (Mapping[str, int], {}), "a.*", "type"),
        ((Mapping[str, Any], {}), (Mapping[str, int], {}), "a.*", "type"),
        ((Literal["x", "y"], "x"), (Literal["x"], "x"), "a", "enum"),
        ((int, setting(5, ge=0)), (int, setting(5, ge=1)), "a", "range"),
        ((int, 5), (int, setting(5, lt=9)), "a", "range"),
        ((float, setting(5, ge=0)), (float, setting(5, gt=0)), "a", "range"),
        ((str, "x"), (str, setting("x", pattern="^x")), "a", "range"),
        ((tuple[int, ...], (1,)), (tuple[int, ...], setting((1,), min_length=1)), "a", "range"),
    ],
)
def test_narrowing_breaks_and_widening_does_not(wide, narrow, path, what):
    wide, narrow = format_with({"a": wide}), format_with({"a": narrow})
    assert changes(wide, narrow) == [(path, f"narrowed-{what}", True)]
    assert changes(narrow, wide) == [(path, f"widened-{what}", False)]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"a": (int, setting(1, doc="Reworded."))}, []),
        ({}, [("a", "removed-key", True)]),
        ({"b": (int, 1)}, [("a", "renamed-key", True), ("b", "added-key", False)]),
        ({"a": (int, 2)}, [("a", "changed-default", True)]),
        ({"a": (int, setting())}, [("a", "new-required-key", True)]),
        ({"a": (int, 1), "b": (int, setting())}, [("b", "new-required-key", True)]),
        ({"a": (int, 1), "b": (int, 0)}, [("b", "added-key", False)]),
    ],
)
def test_changes_of_keys_are_classified(new, expected):
    assert changes(format_with({"a": (int, 1)}), format_with(new)) == expected


def test_the_same_integers_under_another_bound_are_no_change():
    assert (
        changes(format_with({"a": (int, setting(1, gt=0))}), format_with({"a": (int, setting(1, ge=1))}))
        == []
    )


def test_a_rename_that_keeps_the_old_key_is_safe():
    renamed = format_with({"b": (int, 1)}, deprecated={"a": "b"})
    assert not any(breaking for *_, breaking in changes(format_with({"a": (int, 1)}), renamed))


def test_a_sections_own_default_counts():
    section = format_with({"size": (int, 1)}, bc_version=None)
    old, new = (format_with({"pool": (section, section(size=size))}) for size in (1, 2))
    assert changes(old, new) == [("pool", "changed-default", True)]


def test_a_change_deep_in_the_spec_is_reported_wherever_it_applies():
    schema = CompileSpec.json_schema()
    schema["$defs"]["Input"]["properties"]["dtype"]["anyOf"][0]["enum"].remove("bool")
    schema["$defs"]["Precision"]["properties"]["clip"]["default"] = True
    assert changes(CompileSpec, schema) == [
        ("precision.clip", "changed-default", True),
        ("profiles[].input_sets[][].dtype", "narrowed-enum", True),
    ]


@pytest.mark.parametrize(
    "text", ["backend: eager", "properties: {}", "type: object\nproperties: {backend: {$ref: x}}"]
)
def test_what_is_no_schema_is_refused(write, text):
    assert brief(refusal(compilespec.compat, write(text), CompileSpec)) == [("bad-schema", "")]


def breaks(old, new):
    return [(path, kind) for path, kind, breaking in changes(old, new) if breaking]


Level = enum.IntEnum("Level", "LOW HIGH")
Levels = enum.IntEnum("Level", "LOW MIDDLE HIGH")
TWO = {"a": (int, 1), "b": (int, 1)}
NAMED = {"op": (str, ""), "node": (str, "")}
Fold = section_with({"kind": (Literal["fold"], "fold"), "depth": (int, 1)}, "Fold")
Fuse = section_with({"kind": (Literal["fuse"], "fuse")}, "Fuse")
Tile = section_with({"kind": (Literal["tile"], "tile")}, "Tile")
DeeperFold = section_with({"kind": (Literal["fold"], "fold"), "depth": (int, 2)}, "Fold")
SECOND, MINUTE = timedelta(seconds=1), timedelta(minutes=1)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (holding(int, 1), format_with({"b": (int, 2)}, deprecated={"a": "b"}), ("a", "changed-default")),
        (
            holding(int | float, setting(5, ge=0)),
            holding(int | float, setting(5, ge=1)),
            ("a", "narrowed-range"),
        ),
        (holding(ByteSize, setting(5, le=99)), holding(ByteSize, setting(5, le=9)), ("a", "narrowed-range")),
        (
            holding(timedelta, setting(MINUTE, ge=SECOND)),
            holding(timedelta, setting(MINUTE, ge=MINUTE)),
            ("a", "narrowed-range"),
        ),
        (holding(Level, Level.LOW), holding(Levels, Levels.LOW), ("a", "changed-meaning")),
        (
            format_with(TWO, deprecated={"c": "a"}),
            format_with(TWO, deprecated={"c": "b"}),
            ("c", "changed-meaning"),
        ),
        (
            *(holding(section_with(NAMED, shorthand=key) | None, None) for key in NAMED),
            ("a", "changed-meaning"),
        ),
        (holding(int, 5), holding(int | None, 5), ("a", "changed-meaning")),
        (holding(Literal["slow"], "slow"), holding(str, "slow"), ("a", "changed-meaning")),
        (holding(bool, True), holding(bool | str, True), ("a", "changed-meaning")),
        (
            holding(Path | None, None),
            holding(compilespec.RelativePath | None, None),
            ("a", "changed-meaning"),
        ),
        (holding(frozenset[int], frozenset()), holding(tuple[int, ...], ()), ("a", "changed-meaning")),
        (format_with(TWO), format_with({"b": (int, 1)}, deprecated={"a": "b"}), ("a", "changed-meaning")),
        (
            holding(tuple[Fold | Fuse | Tile, ...], ()),
            holding(tuple[Fold | Fuse, ...], ()),
            ("a[].kind", "narrowed-enum"),
        ),
        (
            holding(tuple[Fuse | Fold, ...], ()),
            holding(tuple[DeeperFold | Fuse, ...], ()),
            ("a[].depth", "changed-default"),
        ),
        (holding(Mapping[str, int], {}), holding(Mapping[int, int], {}), ("a", "narrowed-type")),
    ],
)
def test_a_change_of_meaning_breaks(old, new, expected):
    assert set(breaks(old, new)) == {expected}
    assert changes(old, old) == changes(new, new) == []
    assert breaks(json.loads(json.dumps(old.json_schema())), new.json_schema()) == breaks(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (holding(int, setting()), format_with({"b": (int, setting())}, deprecated={"a": "b"})),
        (holding(int, setting(8, multiple_of=8)), holding(int, setting(8, multiple_of=4))),
        (*(holding(tuple[int, ...], setting(each, ordered=False)) for each in [(1, 2), (2, 1)]),),
        (holding(tuple[Fold | Fuse, ...], ()), holding(tuple[Tile | Fuse | Fold, ...], ())),
        (holding(Level, Level.LOW), holding(enum.IntEnum("Level", "LOW HIGH HIGHER"), 1)),
        (
            holding(int, 1),
            format_with({"p": ((p := section_with({"b": (int, 0)})), p(b=1))}, deprecated={"a": "p.b"}),
        ),
    ],
)
def test_a_change_that_keeps_the_meaning_is_safe(old, new):
    assert breaks(old, new) == []


def identity(old):
    return old


def third_if_second(value):
    return 3 if value == 2 else value


STEP = section_with({"opset": (int, 17)}, "Step")
NEXT_STEP = section_with({"opset": (int, 20)}, "Step")


@pytest.mark.parametrize(
    ("old", "new", "right", "wrong"),
    [
        ({"a": (int, 1)}, {"a": (int, 2)}, lambda old: old.default("a", 1), lambda old: old.default("a", 3)),
        ({"a": (int, 1)}, {"b": (int, 1)}, lambda old: old.move("a", "b"), lambda old: old.replace({}, {})),
        (
            {"a": (int, 1)},
            {},
            lambda old: old.drop("a", "it is gone"),
            lambda old: old.drop("b", "it is gone"),
        ),
        (
            {"seconds": (int, 1)},
            {"ms": (int, 500)},
            lambda old: old.default("seconds", 1).move("seconds", "ms", lambda value: value * 1000),
            lambda old: old.move("seconds", "ms", lambda value: value * 1000),
        ),
        ({}, {"a": (int, setting())}, lambda old: old.default("a", 1), lambda old: old.default("a", "one")),
        (
            {"a": (int, setting(5, ge=0))},
            {"a": (int, setting(5, ge=1))},
            lambda old: old.move("a", "a", lambda value: max(value, 1)),
            lambda old: old.move("a", "a", abs),
        ),
        (
            {"a": (Literal["x", "y"], "x")},
            {"a": (Literal["x", "z"], "x")},
            lambda old: old.move("a", "a", lambda value: value.lower().replace("y", "z")),
            lambda old: old.move("a", "a", lambda value: {"y": "z"}[value]),
        ),
        (
            {"a": (Level, Level.LOW)},
            {"a": (Levels, Levels.LOW)},
            lambda old: old.move("a", "a", third_if_second),
            lambda old: old.move("a", "a"),
        ),
        (
            {"steps": (tuple[STEP, ...], ())},
            {"steps": (tuple[NEXT_STEP, ...], ())},
            lambda old: old.default("steps[].opset", 17),
            lambda old: old.default("steps.opset", 17),
        ),
        (
            {"a": (tuple[Fold | Fuse | Tile, ...], ())},
            {"a": (tuple[Fold | Fuse, ...], ())},
            lambda old: old.drop("a[kind=tile]", "it is automatic"),
            lambda old: old.drop("a[kind=fuse]", "it is automatic"),
        ),
    ],
)
def test_the_gate_tells_a_right_migration_from_a_wrong_one(old, new, right, wrong):
    def verdicts(migration):
        found = compilespec.compat(
            format_with(old).json_schema(), format_with(new, bc_version=2, migrations={1: migration})
        )
        return [each for each in found if each.breaking]

    assert verdicts(right) and all(each.covered for each in verdicts(right))
    for migration in (wrong, identity):
        [change] = verdicts(migration)
        assert not change.covered
        format_with(old).from_dynamic(change.example)  # The file that shows it was a valid one.


def test_a_migration_that_converts_a_value_and_forgets_its_default_is_caught():
    new = format_with(
        {"a": (int, 5)}, bc_version=2, migrations={1: lambda old: old.move("a", "a", lambda a: a * 1000)}
    )
    assert breaks(holding(int, 5), new) == [("a", "changed-meaning")]


def test_nothing_covers_a_break_without_a_new_version():
    [change] = compilespec.compat(holding(int, 1), holding(int, 2))
    assert (change.covered, change.example) == (False, {"bc_version": 1})


@pytest.mark.parametrize("inner", [(int, 2), (int, setting(1, le=100))])
def test_the_gate_looks_inside_what_has_moved(inner):
    old, new = section_with({"size": (int, 1)}), section_with({"size": inner})
    url = (str, setting(pattern="^s3://[a-z]{2}.+$"))
    moved = format_with(
        {"b": (new, new()), "url": url}, bc_version=2, migrations={1: lambda old: old.move("a", "b")}
    )
    found = compilespec.compat(format_with({"a": (old, old()), "url": url}), moved)
    assert [each.path for each in found if each.breaking and not each.covered] == ["a.size"]


def test_a_migration_under_which_nothing_loads_is_a_break():
    new = format_with({"a": (int, 1)}, bc_version=2, migrations={1: lambda old: old.default("typo", 1)})
    assert breaks(holding(int, 1), new) == [("a", "changed-meaning")]
