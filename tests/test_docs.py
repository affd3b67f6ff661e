"""Runs the examples of the README and the manual, each page in its own copy of examples/.

A `python` block is run, and must print or warn of the lines of an `output` block that follows it. A `yaml`
block with a backend must have no error. In a `console` block, each `$ compilespec` line is run, and must
print the lines below it. In expected lines, `...` stands for any text. A block that starts with `#
NAME.yaml` or `# NAME.py` is written to that file first.
"""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import sys
import types
import warnings

import pytest

import compilespec
from compilespec.spec.glow_table import HOMES
from support.faults import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEED_BACKENDS = {
    "README.md",
    "accuracy.md",
    "backends.md",
    "builds.md",
    "dump.md",
    "fp16.md",
    "in-place.md",
    "int8.md",
    "models.md",
    "onnx.md",
    "own-execution.md",
    "plug-ins.md",
    "reference/builds.md",
    "run.md",
    "speed.md",
    "start.md",
}


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=name_of)(test)


def assert_prints(example, output, expected):
    """Columns may be of any width, as that follows from rows and figures that a page leaves out."""
    for line in filter(str.strip, expected.splitlines()):
        pattern = ".*".join(" +".join(map(re.escape, part.split())) for part in line.split("..."))
        assert re.search(pattern, output), f"{example}\nlacks: {line}\n{output}"


def run_python(block, page, module):
    """Runs the block, and returns what it printed and warned of."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", compilespec.SpecWarning)
        exec(compile(block, name_of(page), "exec"), vars(module))
    return "\n".join([printed.getvalue(), *(str(each.message) for each in caught)])


def run_console(cli, block):
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        program, *arguments = shlex.split(command, comments=True)
        assert program == "compilespec", command
        result = cli(*arguments)
        assert result.exit_code == (1 if re.search(r"\berror:", expected) else 0), (
            f"{command}\n{result.output}"
        )
        assert_prints(command, result.output, expected)


@each_page
@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
@pytest.mark.usefixtures("forked_candidates", "shared_cache")
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    if name_of(page) in NEED_BACKENDS:
        pytest.importorskip("onnxruntime")
    if re.search(r"^\$ .* --interpolate", page.read_text("utf-8"), re.MULTILINE):
        pytest.importorskip("omegaconf")
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # An example sets a variable.
    module = types.ModuleType("docs_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    printed = ""
    for language, block in re.findall(
        r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    ):
        named = re.match(r"# ([\w-]+\.(?:yaml|py))\n", block)
        path = tmp_path / (named[1] if named else "unnamed.yaml")
        if named or language == "yaml":
            path.write_text(block, "utf-8")
        if language == "python":
            printed = run_python(block, page, module)
        elif language == "output":
            assert_prints("the Python block", printed, block)
        elif language == "yaml" and re.search("^backend:", block, re.MULTILINE):
            assert [each for each in compilespec.validate(path) if each.severity == "error"] == []
        elif language == "console":
            run_console(cli, block)


@each_page
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_is_what_the_docs_command_prints(cli):
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    assert page == cli("docs").stdout, "run: compilespec docs > docs/reference.md"


def test_the_manual_maps_each_of_glows_keys():
    page = (ROOT / "docs/reference/glow.md").read_text("utf-8")
    for home in HOMES:
        keys = (home.path, home.loader_key, home.part and f"{home.part}.{home.spec_key}")
        in_snake_case = not home.part and home.path.replace("_", "") == f"glow.{home.loader_key.lower()}"
        assert in_snake_case or f"| {' | '.join(f'`{key}`' if key else '' for key in keys)} |" in page


def test_the_manual_has_every_code_and_no_other():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "compilespec").rglob("*.py"))
    emitted = set(re.findall(r'\b(?:error|warning|report|failing_as|refusal)\(\s*"([a-z0-9-]+)"', source))
    assert (ROOT / "compilespec/cli/codes.txt").read_text("utf-8").split() == sorted(emitted)
    documented = re.findall(
        r"^\| `([a-z][a-z0-9-]+)` \|", (ROOT / "docs/diagnostics.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(documented) == sorted(emitted)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_spec_is_sound_by_itself(path):
    assert compilespec.validate(path) == []


@pytest.mark.parametrize(("spec", "batch"), [("app.yaml", 4), ("app-v2.yaml", 4), ("app-v1.yaml", 1)])
def test_the_example_launcher_runs_from_each_version_of_its_settings(spec, batch, monkeypatch, capsys):
    pytest.importorskip("torch")
    folder = ROOT / "examples/launcher"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("APP_SIGNING_KEY", "abc")
    monkeypatch.setattr(sys, "argv", ["launcher.py", "--spec", str(folder / spec), "--compile.lazy"])
    try:
        runpy.run_path(folder / "launcher.py", run_name="__main__")
    finally:
        sys.modules.pop("settings", None)
    assert re.findall(r"(.*), signed", capsys.readouterr().out) == [
        f"request {number}: ({batch}, 8, 16)" for number in range(2)
    ]
