"""Each row of the table is needed, and enough. And so is the table, for a sample of torch's operators."""

import math
import multiprocessing
import random
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import compilespec
from compilespec.graphs import known_issues as known_issues
from compilespec.graphs.known_issues.table import KNOWN_ISSUES, LOSES_NAN
from support.faults import ROOT, brief, refusal
from support.launching import ONNX_BACKENDS, assert_close, cloned, export, launch, spec
from support.onnx_cases import case, cases
from support.operators import DTYPES, judge, operators

pytestmark = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
T = torch.tensor
X = torch.linspace(-3, 4, 36).reshape(1, 1, 6, 6)
BIG, INTS, NAN = T([-200.0, -18.0, 100.0]), T([20_000_003, -7, 1_700_000_123]), T([[math.nan, 1.0, -1.0] * 8])


class Transposed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.weight.t(), x * self.weight


class Repeated(torch.nn.Module):
    dynamic_shapes = ({0: torch.export.Dim.AUTO},)

    def forward(self, x):
        return x.repeat(1, x.shape[0], 2, 2)


def blind_attention(x):
    mask = torch.ones(6, 6, dtype=torch.bool).tril(-1)
    return F.scaled_dot_product_attention(x, x, x, mask)


# By each row's first operator, and its place among the rows that start with that one.
EXAMPLES = {
    "": [
        (lambda x: torch.fft.rfft(x).angle(), X + 1),
        (lambda x: (x.bfloat16() @ x.bfloat16()).float(), X),
        (lambda x: ((x + 1e-6) ** 2 - x**2) / 1e-6, X.double()),
        (lambda x: x.var(), torch.ones(0)),
    ],
    "abs": [(lambda x: torch.fft.rfft(x).abs(), X)],
    "add": [
        (lambda x: x + x, T([200], dtype=torch.uint8)),
        (lambda p: torch.log(1 - p + 1e-9), T([1.0, 0.5])),
    ],
    "to": [(lambda x: x.bfloat16().float(), X * 77)],
    "_sample_dirichlet": [None],
    "div": [
        (
            lambda x, y: [torch.div(x, y, rounding_mode=each) for each in ("floor", "trunc")],
            INTS[:1] * T([6, -7, 9]),
            INTS[:1],
        )
    ],
    "soft_margin_loss": [(F.soft_margin_loss, BIG, torch.ones(3))],
    "pow": [(lambda x: x**x, T([3, 17, 23]))],
    "angle": [(torch.angle, T([-1, 1]))],
    "avg_pool1d": [
        (lambda x: F.avg_pool2d(x, 2), X.long()),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), X),
        (lambda x: F.avg_pool1d(x, 6, 3, 2, ceil_mode=True), X.reshape(1, 4, 9)),
    ],
    "bitwise_left_shift": [(torch.bitwise_right_shift, T([-9, 9]), T([1, 2]))],
    "logaddexp": [(lambda x: [torch.logaddexp(x, x * 2), torch.logaddexp2(x, x * 2)], BIG)],
    "log_sigmoid": [(F.logsigmoid, BIG)],
    "binary_cross_entropy_with_logits": [(F.binary_cross_entropy_with_logits, BIG, torch.ones(3))],
    "logcumsumexp": [(lambda x: x.logcumsumexp(0), BIG)],
    "atan2": [(torch.atan2, T([0.0, -0.0, 0.0, 1.0, -1.0]), T([-1.0, -1.0, 0.0, 0.0, 2.0]))],
    "clamp": [(lambda x: [x.clamp(min=0), x.clamp(max=0.5)], T([-math.inf, -1.0, math.inf]))],
    "scaled_dot_product_attention": [(blind_attention, X)],
    "embedding": [None],  # test_refusals.py has those with none
    "_assert_async": [None],
    "t": [(Transposed(), BIG)],
    "argmax": [(lambda x: x.argmax(keepdim=True), X), (lambda x: x.argmax(1), NAN.flip(1))],
    "linalg_norm": [(lambda x: torch.linalg.norm(x, -2, keepdim=True), BIG)],
    "hardtanh": [(lambda x: F.hardtanh(x, -3.0, -1.0).relu(), X)],
    "cross_entropy_loss": [(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.5), X[0, 0], T([0] * 6))],
    "scatter_reduce": [
        (lambda x, at: torch.ones(3).scatter_reduce(0, at, x, "mean", include_self=False), BIG, T([0, 0, 1]))
    ],
    "batch_norm": [(lambda x, a, b: F.batch_norm(x, a, b, training=True), X, torch.zeros(1), torch.ones(1))],
    "_upsample_bilinear2d_aa": [
        (lambda x: F.interpolate(x**3, 2, mode="bilinear", antialias=True, align_corners=True), X)
    ],
    "nonzero": [(torch.nonzero, T(1.0))],
    "linspace": [(lambda a: torch.logspace(a, 2, 1), T(1.0))],
    "max_pool1d": [(lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), torch.ones(1, 1, 5, 5))],
    "fft_hfft": [(lambda x: torch.fft.irfft(x, 10, 1), X[0, 0].expand(2, 6, 6).clone())],
    "cosine_similarity": [(lambda a, b: F.cosine_similarity(a, b, 0), T(2.0), T(1.0))],
    "gather": [(lambda x, at: x.scatter_add(0, at, x), T(2.0), T(0))],
    "pad": [(lambda x: F.pad(x, (1, 1, -6, 2), "replicate"), X)],
    "conv_transpose1d": [(lambda x: F.conv_transpose2d(x, x, output_padding=1, dilation=2), X)],
    "amax": [(lambda x: [x.amax(), *x.aminmax(keepdim=True)], X)],
    "fmax": [(lambda x, y: [torch.fmax(x, y), torch.fmin(x, y)], BIG, T([math.nan, 0.0, 0.0]))],
    "copysign": [(torch.copysign, BIG, T([-0.0, 1.0, -1.0]))],
    "diagonal_scatter": [(lambda x, y: x.diagonal_scatter(y, 3, 2, 3), X, BIG.reshape(1, 1, 3))],
    "index_reduce": [(lambda x, at: x.index_reduce(0, at, x * 2, "amax"), BIG, T([0, 0, 1]))],
    "median": [(lambda x: [x.median(), x.nanmedian()], X)],
    "softmax": [(lambda x: x.softmax(0, dtype=torch.float32), T([1, 2]))],
    "relu": [(lambda x: [x.relu(), x.softmax(1)], NAN)],
    "repeat": [(Repeated(), torch.arange(120.0).reshape(2, 3, 4, 5))],
    # The names of ONNX's own cases
    "onnx::Attention": ["attention_local_window"],
    "onnx::BitShift": ["bitshift_left_int8_overflow"],
    "onnx::DFT": ["dft_rfft"],
    "onnx::LSTM": ["lstm_with_peepholes"],
    "onnx::MaxPool": ["maxpool_2d_ceil_output_size_reduce_by_one"],
    "onnx::Resize": ["resize_downsample_scales_linear_antialias"],
    "onnx::SpaceToDepth": ["spacetodepth_crd_mode_example"],
    "onnx::Tile": ["tile"],
    "onnx::NonMaxSuppression": ["nonmaxsuppression_iou_threshold_boundary"],
    "onnx::Pad": [None],
    "onnx::Bernoulli": [None],
    "onnx::TopK": ["top_k_same_values"],
    "onnx::Unique": ["unique_not_sorted_single_output"],
}


def example_of(issue):
    def first(each):
        return min(each.ops.split()) if "randn" in each.ops else [*each.ops.split(), ""][0]

    return EXAMPLES[first(issue)][[each for each in KNOWN_ISSUES if first(each) == first(issue)].index(issue)]


def results(issue, backend, cache=True):
    if isinstance(name := example_of(issue), str):
        [(inputs, expected)] = case(name).data_sets
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            onnx.save(case(name).model, file.name)
            runner = launch(file.name, backend, cache=cache)
            return runner, list(runner(*inputs).values()), expected
    function, *inputs = example_of(issue)
    if isinstance(function, torch.nn.Module):
        program = torch.export.export(
            function, tuple(inputs), dynamic_shapes=getattr(function, "dynamic_shapes", None)
        )
    else:
        program = export(lambda self, *given: function(*given), *cloned(inputs))
    runner = launch(program, backend, cache=cache)
    return runner, runner(*cloned(inputs)), function(*cloned(inputs))


def bound_of(issue):
    """ONNX's cases were worked out in float64, and give this bound themselves."""
    return 1e-3 if isinstance(example_of(issue), str) else 1e-4


def is_right_by_itself(issue, backend):
    """With the row taken out of the table, and with nothing left to torch."""
    others = {op: [each for each in rows if each is not issue] for op, rows in known_issues._BY_OP.items()}
    with (
        mock.patch.dict(known_issues._BY_OP, others),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        try:
            assert_close(*results(issue, backend, cache=False)[1:], bound_of(issue))
        except (AssertionError, compilespec.SpecError):
            return False
    return not any("left-to-torch" in str(each.message) for each in caught)


def backends_of(issue):
    return [each for each in ONNX_BACKENDS if each in issue.where] or list(ONNX_BACKENDS)


CHECKED = [issue for issue in KNOWN_ISSUES if example_of(issue)]
ON_SOME_PROCESSORS = ("rounds to bfloat16 in another way",)


@pytest.mark.parametrize(
    ("issue", "backend"),
    [(issue, backend) for issue in CHECKED for backend in backends_of(issue)],
    ids=lambda each: each if isinstance(each, str) else f"{each.ops[:12]} {each.fault[:30]}",
)
@pytest.mark.usefixtures("shared_cache")
def test_with_its_row_an_operator_comes_out_right(issue, backend):
    if issue.remedy == LOSES_NAN:  # The example is its sample too, so the cold check may have left it out.
        try:
            assert_close(*results(issue, backend)[1:])
        except compilespec.SpecError as refused:
            assert "holds a NaN" in str(refused)
        return
    runner, found, expected = results(issue, backend)
    assert_close(found, expected, bound_of(issue))
    is_beyond_its_limits = (issue.remedy, backend) in [
        ("modulus", "openvino"),
        ("divide_integers", "openvino"),
    ]
    assert bool(runner._verifier.dispatcher.jobs[0].plan.left_out) == (
        issue.remedy == "torch" or is_beyond_its_limits
    )


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.usefixtures("shared_cache")
def test_a_value_is_still_itself_after_it_was_asked_whether_it_is_finite(backend, dtype):
    def function(self, x, y):
        tests = (torch.isnan, torch.isinf, torch.isfinite, torch.isposinf, torch.isneginf)
        products = [x * (y + n) for n in range(len(tests) + 1)]
        chosen = [
            torch.where(test(each), each / 2, each + y) for test, each in zip(tests, products, strict=False)
        ]
        return [*chosen, products[-1].nan_to_num(0, 1, 2) + products[-1]]

    x, y = T([math.inf, -math.inf, math.nan, 0.5, -3.0], dtype=dtype), torch.ones(5, dtype=dtype)
    assert_close(launch(export(function, x, y), backend)(x, y), function(None, x, y))


def needless_rows():
    """In a process of its own, which forks for each row, as a backend may crash."""
    cases()  # once, for all the children
    for issue in (each for each in CHECKED if each.fault not in ON_SOME_PROCESSORS):

        def check(issue=issue):
            sys.exit(0 if all(is_right_by_itself(issue, backend) for backend in backends_of(issue)) else 1)

        child = multiprocessing.get_context("fork").Process(target=check)
        child.start()
        child.join()
        if child.exitcode == 0:
            yield f"{issue.ops}: {issue.fault}"


@pytest.mark.parametrize("op", ["logcumsumexp", "atan2", "soft_margin_loss"])
def test_without_its_row_an_operator_comes_out_wrong(op):
    [issue] = known_issues._BY_OP[op]
    assert not all(is_right_by_itself(issue, backend) for backend in backends_of(issue))


@pytest.mark.sweep
def test_no_row_is_needless():
    script = (
        "import runpy, sys; sys.path.insert(0, sys.argv[2]); rows = runpy.run_path(sys.argv[1]); "
        "rows['torch'].set_num_threads(1); rows['results'](rows['CHECKED'][4], 'onnxruntime', False); "
        "print(list(rows['needless_rows']()))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, __file__, ROOT / "tests"], text=True) == "[]\n"
    )


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_every_draw_of_random_numbers_is_another(backend):
    x = torch.zeros(16)
    runner = launch(
        export(lambda self, x: (x + torch.randn_like(x), x + torch.randn_like(x)), x), backend, replicas=2
    )
    assert len({each.numpy().tobytes() for _ in range(3) for each in runner(x)}) == 6
    assert "random" in runner.report["tolerance"].note


def test_validate_and_plan_give_the_reason_and_a_dump_refuses(cli, write, tmp_path):
    torch.export.save(export(lambda self, x: x.logcumsumexp(0) + 1, BIG), model := tmp_path / "model.pt2")
    [found] = compilespec.validate(spec("onnxruntime"), model)
    assert found.code == "left-to-torch" and "overflows" in found.message
    assert "overflows" in cli("plan", write("backend: onnxruntime"), "--model", model).stdout
    assert compilespec.validate(spec("eager"), model) == []
    assert brief(refusal(compilespec.dump, spec("eager"), model, tmp_path / "out.onnx")) == [
        ("export-failed", "")
    ]


def test_an_operator_that_fails_to_export_is_left_to_torch_and_a_warm_launch_knows_it(tmp_path, monkeypatch):
    torch.export.save(
        export(lambda self, x: (x.abs() + 1).lgamma().sin(), BIG), model := tmp_path / "model.pt2"
    )
    for _ in ("cold", "warm"):
        with pytest.warns(compilespec.SpecWarning, match=r"torch will run lgamma \(aten::lgamma\):"):
            assert_close(launch(model, "onnxruntime")(BIG), (BIG.abs() + 1).lgamma().sin(), 1e-4)
        monkeypatch.setattr("compilespec.graphs.torch.exporting.to_onnx.to_onnx", None)
    lazy = launch(model, "onnxruntime", strict=True, lazy=True)
    assert [brief(refusal(lazy, np.ones(3, np.float32))) for _ in range(2)] == [
        [("left-to-torch", "backend")]
    ] * 2


def assert_never_wrong(names):
    found = [each for name in names for dtype in DTYPES for each in judge(name, dtype, ONNX_BACKENDS)]
    assert [each for each in found if each.verdict == "wrong"] == []
    assert sum(each.verdict == "right" for each in found) > len(found) / 2


def test_torchs_own_samples_of_an_operator_are_never_wrong():
    assert_never_wrong(["cumsum"])


@pytest.mark.sweep
def test_a_seeded_sample_of_torchs_operators_is_never_wrong():
    assert_never_wrong(random.Random(0).sample(sorted(operators()), 8))
