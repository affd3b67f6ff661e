"""A plug-in backend that takes as long as it is told to. int8 makes it four times as fast."""

import os
import signal
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path

import pytest

from compilespec.runtime.backends import onnxruntime


class Paced(onnxruntime.Adapter):
    precisions, quantisations = ("float32",), ("dynamic",)
    options_schema = {"type": "object"}  # noqa: RUF012

    def compile(self, group, target):
        options, compiled = target.options, super().compile(group, replace(target, options={}))
        calls = iter(range(10**9))

        def run(values):
            if next(calls) > 3:  # past the checks of a build
                if options.get("crash"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if sign := options.get("hang"):
                    Path(sign).touch()
                    time.sleep(1000)
            if (mark := options.get("mark")) and not Path(mark).exists():
                Path(mark).write_text(str(os.getppid()))
                time.sleep(5)
            time.sleep(options.get("pause", 0.06) / (4 if target.activations else 1))
            return compiled.run(values)

        return replace(compiled, run=run, precision=options.get("computes_in", "float32"))


@pytest.fixture
def paced(register_backends):
    register_backends(paced="support.paced:Paced")


@pytest.fixture
def hanging(tmp_path, monkeypatch):
    """Options with which the plug-in hangs. Once it does, the clock jumps to the end of the wait for it."""
    sign, skipped, now, result = tmp_path / "hangs", [], time.time, Future.result

    def result_or_jump(future, timeout=None):
        while not wait([future], 0.05).done:
            if sign.exists():
                sign.unlink()
                skipped.append(float(timeout))
                break
        return result(future, 0)

    monkeypatch.setattr(Future, "result", result_or_jump)
    monkeypatch.setattr(time, "time", lambda: now() + sum(skipped))
    return {"hang": str(sign)}
