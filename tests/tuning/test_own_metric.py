"""`metric=`, in `evaluate`, `tune` and `search`."""

import math

import numpy as np
import pytest
import torch

import compilespec
from support.faults import refusal
from support.launching import export, spec
from support.outliers import with_outlier

DYNAMIC = {"weights": "int8", "activations": "dynamic"}
ONES = [torch.ones(3)]


def changed_signs(got, expected, inputs):
    return np.mean(np.sign(got["y"]) != np.sign(expected["y"]))


def doubling():
    return export(lambda self, x: {"y": x * 2, "z": x * 3}, torch.ones(3))


def test_it_gets_copies_of_the_arrays_that_count_by_name(faulty):
    def metric(*arguments):
        seen.append([{name: each.tolist() for name, each in side.items()} for side in arguments])
        for side in arguments:
            for each in side.values():
                each.fill(9)
        return np.float32(0.25)

    faulty(lambda outputs, given, _: given[0].all() or outputs[0].fill(7))
    seen, batch = [], torch.tensor([1.0, 1.0, 0.0])
    given = spec("faulty", tolerance=0.3, verify={"outputs": ["y"]}, padding={"mask": "inputs_0"})
    found = compilespec.evaluate(given, doubling(), [batch], metric=metric)
    assert seen == [[{"y": [7, 7, 0]}, {"y": [2, 2, 0]}, {"inputs_0": [1, 1, 0]}]]
    assert (found.errors, found.met, found.metric, batch.tolist()) == ([0.25], True, "metric", [1, 1, 0])


def test_no_nan_passes_whether_it_is_the_backends_or_the_functions(faulty):
    given = spec("faulty", tolerance=1)
    assert compilespec.evaluate(given, doubling(), ONES, metric=lambda *_: math.nan).errors == [math.inf]
    faulty(lambda outputs, *_: outputs[0].fill(np.nan))
    assert compilespec.evaluate(given, doubling(), ONES, metric=lambda *_: 0).errors == [math.inf]


@pytest.mark.parametrize("command", [compilespec.evaluate, compilespec.tune])
@pytest.mark.parametrize(
    ("metric", "said"),
    [
        (lambda got, expected: 0, "raised TypeError"),
        (lambda got, *_: got["logits"], "raised KeyError: 'logits'"),
        (lambda got, *_: got["y"], "returned an array of shape [3]"),
        (lambda *_: None, "returned null"),
        (lambda *_: "0.5", "returned '0.5'"),
        ("top1", "must be a function"),
    ],
)
def test_a_function_that_gives_no_distance_is_an_error(command, metric, said):
    [fault] = refusal(command, spec(precision={"compute": "float16"}), doubling(), ONES, metric=metric)
    assert fault.code == "bad-metric" and said in fault.message


@pytest.mark.usefixtures("forked_candidates")
@pytest.mark.parametrize("command", ["tune", "search"])
def test_a_spec_is_repaired_for_it_and_gets_a_tolerance_that_a_launch_can_check(tmp_path, write, command):
    model, files = with_outlier(tmp_path, batches=6)
    path = write("backend: onnxruntime  # mine\nbackend_options: {intra_op_num_threads: 1}\n")
    given = compilespec.load(path, overrides={"quantization": DYNAMIC})
    vary = {"backend": ["onnxruntime"], "precision.compute": ["float32"]}
    vary |= {f"quantization.{key}": [value] for key, value in DYNAMIC.items()}
    more = {"vary": vary} if command == "search" else {}
    assert compilespec.evaluate(given, model, files, metric=changed_signs).worst > 0.1

    metric = lambda *arguments: 100 * changed_signs(*arguments)  # noqa: E731 (it cannot be pickled)
    result = getattr(compilespec, command)(given, model, files, tolerance=4, metric=metric, **more)
    assert result.met and result.spec.quantization.keep_float and result.batches_held_out == 2
    unseen = compilespec.evaluate(result.spec, model, files[-2:], metric=metric)
    assert result.error_held_out == unseen.worst <= 4

    result.save(path)
    assert "# tuned with the metric <lambda>, to 4;" in path.read_text() and "# mine" in path.read_text()
    built_in = compilespec.evaluate(path, model, files)
    assert built_in.met and built_in.tolerance < 1.5 * built_in.worst


def test_the_commands_import_it(cli, write, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = write("def gap(got, expected, inputs): return abs(got['y'] - expected['y']).max()", "own_gap.py")
    model, _ = with_outlier(tmp_path)
    path = write("backend: onnxruntime\nprecision: {compute: float16}")
    given = "--model", model, "--inputs", tmp_path, "--metric"
    for _ in range(2):
        result = cli("tune", path, *given, f"{file}:gap", "--tolerance", 0.02, "-o", path)
        assert result.exit_code == 0 and "by gap, on 1 batch that had no part" in result.stdout
    assert path.read_text().count("# tuned with the metric gap") == 1
    assert "On 4 batches, by gap" in cli("evaluate", path, *given, "own_gap:gap").stdout
    for wrong in ("top1", "own_gap:nothing", "own_gap:__name__"):
        assert cli("evaluate", path, *given, wrong).exit_code == 2


def test_a_write_that_it_cannot_see_still_counts(faulty):
    def step(self, x):
        self.total.add_(x)
        return x * 2

    faulty(lambda outputs, *_: [each.fill(100) for each in outputs if each[0] == 1])
    model = export(step, torch.zeros(3), buffers={"total": torch.zeros(3)})
    found = compilespec.evaluate(spec("faulty"), model, ONES, metric=lambda *_: 0)
    assert (found.met, found.worst, found.batches[0].output) == (False, math.inf, "total")
