import copy
from typing import ClassVar

import pytest

import compilespec
from compilespec import Settings, SpecWarning, setting
from support.faults import brief, faults, refusal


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


def test_an_old_default_is_shown_as_a_default(write):
    path = write("log: debug")
    origins = {row.path: row.origin for row in compilespec.show(compilespec.load(path, cls=Job))}
    assert (origins["attempts"], origins["log.level"]) == ("default", f"{path}:1")
