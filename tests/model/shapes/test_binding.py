"""Globs against a model, and the globs and axis names that `init` writes."""

import dataclasses

import pytest
import yaml
from hypothesis import given, strategies as st

from compilespec.model.checks import check_model
from compilespec.model.graph import Graph, Guard, Model, Port, TensorType
from compilespec.model.shapes.affine import always_holds
from compilespec.model.shapes.binding import bind
from compilespec.model.shapes.input_sets import input_sets_of
from compilespec.model.shapes.symbols import Expression, parse_size
from compilespec.model.starter import starter_spec
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Input


def signature(shapes, **more):
    def port(name, shape):
        sizes = (parse_size(size) if isinstance(size, str) else size for size in shape)
        return Port(name, TensorType("int64" if "ids" in name else "float32", tuple(sizes)))

    return Model(Graph(()), tuple(port(*each) for each in shapes.items()), **more)


PAST = [f"past_{layer}_{part}" for layer in range(12) for part in range(2)]
DECODER = signature(
    {"ids": ["s1", "s2"], **dict.fromkeys(PAST, ("s1", "s3", 4))}, ranges={"s2": (1, 8), "s3": (0, 64)}
)
IDS = {"name": "ids", "dtype": "int64", "shape": [1, "n"]}


def cache(name="past_*", **changes):
    return {"name": name, "dtype": "float32", "shape": [1, 0, 4], **changes}


def spec(*entries):
    return CompileSpec.from_dynamic({"backend": "eager", "profiles": [{"input_sets": [entries]}]})


def faults(*entries, model=DECODER, purpose="validate"):
    found = check_model(spec(*entries), model, purpose)
    return [(each.code, each.path.removeprefix("profiles[0].input_sets[0]")) for each in found]


def bound(*entries, model=DECODER):
    assert faults(*entries, model=model) == []
    (input_set,) = input_sets_of(spec(*entries), lambda path: model)
    return input_set


@pytest.mark.parametrize(
    ("names", "positions"),
    [
        ([None, None], {"ids": 0, "mask": 1}),
        (["mask", "tokens"], {"mask": 0, "ids": 1}),
        (["ids", "ids"], {"ids": 0, "mask": 1}),
        ([None, "mask", None], {"mask": 1}),
    ],
)
def test_a_traced_name_binds_to_its_own_input_and_the_rest_go_in_order(names, positions):
    entries = [Input(name=name, dtype="int64", shape=()) for name in names]
    assert bind(entries, ["ids", "mask"]).positions == positions


def test_a_glob_stands_for_its_matches_and_the_unnamed_take_the_rest():
    input_set = bound(cache(), {"dtype": "int64", "shape": [1, 2]})
    assert input_set.shapes == {"ids": (1, 2), **dict.fromkeys(PAST, (1, 0, 4))}
    assert (input_set.names, str(input_set)) == ({}, "ids: int64[1, 2], past_*: float32[1, 0, 4]")


def test_an_exact_name_wins_wherever_it_stands():
    model = signature({"a": ["s1"], "b": ["s2"], "c": ["s3"]})
    assert bound(cache("*", shape=[2]), cache("b", shape=[3]), model=model).sizes == {
        "s1": 2,
        "s2": 3,
        "s3": 2,
    }


def test_a_real_name_with_a_star_is_no_glob():
    model = signature({"a*": [1], "ab": [2]})
    input_set = bound(cache("a*", shape=[1]), cache(None, shape=[2]), model=model)
    assert (input_set.shapes, input_set.names) == ({"a*": (1,), "ab": (2,)}, {"a*": "a*"})


@pytest.mark.parametrize("purpose", ["validate", "dump"])
@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([cache("pst_*")], ("input-name", "[1].name")),
        ([cache(), cache("id*")], ("input-name", "[2].name")),
        ([cache(), cache("*_1", dtype="int8")], ("input-name", "[2].name")),
        ([cache("past_*_0")], ("input-count", "")),
        ([cache(), cache(None)], ("input-count", "")),
        ([cache(dtype="float16")], ("input-dtype", "[1].dtype")),
        ([cache(shape=[1, 0])], ("input-rank", "[1].shape")),
        ([cache(shape=[1, 65, 4])], ("input-shape", "[1].shape[1]")),
        ([cache(shape=[2, 0, 4])], ("input-shape", "[1].shape[0]")),
        ([cache(name, dtype="float16") for name in PAST], ("input-dtype", "[1].dtype")),
        ([cache(name, shape=[1, 0, 5]) for name in PAST], ("input-shape", "[1].shape[2]")),
    ],
)
def test_a_fault_is_one_diagnostic_however_many_inputs_have_it(entries, expected, purpose):
    assert faults(IDS, *entries, purpose=purpose) == [expected]


def test_many_misspelt_names_are_one_diagnostic():
    assert faults(IDS, *(cache(f"the_{name}") for name in PAST)) == [("input-name", "[1].name")]


def test_an_empty_cache_is_refused_where_the_export_does_not_allow_it():
    model = dataclasses.replace(DECODER, ranges={"s3": (2, None)})
    assert faults(IDS, cache(), model=model) == [("input-shape", "[1].shape[1]")]


def test_no_hint_mends_some_inputs_of_a_glob_by_breaking_the_others():
    (found,) = check_model(spec(cache("*", shape=[1])), signature({"a": [1], "b": [2], "c": [3]}))
    assert ("narrow" in found.hint, "likewise for c" in found.message) == (True, True)


def started(model):
    """The entries that `init` writes, which must fit."""
    data = yaml.safe_load(starter_spec(model))
    assert check_model(CompileSpec.from_dynamic(data), model) == []
    return {each["name"]: each["shape"] for each in data["profiles"][0]["input_sets"][0]}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (DECODER, {"ids": ["batch", "sequence"], "past_*": ["batch", "past", 4]}),
        (signature({name: [int(name[-1]) + 1] for name in PAST}), {"past_*_0": [1], "past_*_1": [2]}),
        (signature({**dict.fromkeys(PAST, (1,)), "past_3_0": [2]}), {"past_*": [1], "past_3_0": [2]}),
        (signature({"x": ["s_rows", "s1"]}), {"x": ["rows", "x_length"]}),
        (signature({"x1": [1], "x2": [1]}), {"x1": [1], "x2": [1]}),
        (signature({"image": ["s1", 3, "s2", "s3"]}), {"image": ["batch", 3, "height", "width"]}),
        (signature({"x": ["s1", "s2", "s3"]}), {"x": ["batch", "x_axis1", "x_length"]}),
        (
            signature(
                {"x": [Expression("Symbol", (name,)) for name in ("s7", "n + 1", "batch")]}, format="onnx"
            ),
            {"x": ["x_axis0", "n_plus_1", "batch"]},
        ),
    ],
)
def test_init_writes_globs_and_readable_axes(model, expected):
    assert started(model) == expected


@given(st.dictionaries(st.text("ab01_*é", min_size=1, max_size=3), st.sampled_from([1, "s1"]), min_size=1))
def test_init_fits_whatever_the_inputs_are_called(sizes):
    assert len(started(signature({name: [2, size] for name, size in sizes.items()}))) <= len(sizes)


def test_sizes_that_a_guard_makes_equal_share_a_name_which_settles_the_guard():
    guard = Guard("", parse_size("s1 + s2 == s3 + s1"))
    model = signature({"ids": [1, "s1"], "past_0": [1, "s2"], "past_1": [1, "s3"], "past_2": [1, "s2"]})
    model = dataclasses.replace(model, guards=(guard,))
    assert started(model) == {"ids": [1, "sequence"], "past_*": [1, "past"]}
    assert bound(IDS, cache(shape=[1, "past"]), model=model).undecided([guard]) == []
    apart = bound(IDS, cache(shape=[1, "past"]), cache("past_1", shape=[1, "other"]), model=model)
    assert any(apart.mismatches({"ids": (1, 1), "past_0": (1, 2), "past_1": (1, 3), "past_2": (1, 2)}, {}))


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("min(64*a + 64*b, 192*a + 192*b) == 64*(b + a)", True),
        ("max(a, 2*a + 1) == a + a + 1", True),
        ("min(a, 2*a) == 2*a", False),
        ("max(1, a) == a", False),
        ("min(a, b) == a", False),
        ("a*b == a", False),
        ("a != a", False),
        ("c == c", False),
    ],
)
def test_a_guard_is_dropped_only_if_it_holds_for_every_size(text, holds):
    assert always_holds(parse_size(text), {"a": {"a": 1}, "b": {"b": 1}}) == holds
