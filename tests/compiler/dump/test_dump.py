"""The command, its report, and the files that it writes."""

import copy
import errno
import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import onnx
import pytest
import torch

import compilespec
from compilespec import dump
from compilespec.graphs.onnx import saving
from support.dumping import (
    assert_same,
    both_formats,
    dump_errors,
    dump_warning,
    export,
    make_spec,
    ports,
    run_file,
    tensor,
    weights,
)
from support.models import EXAMPLE, archive

SPEC = """
    backend: onnxruntime
    devices: [cuda:3]
    precision: {compute: float16}
    fusion: {blocklist: [aten::gelu]}
    profiles:
      - name: "größe: 1"
        input_sets: [[{name: ids, dtype: int64, shape: [batch, 8]}]]
      - input_sets: [[{name: ids, dtype: int64, shape: [4, 8]}]]
        replicas: 2
"""
DUMP_EVERY_WAY = """
import gc, sys
from compilespec import dump, load

gc.disable()  # for speed
spec, model, stem = sys.argv[1:]
for extension in ("onnx", "pt2"):
    for is_random in (False, True):
        dump(load(spec), model, f"{stem}-{is_random}.{extension}", randomize_weights=is_random)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@both_formats
def test_the_command_reports_each_setting_and_the_spec_travels_in_the_file(cli, write, tmp_path, extension):
    spec, output = write(SPEC), tmp_path / f"out.{extension}"
    flags = ("--profile", "1", "--output-names", "hidden", "--format", "json")
    result = cli("dump", spec, "--model", EXAMPLE, "-o", output, *flags)
    assert result.exit_code == 0
    statuses = {row["path"]: row["status"] for row in json.loads(result.stdout)}
    assert {path for path, status in statuses.items() if status == "no-effect"} == {
        *("backend", "devices", "fusion.blocklist", "profiles[0]", "profiles[1].replicas")
    }
    assert statuses["precision.compute"] == statuses["profiles[1].input_sets[0]"] == "confirmed"
    assert f"{spec}:2:" in result.stderr
    assert ports(output) == (["ids"], ["hidden"])
    assert compilespec.load(output) == compilespec.load(spec)
    assert "aten::gelu" in cli("show", output).stdout


def test_strict_refuses_a_setting_that_a_file_cannot_carry(tmp_path):
    output = tmp_path / "out.pt2"
    assert dump_errors(make_spec(tolerance=0.1), EXAMPLE, output, strict=True) == [("no-effect", "tolerance")]
    assert not output.exists()
    assert dump(make_spec(backend="openvino"), EXAMPLE, output, strict=True)["backend"].status == "no-effect"


@pytest.mark.parametrize(
    ("backend", "warned"), [("NNPI", []), ("elsewhere", [("unknown-backend", "backend")])]
)
def test_a_backend_that_is_not_here_does_not_stop_a_dump(tmp_path, backend, warned):
    assert dump_warning(make_spec(backend=backend), EXAMPLE, tmp_path / "out.pt2")[1] == warned
    assert compilespec.load(tmp_path / "out.pt2").backend == backend


@pytest.mark.parametrize("setting", ["randomize_constants", "write_to_onnx"])
def test_glows_dump_settings_change_nothing_and_the_report_names_the_flag(tmp_path, setting):
    report, warned = dump_warning(
        make_spec(backend="CPU", glow={setting: True}), EXAMPLE, tmp_path / "out.pt2"
    )
    assert warned == [("no-effect", f"glow.{setting}")]
    assert "--randomize-weights" in report[f"glow.{setting}"].note
    assert (weights(tmp_path / "out.pt2")["embedding.weight"] == weights(EXAMPLE)["embedding.weight"]).all()


def test_every_fault_is_reported_at_once(tmp_path):
    spec = make_spec([tensor([2, 9], dtype="int64")])
    assert dump_errors(spec, EXAMPLE, tmp_path / "out.txt", profile="absent", output_names=["a", "b"]) == [
        ("no-such-input-set", "profiles"),
        ("dump-output", ""),
        ("input-shape", "profiles[0].input_sets[0][0].shape[1]"),
        ("output-names", ""),
    ]


@pytest.mark.parametrize("choice", [{"input_set": 1}, {"input_set": -1}, {"profile": 0}, {"profile": "a"}])
def test_a_choice_that_the_spec_does_not_have_is_refused(tmp_path, choice):
    assert dump_errors(make_spec(), EXAMPLE, tmp_path / "out.pt2", **choice) == [
        ("no-such-input-set", "profiles")
    ]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_source_model_is_never_replaced(tmp_path, link):
    source = output = Path(shutil.copy(EXAMPLE, tmp_path))
    if link:
        link(source, output := tmp_path / "link.onnx")
    assert dump_errors(make_spec(), source, output) == [("dump-output", "")]
    assert source.read_bytes() == EXAMPLE.read_bytes()


@pytest.mark.parametrize("name", ["absent/out.pt2", "folder.pt2", "nul\0.pt2"])
def test_an_output_that_cannot_be_written_is_refused(tmp_path, name):
    (tmp_path / "folder.pt2").mkdir()
    assert dump_errors(make_spec(), EXAMPLE, tmp_path / name) == [("cannot-write", "")]


def test_the_same_input_gives_the_same_bytes_in_another_process_and_under_another_name(write, tmp_path):
    spec = write("{backend: eager, precision: {compute: float16}}")
    program = export(
        lambda self, x, y: (self.total + self.fc(x).relu_() + torch.arange(4), y[1:]),
        *(torch.rand(3, 4), torch.rand(5)),
        dynamic_shapes=({0: torch.export.Dim("n")}, {0: torch.export.Dim("m", min=3)}),
        fc=torch.nn.Linear(4, 4),
        total=torch.rand(4),
    )
    torch.export.save(program, tmp_path / "model.pt2")
    command = [sys.executable, "-c", DUMP_EVERY_WAY, spec, tmp_path / "model.pt2", tmp_path / "there"]
    with subprocess.Popen(command, env={**os.environ, "PYTHONHASHSEED": "7"}) as other:
        for name in ("False.onnx", "True.onnx", "False.pt2", "True.pt2"):
            here = tmp_path / f"here-{name}"
            dump_warning(
                compilespec.load(spec), tmp_path / "model.pt2", here, randomize_weights="True" in name
            )
    assert other.returncode == 0
    for here in tmp_path.glob("here-*"):
        assert here.read_bytes() == here.with_name(here.name.replace("here", "there")).read_bytes(), here.name


@both_formats
def test_what_torch_numbers_as_it_goes_stays_out_of_the_bytes(tmp_path, extension):
    for name in ("first", "second"):
        dump(make_spec(), archive("modes"), tmp_path / f"{name}.{extension}")
    assert len(set(contents(tmp_path).values())) == 1


def test_the_addresses_of_modules_stay_out_of_the_bytes(tmp_path):
    first = torch.nn.Sequential(torch.nn.Linear(2, 2))
    for name, module in (("first", first), ("second", copy.deepcopy(first))):
        dump(
            make_spec(), torch.export.export(module, (torch.ones(2),), strict=True), tmp_path / f"{name}.pt2"
        )
    assert len(set(contents(tmp_path).values())) == 1


@both_formats
def test_a_full_disk_leaves_the_earlier_dump(tmp_path, extension):
    output = tmp_path / f"out.{extension}"
    output.write_bytes(b"earlier")
    with files_limited_to(10_000):
        assert dump_errors(make_spec(), EXAMPLE, output) == [("cannot-write", "")]
    assert contents(tmp_path) == {output.name: b"earlier"}


def test_weights_past_the_limit_go_to_external_data_which_is_replaced_atomically(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 50_000)
    output, x = tmp_path / "out.onnx", torch.rand(150)
    first, second = (torch.export.export(torch.nn.Linear(150, 150), (x,)) for _ in range(2))
    report = dump(make_spec(), first, output)
    (data,) = tmp_path.glob("out.onnx.*.data")
    assert output.stat().st_size < 50_000 < data.stat().st_size
    assert data.name in report["--output"].note
    assert_same(run_file(output, x), first.module()(x))
    assert compilespec.load(output) == make_spec()

    def replace_only_data(path, target):
        if target.suffix == ".onnx":
            raise OSError(errno.EIO, "Input/output error")
        os.replace(path, target)  # noqa: PTH105

    earlier = contents(tmp_path)
    with monkeypatch.context() as failing:
        failing.setattr(Path, "replace", replace_only_data)
        assert dump_errors(make_spec(), second, output) == [("cannot-write", "")]
    assert contents(tmp_path) == earlier

    dump(make_spec(), second, output)
    assert_same(run_file(output, x), second.module()(x))
    assert len(contents(tmp_path)) == 2 and not data.exists()


def test_a_spec_is_read_from_a_dump_without_any_framework(tmp_path):
    dump(make_spec(backend="inductor"), archive("tied"), tmp_path / "out.pt2")
    dump(make_spec(backend="openvino"), archive("tied"), tmp_path / "out.onnx")
    code = """if True:
        import sys
        sys.modules["torch"] = sys.modules["onnx"] = None
        import compilespec
        print(compilespec.load("out.pt2").backend, compilespec.load("out.onnx").backend)
        print(compilespec.validate("out.pt2", "out.pt2"))
    """
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "inductor openvino\n[]\n", result.stderr


def test_a_model_that_holds_no_spec_is_explained(write, tmp_path):
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), tmp_path / "bare.onnx")
    for path, code in (
        (EXAMPLE, "no-embedded-spec"),
        (tmp_path / "bare.onnx", "no-embedded-spec"),
        (write("backend: eager", "text.onnx"), "damaged-model"),
        (write(b"", "empty.onnx"), "damaged-model"),
        (tmp_path / "absent.onnx", "unreadable-model"),
    ):
        assert [each.code for each in compilespec.validate(path)] == [code]
