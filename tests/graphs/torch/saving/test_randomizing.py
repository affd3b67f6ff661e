"""`--randomize-weights`."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

from compilespec import dump
from support.dumping import dump_errors, dump_warning, export, make_spec, run_file, weights
from support.models import archive


class Secret(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.head.weight = self.embedding.weight
        self.conv, self.norm, self.unused = nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.Linear(8, 8)
        self.norm.running_mean.normal_()
        self.norm.running_var.copy_(torch.tensor([1e-7, 1e-3, 0.01, 0.02, 0.3, 40]))
        self.gain = nn.Parameter(torch.tensor(0.7310586))
        self.level = nn.Parameter(torch.full((8,), -0.4242424))
        self.constant = torch.randn(8)
        self.register_buffer("scale", torch.randn(100)[:8], persistent=False)
        self.register_buffer("order", torch.randperm(6))
        self.register_buffer("float_order", torch.randperm(6).float())
        self.register_buffer("visible", torch.ones(6, 6).tril())
        self.register_buffer("additive", torch.full((6, 6), -1e9).triu(1))
        self.register_buffer("slopes", torch.randn(6, 6).tril() + torch.full((6, 6), -torch.inf).triu(1))

    def forward(self, ids, noise):
        x = self.norm(self.conv(self.embedding(ids) + noise))  # a line of the author's source
        x = x * self.gain.exp() + self.level + self.constant * self.scale
        x = x[:, self.order][:, self.float_order.long()]
        scores = x @ x.transpose(1, 2) * self.visible + self.additive + self.slopes
        return self.head(scores.softmax(-1) @ x)


STRUCTURE = (
    "order",
    "float_order",
    "visible",
    "additive",
    "norm.weight",
    "norm.bias",
    "norm.num_batches_tracked",
)


@pytest.fixture(scope="module")
def secret(tmp_path_factory):
    torch.manual_seed(0)
    inputs = (torch.randint(32, (2, 6)), torch.randn(2, 6, 8))
    path = tmp_path_factory.mktemp("secret") / "secret.pt2"
    with warnings.catch_warnings(action="ignore"):  # of the weight that is a slice
        torch.export.save(torch.export.export(Secret().eval(), inputs), path)
    return path, inputs


@pytest.fixture(scope="module", params=["onnx", "pt2"])
def shared(request, secret):
    output = secret[0].with_name(f"shared.{request.param}")
    dump(make_spec(), secret[0], output, randomize_weights=True, strict=True)
    return output


def leaked(originals, content):
    """The names of the tensors that have even one element in these bytes."""
    return [
        name
        for name, values in originals.items()
        if any(value.tobytes() in content for value in values.ravel() if value and np.isfinite(value))
    ]


def test_no_original_weight_or_sample_input_is_left(secret, shared):
    source, (_, noise) = secret
    originals = {name: values for name, values in weights(source).items() if name not in STRUCTURE}
    originals["noise"] = noise.numpy()
    assert leaked(originals, source.read_bytes()) == list(originals)
    originals["folded"] = np.exp(originals["gain"])
    assert leaked(originals, shared.read_bytes()) == []


def test_no_stack_trace_or_path_is_left(secret, shared):
    for text in (b"the author's source", __file__.encode(), b"site-packages"):
        assert text in secret[0].read_bytes()
        assert text not in shared.read_bytes()
    assert str(shared.parent).encode() not in shared.read_bytes()


def test_each_weight_stays_within_its_range(secret, shared):
    originals, redrawn = weights(secret[0]), weights(shared)
    for name in originals.keys() & redrawn.keys() - {"gain", "level"}:
        old, new = (values[np.isfinite(values)] for values in (originals[name], redrawn[name]))
        assert old.min() <= new.min() and new.max() <= old.max(), name
    assert (redrawn["norm.running_var"] > 0).all()


def test_a_weight_of_one_value_shrinks_and_keeps_its_sign(secret, shared):
    for name in ("gain", "level"):
        ratio = weights(shared)[name] / weights(secret[0])[name]
        assert ((ratio >= 0.5) & (ratio < 1)).all()


def test_indices_and_masks_still_work(secret, shared):
    originals, redrawn = weights(secret[0]), weights(shared)
    for name in ("order", "float_order", "visible", "additive"):
        np.testing.assert_array_equal(redrawn[name], originals[name])
    np.testing.assert_array_equal(np.isinf(redrawn["slopes"]), np.isinf(originals["slopes"]))
    (output,) = run_file(shared, *secret[1])
    assert output.shape == (2, 6, 32) and np.isfinite(output).all()


def test_the_draws_cannot_be_repeated_without_the_weights(tmp_path):
    ratios = set()
    for gain in (0.25, 0.75):
        program = export(lambda self, x: x * self.gain, torch.ones(2), gain=torch.tensor(gain))
        dump(make_spec(), program, tmp_path / "out.pt2", randomize_weights=True)
        ratios.add(round(weights(tmp_path / "out.pt2")["gain"].item() / gain, 4))
    assert len(ratios) == 2


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.float8_e4m3fn]
)
def test_every_floating_point_type_is_redrawn(tmp_path, dtype):
    weight = torch.linspace(-1, 1, 64).to(dtype)
    program = export(lambda self, x: x * self.w.to(torch.complex64), torch.ones(64), w=weight)
    dump_warning(make_spec(), program, tmp_path / "out.pt2", randomize_weights=True)
    redrawn = torch.export.load(tmp_path / "out.pt2").state_dict["w"]
    assert redrawn.dtype is dtype
    assert (redrawn.to(torch.complex64) != weight.to(torch.complex64)).sum() > 50


def test_quantised_weights_are_not_given_away_in_silence(tmp_path):
    program = export(lambda self, x: x * self.w, torch.ones(3), w=torch.tensor([3, -7, 90], dtype=torch.int8))
    assert dump_warning(make_spec(), program, tmp_path / "out.pt2", randomize_weights=True)[1] == [
        ("weights-exposed", "")
    ]


def test_a_weight_that_cannot_be_redrawn_is_refused(tmp_path):
    assert dump_errors(make_spec(), archive("subclass"), tmp_path / "out.pt2", randomize_weights=True) == [
        ("weights-exposed", "")
    ]
