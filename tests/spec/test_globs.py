import re

import pytest
from hypothesis import given, strategies as st

import compilespec
from compilespec.glow import CompilationSpec
from compilespec.spec.globs import name_covers
from support.faults import brief, refusal


@given(st.text("ab.*?[", max_size=7), st.text("ab.*?[\n", max_size=7))
def test_only_the_star_is_special(pattern, other):
    as_regex = ".*".join(map(re.escape, pattern.split("*")))
    for name in (other, pattern.replace("*", other), pattern.replace("*", "")[1:]):
        assert name_covers(pattern, name) == bool(re.fullmatch(as_regex, name, re.DOTALL))


def test_a_glob_that_would_backtrack_for_ever_is_answered():
    assert not name_covers("*a" * 5000 + "*b*", "a" * 100_000)


def entry(name, *shape, **more):
    return {"name": name, "dtype": "float32", "shape": list(shape), **more}


def spec(*input_sets, backend="eager"):
    return compilespec.CompileSpec.from_dynamic(
        {"backend": backend, "profiles": [{"input_sets": input_sets}]}
    )


@pytest.mark.parametrize(
    ("input_sets", "expected"),
    [
        ([[entry("a", 1), entry("b", 1)], [entry("*", 2)]], []),
        ([[entry("a", 1), entry("*", 2)], [entry("b", 1), entry("*", 2)]], []),
        ([[entry("*", "n")], [entry("*", "m")]], [("error", "repeated-signature", "[1]")]),
        ([[entry("a*", 1), entry("a*", 2)]], [("error", "repeated-input", "[0][1].name")]),
        ([[entry("ids", 1, 4), entry("past_*", 1, 0)]], []),
        ([[entry("scale"), entry("a", 0, 4), entry("b", 0)]], [("warning", "bad-shape", "[0][1].shape")]),
        ([[entry(name, 1, scale=2) for name in "abcd"]], [("error", "bad-quantisation", "[0][0].scale")]),
    ],
)
def test_what_can_be_said_without_a_model(input_sets, expected):
    found = compilespec.validate(spec(*input_sets))
    assert [(each.severity, each.code, each.path.partition("input_sets")[2]) for each in found] == expected


def test_glow_is_never_given_one_input_for_a_glob():
    faults = refusal(compilespec.to_glow, spec([entry("past_*", 1)], backend="CPU"), CompilationSpec)
    (lost,) = (each for each in faults if each.severity == "error")
    assert brief([lost]) == [("lost-in-glow", "profiles[0].input_sets[0][0].name")]
    assert "for each input" in lost.hint
