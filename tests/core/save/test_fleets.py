"""Upgrading many files that share their bases."""

import stat
from datetime import timedelta
from pathlib import Path
from typing import ClassVar

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import SecretStr

import compilespec
from compilespec import RelativePath, Settings, SpecError, SpecWarning
from compilespec.core.files import atomic_path, write_atomic
from compilespec.core.save import upgrading
from support.faults import brief, refusal


class Batching(Settings):
    size: int = 32
    wait: timedelta = timedelta(0)


def to_2(old):
    old = old.move("batch.wait_ms", "batch.wait", lambda ms: timedelta(milliseconds=ms))
    old = old.move("folder", "vocabulary", lambda folder: Path(folder, "vocab.txt"))
    return old.move("key", "token", SecretStr).move("batch", "batching").default("batching.size", 8)


class Service(Settings):
    bc_version = 2
    migrations: ClassVar = {1: to_2}

    name: str
    batching: Batching = Batching()
    vocabulary: RelativePath | None = None
    token: SecretStr | None = None


pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")


def load(path):
    return compilespec.load(path, cls=Service)


def test_a_fragment_takes_a_value_that_a_migration_made_an_object_of(write):
    base = write("batch: {wait_ms: 2000}\nkey: hunter2\n", "base.yaml")
    child = write("extends: base.yaml\nname: a\n")
    before = load(child)
    assert compilespec.upgrade([base, child], cls=Service) == [base, child]
    assert load(child) == before


def test_a_path_that_a_migration_made_is_relative_to_its_file(write):
    path = write("name: a\nfolder: assets\n")
    assert load(path).vocabulary == path.resolve().parent / "assets/vocab.txt"
    compilespec.upgrade(path, cls=Service)
    assert "vocabulary: assets/vocab.txt\n" in path.read_text()


def test_a_default_that_is_withheld_from_a_base_is_withheld_from_the_bases_above_it(write):
    files = [
        write("name: a\n", "common.yaml"),
        write("extends: common.yaml\n", "prod.yaml"),
        write("batch: {size: 64}\n", "big.yaml"),
        write("extends: [big.yaml, prod.yaml]\n", "large.yaml"),
        write("extends: prod.yaml\n", "small.yaml"),
    ]
    with pytest.warns(SpecWarning) as caught:
        compilespec.upgrade(files, cls=Service)
    assert [Path(each.message.diagnostic.file) for each in caught] == files[:2]
    assert [load(path).batching.size for path in files[3:]] == [64, 8]


@pytest.mark.parametrize("reset", ["batch: null", "batch: {size: null, wait_ms: null}"])
def test_a_fragment_still_resets_a_base_that_it_does_not_extend(write, reset):
    files = [write("batch: {size: 64, wait_ms: 5}", "big.yaml"), write(reset, "plain.yaml")]
    top = write("extends: [big.yaml, plain.yaml]\nname: a\n")
    compilespec.upgrade([*files, top], cls=Service)
    assert load(top).batching == Batching(size=8)


def test_an_extender_is_not_rewritten_and_keeps_its_meaning(write):
    base, big = write("name: a\n", "base.yaml"), write("batch: {size: 64}\n", "big.yaml")
    old, broken = write("extends: [big.yaml, base.yaml]\n"), write("extends: [", "broken.yaml")
    new = write("bc_version: 2\nextends: base.yaml\n", "new.yaml")
    found = refusal(upgrading.upgrade_files, Service, [base], False, [old, new])
    assert ("cannot-migrate", "batching.size") in brief(found)
    assert upgrading.upgrade_files(Service, [base], False, [old, big, broken]) == [base]
    assert (load(old).batching.size, old.read_text()) == (64, "extends: [big.yaml, base.yaml]\n")


BODIES = [
    "",
    "batch: {size: 64}",
    "batch: {size: 8}",
    "batch: {size: null}",
    "batch: null",
    "batch: {wait_ms: 5}",
]


@st.composite
def fleets(draw):
    """Each file's bases, by number, and its own settings."""
    bases = [st.just([]), *(st.lists(st.integers(0, n), max_size=3, unique=True) for n in range(4))]
    return [(draw(each), draw(st.sampled_from(BODIES))) for each in bases]


@settings(max_examples=15)
@given(fleets(), st.integers(0, 4))
def test_a_run_that_is_cut_short_keeps_each_meaning_and_can_be_repeated(tmp_path_factory, fleet, writes):
    folder = tmp_path_factory.mktemp("fleet")
    files = [folder / f"{number}.yaml" for number in range(len(fleet))]
    for path, (bases, body) in zip(files, fleet, strict=True):
        path.write_text(f"name: a\nextends: [{', '.join(files[n].name for n in bases)}]\n{body}\n")
    tops = [path for number, path in enumerate(files) if not any(number in bases for bases, _ in fleet)]
    before, turns = list(map(load, tops)), iter(range(writes))

    def write_or_stop(path, data):
        if next(turns, None) is None:
            raise KeyboardInterrupt
        write_atomic(path, data)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(upgrading, "write_atomic", write_or_stop)
        compilespec.upgrade(files, cls=Service)
    assert list(map(load, tops)) == before
    assert len(compilespec.upgrade(files, cls=Service)) == len(files) - writes
    assert list(map(load, tops)) == before


@pytest.mark.parametrize("is_same", [True, False])
def test_a_file_that_changes_meanwhile_stops_the_run_unless_another_run_upgraded_it(
    write, monkeypatch, is_same
):
    first, second = (write("name: a\n", name) for name in ("first.yaml", "second.yaml"))

    def write_both(path, data):
        write_atomic(path, data)
        second.write_bytes(data if is_same else b"name: b\n")

    monkeypatch.setattr(upgrading, "write_atomic", write_both)
    if is_same:
        assert compilespec.upgrade([first, second], cls=Service) == [first, second]
    else:
        assert brief(refusal(compilespec.upgrade, [first, second], cls=Service)) == [("cannot-write", "")]
        assert load(second).name == "b"


def test_the_new_text_of_a_private_file_is_never_readable_by_others(write):
    path = write("key: hunter2\n")
    path.chmod(0o640)
    with atomic_path(path) as temporary:
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_title_and_a_blank_line_stay_outside_a_section_that_is_new(write):
    class Grouped(Settings):
        bc_version = 2
        migrations: ClassVar = {1: lambda old: old.move("size", "batching.size")}

        name: str = ""
        batching: Batching = Batching()

    path = write("# Search.\nname: a\n\n# Small.\nsize: 2\n")
    compilespec.upgrade(path, cls=Grouped)
    assert path.read_text() == "# Search.\nbc_version: 2\nname: a\n\nbatching:\n  # Small.\n  size: 2\n"


def test_lines_that_end_in_a_carriage_return_alone_stay_so(write):
    path = write(b"name: a\r# Small.\rbatch: {size: 2}\r")
    compilespec.upgrade(path, cls=Service)
    assert path.read_bytes() == b"bc_version: 2\rname: a\r# Small.\rbatching: {size: 2}\r"


def test_a_unicode_line_separator_costs_no_comment(write):
    path = write('name: "a\u2028b"\nbatch:\n  # Small.\n  size: 2\n'.encode())
    assert brief(refusal(compilespec.upgrade, path, cls=Service)) == [("cannot-write", "")]


@pytest.mark.parametrize("glob", ["*", "**.output", "*_mask"])
def test_a_glob_that_yaml_takes_for_an_alias_gets_a_hint(write, glob):
    with pytest.raises(SpecError, match="in quotes"):
        load(write(f"name: {glob}\n"))
