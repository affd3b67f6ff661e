"""No command writes over a file that it reads, or takes anything from a file that it rewrites."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import compilespec
from support.faults import refusal

pytest.importorskip("onnxruntime")
from support.building import contents
from support.onnx_models import floats, two_layers


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, write, write_onnx):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    write_onnx(two_layers(), "project/model.onnx", external=True)
    Path("real").mkdir()
    np.savez("real/a.npz", x=floats(4, 16))
    write("backend: onnxruntime\nmodel: model.onnx\n", "project/base.yaml")
    write(
        "extends: base.yaml\nquantization: {weights: int8, activations: static, calibration: [real]}",
        "project/spec.yaml",
    )
    return folder


@pytest.mark.parametrize("output", ["real/a.npz", "weights.data", "base.yaml", "link", "hard"])
@pytest.mark.parametrize(
    "command",
    [
        ["run"],
        ["bisect"],
        ["tune", "--inputs", "real"],
        ["search", "--inputs", "real"],
        ["convert", "--to", "yaml"],
    ],
)
def test_no_output_replaces_what_the_spec_reads(cli, project, command, output):
    Path("link").symlink_to("weights.data")
    os.link("real/a.npz", "hard")
    before = contents(project)
    assert cli(*command, "spec.yaml", "-o", output).exit_code in (1, 2)
    assert contents(project) == before


def test_nor_a_part_of_a_build_and_nor_does_python(cli, project):
    compilespec.build("base.yaml", output="built")
    tuned = compilespec.tune("spec.yaml", batches="real", tolerance=1)
    before = contents(project)
    assert cli("run", "built", "-o", "built/parts/0-sample-0.npz").exit_code == 2
    assert cli("convert", "built", "--to", "yaml", "-o", "built/spec.yaml").exit_code == 1
    assert cli("convert", "spec.yaml", "--to", "yaml", "-o", "spec.yaml").exit_code == 1
    for write, *arguments in (
        (tuned.save, "base.yaml"),
        (compilespec.dump, "base.yaml", "built/parts/0-0.onnx", "model.onnx"),
        (compilespec.build, "base.yaml", "built/parts/0-0.onnx", "built"),
    ):
        assert refusal(write, *arguments)[0].code in ("cannot-write", "dump-output")
    assert contents(project) == before


def test_a_build_is_made_again_from_its_own_spec_and_a_model_in_its_folder(project):
    compilespec.build("base.yaml", output="built")
    for name in ("model.onnx", "weights.data"):
        shutil.move(name, "built/parts")
    Path("built/parts/mine/empty").mkdir(parents=True)
    compilespec.build("built", "built/parts/model.onnx", "built")
    assert (
        compilespec.validate("built", "built/parts/model.onnx") == []
        and Path("built/parts/mine/empty").is_dir()
    )


def test_the_working_folder_is_not_replaced(project, monkeypatch):
    Path("out").mkdir()
    monkeypatch.chdir("out")
    assert "working folder" in refusal(compilespec.build, "../base.yaml", output=".")[0].message
    assert not any(Path().iterdir())


@pytest.mark.parametrize("was_replaced", [False, True])
def test_what_a_kill_left_aside_is_cleared_with_nothing_lost(project, was_replaced):
    compilespec.build("base.yaml", output="built")
    (project / "built/tokenizer.json").write_text("mine")
    (shutil.copytree if was_replaced else shutil.move)("built", ".built.0123456789ab.old")
    compilespec.build("base.yaml", output="built")
    assert (project / "built/tokenizer.json").read_text() == "mine" and not list(project.glob(".built*"))


def test_a_json_spec_that_is_tuned_in_place_keeps_its_base(cli, project):
    (file := project / "half.json").write_text(
        '{"extends": "base.yaml", "precision": {"compute": "float16"}}'
    )
    assert cli("tune", file, "--inputs", "real", "--set", "tolerance=0.02", "-o", file).exit_code == 0
    assert json.loads(file.read_text()) == {
        "extends": "base.yaml",
        "precision": {"compute": "float16"},
        "tolerance": 0.02,
    }


class Job(compilespec.Settings):
    bc_version = 2
    migrations = {1: lambda old: old.move("a", "b")}  # noqa: RUF012
    b: int = 0


def test_an_upgrade_keeps_the_owner_and_writes_nothing_if_a_file_has_a_hard_link(project):
    for name in ("a.yaml", "b.yaml"):
        (project / name).write_text("bc_version: 1\na: 5\n")
    owner = (1234, 1234) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("a.yaml", *owner)
    os.link("b.yaml", "twin")
    before = contents(project)
    assert "hard link" in refusal(compilespec.upgrade, ["a.yaml", "b.yaml"], cls=Job)[0].message
    assert contents(project) == before
    assert compilespec.upgrade(["a.yaml"], cls=Job)
    assert (Path("a.yaml").stat().st_uid, Path("a.yaml").stat().st_gid) == owner


def test_a_full_disk_is_an_error_with_no_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "compilespec", "run", "base.yaml"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
        check=False,
    )
    assert done.returncode == 1 and "[cannot-write]" in done.stderr and "Traceback" not in done.stderr
