"""A candidate's process leaves nothing behind, whichever side is killed."""

import os
import pickle
import subprocess
import sys
import tempfile

import pytest

from compilespec.tuning.candidates import process
from compilespec.tuning.candidates.process import FailedError, Limits, Process, thread_settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes folder locks and `poll`")


def worker_that(statement):
    """It has a temporary folder when it does so."""
    return f"""
import os, time
from compilespec.tuning.candidates import worker
from compilespec.runtime.cache.scratch import scratch_folder
def turn(self):
    with scratch_folder():
        {statement}
worker.Worker.turn = turn
worker.serve_requests()
"""


def test_the_files_of_one_that_crashed_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(process, "_START", worker_that("os._exit(7)"))
    with Process(Limits(120, {})) as candidate:
        with pytest.raises(FailedError, match="status 7"):
            candidate.ask("turn")
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def test_one_that_hangs_ends_with_its_parent(tmp_path):
    command = [sys.executable, "-c", worker_that("print('hanging', flush=True); time.sleep(1000)")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as child:
        try:
            pickle.dump(("turn", ()), child.stdin)
            child.stdin.close()
            assert child.stderr.readline() == b"hanging\n"
            child.stdout.close()  # as a kill of this process would
            assert child.wait(120) == 1
        finally:
            child.kill()


@pytest.mark.parametrize("callers", [{}, {"OMP_NUM_THREADS": "3"}])
def test_it_has_the_callers_threads_and_not_those_of_a_dask_worker(monkeypatch, callers):
    pytest.importorskip("distributed")
    nannys = pytest.importorskip("dask").config.get("distributed.nanny.pre-spawn-environ")
    for name, value in (nannys | callers).items():  # as a LocalCluster leaves the caller's process
        monkeypatch.setenv(name, str(value))
    limits = Limits(120, thread_settings())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(process, "_START", worker_that("return dict(os.environ)"))
    with Process(limits) as candidate:
        assert {name: value for name, value in candidate.ask("turn").items() if name in nannys} == callers
