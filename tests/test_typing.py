"""What mypy and pyright make of a user's code."""

import re
import subprocess
import sys

import pytest

from support.faults import ROOT

MISTAKES = """\
from collections.abc import Mapping
from typing import Literal
from compilespec import Settings, setting
class Mine(Settings):
    a: int = setting("two")
    b: int = setting(2, gee=1)
    c: Literal["x", "y"] = setting("z")
    d: Literal["x", "y"] = setting("x", doc="Fine.")
    e: Mapping[str, float] | None = setting({}, min_length=0)
    f: tuple[int, ...] = setting(min_length=1)
Mine(d=1)
"""
# No public signature names these, and they are most of what mypy would read.
MYPY_INI = """\
[mypy]
follow_imports = silent
[mypy-torch.*,onnx.*,onnx_ir.*,onnxscript.*,openvino.*,executorch.*,matplotlib.*,distributed.*,rich.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def python_blocks(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S)
    )


@pytest.mark.parametrize(
    "checker", [["mypy", "--cache-dir=/dev/null"], ["pyright", "--pythonpath", sys.executable]]
)
def test_a_checker_finds_the_mistakes_and_passes_the_manual(checker, tmp_path):
    pytest.importorskip(checker[0])
    pytest.importorskip("torch")
    backend = re.search(r"from typing import ClassVar\n.*", python_blocks("plug-ins.md"), re.S)[0]
    files = {
        "mistakes.py": MISTAKES,
        "embedding.py": python_blocks("embedding.md"),
        "classes.py": python_blocks("reference/classes.md"),
        "versions.py": python_blocks("versions.md"),
        "backend.py": f"import compilespec\n{backend}\nbackend: compilespec.Backend = Interpreter()\n",
        "settings.py": (ROOT / "examples/launcher/settings.py").read_text("utf-8"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    (tmp_path / "compilespec").symlink_to(ROOT / "compilespec")
    (tmp_path / "mypy.ini").write_text(MYPY_INI)
    result = subprocess.run(
        [sys.executable, "-m", *checker, *files], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    errors = set(re.findall(r"(\w+)\.py:(\d+)[:\d -]*error", result.stdout))
    assert errors == {("mistakes", line) for line in ("5", "6", "7", "11")}, result.stdout + result.stderr
