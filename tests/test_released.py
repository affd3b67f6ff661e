"""What a release stored or promised keeps working."""

import importlib
import json
import pickle
import sys

import numpy as np
import pytest

import compilespec
from compilespec import CompileSpec, Selector, Settings, glow
from support.faults import ROOT

RELEASED = ROOT / "tests/data/released"
FIRST = RELEASED / "0.1.0"
MODEL = ROOT / "examples/model.pt2"
IDS = np.arange(24).reshape(3, 8)
ADVICE = """This change breaks files that users have stored. Undo it, or raise bc_version, add a
migration from the old version, and add a folder for the new one to tests/data/released.
See docs/versions.md."""


def contains(whole, part):
    """Later releases may add settings."""
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("expected", sorted(RELEASED.glob("*/*.expected.json")), ids=lambda path: path.name)
def test_released_files_load_with_their_meaning(expected):
    [path] = set(expected.parent.glob(expected.name.replace("expected.json", "*"))) - {expected}
    spec, recorded = compilespec.load(path), json.loads(expected.read_text())
    assert spec == CompileSpec.from_dynamic(recorded), ADVICE
    assert recorded["bc_version"] != CompileSpec.bc_version or contains(spec.to_dynamic(), recorded), ADVICE


@pytest.mark.parametrize(
    ("name", "cls"),
    [("spec", CompileSpec), ("glow-loader", glow.LoaderSettings), ("glow-spec", glow.CompilationSpec)],
)
def test_no_class_breaks_its_released_schema(name, cls):
    schema = RELEASED / f"v{cls.bc_version}" / f"{name}.schema.json"
    assert schema.exists(), f"copy schemas/{name}.schema.json and some specs to {schema.parent}"
    assert [change for change in compilespec.compat(schema, cls) if change.breaking] == [], ADVICE


def test_each_version_has_its_folder():
    assert {path.name for path in RELEASED.glob("v*")} == {f"v{n}" for n in range(CompileSpec.bc_version + 1)}


def test_a_released_fingerprint_stays():
    assert (
        compilespec.load(RELEASED / "v1/every_key.yaml").fingerprint()
        == "a67f321079a35939693bece58df0f3263a5d8c4d46b467b598b307968e529bff"
    )


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(FIRST)
    return importlib.import_module("released_launcher")


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("spec", "v1/every_key.yaml"),
        ("glow-spec", "v0/compilation_spec.json"),
        ("glow-loader", "v0/loader_settings.json"),
        ("server", "0.1.0/server.yaml"),
    ],
)
def test_a_released_pickle_equals_the_file_that_it_was_made_from(launcher, name, source):
    unpickled = pickle.loads((FIRST / f"{name}.pickle").read_bytes())
    loaded = compilespec.load(RELEASED / source, cls=type(unpickled))
    assert (unpickled, hash(unpickled), unpickled.fingerprint()) == (
        loaded,
        hash(loaded),
        loaded.fingerprint(),
    )


def test_a_pickle_that_lacks_a_newer_field_gets_its_default(launcher, monkeypatch):
    class Pool(Settings):
        size: int = 2
        queue: int = 16
        idle: int = 5
        names: list[str] = compilespec.setting(["a"])

    monkeypatch.setattr(launcher, "Pool", Pool)
    first, second = (pickle.loads((FIRST / "server.pickle").read_bytes()).pool for _ in range(2))
    assert first == Pool(size=4)
    assert first.names is not second.names


def test_a_users_class_keeps_its_schema_its_saved_file_and_its_fingerprint(launcher):
    assert [
        each for each in compilespec.compat(FIRST / "server.schema.json", launcher.Server) if each.breaking
    ] == []
    server = compilespec.load(FIRST / "server.saved.yaml", cls=launcher.Server)
    assert server == compilespec.load(FIRST / "server.yaml", cls=launcher.Server)
    assert server.fingerprint() == "62f9e43cfa883b28eb29a354de40125a2bd306a343ccb83dde7d1b88d248406b"
    plain = launcher.Server(compile=CompileSpec(backend="eager"))
    assert plain.fingerprint() == "07164b858228a116487f688b3e9f4e6d924952b3c86fd96ff38613db2bfbc754"


@pytest.mark.parametrize("name", ["dump.onnx", "dump.pt2"])
def test_a_released_dump_gives_its_spec(name):
    pytest.importorskip("onnx")
    assert compilespec.load(FIRST / name) == compilespec.load(FIRST / "served.yaml")


def test_a_released_dump_launches():
    pytest.importorskip("torch")
    dumped = compilespec.launch(CompileSpec(backend="eager"), FIRST / "dump.pt2")
    expected = compilespec.launch(CompileSpec(backend="eager"), MODEL)(IDS)
    np.testing.assert_allclose(dumped(IDS), expected, atol=0.02)


@pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("builds/*/*")), ids=lambda path: "-".join(path.parts[-2:])
)
def test_a_released_build_is_served(folder):
    torch = pytest.importorskip("torch")
    runner = compilespec.launch(folder, strict=True)
    assert runner.report["tolerance"].status == "confirmed"
    for ids in (IDS, IDS[:1]):
        found = runner(ids)[0] if folder.name == "of-onnx" else runner(ids)
        expected = torch.export.load(MODEL).module()(torch.from_numpy(ids)).detach()
        np.testing.assert_allclose(found, expected, atol=0.1 if "int8" in folder.name else 1e-4)
    assert bool(runner.stats.verified) == (folder.parent.name != "v1")
    if "int8" in folder.name:
        assert runner.report["quantization.activations"].actual == folder.name.removeprefix("int8-")


def test_a_released_build_that_was_far_off_when_it_was_built_is_still_served():
    pytest.importorskip("torch")
    with pytest.warns(compilespec.SpecWarning, match="against the reference is 1"):
        runner = compilespec.launch(RELEASED / "0.2.0/far-off")
    assert not runner(**np.load(ROOT / "examples/overflow-1.npz")).any()


def test_a_released_tuned_spec_meets_its_tolerance():
    pytest.importorskip("torch")
    spec = compilespec.load(FIRST / "tuned.yaml")
    assert spec.precision.keep_fp32 == (Selector(module_class="RMSNorm"),)
    runner = compilespec.launch(spec, ROOT / "examples/overflow.pt2", strict=True)
    assert np.any(runner(**np.load(ROOT / "examples/overflow-3.npz")))
    assert runner.report["tolerance"].status == "confirmed"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("plain", ["run", FIRST / "plain.json"]),
        ("served", ["run", FIRST / "served.yaml"]),
        ("dump", ["dump", FIRST / "served.yaml", "--profile", "1", "-o", "dump.onnx"]),
    ],
)
def test_each_released_row_of_a_report_stays(cli, tmp_path, monkeypatch, name, arguments):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments, "--model", MODEL, "--format", "json")
    rows = {row["path"]: row for row in json.loads(result.stdout)}
    for released in json.loads((FIRST / f"{name}.report.json").read_text()):
        row = rows[released["path"]]
        assert row.keys() == released.keys()
        assert (row["requested"], row["status"]) == (released["requested"], released["status"])
        actual = json.loads(json.dumps(released["actual"]).replace("[s72,", "[batch,"))  # `inspect`'s name
        assert row["actual"] == actual or row["path"] == "tolerance"


def test_a_backend_written_from_the_released_manual_launches(launcher, register_backends):
    pytest.importorskip("torch")
    register_backends(interpreter="released_launcher:Interpreter")
    spec = CompileSpec(
        backend="interpreter", backend_options={"free_early": False}, fusion={"blocklist": ["aten::gelu"]}
    )
    runner = compilespec.launch(spec, MODEL, strict=True)
    np.testing.assert_array_equal(runner(IDS), compilespec.launch(CompileSpec(backend="eager"), MODEL)(IDS))
    assert {row.status for row in runner.report} == {"confirmed"}
