"""A hyphen may stand for an underscore in a setting's key."""

import argparse

import pytest

import compilespec
from compilespec import SpecWarning
from support.faults import faults
from support.formats import format_with


def test_a_settings_key_takes_hyphens_and_a_maps_is_left_alone(write):
    for name, text in {
        "a.yaml": "backend: x\nbackend-options: {a-b: {c-d: 1}}\nprofiles: [{input-sets: [[]]}]",
        "a.json": '{"backend": "x", "backend-options" : {"a-b": {"c-d": 1}},'
        '"profiles": [{"input-sets": [[]]}]}',
    }.items():
        spec = compilespec.load(write(text, name), overrides=["fusion.min-group-size=2"])
        assert spec.to_dynamic()["backend_options"] == {"a-b": {"c-d": 1}}
        assert (spec.profiles[0].input_sets, spec.fusion.min_group_size) == (((),), 2)


def test_both_spellings_are_a_repeated_key_but_layers_may_differ(write):
    found = faults(write("backend: x\nfusion:\n  min_group_size: 2\n  min-group-size: 3\nlazy: 2"))
    assert [(each.code, each.line) for each in found] == [("duplicate-key", 4), ("wrong-type", 5)]
    write("backend: x\nfusion: {min-group-size: 2}", "base.yaml")
    assert (
        compilespec.load(write("extends: base.yaml\nfusion: {min_group_size: 3}")).fusion.min_group_size == 3
    )


@pytest.mark.parametrize(
    ("migration", "data"),
    [
        (lambda old: old.move("max-size", "max_size", lambda size: 2 * size), {"max-size": 3}),
        (lambda old: old.move("max_size", "max_size", lambda size: 2 * size), {"max-size": 3}),
        (lambda old: old.move("the_pool.its_size", "max_size"), {"the-pool": {"its-size": 6}}),
        (lambda old: old.join(["a_b", "c"], "max_size", int.__mul__), {"a-b": 3, "c": 2}),
    ],
)
def test_a_migration_finds_a_key_in_either_spelling(migration, data):
    migrations = {1: lambda old: migration(old).move("my_tags", "labels")}
    cls = format_with({"max_size": (int, 0), "labels": (dict, {})}, bc_version=2, migrations=migrations)
    assert cls.from_dynamic({**data, "my-tags": {"a-b": 1}}) == cls(max_size=6, labels={"a-b": 1})


@pytest.mark.parametrize("shared", [True, False])
def test_flags_work_on_both_sides_of_a_subcommand(shared):
    cls = format_with({"a": (int, 0), "b": (int, 0)})
    common = argparse.ArgumentParser(add_help=False)
    compilespec.add_arguments(common, cls=cls)
    parser = argparse.ArgumentParser(parents=[common] * shared)
    commands = parser.add_subparsers()
    serve, _ = (
        commands.add_parser("serve", aliases=["s"], parents=[common] * shared),
        commands.add_parser("stop"),
    )
    for each in [] if shared else [parser, serve]:
        compilespec.add_arguments(each, cls=cls)

    def parsed(line):
        return vars(parser.parse_args(line.split()))

    assert parsed("--spec x --a 1 s --b 2 --set a=3") == {"spec": "x", "overrides": ["a=1", "b=2", "a=3"]}
    assert parsed("--a 1 stop") == parsed("--a 1 serve") == {"spec": None, "overrides": ["a=1"]}
    assert parsed("serve") == {"spec": None, "overrides": []}
    with pytest.warns(SpecWarning, match="a later --spec replaces x"):
        assert parsed("--spec x serve --spec y")["spec"] == "y"
