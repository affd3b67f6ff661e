from collections.abc import Mapping
from typing import Any, Literal

import pytest

import compilespec
from compilespec import CompileSpec, Settings, setting
from support.faults import brief, refusal


def format_with(fields, **attributes):
    namespace = {name: default for name, (_, default) in fields.items()}
    annotations = {name: annotation for name, (annotation, _) in fields.items()}
    return type(
        "Format", (Settings,), {"bc_version": 1, "__annotations__": annotations, **namespace, **attributes}
    )


def changes(old, new):
    return [(each.path, each.kind, each.breaking) for each in compilespec.compat(old, new)]


@pytest.mark.parametrize(
    ("wide", "narrow", "path", "what"),
    [
        ((float, 1), (int, 1), "a", "type"),
        ((int | str, 1), (int, 1), "a", "type"),
        ((int | None, 1), (int, 1), "a", "type"),
        ((Any, 1), (int, 1), "a", "type"),
        ((tuple[int | str, ...], ()), (tuple[int, ...], ()), "a[]", "type"),
        ((Mapping[str, float], {}), (Mapping[str, int], {}), "a.*", "type"),
        ((Mapping[str, Any], {}), (Mapping[str, int], {}), "a.*", "type"),
        ((str, "x"), (Literal["x"], "x"), "a", "type"),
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
