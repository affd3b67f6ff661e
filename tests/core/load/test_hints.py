"""A value or a key that is nearly right gets a hint that says what to write."""

import dataclasses
from typing import ClassVar

import pytest

import compilespec


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("verify: 100", "its keys are outputs, every"),
        ("axes: {batch: [1, 8, 32]}", "its keys are min, typical, max"),
        ("axes: [batch]", "it maps each name to a mapping with the keys min, typical, max"),
        ("verify: {every: 1e3}", "write 1000"),
        ("verify_every: 3", "did you mean 'verify.every'?"),
        ("axes: {batch: {opt: 8}}", "did you mean 'axes.batch.typical'?"),
        ("dynamic_axes: {input_ids: [0]}", "did you mean 'axes'?"),
        ("dynamic_shapes: true", "did you mean 'axes'?"),
        ("axes: {batch: {max:4}}", "a space must follow the colon"),
        ("verify: {tolerance: 0.1}", "this is a top-level setting, and does not belong in verify"),
        ("verify: {extend: base.yaml}", "did you mean 'extends'?"),
        ("verify: {extends: base.yaml}", "this is already inside verify"),
        ("verify: {extends: Base.yml}", "did you mean 'base.yaml'?"),
        ("axes: {extends: base.yaml}", "only a section can extend a file"),
        ("verify: !include base.yaml", "use `extends`"),
    ],
)
def test_a_near_miss_in_a_file(tmp_path, line, hint):
    (tmp_path / "base.yaml").write_text("verify: {every: 3}\n")
    (tmp_path / "spec.yaml").write_bytes(f"\ufeffbackend: eager\r\n{line}\r\n".encode())
    [fault] = compilespec.validate(tmp_path / "spec.yaml")
    assert hint in fault.hint


@dataclasses.dataclass
class Worker:
    memory_mb: int = 4096


@dataclasses.dataclass
class Engine:
    bc_version: ClassVar = 3
    migrations: ClassVar = {
        1: lambda old: old.move("tp", "shards").drop("colour", "it follows the terminal"),
        2: lambda old: old.move("shards", "copies").move(
            "workers[].gb", "workers[].memory_mb", lambda n: n << 10
        ),
    }

    copies: int = 1
    workers: list[Worker] = dataclasses.field(default_factory=list)


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ("tp=4", "this key is from bc_version 1; write copies"),
        ("shards=4", "this key is from bc_version 2; write copies"),
        ("colour=red", "this key is from bc_version 1, and has been removed"),
        ("workers=[{}, {gb: 2}]", "this key is from bc_version 2; write workers[1].memory_mb"),
        ("copis=2", "did you mean 'copies'?"),
    ],
)
def test_a_key_of_an_older_version_says_what_became_of_it(flag, hint):
    with pytest.raises(compilespec.SpecError) as refused:
        compilespec.load(None, cls=Engine, overrides=[flag])
    assert [(each.code, each.hint) for each in refused.value.diagnostics] == [("unknown-key", hint)]


def test_a_version_that_is_declared_as_a_field_is_explained():
    @dataclasses.dataclass
    class Mistaken:
        migrations: ClassVar = {1: lambda old: old}
        bc_version: int = 2

    with pytest.raises(TypeError, match="bc_version: ClassVar"):
        compilespec.from_dynamic({}, cls=Mistaken)
