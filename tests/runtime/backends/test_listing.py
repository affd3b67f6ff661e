"""`compilespec backends`."""

import json
import sys

import openvino
import pytest

from support.backends import SMALL, validate


def test_each_backend_is_listed_with_its_devices_or_with_what_installs_it(cli, recorder, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    listed = {each["name"]: each for each in json.loads(cli("backends", "--format", "json").stdout)}
    assert (listed["openvino"]["version"], listed["openvino"]["install"]) == (openvino.__version__, None)
    assert listed["recorder"]["devices"] == ["cpu", "npu:0", "npu:1"]
    assert "no_such_module" in listed["absent"]["fault"]
    assert "not installed: pip install 'compilespec[executorch]'" in cli("backends").stdout


def test_a_name_adds_the_options(cli):
    text = cli("backends", "ONNXRuntime").stdout
    assert all(each in text for each in ("ORT_ENABLE_BASIC", "Threads within", "session.use_env_allocators"))
    assert "device_id" not in text
    assert "CPUExecutionProvider" in text
    assert "no options" in cli("backends", "eager").stdout
    missing = cli("backends", "openvin")
    assert (missing.exit_code, "did you mean 'openvino'" in missing.stderr) == (1, True)


@pytest.mark.parametrize("name", ["onnxruntime", "executorch"])
def test_a_plug_in_cannot_take_the_name_of_one_of_ours(register_backends, name):
    register_backends(**{name: "support.recorder:Recorder"})
    assert validate(name, SMALL, host=True) == [("name-taken", "backend")]
    assert validate(name, devices=["npu:0"]) == [("unsupported", "devices[0]")]
