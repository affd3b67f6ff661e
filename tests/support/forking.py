"""Candidates' processes, forked from one that has their imports. A real start takes them up to 3 s each."""

import multiprocessing
import os
import subprocess
import sys
from types import SimpleNamespace

from compilespec.tuning.candidates import process, worker

_CONTEXT = multiprocessing.get_context("forkserver")
_IMPORTS = [
    worker.__name__,
    "compilespec.compiler.build.writing",
    "compilespec.graphs.onnx.program",
    "compilespec.tuning.tune",
    "pytest",
]


def fork_candidates(monkeypatch):
    _CONTEXT.set_forkserver_preload(_IMPORTS)
    monkeypatch.setattr(process, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": _Forked}))


class _Forked:
    """What `Process` uses of a Popen."""

    def __init__(self, command, env, **streams):
        (requests, ours), (replies, theirs) = _CONTEXT.Pipe(duplex=False), _CONTEXT.Pipe(duplex=False)
        self._child = _CONTEXT.Process(target=_serve, args=(requests, theirs, env), daemon=True)
        with requests, ours, replies, theirs:
            self._child.start()
            self.stdin = os.fdopen(os.dup(ours.fileno()), "wb")
            self.stdout = os.fdopen(os.dup(replies.fileno()), "rb")
        self.kill = self._child.kill

    def wait(self, timeout=None):
        self._child.join(timeout)
        return self._child.exitcode


def _serve(requests, replies, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(replies.fileno(), 1)
    sys.stdin = os.fdopen(requests.fileno())
    worker.serve_requests()
