"""No library reports usage because compilespec imported it."""

import os
import subprocess
import sys

import pytest

SWITCHES = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}


@pytest.mark.parametrize("library", SWITCHES)
@pytest.mark.parametrize(("chosen", "seen"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_at_the_import_unless_the_user_chose(tmp_path, library, chosen, seen):
    """A stand-in is imported, so nothing can be sent."""
    switch = SWITCHES[library]
    (tmp_path / f"{library}.py").write_text(f"import os; print(os.environ.get({switch!r})); os._exit(0)")
    env = {key: value for key, value in os.environ.items() if key != switch} | (
        {switch: chosen} if chosen else {}
    )
    command = [sys.executable, "-u", "-m", "compilespec", "backends", library]
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()[-1] == seen
