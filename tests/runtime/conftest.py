import importlib.util
import sys

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["*test_*.py"]


_PLUGIN = '''
from compilespec import Compiled

groups, calls = [], []


class Recorder:
    """Runs each group with torch, and notes what it is given."""

    requires = ("torch",)
    arrays = "numpy"
    devices = ("npu", "cpu")
    precisions = ("float32", "float16")
    options_schema = {
        "properties": {"level": {"type": "integer"}, "lands_on": {"type": "string"}},
        "additionalProperties": False,
    }

    def version(self):
        return "1"

    def find_devices(self):
        return ["cpu", "npu:0", "npu:1"]

    def compile(self, group, target):
        import torch

        program, number = group.program(), len(groups)
        module = program.module()
        group.cached_file("graph.txt", lambda path: path.write_text(str(program.graph)))
        groups.append((program, target))

        def run(inputs):
            calls.append(number)
            with torch.no_grad():
                return [output.numpy() for output in module(*map(torch.tensor, inputs))]

        return Compiled(run=run, device=target.options.get("lands_on"))
'''


@pytest.fixture
def recorder(tmp_path, monkeypatch, register_backends):
    """The backend `recorder`, installed from outside the package as pip would install it."""
    (tmp_path / "recorder_backend.py").write_text(_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    register_backends(
        recorder="recorder_backend:Recorder", absent="no_such_module:Backend", incomplete="builtins:object"
    )
    yield importlib.import_module("recorder_backend")
    del sys.modules["recorder_backend"]
