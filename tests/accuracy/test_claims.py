"""Every command judges every device and every write, and says what its claim rests on."""

import shutil

import numpy as np
import pytest
import torch

import compilespec
from compilespec import SpecWarning
from support.building import INPUTS, MODEL, build
from support.faults import brief, refusal
from support.launching import export, inputs, launch, spec
from support.outliers import with_outlier

ONES = torch.ones(3)
STATIC = {"weights": "int8", "activations": "static"}


def test_a_second_device_that_is_wrong_is_found_by_each_command(faulty, tmp_path):
    faulty(lambda outputs, _, device: outputs[0].fill(0) if device == "npu:1" else None)
    given = spec("faulty", devices=["npu:0", "npu:1"], tolerance=1e-3)
    model = export(lambda self, x: x.exp(), ONES)
    wrong = [("tolerance-exceeded", "tolerance")]
    assert brief(refusal(compilespec.launch(given, model), ONES)) == wrong
    assert brief(refusal(compilespec.build, given, model, tmp_path / "built")) == wrong
    assert [each.op for each in compilespec.bisect(given, model).culprits] == ["aten::exp"]
    assert [(each.error, each.device) for each in compilespec.evaluate(given, model, [ONES]).batches] == [
        (1, "npu:1")
    ]


def test_what_tune_meets_a_launch_accepts_though_only_a_write_overflows():
    def step(self, x):
        self.total.add_((x * 300).square())
        return x + 1

    model = export(step, ONES, buffers={"total": torch.zeros(3)})
    given = spec(tolerance=0.01, precision={"compute": "float16"})
    tuned = compilespec.tune(given, model, [ONES, ONES * 2, ONES * 3])
    assert tuned.met and tuned.error_before == np.inf
    runner = compilespec.launch(tuned.spec, model)
    runner(ONES * 2)
    assert runner.report["tolerance"].status == "confirmed"


@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_a_backend_that_fails_on_the_given_inputs_is_an_error(faulty, tmp_path, tolerance):
    faulty(lambda outputs, given, _: 1 / int(given[0][0] < 5))
    given, model = spec("faulty", tolerance=tolerance), export(lambda self, x: x.exp(), ONES)
    for found in (
        refusal(compilespec.build, given, model, tmp_path / "built", batches=[ONES, ONES * 9]),
        refusal(compilespec.evaluate, given, model, [ONES, ONES * 9]),
    ):
        assert brief(found) == [("call-failed", "backend")] and "batches[1]" in found[0].message
    assert not (tmp_path / "built").exists()


def test_with_no_tolerance_a_result_that_is_far_off_on_real_inputs_is_an_error(cli, write, tmp_path):
    model, files = with_outlier(tmp_path)
    static = {"quantization": STATIC | {"calibration": list(map(str, files))}}
    [fault] = refusal(launch, model, "onnxruntime", **static)
    assert fault.code == "wrong-result" and "tune" in fault.hint and "tolerance" in fault.hint
    note = launch(model, "onnxruntime", tolerance=99, **static).report["tolerance"].note
    assert "the calibration inputs (4 batches: 0.npz, 1.npz, 2.npz and 1 more)" in note

    path = write("{backend: onnxruntime, quantization: {weights: int8, activations: dynamic}}")
    for command in (["run"], ["build", "-o", tmp_path / "built"], ["dump", "-o", tmp_path / "dump.onnx"]):
        result = cli(*command, path, "--model", model, "--inputs", files[0])
        assert result.exit_code == 1 and "[wrong-result]" in result.stderr


def test_a_row_names_its_inputs_and_counts_them(cli, write, tmp_path, monkeypatch):
    def row(*arguments):
        result = cli(*arguments)
        assert result.exit_code == 0, result.output
        return next(line for line in result.stdout.splitlines() if line.startswith("tolerance"))

    monkeypatch.chdir(tmp_path)
    for name, seed in (("a", 0), ("b", 1), ("new", 2)):
        np.savez(f"{name}.npz", input_ids=np.random.default_rng(seed).integers(9, size=(2, 8)))
    write(f"backend: onnxruntime\ntolerance: 1e-3\nmodel: {MODEL}")
    given = "spec.yaml", "--inputs", "a.npz", "--inputs", "b.npz"
    for arguments in (("run", *given), ("build", *given, "-o", "built"), ("dump", *given, "-o", "x.onnx")):
        assert row(*arguments).endswith("on the inputs that were given (2 batches: a.npz, b.npz)")
    assert row("run", "built", "--inputs", "new.npz").endswith(
        "on the build's stored inputs (2 batches: a.npz, b.npz)"
    )
    row("build", "spec.yaml", "-o", "bare")
    assert row("run", "bare").endswith("on the sample inputs, stored in the build (1 batch)")
    runner = compilespec.launch("spec.yaml")
    runner(**np.load("new.npz"))
    assert runner.report["tolerance"].note.endswith("on 1 call")


def test_made_up_inputs_that_the_model_refuses_are_not_blamed_on_the_backend(cli, write, write_onnx):
    model = write_onnx("net (int64[2] shape, float[6] x) => (float[a, b] y) { y = Reshape(x, shape) }")
    result = cli("run", write("backend: onnxruntime"), "--model", model)
    assert result.exit_code == 1 and "give real ones with --inputs" in result.stderr


def test_an_input_set_that_is_too_large_to_make_up_is_refused(cli, write, write_onnx):
    model = write_onnx("net (float[a, b] x) => (float[a, b] y) { y = Relu(x) }")
    given = spec("onnxruntime", profiles=[{"input_sets": [inputs((10**6, 10**6))]}])
    compilespec.save(given, path := write(""))
    result = cli("run", path, "--model", model)
    assert result.exit_code == 1 and "[over-limit]" in result.stderr


def test_a_folder_serves_as_its_files_do(cli, write, tmp_path):
    (data := tmp_path / "data").mkdir()
    model, files = with_outlier(data)
    (data / "._0.npz").write_bytes(b"a resource fork")
    files[3].rename(files := data / "3.NPZ")
    files = [*(data / f"{n}.npz" for n in range(3)), files]
    listed, whole = (
        spec("onnxruntime", tolerance=5, quantization=STATIC | {"calibration": list(map(str, each))})
        for each in (files, [data])
    )
    found = compilespec.evaluate(whole, model, data)
    assert [each.name for each in found.batches] == list(map(str, files))
    assert found.errors == compilespec.evaluate(listed, model, files).errors
    compilespec.build(whole, model, built := tmp_path / "built", batches=[data])
    assert "4 batches: 0.npz" in compilespec.launch(listed, built, strict=True).report["tolerance"].note
    with pytest.warns(SpecWarning, match="calibration used every batch"):
        assert compilespec.tune(whole, model, data).error_held_out is None

    compilespec.save(whole, path := write(""))
    assert cli("run", path, "--model", model, "--inputs", files[0], "-o", data / "x.npz").exit_code == 0
    assert brief(refusal(compilespec.launch, whole, built)) == [
        ("needs-new-build", "quantization.calibration")
    ]
    assert brief(compilespec.validate(whole, model)) == [("bad-calibration", "quantization.calibration[0]")]
    shutil.rmtree(data)
    assert brief(compilespec.validate(whole, built)) == [("no-effect", "quantization.calibration")]


def test_no_file_of_a_folder_is_written_over(cli, write, tmp_path):
    (data := tmp_path / "data").mkdir()
    shutil.copy(INPUTS, data / "a.npz")
    result = cli("run", write("backend: eager"), "--model", MODEL, "--inputs", data, "-o", data / "a.npz")
    assert result.exit_code == 2 and (data / "a.npz").read_bytes() == INPUTS.read_bytes()


def test_an_empty_folder_is_an_error(cli, write, tmp_path):
    (data := tmp_path / "data").mkdir()
    assert [each.code for each in refusal(build, tmp_path / "built", batches=data)] == ["unreadable-inputs"]
    assert cli("run", write("backend: eager"), "--model", MODEL, "--inputs", data).exit_code == 1
    given = spec("onnxruntime", quantization=STATIC | {"calibration": [str(data)]})
    assert brief(compilespec.validate(given)) == [("bad-calibration", "quantization.calibration[0]")]


def test_the_row_names_an_input_set_that_has_had_no_call():
    shapes = [{"input_sets": [inputs((rows, 8), dtype="int64") for rows in (1, 2)]}]
    runner = launch(MODEL, tolerance=1e-4, profiles=shapes)
    runner(np.ones((1, 8), np.int64))
    assert runner.report["tolerance"].note.endswith("not yet checked for profiles[0].input_sets[1]")
    runner(np.ones((2, 8), np.int64))
    assert runner.report["tolerance"].note.endswith("on 2 calls")
