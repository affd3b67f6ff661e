"""A hint that gives text to paste removes the fault, and not only the message."""

import dataclasses
import re
import warnings

import pytest
import torch
import torch.nn.functional as F

import compilespec
from support.faults import ROOT, refusal
from support.launching import assert_close, export, launch, spec

MODEL = ROOT / "examples/model.pt2"
EAGER = "backend: eager\n"
BLOCKED = EAGER + "fusion:\n  blocklist:\n  - @\n"
INPUT = EAGER + "profiles: [{input_sets: [[{name: %s, dtype: %s, shape: %s}]]}]"


@pytest.mark.parametrize(
    ("template", "mistake", "advice"),
    [
        ("backend: @", "onxruntime", "did you mean '(.*)'"),
        (EAGER + "@: 2", "replica", "did you mean '(.*)'"),
        (EAGER + "precision: {compute: @}", "flaot32", "did you mean '(.*)'"),
        (EAGER + "devices: @", "cpu", "write a list: (.*)"),
        (EAGER + "devices: [@]", "cpu:1", "write (.*)"),
        (EAGER + "devices: [@]", "cuda_0", "write (.*)"),
        (EAGER + "devices: [@]", "gpu:1", r"write (\S+)"),
        (EAGER + "lazy: @", "'True'", "write (.*), without"),
        (EAGER + "profiles: [{name: @}]", "1.10", "quotes: (.*)"),
        (EAGER + "@", "bc_version: one", "written `(.*)`"),
        (EAGER + "@", "bc_version: 0", "write `(.*)`"),
        ("backend: onnxruntime\nbackend_options: {@: 1}", "intra_op_threads", "did you mean '(.*)'"),
        (BLOCKED, "aten::gleu", r"did you mean (.*)\?"),
        (BLOCKED, "atne::gelu", r"did you mean (.*)\?"),
        (BLOCKED, "aten::add.Tenser", r"did you mean (.*)\?"),
        (BLOCKED, "gelu", r"(aten::\w+)"),
        (BLOCKED, "{module: layers.*.mpl}", "write (.*)"),
        (BLOCKED, "{module_class: Layr}", "write (.*)"),
        (BLOCKED, "{node: gelu_9}", "write (.*)"),
        (EAGER + "fusion: {blocklist: [@]}", "'aten::gelu;aten.linear'", "entry: (aten::gelu, aten::linear)"),
        (INPUT % ("@", "int64", "[2, 8]"), "ids", "write (.*)"),
        (INPUT % ("input_ids", "@", "[2, 8]"), "int32", "write (.*)"),
        (INPUT % ("input_ids", "int64", "[2, @]"), "9", r"write (\d+)"),
    ],
)
def test_the_text_of_a_hint_can_be_pasted(write, template, mistake, advice):
    [fault] = compilespec.validate(write(template.replace("@", mistake)), MODEL)
    pasted = template.replace("@", re.search(advice, fault.hint)[1])
    assert [each for each in compilespec.validate(write(pasted), MODEL) if each.code != "fixed-device"] == []


def pasted_selectors(write, fault, key):
    listed = re.fullmatch(f".*add (.*) to {key}", fault.hint)[1]
    return compilespec.load(write(f"backend: eager\nfusion: {{blocklist: [{listed}]}}")).fusion.blocklist


def rotary(self, positions):
    return (positions.float()[:, None] * self.weight).cos()


@pytest.mark.parametrize(
    ("code", "function", "x", "weight"),
    [
        (
            "fp16-underflow",
            lambda self, x: F.normalize(x.norm(dim=1, keepdim=True).expand(1, 4), dim=1),
            torch.zeros(1, 4),
            1.0,
        ),
        ("fp16-underflow", lambda self, x: x * (x * x + 1e-12).rsqrt(), torch.zeros(2), 1.0),
        ("fp16-underflow", lambda self, x: x * self.weight * 1e9, torch.ones(2), 1e-9),
        ("fp16-overflow", lambda self, x: (x * self.weight).t().relu() / 1000 + 1, torch.ones(2), 1e5),
        (
            "fp16-overflow",
            lambda self, x: (x * 1e6 + 1).sqrt().sin() * 0 + (x * 1e6).log(),
            torch.ones(2),
            1.0,
        ),
        ("fp16-long-reduction", lambda self, x: x.sum().abs() / 1e4, torch.ones(70_000), 1.0),
        ("fp16-large-integers", rotary, torch.arange(4093, 4097), 1.0),
    ],
)
def test_a_float16_hint_repairs_and_half_of_it_keeps_the_warning(write, code, function, x, weight):
    program = export(function, x, weight=torch.full((2,), weight))

    def found(kept):
        diagnostics = compilespec.validate(spec(precision={"compute": "float16", "keep_fp32": kept}), program)
        return [each for each in diagnostics if each.code.startswith("fp16-")]

    assert code in [each.code for each in found([])]
    kept = list(
        dict.fromkeys(each for fault in found([]) for each in pasted_selectors(write, fault, "keep_fp32"))
    )
    assert found(kept) == [] and found(kept[:-1]) != []
    with warnings.catch_warnings(action="ignore"):
        runner = launch(program, precision={"compute": "float16", "keep_fp32": kept})
    assert_close(runner(x), program.module()(x).detach(), 1e-2)


def test_a_mask_or_a_short_range_made_float_is_no_cause_for_a_warning():
    def forward(self, mask):
        return mask.float() * 2 + (torch.arange(2).float() * self.weight).cos()

    assert (
        compilespec.validate(
            spec(precision={"compute": "float16"}),
            export(forward, torch.ones(2).long(), weight=torch.ones(2)),
        )
        == []
    )


def test_positions_reach_a_float32_region_unrounded():
    def forward(self, positions):
        floats = positions.float()
        with torch.autocast("cpu", enabled=False):
            angles = rotary(self, floats)
        return angles * 2

    positions = torch.arange(4093, 4097)
    program = export(forward, positions, weight=torch.ones(2))
    assert_close(
        launch(program, strict=True, precision={"compute": "float16"})(positions),
        program.module()(positions).detach(),
        1e-2,
    )


def test_clip_leaves_the_models_own_infinity_and_saturates_an_overflow():
    x = torch.tensor([-1.0, 300.0])
    program = export(lambda self, x: x.masked_fill(x < 0, -torch.inf) + x * x, x / 300)
    assert launch(program, precision={"compute": "float16", "clip": True})(x).tolist() == [-torch.inf, 65504]


def test_blocking_what_was_left_to_torch_satisfies_strict(write):
    x = torch.ones(2)
    program = export(lambda self, x: x.lgamma() + x.logcumsumexp(0).sin(), x)
    blocked = []
    for _ in ("in the table", "found by the export"):
        [fault] = refusal(launch, program, "onnxruntime", strict=True, fusion={"blocklist": blocked})
        blocked += pasted_selectors(write, fault, "fusion.blocklist")
    assert_close(
        launch(program, "onnxruntime", strict=True, fusion={"blocklist": blocked})(x), program.module()(x)
    )


def test_a_dropout_that_is_always_on_is_told_of_its_argument():
    [fault] = compilespec.validate(
        spec(), export(lambda self, x: F.dropout(x, 0.5, training=True), torch.ones(2))
    )
    assert "training=True" in fault.hint


def test_a_container_class_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    batch_class = dataclasses.make_dataclass("Batch", ["x"])
    batch_class.__module__ = "__main__"
    torch.export.register_dataclass(batch_class, serialized_type_name="example.Batch")
    with monkeypatch.context() as exporting_script:
        exporting_script.setattr("__main__.Batch", batch_class, raising=False)
        program = export(lambda self, batch: batch.x * 2, batch_class(torch.ones(2)))
        torch.export.save(program, tmp_path / "model.pt2")
    torch.utils._pytree._deregister_pytree_node(batch_class)
    [fault] = refusal(launch, tmp_path / "model.pt2")
    assert "Batch" in fault.hint
