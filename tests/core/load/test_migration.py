import copy
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

import pytest

import compilespec
from compilespec import Settings, SpecWarning, setting
from support.faults import brief, faults, refusal
from support.formats import format_with, section_with


class Log(Settings):
    level: str = "info"
    append: bool = False


def to_2(old):
    return old.move("timeout", "limits.timeout_ms", convert=lambda seconds: seconds * 1000).default(
        "retries", 3
    )


def to_3(old):
    moved = old.move("limits.timeout_ms", "timeout_ms").move("retries", "attempts").move("log", "log.level")
    return moved.move("append", "log.append").drop("colour", "it follows the terminal")


class Job(Settings):
    bc_version = 3
    migrations: ClassVar = {1: to_2, 2: to_3}

    timeout_ms: int = setting(1000, ge=0)
    attempts: int = 0
    log: Log = Log()


class Batch(Settings):
    jobs: tuple[Job, ...] = ()


def test_a_chain_renames_moves_wraps_and_keeps_an_old_default():
    data = {"bc_version": 1, "timeout": 2, "log": "debug", "append": True}
    before = copy.deepcopy(data)
    assert Job.from_dynamic(data) == Job(timeout_ms=2000, attempts=3, log=Log(level="debug", append=True))
    assert data == before


@pytest.mark.parametrize(("data", "attempts"), [({}, 3), ({"bc_version": 2}, 0), ({"bc_version": 3}, 0)])
def test_an_absent_version_is_1(data, attempts):
    assert Job.from_dynamic(data).attempts == attempts


def test_a_fault_points_at_its_original_line(write):
    found = faults(write("bc_version: 1\nlog: 7\ntimeout: -1\nretries: true\nappend: 0\nlimit: 1"), Job)
    assert {each.path: each.line for each in found} == {
        "log.level": 2,
        "timeout_ms": 3,
        "attempts": 4,
        "log.append": 5,
        "limit": 6,
    }


def test_entries_of_a_list_are_migrated_each_from_its_own_version(write):
    text = "jobs:\n  - {timeout: 1}\n  - bc_version: 2\n    retries: 5\n  - {bc_version: 3}"
    assert [job.attempts for job in compilespec.load(write(text), cls=Batch).jobs] == [3, 5, 0]
    [fault] = faults(write(text.replace("5", "x")), Batch)
    assert (fault.path, fault.line) == ("jobs[1].attempts", 4)


def test_a_value_that_cannot_be_converted_is_a_located_error(write):
    [fault] = faults(write("log: a\ntimeout: {a: 1}"), Job)
    assert (fault.code, fault.path, fault.line) == ("cannot-migrate", "timeout", 2)


def test_a_migration_that_trips_over_a_file_gives_a_spec_error():
    class Careless(Settings):
        bc_version = 2
        migrations: ClassVar = {1: lambda old: old.replace({"size": old.data["count"]}, {"size": "count"})}
        size: int = 1

    assert Careless.from_dynamic({"count": 2}).size == 2
    assert brief(refusal(Careless.from_dynamic, {})) == [("cannot-migrate", "")]


def test_a_dropped_setting_is_not_dropped_silently(write):
    with pytest.warns(SpecWarning) as caught:
        compilespec.load(write("log: a\ncolour: true"), cls=Job)
    assert [(each.message.diagnostic.code, each.message.diagnostic.line) for each in caught] == [
        ("removed-key", 2)
    ]


@pytest.mark.parametrize(
    ("base", "top", "attempts"),
    [
        ("bc_version: 3\nattempts: 9", "bc_version: 1", 9),
        ("bc_version: 3\nattempts: 0", "bc_version: 1", 0),
        ("bc_version: 3\nattempts: 9", "bc_version: 1\nretries: 3", 3),
        ("bc_version: 3\nattempts: 9", "bc_version: 1\nretries:", 9),
        ("bc_version: 1", "bc_version: 3\nattempts: 9", 9),
        ("bc_version: 1", "bc_version: 3", 3),
    ],
)
def test_an_old_default_never_beats_an_explicit_value(write, base, top, attempts):
    write(base, "base.yaml")
    assert compilespec.load(write(f"extends: base.yaml\n{top}"), cls=Job).attempts == attempts


def test_an_old_default_is_shown_as_the_migrations(write):
    path = write("log: debug")
    origins = {row.path: row.origin for row in compilespec.show(compilespec.load(path, cls=Job))}
    assert origins["attempts"] == f"the migration of {path} from an older version"
    assert (origins["timeout_ms"], origins["log.level"]) == ("default", f"{path}:1")


def second_version(fields, migration):
    return format_with(fields, bc_version=2, migrations={1: migration})


Tls = section_with({"verify": (bool, True), "ca": (str, "")}, "Tls")
Graph = section_with({"size": (int, 1), "warmups": (int, 1)}, "Graph")
Step = section_with({"kind": (str, ""), "opset": (int, 20)}, "Step")


def layered(write, cls, base, child, *overrides):
    write(base, "base.yaml")
    return compilespec.load(write(f"extends: base.yaml\n{child}"), cls=cls, overrides=overrides)


def test_an_old_default_does_not_switch_on_a_section(write):
    cls = second_version(
        {"tls": (Tls | None, None)}, lambda old: old.drop("tls.old", "-").default("tls.verify", False)
    )
    assert cls.from_dynamic({}).tls is cls.from_dynamic({"tls": None}).tls is None
    assert cls.from_dynamic({"tls": {}}).tls == Tls(verify=False)
    with pytest.warns(SpecWarning, match="removed-key"):
        assert cls.from_dynamic({"tls": {"old": 1}}).tls == Tls(verify=False)
    assert layered(write, cls, "tls: {ca: x}", "").tls == Tls(verify=False, ca="x")
    assert layered(write, cls, "{}", "", "tls.ca=x").tls == Tls(verify=False, ca="x")
    assert layered(write, cls, "tls: null", "").tls is None


def test_a_reset_in_an_old_file_gives_the_old_default(write):
    cls = second_version(
        {"warmups": (int, 1), "graph": (Graph, Graph()), "limit": (int | None, 1)},
        lambda old: (
            old.default("warm", 0).move("warm", "warmups").default("graph.warmups", 0).default("limit", 0)
        ),
    )
    resets = "warm: null\ngraph: null\nlimit: null"
    expected = cls(warmups=0, graph=Graph(warmups=0), limit=None)
    assert compilespec.load(write(resets), cls=cls) == expected
    assert layered(write, cls, "warm: 7\ngraph: {size: 7, warmups: 7}", resets) == expected


@pytest.mark.parametrize("rest", [{"graph": (section_with({"size": (int, 1)}) | None, None)}, {}])
def test_a_reset_section_resets_what_has_moved_out_of_it(write, rest):
    cls = second_version({"warmups": (int, 1), **rest}, lambda old: old.move("graph.warmups", "warmups"))
    assert layered(write, cls, "graph: {warmups: 7}", "").warmups == 7
    assert layered(write, cls, "graph: {warmups: 7}", "graph: null").warmups == 1


def test_a_path_that_misses_a_list_says_how_to_reach_it(write):
    cls = second_version({"steps": (tuple[Step, ...], ())}, lambda old: old.default("steps.opset", 17))
    for text in ("steps: [{}]", "{}"):
        [found] = faults(write(text), cls)
        assert (found.severity, found.code) == ("warning", "bad-migration") and "steps[].opset" in found.hint


def test_a_file_with_no_version_over_a_newer_base_is_warned(write):
    with pytest.warns(SpecWarning, match="assumed-version"):
        assert layered(write, Job, "bc_version: 3", "").attempts == 3
    assert faults(write("bc_version: 1\nextends: base.yaml"), Job) == []


def test_paths_reach_into_lists_and_maps(write):
    def migration(old):
        old = old.move("steps[]", "steps[]", lambda step: {"kind": step} if isinstance(step, str) else step)
        old = old.drop("steps[kind=noop]", "it did nothing").move("steps[].version", "steps[].opset")
        return (
            old.default("steps[kind=export].opset", 17).drop("named.*.old", "-").default("named.*.opset", 9)
        )

    cls = second_version({"steps": (tuple[Step, ...], ()), "named": (Mapping[str, Step], {})}, migration)
    with pytest.warns(SpecWarning):
        loaded = cls.from_dynamic(
            {"steps": ["noop", "export", {"version": 11}, {}], "named": {"x": {"old": 1}}}
        )
    assert loaded == cls(
        steps=(Step(kind="export", opset=17), Step(opset=11), Step()), named={"x": Step(opset=9)}
    )
    found = faults(write("steps:\n- noop\n- kind: a\n  version: x"), cls)
    assert [(each.path, each.line) for each in found] == [("steps[0]", 2), ("steps[0].opset", 4)]


def test_values_are_split_and_joined(write):
    def migration(old):
        old = old.split("size", ["width", "height"], lambda size: [int(each) for each in size.split("x")])
        return old.default("host", "h").default("port", 80).join(["host", "port"], "address", "{}:{}".format)

    cls = second_version({"width": (int, 1), "height": (int, 1), "address": (str, "")}, migration)
    assert cls.from_dynamic({"size": "3x4", "port": 1}) == cls(width=3, height=4, address="h:1")
    assert layered(write, cls, "host: a\nport: 2\nsize: 3x4", "size: null") == cls(address="a:2")
    assert brief(refusal(cls.from_dynamic, {"size": "3x4x5"})) == [("cannot-migrate", "size")]
    # Neither layer has the whole address, so none can be made.
    [fault] = refusal(layered, write, cls, "host: a", "port: 2")
    assert (fault.code, fault.line) == ("cannot-migrate", 2)


def test_a_map_in_any_file_replaces_an_old_default_and_a_flag_adds_to_it(write, tmp_path):
    cls = second_version({"opts": (Mapping[str, int], {})}, lambda old: old.default("opts", {"a": 1}))
    assert layered(write, cls, "opts: {b: 2}", "").opts == {"b": 2}
    assert layered(write, cls, "{}", "", "opts.b=2").opts == {"a": 1, "b": 2}
    assert layered(write, cls, "{}", "opts: {b: 2}").opts == {"b": 2}
    with pytest.warns(SpecWarning, match="default-withheld"):
        compilespec.upgrade([tmp_path / "base.yaml", tmp_path / "spec.yaml"], cls=cls)
    assert compilespec.load(tmp_path / "spec.yaml", cls=cls).opts == {"b": 2}


def test_an_old_default_gives_way_to_a_deprecated_key():
    cls = format_with(
        {"new": (int, 2)},
        bc_version=2,
        migrations={1: lambda old: old.default("new", 1)},
        deprecated={"old": "new"},
    )
    with pytest.warns(SpecWarning, match="deprecated"):
        assert cls.from_dynamic({"old": 7}).new == 7


def test_an_old_default_stays_with_its_variant_and_goes_through_later_steps(write):
    export = section_with({"kind": (Literal["export"], "export"), "opset": (int, 20)}, "Export")
    prune = section_with({"kind": (Literal["prune"], "prune")}, "Prune")
    cls = second_version(
        {"one": (export | prune, export()), "all": (tuple[export | prune, ...], ())},
        lambda old: (
            old.default("one.opset", 17).default("all", [{"kind": "export"}]).default("all[].opset", 17)
        ),
    )
    assert cls.from_dynamic({"all": None}) == cls(one=export(opset=17), all=(export(opset=17),))
    assert layered(write, cls, "one: {kind: prune}", "all: [{kind: prune}]") == cls(
        one=prune(), all=(prune(),)
    )


@pytest.mark.parametrize("text", ["graph: {}", "graph:\n  # warmups: 3"])
def test_an_empty_section_that_is_gone_is_no_fault(write, text):
    cls = second_version({"warmups": (int, 1)}, lambda old: old.move("graph.warmups", "warmups"))
    assert faults(write(text), cls) == []


def test_an_old_default_path_is_relative_to_the_working_folder(write):
    cls = second_version({"data": (compilespec.RelativePath, "new")}, lambda old: old.default("data", "old"))
    assert compilespec.load(write("{}"), cls=cls).data == Path("old").absolute()


def test_a_version_in_quotes_is_read_with_a_warning(write):
    [found] = faults(write("backend: eager\nbc_version: '1'"))
    assert (found.severity, found.path, found.line) == ("warning", "bc_version", 2)
