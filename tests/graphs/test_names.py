"""What the inputs, outputs and weights of a dump are called."""

import pytest
import torch
from hypothesis import given, strategies as st
from torch.export import Dim

from compilespec import dump
from compilespec.graphs.names import make_unique
from support.dumping import (
    assert_same,
    both_formats,
    dump_errors,
    dump_warning,
    export,
    make_spec,
    ports,
    run_file,
    tensor,
    weights,
)

ONE, TWO, THREE = (torch.full((2,), value) for value in (1.0, 2.0, 3.0))


@pytest.fixture(scope="module")
def difference():
    return export(lambda _, x, y: x - y, ONE, TWO)


def named(*names):
    return make_spec([tensor([2], name) for name in names])


@pytest.mark.parametrize(
    ("given_names", "prefer_traced", "expected"),
    [
        (("a", "b"), False, ["a", "b"]),
        (("a", "b"), True, ["x", "y"]),
        ((None, "b"), False, ["x", "b"]),
        (("y", "x"), False, ["x", "y"]),
        (("y", "b"), False, ["b", "y"]),
        (("torch", "class"), False, ["torch_", "class_"]),
        (("input:0", "1st"), False, ["input_0", "v1st"]),
        (("input", "sub"), False, ["input", "sub"]),
    ],
)
def test_a_name_renames_an_input_and_never_swaps_two(
    tmp_path, difference, given_names, prefer_traced, expected
):
    output = tmp_path / "out.pt2"
    dump_warning(named(*given_names), difference, output, prefer_traced_names=prefer_traced)
    assert ports(output)[0] == expected
    assert_same(run_file(output, ONE, THREE), ONE - THREE)


def test_the_specs_name_fills_in_for_an_input_that_was_traced_without_one(tmp_path):
    program = export(lambda _, x, *args: x - args[0], ONE, TWO)
    dump(named("a", "b"), program, tmp_path / "out.pt2", prefer_traced_names=True)
    assert ports(tmp_path / "out.pt2")[0] == ["x", "b"]


def test_a_renamed_keyword_input_keeps_its_guards(tmp_path):
    class Halves(torch.nn.Module):
        def forward(self, x, *, y):
            return x + y.view(2, -1).sum() if y.shape[0] > 3 else x

    program = torch.export.export(
        Halves(), (ONE,), {"y": torch.ones(8)}, dynamic_shapes={"x": None, "y": {0: Dim.AUTO}}
    )
    dump(make_spec([tensor([2], "a"), tensor(["n"], "b")]), program, tmp_path / "out.pt2")
    module = torch.export.load(tmp_path / "out.pt2").module()
    assert module(ONE, b=torch.ones(6)).tolist() == [7, 7]
    with pytest.raises(AssertionError, match="Guard failed"):
        module(ONE, b=torch.ones(7))


@pytest.mark.parametrize(
    ("extension", "expected"), [("onnx", ["x[1]", "x[2]", "x[0]"]), ("pt2", ["x_1", "x_2", "x_0"])]
)
def test_equal_input_names_get_suffixes_that_clash_with_nothing(tmp_path, extension, expected):
    program, output = export(lambda _, a, b, c: (a - b) / c, ONE, TWO, THREE), tmp_path / f"out.{extension}"
    _, warned = dump_warning(named("x", "x", "x[0]"), program, output)
    assert ("renamed", "") in warned
    assert ports(output)[0] == expected
    assert_same(run_file(output, ONE, TWO, THREE), (ONE - TWO) / THREE)


NAMES = st.lists(st.sampled_from(["x", "x[0]", "x[1]", "x[0][0]", "y"]), max_size=8)


@given(NAMES, NAMES)
def test_names_become_unique_and_one_that_is_held_once_stays(names, taken):
    unique = make_unique(names, taken=taken)
    assert len(set(unique) - set(taken)) == len(names)
    for old, new in zip(names, unique, strict=True):
        assert (old == new) == ([*names, *taken].count(old) == 1)


@both_formats
@pytest.mark.parametrize("output_names", [None, ["a", "b", "c", "d", "e"]], ids=["default", "given"])
def test_every_output_has_a_name_of_its_own(tmp_path, extension, output_names):
    def forward(self, x):
        doubled = x * 2
        return doubled, doubled, x, self.w, x.clone()

    output = tmp_path / f"out.{extension}"
    dump(make_spec(), export(forward, ONE, w=THREE), output, output_names=output_names)
    inputs, outputs = ports(output)
    assert inputs == ["x"]
    assert len({*inputs, *outputs}) == 6
    assert output_names in (None, outputs)
    assert "w" in weights(output)
    assert_same(run_file(output, ONE), [TWO, TWO, ONE, THREE, ONE])


@both_formats
def test_sizes_and_constants_can_be_outputs(tmp_path, extension):
    program = export(
        lambda _, x: (x.shape[0], 7, x.shape[0], x + 1), torch.ones(3), dynamic_shapes=({0: Dim("n")},)
    )
    output = tmp_path / f"out.{extension}"
    dump(make_spec(), program, output, output_names=["rows", "count", "y"])
    assert ports(output)[1] == ["rows", "constant" if extension == "onnx" else 7, "count", "y"]
    assert_same(run_file(output, ONE), [2, 7, 2, TWO])


def test_a_name_for_a_size_that_becomes_a_literal_is_reported(tmp_path):
    program = export(lambda _, x: (x.shape[0], x + 1), torch.ones(3), dynamic_shapes=({0: Dim("n")},))
    report, warned = dump_warning(named(None), program, tmp_path / "out.pt2", output_names=["rows", "y"])
    assert (report["--output-names"].actual, warned) == (["y"], [("renamed", "")])
    assert ports(tmp_path / "out.pt2")[1] == [2, "y"]


def test_the_keys_of_a_result_name_the_outputs_that_are_given_no_name(tmp_path):
    program = export(lambda _, x: {"scores": x + 1, "extra": x + 2}, ONE)
    dump(make_spec(), program, tmp_path / "out.pt2", output_names=["", "second"])
    assert ports(tmp_path / "out.pt2")[1] == ["scores", "second"]


def test_inputs_and_outputs_win_over_weights_and_inner_values(tmp_path):
    program = export(
        lambda self, x, w: ((x * self.w).exp() + self.v + w, x.sin()), ONE, TWO, w=THREE, v=TWO.clone()
    )
    output = tmp_path / "out.onnx"
    report, warned = dump_warning(named("mul", None), program, output, output_names=["v", "mul"])
    assert ports(output) == (["mul", "w"], ["v", "mul[0]"])
    assert {name: values[0] for name, values in weights(output).items()} == {"w[0]": 3, "v[0]": 2}
    assert (report["--output-names"].status, warned) == ("substituted", [("renamed", "")])
    assert_same(run_file(output, ONE, TWO), program.module()(ONE, TWO))


@pytest.mark.parametrize("output_names", [["a", "b"], [], "a", [1], ["a\n"]])
def test_output_names_that_do_not_fit_are_refused(tmp_path, difference, output_names):
    assert dump_errors(make_spec(), difference, tmp_path / "out.onnx", output_names=output_names) == [
        ("output-names", "")
    ]
