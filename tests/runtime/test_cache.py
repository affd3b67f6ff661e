"""The cache never gives a wrong result, and a warm launch needs no torch."""

import errno
import fcntl
import gc
import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import compilespec
from compilespec.runtime.cache import Cache, make_key
from support.backends import SMALL, X
from support.faults import refusal
from support.launching import ONNX_BACKENDS, assert_close, export, launch

KEY = make_key("key")


def cached_text(text, key=KEY):
    cache = Cache(is_enabled=True, is_shared=True)
    return cache.file(key, "file", lambda path: path.write_text(text)).read_text()


def came_from_cache(runner):
    return "from the cache" in runner.report["backend"].note


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_a_warm_launch_imports_no_torch_and_gives_the_same_result(backend):
    script = f"""
import sys, numpy, compilespec
runner = compilespec.launch(compilespec.CompileSpec(backend={backend!r}), {str(SMALL)!r})
print(runner(numpy.ones((2, 3), "float32")).tolist(), "torch" in sys.modules)
"""
    expected = launch(SMALL, backend)(X)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == (f"{expected.tolist()} False\n", "")


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_damaged_entries_are_made_again(backend, cache_folder):
    expected = launch(SMALL, backend)(X)
    for path in cache_folder.glob("*/*"):
        if path.name != "checksums.json" and (data := bytearray(path.read_bytes())):
            data[len(data) // 2] ^= 1
            path.write_bytes(data)
    runner = launch(SMALL, backend)
    assert not came_from_cache(runner)
    assert_close(runner(X), expected)
    assert came_from_cache(launch(SMALL, backend))


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "file").write_text("ol"),
        lambda entry: (entry / "file").unlink(),
        lambda entry: (entry / "checksums.json").unlink(),
        lambda entry: (entry / "checksums.json").write_bytes(b"\xff["),
        lambda entry: (shutil.rmtree(entry), entry.write_text("a file")),
    ],
)
def test_any_damage_to_an_entry_is_noticed(cache_folder, damage):
    assert (cached_text("old"), cached_text("new")) == ("old", "old")
    damage(next(cache_folder.iterdir()))
    assert (cached_text("new"), cached_text("newer")) == ("new", "new")


def test_the_key_is_the_models_content_and_not_its_name(recorder, tmp_path):
    def scaled(factor):
        return export(lambda self, x: x * self.factor, torch.ones(3), factor=torch.tensor(factor))

    path = tmp_path / "model.pt2"
    for factor in (2.0, 3.0):
        torch.export.save(scaled(factor), path)
        assert not came_from_cache(launch(path, "recorder"))
        assert not came_from_cache(launch(scaled(factor), "recorder"))
    assert came_from_cache(launch(shutil.copy(path, tmp_path / "copy.pt2"), "recorder"))
    assert came_from_cache(launch(scaled(3.0), "recorder"))


def test_another_version_of_the_backend_compiles_anew(recorder, monkeypatch):
    launch(SMALL, "recorder")
    monkeypatch.setattr(recorder.Recorder, "version", lambda self: "2")
    assert not came_from_cache(launch(SMALL, "recorder"))


def test_writers_that_race_all_get_one_whole_entry(cache_folder):
    together = Barrier(4)

    def race(number):
        def write(path):
            together.wait(timeout=60)
            path.write_text(str(number) * 1000)

        return Cache(is_enabled=True, is_shared=True).file(KEY, "file", write).read_text()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(race, range(4)))) == 1
    assert len(list(cache_folder.iterdir())) == 1


def test_a_kill_in_mid_write_leaves_no_entry(cli, cache_folder):
    script = f"""
import os
from compilespec.runtime.cache import Cache
Cache(True, True).file({KEY!r}, "file", lambda path: (path.write_text("half"), os._exit(9)))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert cached_text("whole") == "whole"
    cli("cache", "clear")
    assert list(cache_folder.iterdir()) == []


def test_switched_off_it_is_neither_read_nor_written(cache_folder):
    assert_close(launch(SMALL, "onnxruntime", cache=False)(X), launch(SMALL, cache=False)(X))
    assert not cache_folder.exists()


def test_a_cache_that_cannot_be_written_is_a_warning_even_under_strict(recorder, cache_folder):
    cache_folder.write_text("a file is in the way")
    with pytest.warns(compilespec.SpecWarning, match="cache-not-writable"):
        assert launch(SMALL, "recorder", strict=True)(X).shape == X.shape


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="permissions do not bind this user")
def test_a_read_only_cache_is_still_read(cache_folder):
    cached_text("old")
    cache_folder.chmod(0o500)
    try:
        assert (cached_text("new"), cached_text("other", make_key("other"))) == ("old", "other")
    finally:
        cache_folder.chmod(0o700)


def test_clear_deletes_only_its_own_entries(cli, cache_folder, tmp_path):
    cached_text("old")
    (cache_folder / "compilespec-notes").mkdir()
    (cache_folder / "thesis.txt").write_text("mine")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "file").write_text("mine")
    (cache_folder / f"compilespec-{'0' * 64}").symlink_to(tmp_path / "elsewhere")
    assert cli("cache", "info").stdout.startswith("2 entries")
    assert cli("cache", "clear").exit_code == 0
    assert sorted(path.name for path in cache_folder.iterdir()) == ["compilespec-notes", "thesis.txt"]
    assert (tmp_path / "elsewhere" / "file").exists()
    assert cli("cache", "info").stdout.startswith("0 entries")


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
@pytest.mark.parametrize(
    ("change", "exports"),
    [
        ({"backend_options": {"intra_op_num_threads": 1}}, 1),
        ({"replicas": 2, "tolerance": 0.1, "lazy": True}, 1),
        ({"backend": "openvino"}, 1),
        ({"fusion": {"max_group_size": 900}}, 1),
        ({"precision": {"compute": "float16"}}, 2),
        ({"fusion": {"blocklist": ["aten::relu"]}}, 2),
    ],
)
def test_only_a_setting_that_shapes_the_graph_exports_it_again(cache_folder, change, exports):
    program = export(lambda self, x: (x + 1).relu(), torch.ones(2, 3))
    for settings in ({}, change):
        assert_close(launch(program, **{"backend": "onnxruntime", **settings})(X), X + 1)
    assert len(list(cache_folder.glob("*/model.onnx"))) == exports


@pytest.mark.parametrize(
    ("backend", "options"), [("onnxruntime", "intra_op_num_threads"), ("openvino", "INFERENCE_NUM_THREADS")]
)
def test_other_threads_and_replicas_need_no_torch(backend, options):
    script = f"""
import sys, compilespec
spec = compilespec.CompileSpec(backend={backend!r}, backend_options={{{options!r}: 1}}, replicas=2)
report = compilespec.launch(spec, {str(SMALL)!r}, strict=True).report
print(report["backend_options.{options}"].actual, report["replicas"].actual, "torch" in sys.modules)
"""
    launch(SMALL, backend)
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 2 False\n"


@pytest.mark.parametrize("change", [{"backend_options": {"level": 1}}, {"devices": ["npu:0"]}])
def test_a_backends_own_file_is_made_again_for_another_target(recorder, change):
    launch(SMALL, "recorder")
    assert came_from_cache(launch(SMALL, "recorder", replicas=2))
    assert not came_from_cache(launch(SMALL, "recorder", **change))


def test_over_its_limit_it_drops_what_was_used_longest_ago(monkeypatch):
    def use(name, text):
        cache = Cache(is_enabled=True, is_shared=True)
        found = cache.file(make_key(name), "file", lambda path: path.write_text(text * 10_000)).read_text()
        cache.finish()
        time.sleep(0.02)  # for the file system's clock
        return found[0]

    monkeypatch.setenv("COMPILESPEC_CACHE_LIMIT", "25 kB")
    assert [use(name, "1") for name in "abac"] == ["1"] * 4
    assert [use(name, "2") for name in "acb"] == ["1", "1", "2"]
    monkeypatch.setenv("COMPILESPEC_CACHE_LIMIT", "plenty")
    assert [each.code for each in refusal(launch, SMALL)] == ["bad-value"]


def test_a_lease_ends_where_only_a_writer_may_lock_as_on_nfs(cache_folder, monkeypatch):
    def as_on_nfs(descriptor, operation, flock=fcntl.flock):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if operation & fcntl.LOCK_EX and is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    monkeypatch.setenv("COMPILESPEC_CACHE_LIMIT", "1B")
    for name in "abc":
        (cache := Cache(True, True)).file(make_key(name), name, lambda path: path.touch())
        cache.finish()
        cache.close()
    assert [each.name for each in cache_folder.glob("*/?")] == ["c"]


def test_what_a_runner_in_another_process_uses_is_kept_until_that_is_killed(cache_folder, monkeypatch):
    def graphs_after_another_launch(factor):
        launch(export(lambda self, x: x * factor, torch.ones(3)), "onnxruntime")
        gc.collect()
        return len(list(cache_folder.glob("*/model.onnx")))

    launch(SMALL, "onnxruntime")
    gc.collect()
    script = f"""
import compilespec
runner = compilespec.launch(compilespec.CompileSpec(backend="onnxruntime"), {str(SMALL)!r})
input("ready\\n")
"""
    monkeypatch.setenv("COMPILESPEC_CACHE_LIMIT", "1")
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        assert server.stdout.readline().strip() == b"ready"
        assert [graphs_after_another_launch(factor) for factor in (2, 3)] == [2, 2]
        server.kill()
    assert graphs_after_another_launch(4) == 1


def test_a_check_that_lacked_its_reference_runs_once_that_is_installed(write_onnx, monkeypatch):
    pytest.importorskip("openvino")
    model = write_onnx("net (float[2] x) => (float[2] y) { y = Relu(x) }")
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "onnxruntime", None)
        assert "not compared" in launch(model, "openvino").report["tolerance"].note
    assert "from the reference" in launch(model, "openvino").report["tolerance"].note
