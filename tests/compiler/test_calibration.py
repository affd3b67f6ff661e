"""Calibration files, as the checks of a model and of a build see them."""

import shutil

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import compilespec
from compilespec.compiler import calibration
from support.faults import ROOT, brief

MODEL, PATH = ROOT / "examples/model.onnx", "quantization.calibration"


@pytest.fixture
def static(write, tmp_path):
    shutil.copy(ROOT / "examples/inputs.npz", tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", input_ids=np.ones((2, 8), np.int64))
    return write("""
        backend: onnxruntime
        quantization: {weights: int8, activations: static, reduce_range: true, calibration: [a.npz, b.npz]}
    """)


@pytest.mark.parametrize("model", [None, MODEL])
def test_a_check_reads_each_file_once(static, monkeypatch, model):
    reads, read = [], calibration.read_arrays
    monkeypatch.setattr(calibration, "read_arrays", lambda path: reads.append(path) or read(path))
    assert (compilespec.validate(static, model), len(reads)) == ([], 2)


def test_a_build_confirms_only_files_that_it_has_compared(static, tmp_path):
    compilespec.build(static, MODEL, folder := tmp_path / "built")
    assert compilespec.launch(static, folder, strict=True).report[PATH].status == "confirmed"
    (tmp_path / "a.npz").unlink()
    assert brief(compilespec.validate(static, folder)) == [("no-effect", PATH)]
    with pytest.warns(compilespec.SpecWarning, match=r"a\.npz"):
        assert compilespec.launch(static, folder).report[PATH].status == "no-effect"
    np.savez(tmp_path / "b.npz", input_ids=np.zeros((2, 8), np.int64))
    assert brief(compilespec.validate(static, folder)) == [("needs-new-build", PATH)]


def test_files_given_to_a_build_that_was_not_calibrated_have_no_effect():
    folder = ROOT / "tests/data/released/builds/v1/onnxruntime"
    assert brief(compilespec.validate(folder, overrides=[f"{PATH}=a.npz"])) == [("no-effect", PATH)]
