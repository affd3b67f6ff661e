import json
import logging
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
import torch

import compilespec
from support.building import INPUTS, MODEL, build
from support.faults import brief, refusal
from support.launching import export, spec
from support.onnx_models import floats
from support.outliers import with_outlier

INT8 = {"quantization": {"weights": "int8", "activations": "dynamic"}}


@pytest.fixture
def outlier(tmp_path):
    (folder := tmp_path / "data").mkdir()
    return *with_outlier(folder, batches=7), folder


def test_the_errors_of_a_spec_and_of_its_build_are_those_that_a_script_gets(outlier, tmp_path):
    model, files, folder = outlier
    built = build(tmp_path / "built", model, batches=files[:1], tolerance=99, **INT8)
    runner, source = compilespec.launch(built), onnxruntime.InferenceSession(model)
    pairs = [(runner(**np.load(each)).y, source.run(None, dict(np.load(each)))[0]) for each in files]
    errors = [np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]
    for subject in (spec("onnxruntime", tolerance=99, **INT8), built):
        found = compilespec.evaluate(subject, model, folder)
        assert found.errors == pytest.approx(errors, rel=1e-4) and found.met
        assert (found.mean, found.worst) == pytest.approx((np.mean(errors), max(errors)), rel=1e-4)
        assert found.outputs["y"].name == str(files[np.argmax(errors)])
    assert not compilespec.evaluate(built, model, folder, tolerance=np.median(errors)).met


def test_it_is_the_build_that_is_judged_and_not_its_spec(tmp_path):
    one, other = (
        export(lambda self, x: x * self.w, torch.ones(3), w=torch.full((3,), w)) for w in (2.0, 4.0)
    )
    built = build(tmp_path / "built", one, "eager")
    assert compilespec.evaluate(built, other, [torch.ones(3)]).errors == [0.5]
    for model in (MODEL, None):
        assert [each.code for each in refusal(compilespec.evaluate, built, model, [torch.ones(3)])] == [
            "not-a-model"
        ]


def test_a_module_is_traced_for_the_shapes_of_its_first_batches(tmp_path):
    module, batches = torch.nn.Linear(4, 2).eval(), ({"input": floats(rows, 4)} for rows in (2, 3) * 5 + (9,))
    found = compilespec.evaluate(spec("onnxruntime", metric="max_abs"), module, batches)
    assert len(found.errors) == 11 and found.worst < 1e-5 and found.metric == "max_abs"


@pytest.mark.filterwarnings("error::compilespec.SpecWarning")
def test_many_batches_take_the_memory_of_one(write_onnx, caplog):
    model = write_onnx("net (float[n] x) => (float[n] y) { y = Relu(x) }")

    def peak(count):
        tracemalloc.start()
        batches = ({"x": floats(2**16, seed=seed)} for seed in range(count))
        found = compilespec.evaluate(spec("onnxruntime", metric="max_abs"), model, batches)
        assert len(found.errors) == count
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with caplog.at_level(logging.INFO, "compilespec"):
        peak(1)
    assert "Compared 1 batch" in caplog.text
    assert peak(200) < 1.5 * peak(3)


def test_every_faulty_batch_is_named_in_one_pass(tmp_path):
    np.savez(misfit := tmp_path / "misfit.npz", ids=np.ones(2))
    found = refusal(compilespec.evaluate, spec(), MODEL, [INPUTS, misfit, tmp_path / "absent.npz"])
    assert [(each.code, each.file) for each in found] == [
        ("call-mismatch", str(misfit)),
        ("unreadable-inputs", str(tmp_path / "absent.npz")),
    ]


@pytest.mark.parametrize("function", [lambda self, x: x + torch.rand(3), lambda self, x: (-x).sqrt()])
def test_a_source_that_shows_nothing_is_refused(function):
    found = refusal(compilespec.evaluate, spec(), export(function, torch.ones(3)), [torch.ones(3)])
    assert brief(found) == [("bad-reference", "")]


def test_the_command_prints_the_worst_and_exits_1_beyond_the_tolerance(cli, write, outlier, tmp_path):
    model, files, folder = outlier
    path = write("backend: onnxruntime\nquantization: {weights: int8, activations: dynamic}")
    given = "evaluate", path, "--model", model, "--inputs", folder
    result = cli(*given, "--set", "tolerance=99", "--format", "json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["met"], len(found["errors"])) == (0, True, 7)
    assert "Compared 7 of 7 batches" in result.stderr

    result = cli(*given, "--tolerance", sorted(found["errors"])[4], "--plot", plot := tmp_path / "errors.svg")
    assert result.exit_code == 1 and "on 2 of 7 batches [tolerance-exceeded]" in result.stderr
    assert result.stdout.splitlines()[1].startswith(str(files[np.argmax(found["errors"])]))
    assert f"mean {found['mean']:.3g}, worst {found['worst']:.3g}" in result.stdout
    assert ElementTree.parse(plot) and "2 beyond it" in plot.read_text()


def test_an_infinite_error_is_valid_json_and_can_be_drawn(cli, write, faulty, tmp_path):
    faulty(lambda outputs, *_: outputs[0].fill(np.nan))
    given = "evaluate", write("backend: faulty"), "--model", MODEL, "--inputs", INPUTS
    result = cli(*given, "--format", "json", "--plot", tmp_path / "errors.png")
    assert json.loads(result.stdout, parse_constant=pytest.fail)["errors"] == ["Infinity"]
    assert result.exit_code == 1 and "[wrong-result]" in result.stderr and (tmp_path / "errors.png").exists()


def test_a_generator_may_fill_one_buffer_again_and_again():
    def batches(buffer):
        for value in range(10):
            yield buffer.fill_(value)

    found = compilespec.evaluate(
        spec(), torch.nn.Tanh().eval(), batches(torch.ones(3)), metric=lambda *sides: sides[2]["input"][0]
    )
    assert found.errors == list(range(10))
