"""A build as a stored format: what is read, what is refused, and what is replaced."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

import compilespec
from compilespec.core.files import checksum
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.manifest import VERSION
from compilespec.runtime.trees import Tree
from support.building import MODEL, build, contents, serve
from support.faults import ROOT, refusal
from support.launching import assert_close, spec

IDS = np.arange(24).reshape(3, 8)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "b"
    compilespec.build(spec("onnxruntime"), MODEL, folder, cache=False)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "b")


def rewrite(folder, **changes):
    """With a checksum that is right."""
    (folder / "manifest.json").write_text(dataclasses.replace(Folder(folder).manifest, **changes).to_json())


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_every_manifest_fits_the_schema(original, cli):
    schema = json.loads((ROOT / "schemas/build.schema.json").read_text())
    current = json.loads(cli("schema", "build").stdout)
    keys = [
        {name: set(part.get("properties", ())) for name, part in (each["$defs"] | {"": each}).items()}
        for each in (schema, current)
    ]
    assert keys[0] == keys[1], "this changes the format of builds: see docs/versions.md"
    assert (ROOT / f"tests/data/released/builds/v{VERSION}").is_dir()
    for path in (
        original / "manifest.json",
        *ROOT.glob(f"tests/data/released/builds/v{VERSION}/*/manifest.json"),
    ):
        jsonschema.validate(json.loads(path.read_text()), schema)


@pytest.mark.parametrize("damage", [flip, os.unlink, lambda path: os.truncate(path, 20)])
def test_any_damage_to_any_file_is_one_error(original, tmp_path, cli, damage):
    for number, name in enumerate(contents(original)):
        folder = shutil.copytree(original, tmp_path / str(number))
        damage(folder / name)
        [fault] = refusal(compilespec.launch, folder)
        assert (fault.code, fault.file) == ("damaged-build", str(folder)) and name.as_posix() in fault.message
        assert [each.code for each in compilespec.validate(folder)] == ["damaged-build"]
        assert cli("inspect", folder).exit_code == 1


def test_a_missing_foreign_or_newer_build_is_one_error(folder, tmp_path, write):
    rewrite(folder, version=VERSION + 1)
    foreign = write('{"name": "an extension"}', "foreign/manifest.json").parent
    (tmp_path / "empty").mkdir()
    for path, code in (
        (folder, "newer-build"),
        (foreign, "cannot-read"),
        (tmp_path / "empty", "cannot-read"),
        (tmp_path / "absent", "cannot-read"),
    ):
        assert [each.code for each in refusal(compilespec.launch, path)] == [code]


def test_a_manifest_that_a_tool_has_reformatted_is_the_same(folder):
    text = json.dumps(json.loads((folder / "manifest.json").read_text()), indent=2, sort_keys=True)
    (folder / "manifest.json").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert compilespec.launch(folder)(IDS).shape == (3, 8, 16)


@pytest.mark.parametrize("name", ["../secret", "parts/../../secret", "{secret}", r"..\secret"])
def test_a_manifest_cannot_point_outside_its_folder(folder, write, name):
    secret = write("text", "secret")
    rewrite(folder, files=Folder(folder).manifest.files | {name.format(secret=secret): checksum(secret)})
    [fault] = refusal(compilespec.launch, folder)
    assert "outside its folder" in fault.message


def test_a_manifest_cannot_have_a_function_called(folder, tmp_path):
    [signature] = Folder(folder).manifest.signatures
    result = Tree("object", (Tree("leaf"),), ("a",), "numpy", "ravel")
    interface = dataclasses.replace(signature.interface, result=result)
    rewrite(folder, signatures=[dataclasses.replace(signature, interface=interface)])
    assert compilespec.launch(folder)(IDS)["a"].shape == (3, 8, 16)


def test_a_build_is_replaced_whole_and_what_its_owner_added_stays(folder):
    (folder / "tokenizer.json").write_text("mine")
    (folder / "parts/notes").write_text("mine")
    flip(folder / "manifest.json")
    build(folder, backend="eager")
    assert compilespec.launch(folder).report["backend"].actual == "eager"
    assert (folder / "tokenizer.json").read_text() == (folder / "parts/notes").read_text() == "mine"
    assert not list(folder.glob("*/*.onnx"))
    assert sorted(path.name for path in folder.parent.iterdir()) == ["b", "cache"]


@pytest.mark.parametrize("name", ["mine/thesis.txt", "mine/manifest.json", "mine/parts/list.txt", "mine"])
def test_nothing_else_is_ever_replaced(tmp_path, write, name):
    path = write("{}", name)
    assert [each.code for each in refusal(build, tmp_path / "mine")] == ["cannot-write"]
    assert path.read_text() == "{}"


def test_a_kill_in_mid_write_leaves_the_old_build(folder, original):
    script = (
        "import os, sys, compilespec; os.fsync = lambda descriptor: os._exit(9);"
        "compilespec.build(compilespec.CompileSpec(backend='onnxruntime'), *sys.argv[1:])"
    )
    model = MODEL.with_suffix(".onnx")  # which needs no torch
    assert subprocess.run([sys.executable, "-c", script, model, folder], check=False).returncode == 9
    assert list(folder.parent.glob(".b.*")) and contents(folder) == contents(original)
    compilespec.build(compilespec.CompileSpec(backend="onnxruntime"), model, folder)
    assert not list(folder.parent.glob(".b.*"))


@pytest.mark.usefixtures("shared_cache")
def test_a_runner_outlives_its_folder_and_never_mixes_two_builds(folder):
    running, waiting = compilespec.launch(folder), serve(folder, "lazy=true")
    before = running(IDS)
    build(folder, replicas=2)
    assert_close(running(IDS), before, 0)
    assert [each.code for each in refusal(waiting, IDS)] == ["model-not-loadable"]
