"""What a killed process leaves behind is removed by the next, and what a live one uses never is."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.cache.scratch import remove_abandoned, scratch_folder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="folders cannot be locked")
_WRITER = """
import sys
from compilespec.runtime.cache import Cache
Cache(True, sys.argv[1] == "True").file("0" * 64, "file", lambda path: (path.touch(), input("writing\\n")))
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.mark.usefixtures("temporary")
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_writers_folder_stays_until_it_is_killed(tmp_path, is_shared):
    def files_after_a_launch(name):
        Cache(True, is_shared).file(make_key(name), name, lambda path: path.touch())
        return len(list(tmp_path.rglob("file")))

    command = [sys.executable, "-c", _WRITER, str(is_shared)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline().strip() == b"writing"
        assert files_after_a_launch("first") == 1
        writer.kill()
    assert files_after_a_launch("second") == 0


def test_only_this_hosts_own_folders_are_removed(temporary, tmp_path, monkeypatch):
    def unused_name():
        with scratch_folder() as folder:
            return folder

    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(platform, "node", lambda: "another host")
        foreign = unused_name()
    abandoned, link, mine = unused_name(), unused_name(), temporary / "compilespec-scratch-notes"
    for folder in (abandoned, foreign, mine):
        folder.mkdir()
    (mine / "thesis.txt").touch()
    link.symlink_to(mine)
    remove_abandoned()
    assert set(temporary.iterdir()) == {foreign, link, mine} and (mine / "thesis.txt").exists()


def test_without_locks_a_folder_is_swept_once_its_open_file_can_be_deleted(temporary, monkeypatch):
    """Windows has no `flock`, and deletes no file that is open."""

    def as_on_windows(path, unlink=Path.unlink):
        if path in {each.resolve() for each in Path("/proc/self/fd").iterdir()}:
            raise PermissionError(path)
        unlink(path)

    monkeypatch.setattr("compilespec.runtime.cache.scratch.CAN_LOCK", False)
    monkeypatch.setattr("compilespec.runtime.cache.locks.CAN_LOCK", False)
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    with scratch_folder() as folder:
        left = shutil.copytree(folder, folder.with_name(folder.name[:-8] + "0" * 8))
        remove_abandoned()
        assert folder.exists() and not left.exists()
