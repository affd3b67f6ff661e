"""The commands, and a launcher's own parser, on the example launcher's settings."""

import argparse
import json
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import yaml

import compilespec
from compilespec import SpecWarning
from support.faults import ROOT
from support.formats import format_with

APP = ("--cls", "settings:App")


@pytest.fixture(autouse=True)
def launcher(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/launcher", tmp_path / "launcher"))
    monkeypatch.setattr(sys, "path", [".", *sys.path])
    yield __import__("settings")
    del sys.modules["settings"]


def test_each_command_reads_the_class(cli):
    assert cli("validate", "app.yaml", "app-v1.yaml", *APP).exit_code == 0
    assert (
        "did you mean 'eager'" in cli("validate", "app.yaml", *APP, "--set", "compile.backend=egaer").output
    )
    assert "app-v2.yaml:5" in cli("show", "app-v2.yaml", *APP).output
    assert cli("diff", "app-v2.yaml", "app.yaml", "--cls", "settings.py:App").output == "no differences\n"
    assert json.loads(cli("schema", *APP).output)["properties"]["bc_version"]["const"] == 3
    assert "| `digits` | integer ≥ 0 | `4` | How many decimals to keep. |" in cli("docs", *APP).output
    converted = cli("convert", "app-v1.yaml", "--to", "json", *APP, "--set", "signing_key=hunter2")
    assert json.loads(converted.stdout)["requests"] == {"count": 2, "batch_size": 1}
    assert "secret-not-saved" in converted.stderr and "hunter2" not in converted.output


@pytest.mark.parametrize("name", ["settings", "settings:Nothing", "nowhere:App", "settings:timedelta"])
def test_what_is_no_settings_class_is_wrong_usage(cli, name):
    assert cli("show", "app.yaml", "--cls", name).exit_code == 2


def test_upgrade_checks_and_then_writes(cli):
    files, before = ["app-v1.yaml", "app-v2.yaml", "app.yaml"], Path("app-v2.yaml").read_text()
    checked = cli("upgrade", *files, *APP, "--check")
    assert (checked.exit_code, checked.output) == (1, "app-v1.yaml: out of date\napp-v2.yaml: out of date\n")
    assert Path("app-v2.yaml").read_text() == before
    assert cli("upgrade", *files, *APP).exit_code == cli("upgrade", *files, *APP, "--check").exit_code == 0
    assert (
        "  # Keeps the responses short.\n  - kind: round\n    digits: 2\n" in Path("app-v2.yaml").read_text()
    )


def test_the_gate_passes_the_right_migration_and_shows_a_file_for_a_wrong_one(cli, launcher, monkeypatch):
    # The gate takes seconds for each old version, and docs/versions.md passes v2.
    command = [sys.executable, "-m", "pytest", "-q", "test_releases.py", "-k", "not v2.json"]
    assert subprocess.run(command, check=False).returncode == 0
    assert cli("compat", "schemas/v2.json", "schemas/v3.json").exit_code == 1
    monkeypatch.setitem(launcher.App.migrations, 2, lambda old: old)
    result = cli("compat", "schemas/v2.json", *APP)
    assert result.exit_code == 1 and "A file that shows requests.timeout_ms: {bc_version: 2" in result.output


def test_the_hooks_take_a_class(cli):
    for hook in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text()):
        assert cli(*hook["entry"].split()[1:], *APP, "app.yaml").exit_code == 0


def test_each_setting_has_a_flag_with_help(launcher):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    compilespec.add_arguments(parser, cls=launcher.App)
    flags = (
        "--spec app.yaml --requests.batch-size 9 --set requests.count=7 --requests.timeout 2s --compile.lazy"
    )
    args = parser.parse_args([*flags.split(), "--no-compile.precision.keep_io_types", "--model", "mine"])
    with pytest.warns(SpecWarning, match="keep_io_types"):
        app = compilespec.load(args.spec, cls=launcher.App, overrides=args.overrides)
    assert app.requests == launcher.Requests(count=7, batch_size=9, timeout=timedelta(seconds=2))
    assert (app.compile.lazy, args.model) == (True, "mine")
    assert parser.parse_args([]).overrides == []
    assert "How many batches to run. (integer ≥ 1; default: 3)" in " ".join(parser.format_help().split())


def test_a_brief_section_has_one_flag_in_the_help_and_the_rest_work(launcher):
    compilespec.add_arguments(parser := argparse.ArgumentParser(), cls=launcher.App)
    assert "--compile.glow JSON" in parser.format_help() and "--compile.glow." not in parser.format_help()
    assert parser.parse_args(["--compile.glow.saturate-host"]).overrides == [
        "compile.glow.saturate_host=true"
    ]


def test_a_second_spec_wins_with_a_warning():
    parser = argparse.ArgumentParser()
    compilespec.add_arguments(parser)
    with pytest.warns(SpecWarning, match=r"a\.yaml"):
        assert parser.parse_args(["--spec", "a.yaml", "--spec", "b.yaml"]).spec == "b.yaml"


def test_a_description_stays_text(cli, launcher, monkeypatch):
    odd = format_with({"a": (str, compilespec.setting("`|", doc="100% <b>|\n# [x](y)"))})
    monkeypatch.setattr(launcher, "Odd", odd, raising=False)
    row = "| `a` | text | `` '`\\|' `` | 100% \\<b>\\| # [x\\](y) |"
    assert row in cli("docs", "--cls", "settings:Odd").output.splitlines()
    compilespec.add_arguments(parser := argparse.ArgumentParser(), cls=odd)
    assert "100% <b>" in parser.format_help()
