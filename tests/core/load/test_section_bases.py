"""A section may extend another file."""

import dataclasses
from typing import ClassVar

import pytest

import compilespec
from compilespec import CompileSpec
from compilespec.core.save.rewriting import write_edited
from support.faults import brief, faults, refusal

pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")


@dataclasses.dataclass
class Pool:
    timeout_ms: int = 1000
    retries: int = 0
    log: compilespec.RelativePath | None = None


@dataclasses.dataclass
class Job:
    bc_version: ClassVar = 2
    migrations: ClassVar = {1: lambda old: old.move("count", "copies").default("urgent", True)}

    copies: int = 1
    urgent: bool = False


def to_version_2(old):
    return (
        old.move("workers", "pool")
        .move("pool.timeout", "pool.timeout_ms", lambda s: s * 1000)
        .default("pool.retries", 3)
        .default("size", 7)
    )


@dataclasses.dataclass
class App:
    bc_version: ClassVar = 2
    migrations: ClassVar = {1: to_version_2}

    size: int = 1
    compile: CompileSpec | None = None
    pool: Pool = dataclasses.field(default_factory=Pool)
    spares: list[Pool] = dataclasses.field(default_factory=list)
    job: Job | None = None
    labels: dict[str, str] = dataclasses.field(default_factory=dict)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def origins(app):
    return {row.path: row.origin for row in compilespec.show(app)}


def test_it_lies_over_the_files_bases_and_under_the_file(write, tmp_path):
    write("bc_version: 2\ncompile: {backend: x, lazy: true, replicas: 5}", "base.yaml")
    write("replicas: 4\ntolerance: 0.5", "specs/common.yaml")
    write("extends: common.yaml\nbackend: eager\nmodel: m.pt2", "specs/prod.yaml")
    write(
        "bc_version: 2\nextends: base.yaml\ncompile: {extends: specs/prod.yaml, tolerance: null}\n"
        "labels: {extends: x}"
    )
    app = compilespec.load("spec.yaml", cls=App)
    assert app.compile == CompileSpec(backend="eager", lazy=True, replicas=4, model=tmp_path / "specs/m.pt2")
    assert app.labels == {"extends": "x"}
    assert [origins(app)[f"compile.{key}"] for key in ("lazy", "replicas", "backend")] == [
        "base.yaml:2",
        "specs/common.yaml:1",
        "specs/prod.yaml:2",
    ]


def test_an_entry_of_a_list_may_extend_one(write):
    write("bc_version: 2\nspares: [{retries: 9}, {retries: 9}, {retries: 9}, {retries: 9}]", "base.yaml")
    write("timeout-ms: 5", "slow.yaml")
    write(
        "bc_version: 2\nextends: base.yaml\nspares:\n- {}\n- {extends: slow.yaml, retries: 2}\n"
        "- extends: [slow.yaml]"
    )
    app = compilespec.load("spec.yaml", cls=App)
    assert app.spares == [Pool(), Pool(5, 2), Pool(5)]
    write("timeout_ms: 5\nretries: many", "slow.yaml")
    assert [(each.file, each.line, each.path) for each in faults("spec.yaml", App)] == [
        ("slow.yaml", 2, "spares[2].retries")
    ]


@pytest.mark.parametrize(
    ("text", "code", "where"),
    [
        ("pool: {extends: gone.yaml}", "cannot-read", ("spec.yaml", 2)),
        ("pool: {extends: 3}", "wrong-type", ("spec.yaml", 2)),
        ("pool: {extends: spec.yaml}", "extends-cycle", ("spec.yaml", 2)),
        ("job: {extends: later.yaml}", "unsupported-version", ("later.yaml", 2)),
        ("pool: {extends: later.yaml}", "unsupported-version", ("later.yaml", 2)),
        ("compile: prod.yaml", "wrong-type", ("spec.yaml", 2)),
    ],
)
def test_a_fault_is_on_its_line(write, text, code, where):
    write("# from the future\nbc_version: 9", "later.yaml")
    write(f"bc_version: 2\n{text}")
    [fault] = faults("spec.yaml", App)
    assert (fault.code, (fault.file, fault.line)) == (code, where)


def test_a_versioned_section_has_its_files_version(write):
    write("bc_version: 2\ncopies: 2", "job.yaml")
    assert compilespec.load(write("bc_version: 2\njob: {extends: job.yaml}"), cls=App).job == Job(2, False)
    assert brief(faults(write("bc_version: 2\njob: {extends: job.yaml, count: 3}"), App)) == [
        ("assumed-version", "job.extends")
    ]


@pytest.mark.parametrize(
    ("app", "pool", "expected"),
    [
        ("workers: {extends: pool.yaml}", "timeout: 2", App(7, pool=Pool(2000, 3))),
        ("workers: {extends: pool.yaml}", "bc_version: 2\ntimeout_ms: 2", App(7, pool=Pool(2, 3))),
        ("bc_version: 2\npool: {extends: pool.yaml}", "timeout_ms: 2", App(pool=Pool(2))),
        ("bc_version: 2\npool: {extends: pool.yaml}", "bc_version: 1\ntimeout: 2", App(pool=Pool(2000, 3))),
    ],
)
def test_another_is_of_its_extenders_version_unless_it_says_so_and_is_upgraded(write, app, pool, expected):
    write(pool, "pool.yaml")
    assert compilespec.load(write(app, "app.yaml"), cls=App) == expected
    compilespec.upgrade(".", cls=App)
    assert compilespec.load("app.yaml", cls=App) == expected
    assert compilespec.upgrade(".", cls=App, check=True) == []


def test_upgrade_follows_it_and_keeps_what_its_author_typed(write):
    job, pool = write("count: 2  # enough\n", "job.yaml"), write("timeout: 2\n", "pool.yaml")
    app = write(
        "job: {extends: job.yaml}\nworkers: {extends: pool.yaml}\nspares: [{timeout-ms: 1}]\n", "app.yaml"
    )
    before = compilespec.load(app, cls=App)
    assert refusal(compilespec.upgrade, "app.yaml", cls=App)[0].code == "cannot-migrate"
    assert [each.name for each in compilespec.upgrade(["job.yaml", "pool.yaml"], cls=App)] == [
        "job.yaml",
        "pool.yaml",
    ]
    compilespec.upgrade("app.yaml", cls=App)
    assert job.read_text() == "bc_version: 2\ncopies: 2  # enough\nurgent: true\n"
    assert pool.read_text() == "bc_version: 2\ntimeout_ms: 2000\n"
    assert app.read_text().startswith(
        "bc_version: 2\njob: {extends: job.yaml}\npool: {extends: pool.yaml, retries: 3}\n"
        "spares: [timeout-ms: 1]\n"
    )
    assert compilespec.load(app, cls=App) == before


def test_the_hook_and_a_folder_check_it_through_its_extender(write, cli):
    write("backend: eager\nprecision: {extends: half.yaml}", "app.yaml")
    write("services: {web: {extends: base}}", "compose.yaml")
    half = write("compute: float16", "half.yaml")
    assert compilespec.validate(".") == []
    half.write_text("compute: float61")
    result = cli("validate", "--changed", "half.yaml")
    assert result.exit_code == 1 and "half.yaml:1:10: error: precision.compute" in result.output


def test_an_edit_keeps_bases_and_spellings(write, tmp_path):
    write("compute: float16", "half.yaml")
    given = compilespec.load(
        write("backend: eager\nprecision:\n  extends: half.yaml\n  keep-fp32: [aten::add]\n")
    )
    changed = compilespec.load("spec.yaml", overrides=["precision.keep-fp32+=aten::mul"])
    (tmp_path / "out").mkdir()
    write_edited(changed, given, {("precision", "keep_fp32", 1): ["overflows"]}, "out/spec.yaml")
    text = (tmp_path / "out/spec.yaml").read_text()
    assert "extends: ../half.yaml" in text and "keep-fp32" in text and "# overflows" in text
    assert compilespec.load("out/spec.yaml") == changed
