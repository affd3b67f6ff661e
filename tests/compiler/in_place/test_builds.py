"""`record`, and a module whose calls go to a build."""

import copy
import pickle

import numpy as np
import pytest
import torch

import compilespec
from compilespec import SpecError, SpecWarning, record, report_of
from compilespec.accuracy.batches import read_batches
from support.launching import spec
from support.pipelines import Net, Scaled, Tagger

pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")


def features(rows, length):
    return {"ids": torch.randint(16, (rows, length)), "mask": torch.ones(rows, length)}


@pytest.fixture
def tagger(tmp_path):
    """It has had some calls, which are in tmp_path/calls."""
    torch.manual_seed(0)
    module = Tagger().eval()
    with record(module, tmp_path / "calls") as files:
        for rows, length in ((1, 5), (3, 1), (1, 7)):
            module(features(rows, length), scale=None, return_dict=True)
    assert len(files) == 3 and "forward" not in vars(module)
    return module


def test_calls_are_saved_as_they_were_made_once_each_and_within_the_limits(tagger, tmp_path):
    [first, *_] = read_batches(tmp_path / "calls")
    assert first.kwargs["return_dict"] is True and first.kwargs["features"]["ids"].shape == (1, 5)
    given = [features(2, 4), features(2, 9000), *(features(2, 3) for _ in range(5))]
    with record(tagger, tmp_path / "calls", max_batches=3, max_bytes=10_000) as files:
        for each in (given[0], *given):
            tagger.forward(each)
    assert [each.name for each in files] == ["00003.npz", "00004.npz", "00005.npz"]
    assert np.load(files[1])["features_ids"].shape == (2, 3)


def test_what_cannot_be_saved_is_said(tagger, tmp_path):
    with pytest.warns(SpecWarning, match="was not called"), record(tagger, tmp_path):
        pass
    with pytest.warns(SpecWarning, match="cache is a set"), record(tagger, tmp_path):
        tagger(features(1, 2), cache=set())


def test_the_axes_that_differ_among_the_batches_are_dynamic(tagger, tmp_path):
    own = spec(
        "onnxruntime",
        quantization={"weights": "int8", "activations": "static", "calibration": [tmp_path / "calls"]},
    )
    assert compilespec.evaluate(own, tagger, tmp_path / "calls").worst < 0.1
    compilespec.build(own, tagger, tmp_path / "built", batches=tmp_path / "calls", strict=True)
    expected = tagger(given := features(4, 9), return_dict=True)["logits"]
    found = compilespec.launch(tmp_path / "built")(given, return_dict=True)["logits"]
    assert 0 < (found - expected).norm() / expected.norm() < 0.1


def test_the_calls_of_a_module_go_to_its_build(tagger, tmp_path, caplog):
    compilespec.build(spec("onnxruntime"), tagger, tmp_path / "built", batches=tmp_path / "calls")
    expected = tagger(given := features(2, 6), return_dict=True)["logits"].detach()
    caplog.set_level("INFO", "compilespec"), caplog.clear()
    compilespec.compile(tagger, tmp_path / "built", strict=True)
    for module in (tagger, copy.deepcopy(tagger), pickle.loads(pickle.dumps(tagger))):
        with torch.profiler.profile() as profile:
            module(given, None, return_dict=True)
        torch.testing.assert_close(module(given, return_dict=True)["logits"], expected)
    with torch.profiler.profile() as profile:
        tagger(given, return_dict=True)
    assert (
        "aten::linear" not in {each.key for each in profile.key_averages()} and "Tracing" not in caplog.text
    )
    assert report_of(tagger)["backend"].status == "confirmed"
    with pytest.raises(SpecError, match="return_dict was fixed at true"):
        tagger(given, return_dict=False)
    with pytest.raises(SpecError, match="traced without scale"):
        tagger(given, 2.0, return_dict=True)
    tagger.head.bias.data.add_(1)
    with pytest.raises(SpecError, match="weights have changed"):
        tagger(given, return_dict=True)
    with pytest.raises(SpecError, match="other weights"):
        compilespec.compile(Tagger().eval(), tmp_path / "built")


def test_a_flag_that_says_what_tracing_assumed_is_accepted(tagger, tmp_path):
    compilespec.build(spec(), torch.export.export(tagger, (given := features(2, 3),)), tmp_path / "built")
    compilespec.compile(tagger, tmp_path / "built")
    assert isinstance(tagger(given, return_dict=False), tuple)
    with pytest.raises(SpecError, match="traced without return_dict"):
        tagger(given, return_dict=True)


def test_static_int8_in_place_is_calibrated_by_the_recorded_calls(tmp_path):
    net = Net().eval()
    batches = [torch.randn(rows, 8) for rows in (30, 40)]
    with record(net, tmp_path / "calls"):
        expected, _ = (net(each).detach() for each in batches)
    static = {"weights": "int8", "activations": "static", "calibration": [tmp_path / "calls"]}
    compilespec.compile(net, spec("onnxruntime", quantization=static))
    assert 0 < (net(batches[0]) - expected).norm() / expected.norm() < 0.05
    assert {report_of(net)[f"quantization.{key}"].status for key in static} == {"confirmed"}
    with pytest.warns(SpecWarning, match="no batch of calibration reached"):
        net(torch.randn(1, 8))


def test_the_mask_and_the_outputs_go_by_the_modules_own_names(tagger):
    settings = {"tolerance": 1e-5, "padding": {"mask": "features_mask"}, "verify": {"outputs": ["logits"]}}
    compilespec.compile(tagger, spec(**settings), strict=True)
    for _ in range(2):
        tagger(features(2, 5), return_dict=True)
    assert {report_of(tagger)[path].status for path in ("tolerance", "padding.mask", "verify.outputs")} == {
        "confirmed"
    }


def test_a_none_that_is_not_the_default_is_recorded(tmp_path):
    module = Scaled().eval()
    with record(module, tmp_path / "calls"):
        expected = module(given := torch.randn(3, 4), times=None)
    compilespec.build(spec(), module, tmp_path / "built", batches=tmp_path / "calls")
    torch.testing.assert_close(compilespec.compile(module, tmp_path / "built")(given, times=None), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copying_and_compiling_while_recording(tmp_path, duplicate):
    net = Net().eval()
    with record(net, tmp_path) as files:
        twins = [duplicate(net), duplicate(compilespec.compile(net, spec(), strict=True))]
        net(torch.randn(3, 8))
        for twin in twins:
            twin.scale.zero_()
            assert not twin(torch.randn(3, 8)).any()
    assert len(files) == 1 and report_of(net)["graphs"].actual == report_of(twins[1])["graphs"].actual == 1


@pytest.fixture
def served(tmp_path):
    module = Scaled().eval()
    with record(module, tmp_path / "calls"):
        module(torch.randn(3, 4)), module(torch.randn(5, 4))
    compilespec.build(spec(), module, tmp_path / "built", batches=tmp_path / "calls")
    return compilespec.compile(module, tmp_path / "built", strict=True)


def test_a_module_in_training_mode_is_checked_against_its_build_at_the_first_call(served, tmp_path):
    other = compilespec.compile(Scaled(), tmp_path / "built").eval()
    for _ in range(2):
        with pytest.raises(SpecError, match="other weights"):
            other(torch.randn(3, 4))
    compilespec.compile(served.train(), tmp_path / "built").eval()(torch.randn(3, 4))


CHANGES = {
    "linear has changed": lambda module: setattr(module, "linear", torch.nn.Linear(4, 4).eval()),
    "linear.bias has changed": lambda module: setattr(module.linear, "bias", None),
    "factor has changed": lambda module: setattr(module, "factor", 5.0),
    "config.shift has changed": lambda module: setattr(module.config, "shift", 0),
    "config.rope.scales has changed": lambda module: module.config.rope["scales"].insert(0, 2.0),
    "config.bounds.0.high has changed": lambda module: setattr(module.config.bounds[0], "high", 0.0),
    "weights have changed": lambda module: module.linear.weight.data[1, 2].add_(1),
    "hook on linear would never fire": lambda module: module.linear.register_forward_hook(print),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_that_the_build_lacks_is_refused(served, tmp_path, message):
    served.register_forward_hook(lambda *_: None)
    served.tokenizer.words["new"] = 1
    with record(served.train().eval().to("cpu"), tmp_path / "more"):
        served(torch.randn(3, 4))
    CHANGES[message](served)
    with pytest.raises(SpecError, match=message):
        served(torch.randn(3, 4))


def test_a_shallow_copy_is_checked_against_the_build_and_is_not_recorded(served, tmp_path):
    with record(served, tmp_path / "more") as files:
        same, other = copy.copy(served), copy.copy(served)
        torch.testing.assert_close(same(torch.ones(3, 4)), served(torch.ones(3, 4)))
        same(torch.zeros(3, 4))
    assert len(files) == 1
    other.factor = 5.0
    with pytest.raises(SpecError, match="another model"):
        other(torch.ones(3, 4))


def test_recording_leaves_nothing_on_a_module_or_in_its_pickle(tmp_path):
    names = set(vars(net := Net().eval()))
    with record(net, tmp_path):
        net(torch.ones(2, 8))
        assert b"compilespec" not in pickle.dumps(net)
    assert set(vars(net)) == names


@pytest.mark.parametrize("flag", ["clip", "clip_many"])
def test_a_flag_that_matters_only_for_other_inputs_is_refused(served, flag):
    with pytest.raises(SpecError, match=f"traced without {flag}"):
        served(torch.zeros(3, 4), **{flag: True})
