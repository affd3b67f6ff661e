"""`verify.outputs` and `padding.mask`."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.export import Dim

import compilespec
from support.building import build, serve
from support.faults import brief, refusal
from support.launching import export, inputs, launch, spec
from support.onnx_models import floats

X = floats(2, 6, 4)
MASK = np.array([[1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0]])
PADDED = {"padding": {"mask": "mask"}}


class Tagger(torch.nn.Module):
    def forward(self, x, mask):
        return {"logits": x * 2, "cache": (x + 1, x + 2), "pooled": (x * mask[..., None]).sum(1)}


def tagger(dynamic=True):
    axes = {0: Dim("batch"), 1: Dim("tokens")}
    given = torch.ones(X.shape), torch.tensor(MASK)
    return torch.export.export(Tagger(), given, dynamic_shapes=(axes, axes) if dynamic else None)


def spoiling(index, where=..., by=np.nan):
    """Only on X, so that the check of a cold compile does not repair it."""

    def spoil(outputs, inputs, device):
        if np.array_equal(inputs[0], X, equal_nan=True):
            outputs[index][where] += by

    return spoil


@pytest.mark.parametrize("outputs", [["logits"], ["output_0"], ["lo*", "pooled"]])
def test_only_the_named_outputs_are_bounded(faulty, outputs):
    faulty(spoiling(1, by=1))
    runner = launch(tagger(), "faulty", tolerance=1e-4, verify={"outputs": outputs}, strict=True)
    runner(X, MASK)
    assert (runner.report["tolerance"].actual, runner.report["verify.outputs"].status) == (0, "confirmed")
    assert "output_1" not in runner.report["verify.outputs"].note
    for counted in ([], ["cache"], ["output_*"]):
        [fault] = refusal(launch(tagger(), "faulty", tolerance=1e-4, verify={"outputs": counted}), X, MASK)
        assert "the output output_1" in fault.message


@pytest.mark.parametrize(("by", "met"), [(0.5, True), (np.inf, False)])
def test_a_written_cache_then_counts_only_if_it_is_not_finite(faulty, by, met):
    def step(self, x):
        self.cache.add_(x)
        return x * 2

    faulty(lambda outputs, *_: [np.add(each, by, out=each) for each in outputs if each[0] == 11])
    model = export(step, torch.zeros(3), buffers={"cache": torch.full((3,), 10.0)})
    chosen = spec("faulty", tolerance=1e-4, verify={"outputs": ["output_0"]})
    assert compilespec.evaluate(chosen, model, [torch.ones(3)]).met is met
    found = compilespec.evaluate(spec("faulty", tolerance=1e-4), model, [torch.ones(3)])
    assert (found.met, found.batches[0].output, found.batches[0].is_write) == (False, "cache", True)


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("metric", ["relative_l2", "max_abs", "cosine", "top1"])
def test_the_error_is_that_of_the_real_tokens_alone(faulty, metric, dynamic):
    noise = floats(*X.shape, seed=1) * 2
    faulty(spoiling(0, by=np.where(MASK[..., None], noise, np.nan)))
    given = spec("faulty", metric=metric, verify={"outputs": ["logits"]}, **PADDED)
    found = compilespec.evaluate(given, tagger(dynamic), [(X, MASK)])
    got, wanted = (X * 2 + noise)[MASK == 1], (X * 2)[MASK == 1]
    norm = np.linalg.norm
    expected = {
        "relative_l2": norm(got - wanted) / norm(wanted),
        "max_abs": np.abs(got - wanted).max(),
        "cosine": 1 - ((got * wanted).sum(1) / norm(got, axis=1) / norm(wanted, axis=1)).min(),
        "top1": np.mean(got.argmax(1) != wanted.argmax(1)),
    }
    assert found.worst == pytest.approx(expected[metric], rel=1e-5) and found.worst > 0


def test_scores_along_the_tokens_are_ranked_without_the_padding(faulty):
    model = export(lambda self, x, mask: x.sum(2) * mask, torch.ones(X.shape), torch.tensor(MASK))
    given = spec("faulty", metric="top1", padding={"mask": "inputs_1"})
    faulty(spoiling(0, MASK == 0, by=100))
    assert compilespec.evaluate(given, model, [(X, MASK)]).errors == [0]
    faulty(spoiling(0, (0, X.sum(2)[0, :4].argmin()), by=100))
    assert compilespec.evaluate(given, model, [(X, MASK)]).errors == [0.5]


def test_an_output_with_the_masks_shape_by_chance_counts_whole(faulty):
    x, mask = X[:, :4], np.array([[1, 1, 1, 0]] * 2)
    faulty(lambda outputs, given, _: np.array_equal(given[0], x) and outputs[3][:, -1].fill(100))
    found = compilespec.evaluate(spec("faulty", **PADDED), tagger(), [(x, mask)])
    assert found.worst > 1 and not found.outputs["output_3"].is_masked


@pytest.mark.parametrize("warm_up", [(X, MASK * 0), (X * np.nan, MASK)], ids=["padding", "nan"])
def test_a_call_that_shows_nothing_confirms_nothing(faulty, warm_up):
    faulty(spoiling(0, by=1))
    runner = launch(tagger(), "faulty", tolerance=1e-4, **PADDED)
    runner(*warm_up)
    assert (runner.report["tolerance"].status, runner.stats.verified) == ("pending", 0)
    assert brief(refusal(runner, X, MASK)) == [("tolerance-exceeded", "tolerance")]


@pytest.mark.filterwarnings("ignore:.*all padding")
def test_a_batch_of_padding_is_no_evidence(faulty, tmp_path):
    faulty(spoiling(0, by=1))
    given, empty = spec("faulty", precision={"compute": "float16"}, **PADDED), (X, MASK * 0)
    found = compilespec.evaluate(given, tagger(), [empty, (X, MASK)])
    assert found.errors[0] == 0 and found.mean == found.worst > 0
    with pytest.warns(compilespec.SpecWarning, match="nothing-held-out"):
        assert compilespec.tune(given, tagger(), [(X, MASK), empty]).error_held_out is None
    for command, more in (
        (compilespec.evaluate, ()),
        (compilespec.tune, ()),
        (compilespec.build, [tmp_path / "b"]),
    ):
        assert brief(refusal(command, given, tagger(), *more, batches=[empty])) == [
            ("bad-batch", "padding.mask")
        ]


def test_an_additive_mask_hides_nothing(faulty):
    faulty(spoiling(0, MASK == 1, by=100))
    assert not compilespec.evaluate(spec("faulty", **PADDED), tagger(), [(X, (MASK - 1) * 10_000)]).met


@pytest.mark.parametrize(
    ("text", "code", "line", "hint"),
    [
        ("verify:\n  outputs:\n    - pooled\n    - logit", "no-such-output", 5, "did you mean 'logits'?"),
        ("verify: {outputs: ['past*']}", "no-such-output", 2, "its outputs are logits, cache, pooled"),
        ("verify: {outputs: [mul]}", "no-such-output", 2, "write output_0"),
        ("padding: {mask: masks}", "input-name", 2, "did you mean 'mask'?"),
        ("verify: {outputs: [pooled]}\npadding: {mask: mask}", "no-effect", 3, "leave it out"),
    ],
)
def test_validate_checks_the_names_against_a_model_and_a_build(tmp_path, write, text, code, line, hint):
    torch.export.save(tagger(), model := tmp_path / "model.pt2")
    for against in (model, tagger(), build(tmp_path / "built", model, "eager")):
        [fault] = compilespec.validate(write(f"backend: eager\n{text}\n"), against)
        assert (fault.code, fault.line) == (code, line) and fault.hint.startswith(hint)


@pytest.mark.parametrize(
    ("shape", "fits"),
    [
        ("b, source, 4", True),
        ("b, 4, source", True),
        ("b, unk, 4", True),
        ("b, target, 4", False),
        ("b, 4", False),
    ],
)
def test_the_masks_axes_are_found_by_their_symbols(write_onnx, shape, fits):
    ports = "float[b, source] ids, float[b, source] mask, float[b, target] decoded"
    model = write_onnx(f"net ({ports}) => (float[{shape}] y) {{ y = com.microsoft.Mix(ids, mask, decoded) }}")
    found = compilespec.validate(spec("onnxruntime", **PADDED), model)
    assert (("no-effect", "padding.mask") not in brief(found)) is fits


def test_both_can_be_set_where_a_build_is_served(faulty, tmp_path):
    folder = build(tmp_path / "built", tagger(), "faulty", batches=[(X, MASK)], tolerance=1e-4)
    faulty(spoiling(0, MASK == 0))
    assert brief(refusal(serve, folder)) == [("tolerance-exceeded", "tolerance")]
    assert serve(folder, "verify.outputs=[cache]", strict=True).report["tolerance"].actual == 0
    assert serve(folder, "padding.mask=mask", strict=True).report["padding.mask"].status == "confirmed"


def test_a_dump_that_renames_them_still_launches_as_its_own_model(tmp_path):
    renamed = [
        {"name": "x", "dtype": "float32", "shape": [2, 6, 4]},
        {"name": "real", "dtype": "int64", "shape": [2, 6]},
    ]
    given = spec(
        "onnxruntime", verify={"outputs": ["logits"]}, profiles=[{"input_sets": [renamed]}], **PADDED
    )
    file, names = tmp_path / "dump.onnx", ["scores", "k", "v", "mean"]
    report = compilespec.dump(given, tagger(), file, batches=[(X, MASK)], output_names=names, strict=True)
    assert report["verify.outputs"].status == report["padding.mask"].status == "confirmed"
    assert [each.name for each in onnxruntime.InferenceSession(file).get_inputs()] == ["x", "real"]
    carried = compilespec.load(file)
    assert (carried.verify.outputs, carried.padding.mask) == (("scores",), "real")
    assert compilespec.launch(file, strict=True).report["padding.mask"].status == "confirmed"


def test_a_spec_that_sets_neither_keeps_its_fingerprint():
    plain = spec("eager")
    assert spec("eager", verify={}, padding={"mask": None}).fingerprint() == plain.fingerprint()
    assert spec("eager", **PADDED).fingerprint() != plain.fingerprint()


def test_a_made_up_mask_hides_nothing(faulty):
    masks = []
    faulty(lambda outputs, given, _: masks.append(given[1]))
    shapes = [*inputs(X.shape), *inputs(MASK.shape, dtype="int64")]
    launch(Tagger().eval(), "faulty", profiles=[{"input_sets": [shapes]}], **PADDED)
    assert masks and all(each.all() for each in masks)
