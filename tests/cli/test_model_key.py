"""A spec that names its model."""

import dataclasses
import shutil

import pytest

import compilespec
from support.faults import ROOT


@pytest.fixture
def named(write, tmp_path):
    write("backend: eager\nmodel: model.pt2  # beside the base\n", "base/base.yaml")
    shutil.copy(ROOT / "examples/model.pt2", tmp_path / "base")
    return write("extends: base/base.yaml\n")


def test_it_is_relative_to_the_file_that_says_it_and_not_in_the_fingerprint(named, tmp_path, monkeypatch):
    spec = compilespec.load(named)
    assert spec.model == tmp_path / "base/model.pt2"
    assert spec.fingerprint() == dataclasses.replace(spec, model=None).fingerprint()
    compilespec.save(spec, tmp_path / "saved.yaml")
    assert "model: base/model.pt2" in (tmp_path / "saved.yaml").read_text()
    monkeypatch.chdir(tmp_path / "base")
    assert compilespec.load(named, overrides=["model=other.pt2"]).model == tmp_path / "base/other.pt2"


def test_validate_checks_against_it_and_the_flag_wins(named, cli, write):
    blocked = ("--set", "fusion.blocklist=[{module: layers.0}]")
    assert cli("validate", named, "--strict", *blocked).exit_code == 0
    assert "no-match" in cli("validate", named, *blocked, "--model", ROOT / "examples/overflow.pt2").stdout
    [fault] = compilespec.validate(write("backend: eager\nmodel: absent.pt2\n"))
    assert (fault.code, fault.path, fault.line) == ("unreadable-model", "model", 2)


@pytest.mark.parametrize(
    "command", [["plan"], ["run", "--strict"], ["bisect"], ["build", "-o", "b"], ["dump", "-o", "d.pt2"]]
)
def test_every_command_takes_it_and_needs_one(named, cli, write, tmp_path, monkeypatch, command):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    assert cli(*command, named).exit_code == 0
    assert cli(*command, write("backend: eager", "bare.yaml")).exit_code == 2


def test_a_dump_is_its_own_model(named, cli, tmp_path):
    pytest.importorskip("torch")
    compilespec.dump(named, output=tmp_path / "d.pt2", strict=True)
    shutil.rmtree(tmp_path / "base")
    assert compilespec.load(tmp_path / "d.pt2").model is None
    assert cli("run", tmp_path / "d.pt2", "--strict").exit_code == 0
