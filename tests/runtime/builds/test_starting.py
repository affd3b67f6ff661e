"""What a build's start imports, reads and maps."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import compilespec
from compilespec.core import files
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.cache.stamps import TICK
from support.building import build, contents, serve
from support.faults import refusal
from support.launching import inputs
from support.onnx_cases import stock
from support.onnx_models import floats, parsed, saved

X = floats(3, 512)
BOTH = ["onnxruntime", "openvino"]


def model(path, seed=0):
    text = """net (float[n, 512] x) => (float[n, 512] y) {
        h = MatMul(x, first)
        shifted = Add(h, shift)
        y = MatMul(shifted, second)
    }"""
    weights = {"first": floats(512, 512, seed=seed), "second": floats(512, 512, seed=seed + 1)}
    return saved(path, parsed(text, shift=floats(512, seed=seed), **weights))


@pytest.fixture
def source(tmp_path):
    return model(tmp_path / "model.onnx")


def assert_right(runner, source, x=X):
    np.testing.assert_allclose(runner(x=x)["y"], stock(source, [x])[0], atol=1e-2, rtol=1e-4)


def mapped(below):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split()[5]) for line in lines if f" {below}/" in line}


def overwrite_a_byte(path):
    """It leaves the file's size and time of modification as they were."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(before.st_size // 2)
        stream.write(bytes([stream.peek(1)[0] ^ 64]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


RICH = {
    "tolerance": 0.1,
    "verify": {"every": 1, "outputs": ["y"]},
    "axes": {"rows": {"max": 8}},
    "profiles": [
        {"name": "one", "input_sets": [inputs([1, 512])], "replicas": 2, "precision": {"compute": "float16"}},
        {
            "input_sets": [inputs(["rows", 512])],
            "quantization": {"weights": "int8", "activations": "dynamic"},
        },
    ],
}
SERVE = """
import json, sys, warnings, numpy, compilespec
with warnings.catch_warnings(record=True) as said, compilespec.launch(sys.argv[1]) as runner:
    runner(x=numpy.ones((3, 512), "f"))
print(json.dumps([list(sys.modules), runner.report.to_dynamic(), [str(each.message) for each in said]]))
"""


@pytest.mark.parametrize(("backend", "settings"), [("onnxruntime", RICH), ("openvino", {"tolerance": 1e-3})])
@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
def test_serving_imports_no_pydantic_and_says_what_the_loaded_spec_would(
    tmp_path, source, backend, settings, recwarn
):
    options = {"intra_op_num_threads": 1} if backend == "onnxruntime" else {"INFERENCE_NUM_THREADS": 1}
    folder = build(tmp_path / "b", source, backend, backend_options=options, **settings)
    done = subprocess.run(
        [sys.executable, "-c", SERVE, folder],
        capture_output=True,
        check=True,
        env=os.environ | {"COMPILESPEC_CACHE_LIMIT": "2 GiB"},
    )
    modules, report, said = json.loads(done.stdout)
    above = [f"compilespec.{each}" for each in ("api", "cli", "compiler", "graphs", "tuning")]
    assert not {"pydantic", "pydantic_core", "torch", "onnx", *above} & set(modules)
    recwarn.clear()
    loaded = serve(folder)
    loaded(x=np.ones((3, 512), "f"))
    assert report == loaded.report.to_dynamic()
    assert said == [str(each.message) for each in recwarn if each.category is compilespec.SpecWarning]
    assert bool(said) == (settings is RICH)  # A CPU computes its float16 in float32.


def test_replicas_profiles_and_builds_map_one_copy_of_the_prepacked_weights(tmp_path, source, cache_folder):
    profiles = [{"input_sets": [inputs([rows, 512])]} for rows in (1, 3)]
    folders = [
        build(tmp_path / name, source, replicas=2, profiles=profiles[:n]) for n, name in enumerate("ab", 1)
    ]
    before = contents(folders[1])
    runners = [compilespec.launch(each, strict=True) for each in folders]
    assert_right(runners[0], source, X[:1])
    assert_right(runners[1], source)
    weights = {each.stat().st_ino: each.stat().st_size for each in mapped(cache_folder)}
    assert len(mapped(cache_folder)) == 6 and list(weights.values()) == [2 * 512 * 512 * 4] * 2
    assert not mapped(folders[1]) and contents(folders[1]) == before
    assert sum(map(len, before.values())) < 1.05 * source.stat().st_size


def test_weights_inside_a_branch_are_prepacked_too(tmp_path, cache_folder):
    text = """net (float[n, 512] x, bool flag) => (float[n, 512] y) {
        y = If(flag) <
            then_branch = yes () => (float[n, 512] a) { a = MatMul(x, first) },
            else_branch = no () => (float[n, 512] b) { b = MatMul(x, second) }
        >
    }"""
    graph = parsed(text, first=floats(512, 512), second=floats(512, 512, seed=1))
    [each.g for each in graph.graph.node[0].attribute][1].initializer.append(graph.graph.initializer.pop())
    runner = compilespec.launch(build(tmp_path / "b", source := saved(tmp_path / "m.onnx", graph)))
    for feed in ({"x": X, "flag": np.array(each)} for each in (True, False)):
        np.testing.assert_allclose(runner(**feed)["y"], stock(source, list(feed.values()))[0], atol=1e-3)
    assert len(mapped(cache_folder)) == 2


def test_a_later_start_reads_no_weights_and_runs_no_batch_but_a_new_host_does(tmp_path, source, monkeypatch):
    folder = build(tmp_path / "b", source, tolerance=1e-3)
    time.sleep(2 * TICK)
    first = compilespec.launch(folder).report
    read, calls, blocks, call = [], [], files._blocks, CompiledJob.call
    monkeypatch.setattr(files, "_blocks", lambda file: read.append(file.stat().st_size) or blocks(file))
    monkeypatch.setattr(CompiledJob, "call", lambda *given: calls.append(1) or call(*given))
    assert compilespec.launch(folder).report == first
    assert max(read) < 10_000 and not calls
    for change in ("platform.node", "compilespec.runtime.backends.onnxruntime.Adapter.version"):
        monkeypatch.setattr(change, lambda *_: "another")
        assert compilespec.launch(folder).report["tolerance"].status == "confirmed"
        assert calls.pop() and not calls


def test_compiled_files_are_found_with_any_numpy_and_under_older_names(tmp_path, source, monkeypatch):
    def note_with(numpys_names):
        monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": numpys_names}})
        return compilespec.launch(tmp_path / "b").report["backend"].note

    build(tmp_path / "b", source, "openvino")
    assert "compiled again" not in note_with(["X86_V3"]) + note_with(["AVX2"])
    monkeypatch.setattr("compilespec.compiler.build.writing.__version__", "0.2.0")
    monkeypatch.setattr("compilespec.runtime.backends._instruction_sets", lambda: ["AVX2"])
    build(tmp_path / "b", source, "openvino")
    monkeypatch.setattr("compilespec.runtime.backends._instruction_sets", lambda: ["avx2"])
    assert "compiled again" not in note_with(["AVX2"])


def test_damage_after_a_start_is_caught_in_the_build_and_mended_in_the_cache(tmp_path, source, cache_folder):
    folder = build(tmp_path / "b", source, tolerance=1e-3)
    time.sleep(2 * TICK)
    with compilespec.launch(folder):
        prepacked = mapped(cache_folder)
    for path in prepacked:
        path.chmod(0o644)
        path.write_bytes(bytes(path.stat().st_size))
    assert_right(compilespec.launch(folder), source)
    overwrite_a_byte(folder / "parts/weights.bin")
    assert [each.code for each in refusal(compilespec.launch, folder)] == ["damaged-build"]


def test_a_failure_to_prepack_is_reported_and_not_remembered(tmp_path, source):
    folder, limits = build(tmp_path / "b", source), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 2**20, limits[1]))  # as on a disk that is nearly full
    try:
        runner = compilespec.launch(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_right(runner, source)
    assert "no weights shared" in runner.report["backend"].note
    assert compilespec.launch(folder).report["backend"].note.endswith("from the build")


@pytest.mark.parametrize("backend", BOTH)
def test_a_lazy_runner_outlives_the_clearing_of_its_cache(tmp_path, source, cli, backend):
    profiles = [{"input_sets": [inputs([rows, 512])]} for rows in (1, 3)]
    runner = compilespec.launch(build(tmp_path / "b", source, backend, lazy=True, profiles=profiles))
    for rows in (1, 3, 1):
        assert_right(runner, source, X[:rows])
        assert cli("cache", "clear").exit_code == 0


@pytest.mark.parametrize("backend", BOTH)
def test_it_starts_in_silence_with_nowhere_to_write(tmp_path, source, monkeypatch, backend):
    folder = build(tmp_path / "b", source, backend, tolerance=1e-3)
    monkeypatch.setenv("COMPILESPEC_CACHE_DIR", str(source / "below a file"))
    monkeypatch.setattr("tempfile.tempdir", str(source))
    assert_right(compilespec.launch(folder, strict=True), source)


@pytest.mark.parametrize("backend", BOTH)
@pytest.mark.parametrize("layout", ["hub", "kubernetes"])
def test_its_files_may_be_links_which_the_checksums_still_hold_to_it(tmp_path, source, backend, layout):
    folder, stored = tmp_path / "served", build(tmp_path / "b", source, backend, tolerance=1e-3)
    if layout == "hub":
        (tmp_path / "blobs").mkdir()
        for number, name in enumerate(contents(stored)):
            (link := folder / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(
                os.path.relpath((stored / name).rename(tmp_path / f"blobs/{number}"), link.parent)
            )
    else:
        folder.mkdir()
        (folder / "..data").symlink_to(stored.rename(folder / "..2030_01_01").name)
        for name in os.listdir(folder / "..data"):  # noqa: PTH208
            (folder / name).symlink_to(f"..data/{name}")
    for runner in (
        compilespec.launch(folder),
        compilespec.launch(folder, cache=False),
        serve(folder, "replicas=2"),
    ):
        assert_right(runner, source)
    assert compilespec.validate(folder) == []
    overwrite_a_byte((folder / "parts/weights.bin").resolve())
    assert [each.code for each in refusal(compilespec.launch, folder)] == ["damaged-build"]


@pytest.mark.parametrize("backend", BOTH)
def test_an_overwritten_build_gives_the_old_answer_or_with_no_cache_an_error(tmp_path, source, backend):
    folder = build(tmp_path / "b", source, backend)
    other = build(tmp_path / "other", model(tmp_path / "other.onnx", seed=5), backend)
    cached, direct, lazy = (
        compilespec.launch(folder),
        compilespec.launch(folder, cache=False),
        serve(folder, "lazy=true"),
    )
    (folder / "parts/weights.bin").chmod(0o444)  # which changes no byte
    assert_right(direct, source)
    (folder / "parts/weights.bin").chmod(0o644)
    shutil.copytree(other, folder, dirs_exist_ok=True)
    assert_right(cached, source)
    for runner in (direct, lazy):
        assert [each.code for each in refusal(runner, x=X)] == ["model-not-loadable"]


def test_a_rebuilt_build_gives_the_old_answer_with_no_cache_too(tmp_path, source):
    runner = compilespec.launch(build(tmp_path / "b", source), cache=False)
    build(tmp_path / "b", model(tmp_path / "other.onnx", seed=5))
    assert_right(runner, source)


def test_a_build_that_is_replaced_during_a_launch_is_served_as_it_is_then(tmp_path, source, monkeypatch):
    folder, pending = build(tmp_path / "b", source), [other := model(tmp_path / "other.onnx", seed=5)]
    start = CompiledJob.__init__

    def rebuilding(*arguments):
        if pending:
            build(folder, pending.pop())
        start(*arguments)

    monkeypatch.setattr(CompiledJob, "__init__", rebuilding)
    assert_right(compilespec.launch(folder), other)


@pytest.mark.parametrize("backend", BOTH)
def test_a_draft_is_renamed_only_once_nothing_in_it_is_open(tmp_path, source, monkeypatch, backend):
    held, rename = [], Path.rename

    def noting(path, target):
        opened = {each.resolve() for each in Path("/proc/self/fd").iterdir()}
        held.append(mapped(path) | {each for each in opened if path in each.parents})
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", noting)
    build(tmp_path / "b", source, backend, tolerance=1e-3, verify={"every": 2})
    assert held and not any(held)
