"""Fingerprints and differences."""

import dataclasses
import os
import subprocess
import sys

import pytest

import compilespec
from compilespec import CompileSpec, Settings, setting
from compilespec.core.keypath import format_path, value_at
from support.faults import ROOT

FULL = {
    "backend": "eager",
    "fusion": {"blocklist": [{"op": "aten::add", "module": "a"}]},
    "profiles": [{"input_sets": [[{"dtype": "int64", "shape": [1]}]]}],
}
OTHER_VALUES = [
    True,
    False,
    7,
    "float16",
    "top1",
    "int8",
    "dynamic",
    ["cuda:3"],
    ["a.npz"],
    [7],
    {"a": 1},
    {"a": {"max": 1}},
]


def leaf_paths(settings, path=()):
    for field in dataclasses.fields(settings):
        value, here = getattr(settings, field.name), (*path, field.name)
        while isinstance(value, tuple) and value and not isinstance(value[0], str | int):
            value, here = value[0], (*here, 0)
        yield from leaf_paths(value, here) if isinstance(value, Settings) else [here]


def changed_at(path):
    for value in OTHER_VALUES:
        data = CompileSpec.from_dynamic(FULL).to_dynamic()
        value_at(data, path[:-1])[path[-1]] = value
        try:
            spec = CompileSpec.from_dynamic(data)
        except compilespec.SpecError:
            continue
        if spec != CompileSpec.from_dynamic(FULL):
            return spec
    pytest.fail(f"add a value for {format_path(path)} to OTHER_VALUES")


def test_changing_any_one_field_but_the_model_changes_the_fingerprint():
    original = CompileSpec.from_dynamic(FULL)
    paths = [each for each in leaf_paths(original) if each != ("model",)]
    assert len(paths) > 100
    assert (
        len({original.fingerprint(), *(changed_at(path).fingerprint() for path in paths)}) == len(paths) + 1
    )


def test_spelling_order_and_format_do_not_count(write):
    one = write(
        "backend: Eager\ndevices: [CUDA]\nfusion: {blocklist: [aten.add, {op: aten::mul}]}\ntolerance: 1"
    )
    other = write(
        '{"tolerance": 1.0, "fusion": {"blocklist": ["aten::mul", "torch.ops.aten.add"]},'
        '"devices": ["cuda:0"], "backend": "eager"}',
        "spec.json",
    )
    specs = compilespec.load(one), compilespec.load(other)
    assert specs[0].fingerprint() == specs[1].fingerprint()
    assert compilespec.diff(*specs) == []


def test_options_that_python_calls_equal_are_told_apart():
    specs = [CompileSpec(backend="x", backend_options={"a": value}) for value in (1, True, "1")]
    assert len({spec.fingerprint() for spec in specs}) == 3
    assert [each.path for each in compilespec.diff(*specs[:2])] == ["backend_options.a"]


def test_the_fingerprint_is_the_same_in_another_process():
    path = ROOT / "examples/half.yaml"
    script = "import compilespec, sys; print(compilespec.load(sys.argv[1]).fingerprint())"
    output = subprocess.check_output(
        [sys.executable, "-c", script, path], env={**os.environ, "PYTHONHASHSEED": "1"}
    )
    assert output.decode().strip() == compilespec.load(path).fingerprint()


def test_a_new_optional_field_and_one_that_opts_out_change_nothing():
    class Before(Settings):
        bc_version = 1
        size: int = 1

    class After(Before):
        added: tuple[str, ...] = ("a",)
        verbose: bool = setting(False, fingerprint=False)

    assert Before(size=2).fingerprint() == After(size=2, verbose=True).fingerprint()


def test_diff_reports_a_change_once_where_it_is_written():
    old = CompileSpec.from_dynamic({"backend": "x", "profiles": [{}, {"replicas": 1}, {}]})
    new = CompileSpec.from_dynamic({"backend": "x", "replicas": 2, "profiles": [{}, {}, {"replicas": 1}]})
    differences = [(each.path, each.old, each.new) for each in compilespec.diff(old, new)]
    assert differences == [("replicas", 1, 2), ("profiles[1].replicas", 1, 2)]


def test_diff_sees_a_profile_that_sets_nothing():
    assert compilespec.diff(
        CompileSpec(backend="x"), CompileSpec.from_dynamic({"backend": "x", "profiles": [{}]})
    )


def test_diff_sees_a_profile_that_drops_the_options_above():
    old, new = (
        {"backend": "x", "backend_options": {"a": 1}, "profiles": [p]} for p in ({}, {"backend_options": {}})
    )
    differences = compilespec.diff(CompileSpec.from_dynamic(old), CompileSpec.from_dynamic(new))
    assert [(each.path, each.old, each.new) for each in differences] == [
        ("profiles[0].backend_options.a", 1, None)
    ]
