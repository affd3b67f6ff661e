"""Each kind of failure in a tiny model. Every repair is confirmed by launching the tuned spec."""

import dataclasses
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import compilespec
from compilespec import CompileSpec, Selector, SpecError, SpecWarning, tune
from compilespec.accuracy.metrics import largest_error
from compilespec.tuning.float16 import narrowing


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def spec_of(compute="float16", profiles=(), **precision):
    data = {"backend": "eager", "precision": {"compute": compute, **precision}, "profiles": list(profiles)}
    return CompileSpec.from_dynamic(data)


def random_batches(*shape, scale=1.0, count=3):
    return [(torch.randn(*shape) * scale,) for _ in range(count)]


def tuned(module, batches, spec=None, **options):
    """The result, and the codes of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = tune(spec or spec_of(), module, batches, **options)
    return result, [each.message.diagnostic.code for each in caught if each.category is SpecWarning]


def refusal(*arguments, **options):
    with pytest.raises(SpecError) as caught:
        tuned(*arguments, **options)
    return [(each.code, each.file or each.path) for each in caught.value.diagnostics]


def launched_error(spec, module, batch):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", SpecWarning)
        return largest_error([compilespec.launch(spec, module, cache=False)(*batch)], [module(*batch)])


def repaired(module, batches, spec=None, **options):
    result, _ = tuned(module, batches, spec, **options)
    assert result.met
    assert result.error_before > result.tolerance
    assert launched_error(result.spec, module, batches[-1]) == pytest.approx(result.error_held_out, abs=1e-6)
    return result


def entries(result):
    return [finding.selector for finding in result.findings]


def kinds(result):
    return {finding.kind for finding in result.findings}


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def then_linear(function, width=8):
    return nn.Sequential(Lambda(function), nn.Linear(width, 8, bias=False))


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12)


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm = Norm()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8, bias=False))
        self.mlp[0].weight.data *= 100
        self.mlp[2].weight.data *= gain

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    """Only the middle block's second projection overflows."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(0.01), Block(1e4), Block(0.01))
        self.norm = Norm()

    def forward(self, x):
        return self.norm(self.blocks(x))


class Attention(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.query, self.masked = nn.Linear(8, 8), masked

    def forward(self, x, keep):
        return self.masked(self.query(x) @ x.transpose(1, 2), keep[:, None, :]).softmax(-1) @ x


def test_an_overflow_in_one_layer_is_repaired_in_all_and_every_entry_is_needed():
    module, batches = Stack(), random_batches(4, 8)
    result = repaired(module, batches)
    assert entries(result) == [
        Selector(module_class="Norm"),
        Selector(module="blocks.*.mlp.2"),
        Selector(op="aten::add", module_class="Block"),
    ]
    assert kinds(result) == {"overflow"}
    projection = result.findings[1]
    assert (projection.module, projection.path) == ("blocks.1.mlp.2", "precision.keep_fp32[1]")
    assert projection.peak > 65504
    assert projection.source.endswith("return x + self.mlp(self.norm(x))")
    assert result.weight_share == pytest.approx(144 / 272)
    assert result.operator_share == pytest.approx(6 / 32)
    assert (result.batches_searched, result.batches_held_out) == (2, 1)
    assert {peak.layer for peak in result.peaks} == {"blocks.0", "blocks.1", "blocks.2", "norm"}
    for dropped in entries(result):
        rest = compilespec.Precision(compute="float16", keep_fp32=tuple(set(entries(result)) - {dropped}))
        assert launched_error(dataclasses.replace(result.spec, precision=rest), module, batches[0]) > 0.01


def test_underflow_is_found():
    result = repaired(nn.Sequential(Norm(), nn.Linear(8, 8)), random_batches(4, 8, scale=1e-5))
    assert entries(result) == [Selector(module_class="Norm")]
    assert result.weight_share == 1


def test_an_epsilon_that_vanishes_on_one_row_is_underflow():
    batches = [(x * torch.tensor([[1], [1], [1], [0]]),) for (x,) in random_batches(4, 8)]
    result = repaired(then_linear(lambda x: x / (x.abs().amax(-1, keepdim=True) + 1e-12)), batches)
    assert kinds(result) == {"underflow"}


def test_a_tiny_product_is_underflow():
    result = repaired(then_linear(lambda x: (x * x * x).abs().log()), random_batches(4, 8, scale=1e-3))
    assert kinds(result) == {"underflow"}


def test_a_long_sum_that_overflows_is_a_reduction():
    batches = [(torch.rand(8, 20_000) * 10,) for _ in range(2)]
    result = repaired(then_linear(lambda x: x.sum(-1) / 20_000), batches)
    assert (result.findings[0].kind, result.findings[0].node) == ("reduction", "sum_1")


def test_digits_lost_in_a_long_running_sum_are_a_reduction():
    batches = [(torch.rand(4096),) for _ in range(2)]
    result = repaired(then_linear(lambda x: x.cumsum(0).diff()[-8:]), batches)
    assert kinds(result) == {"reduction"}


def test_a_long_mean_is_kept_though_the_cpu_hides_its_running_sum():
    batches = [(torch.rand(1, 512, 512),) for _ in range(2)]
    result, _ = tuned(then_linear(lambda x: x.mean((1, 2)), width=1), batches)
    assert result.error_before < 0.01
    assert [(finding.kind, finding.node) for finding in result.findings] == [("reduction", "mean")]


def test_the_search_finds_what_no_range_explains():
    # 500 radians are in range, but float16 has them to a quarter of a radian.
    result = repaired(then_linear(lambda x: (x.relu() * 500).sin()), random_batches(4, 8))
    assert kinds(result) == {"rounding"}
    assert result.weight_share == 1


def test_bfloat16_is_tuned_for_its_lack_of_digits():
    module, batches = then_linear(lambda x: (x + 20) - 20), random_batches(4, 8)
    result = repaired(module, batches, spec_of("bfloat16"))
    assert result.spec.precision.compute == "bfloat16"
    assert entries(result) == [Selector(module_class="Lambda")]
    assert tuned(module, batches)[0].findings == ()


def test_an_op_with_no_16_bit_kernel_is_kept():
    result = repaired(
        then_linear(torch.linalg.inv), [(torch.eye(8) + x,) for (x,) in random_batches(8, 8, scale=0.1)]
    )
    assert kinds(result) == {"unsupported"}


@pytest.mark.parametrize(
    "masked",
    [
        lambda scores, keep: scores + (1 - keep) * torch.finfo(torch.float32).min,
        lambda scores, keep: scores.masked_fill(keep == 0, -1e9),
        lambda scores, keep: scores + keep.log(),
    ],
)
def test_masks_and_healthy_infinities_are_not_blamed(masked):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.norm = Attention(masked), Norm()

        def forward(self, x, keep):
            return self.norm(self.attention(x, keep) * 1000)

    keep = torch.tensor([[1.0, 1, 1, 1], [1, 1, 0, 0]])
    result = repaired(Net(), [(x, keep) for (x,) in random_batches(2, 4, 8)])
    assert entries(result) == [Selector(module_class="Norm")]
    assert max(peak.magnitude for peak in result.peaks if peak.layer.startswith("attention")) < 100


def test_a_row_that_is_masked_throughout_is_explained_as_such():
    module = Attention(lambda scores, keep: torch.add(scores * 20, (1 - keep) * -1e30, alpha=2))
    keep = torch.tensor([[1.0, 1, 1, 1], [0, 0, 0, 0]])
    assert "mask" in kinds(repaired(module, [(x, keep) for (x,) in random_batches(2, 4, 8)]))


def test_an_overflow_that_does_no_harm_is_not_kept():
    module = nn.Sequential(Lambda(lambda x: (x**3).tanh() * x), Norm(), nn.Linear(8, 8))
    assert entries(repaired(module, random_batches(4, 8, scale=300))) == [Selector(module_class="Norm")]


def test_an_overflow_inside_a_branch_is_found():
    module = then_linear(
        lambda x: torch.cond(x.amax() > 0, lambda y: (y * y).sqrt(), lambda y: y.abs(), (x,))
    )
    result = repaired(module, random_batches(4, 8, scale=1000))
    assert kinds(result) == {"overflow"}
    assert result.weight_share == 1


def test_a_weight_that_launch_would_refuse_is_kept_though_no_batch_reads_it():
    module = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8))
    module[0].weight.data[3] *= 1e6
    batches = [(torch.tensor([0, 1]),), (torch.tensor([2, 1]),)]
    result, _ = tuned(module, batches)
    assert [(finding.kind, finding.module) for finding in result.findings] == [("overflow", "0")]
    assert launched_error(result.spec, module, batches[0]) < 0.01


def test_integer_outputs_are_compared_too():
    result = repaired(Lambda(lambda x: (x.relu() * x).argmax(-1)), random_batches(4, 8, scale=1e4))
    assert result.error_after == 0


def test_a_model_with_no_modules_is_answered_in_node_names():
    module = Lambda(lambda x: (x.tanh() * 1000 * x * 1000).log1p())
    batches = [(x.abs(),) for (x,) in random_batches(4, 8)]
    program = torch.export.export(module, batches[0])
    for node in program.graph.nodes:
        node.meta.update(nn_module_stack={}, stack_trace=None) if node.op == "call_function" else None
    result, _ = tuned(program, batches)
    assert result.met
    assert entries(result) == [Selector(node="mul_2"), Selector(op="aten::log1p")]
    assert {(finding.module, finding.source) for finding in result.findings} == {("", "")}


def test_a_sound_model_is_left_alone():
    result, codes = tuned(nn.Linear(8, 8), random_batches(4, 8))
    assert (result.met, result.spec, result.findings, codes) == (True, spec_of(), (), [])
    assert result.weight_share == result.operator_share == 1


def test_the_users_entries_stay_and_are_not_repeated():
    own = [{"module": "blocks.0.mlp.0"}, {"module_class": "Norm"}]
    result = repaired(Stack(), random_batches(4, 8), spec_of(keep_fp32=own))
    assert result.spec.precision.keep_fp32 == (*spec_of(keep_fp32=own).precision.keep_fp32, *entries(result))
    assert len(result.findings) == 2


def test_a_tolerance_finer_than_the_type_is_not_met_by_keeping_everything():
    result, _ = tuned(nn.Sequential(Norm(), nn.Linear(8, 8)), random_batches(4, 8, scale=1e3), tolerance=1e-7)
    assert not result.met
    assert 1e-7 < result.error_after < 0.01
    assert result.weight_share == 1


def test_an_output_beyond_the_range_cannot_be_met_with_16_bit_outputs():
    module, batches = Lambda(lambda x: x * x), random_batches(4, 8, scale=1e3)
    result, _ = tuned(module, batches, spec_of(keep_io_types=False))
    assert (result.met, result.error_after) == (False, math.inf)
    result, codes = tuned(module, batches)
    assert (result.met, result.operator_share, codes) == (True, 0, ["no-effect"])


def test_a_held_out_batch_that_fails_joins_the_search_and_no_longer_counts_as_unseen():
    batches = [(torch.randn(4, 8),), (torch.randn(2, 8) * 1000,)]
    result, codes = tuned(nn.Sequential(Norm(), nn.Linear(8, 8)), batches)
    assert codes == ["held-out-failed", "nothing-held-out"]
    assert (result.met, result.error_held_out, result.batches_searched) == (True, None, 2)
    assert entries(result) == [Selector(module_class="Norm")]


def test_a_repeated_batch_is_no_unseen_batch():
    x = np.ones((4, 8), np.float32)
    result, codes = tuned(nn.Linear(8, 8), [{"input": x}, [x]])
    assert codes == ["bad-batch", "nothing-held-out"]
    assert result.error_held_out is None


def test_a_float32_spec_is_tuned_for_float16_to_its_own_tolerance():
    spec = CompileSpec(backend="onnxruntime", devices=("cuda:3",), tolerance=0.02)
    result, codes = tuned(nn.Linear(8, 8), random_batches(4, 8), spec)
    assert (codes, result.tolerance) == (["float16-assumed"], 0.02)
    assert result.spec == dataclasses.replace(spec, precision=compilespec.Precision(compute="float16"))


def test_entries_go_into_the_list_that_is_in_force_for_each_batch():
    def profile(rows, **precision):
        return {"input_sets": [[{"dtype": "float32", "shape": [rows, 8]}]], "precision": precision}

    profiles = [profile(2), profile(3, keep_fp32=[]), profile(4, compute="float32"), profile(5)]
    module = nn.Sequential(Norm(), nn.Linear(8, 8))
    batches = [batch for rows in (2, 3, 4) for batch in random_batches(rows, 8, scale=1e3, count=2)]
    result, codes = tuned(module, batches, spec_of(profiles=profiles))
    paths = [finding.path for finding in result.findings]
    assert paths == ["precision.keep_fp32[0]", "profiles[1].precision.keep_fp32[0]"]
    assert codes == ["not-tuned"] * 3
    assert launched_error(result.spec, module, batches[3]) <= result.error_held_out + 1e-6 < 0.01
    assert refusal(module, batches[4:], spec_of(profiles=profiles)) == [
        ("not-tuned", "profiles[2].precision.compute")
    ]


def test_a_search_that_runs_out_of_trials_says_so_and_still_passes(monkeypatch):
    monkeypatch.setattr(narrowing, "MOST_TRIALS", 3)
    result, codes = tuned(Stack(), random_batches(4, 8))
    assert (result.met, codes) == (True, ["search-cut-short"])


def test_a_model_that_is_no_reference_for_itself_is_refused():
    batches = [(-torch.ones(4, 8),)]
    assert refusal(Lambda(torch.sqrt), batches) == [("bad-reference", "batches[0]")]
    assert refusal(Lambda(torch.rand_like), batches) == [("bad-reference", "batches[0]")]


def test_every_bad_batch_is_reported_by_name(tmp_path):
    program = torch.export.export(nn.Embedding(4, 8), (torch.tensor([0, 1]),))
    batches = [
        {"inptu": torch.tensor([0, 1])},
        (torch.tensor([0]),),
        (torch.ones(2),),
        (torch.tensor([0, 9]),),
    ]
    codes = ["call-mismatch"] * 3 + ["call-failed"]
    assert refusal(program, batches) == [(code, f"batches[{index}]") for index, code in enumerate(codes)]
    found = refusal(
        program, [7, tmp_path / "absent.npz"], spec_of(keep_fp32=[{"node": "x"}]), tolerance=math.nan
    )
    assert [code for code, _ in found] == ["bad-value", "bad-batch", "unreadable-inputs", "no-match"]
    assert refusal(program, []) == [("bad-batch", "")]


@pytest.mark.parametrize("name", ["model.pt2", "model.ONNX"])
def test_a_tuned_spec_is_not_saved_over_a_model(tmp_path, name):
    model = tmp_path / name
    model.write_bytes(b"weights")
    result, _ = tuned(nn.Linear(4, 4), random_batches(2, 4))
    with pytest.raises(SpecError) as caught:
        result.save(model)
    assert [each.code for each in caught.value.diagnostics] == ["cannot-write"]
    assert model.read_bytes() == b"weights"
