"""Each backend: its options, its devices, and what it reads back."""

import functools
import json
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode

import compilespec
from compilespec.model.magnitudes import numpy_dtype
from compilespec.runtime.backends import find_backend, inductor, openvino
from compilespec.runtime.torch import private
from support.backends import ALL_BACKENDS, SMALL, X, quiet, validate
from support.faults import brief, refusal
from support.launching import assert_close, export, launch, spec
from support.models import CUDA


def test_what_a_backend_cannot_do_is_an_error():
    assert validate("openvino", devices=["cuda:0"], host=True) == [("unsupported", "devices[0]")]
    assert validate("onnxruntime", precision={"compute": "bfloat16"}) == [
        ("unsupported", "precision.compute")
    ]
    assert validate("onxruntime", host=True) == [("unknown-backend", "backend")]


def test_a_glow_backend_validates_and_is_refused_at_launch_with_those_that_run():
    assert validate("Interpreter") == []
    (fault,) = refusal(launch, SMALL, "Interpreter")
    assert fault.code == "backend-unavailable"
    assert all(name in fault.hint for name in ALL_BACKENDS)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert validate("openvino") == []
    (fault,) = refusal(launch, SMALL, "openvino")
    assert (fault.code, fault.hint) == ("backend-unavailable", "pip install 'compilespec[openvino]'")


def test_a_backend_from_another_package_is_validated_and_launched(recorder):
    assert validate("recorder", backend_options={"levl": 1}) == [("unknown-option", "backend_options.levl")]
    runner = launch(SMALL, "recorder", backend_options={"level": 3}, devices=["any"])
    assert_close(runner(X), launch(SMALL)(X))
    assert recorder.groups[0][1].options == {"level": 3}
    assert runner.report["backend_options.level"].status == "passed"
    assert runner.report["devices"].actual == ["npu:0"]


@pytest.mark.parametrize("name", ["absent", "incomplete"])
def test_a_broken_entry_point_is_an_error(recorder, name):
    assert validate(name) == [("backend-unavailable", "backend")]


def test_onnxruntime_computing_float16_in_float32_is_reported():
    settings = {"precision": {"compute": "float16"}, "backend_options": {"gpu_mem_limit": 1000}}
    with pytest.warns(compilespec.SpecWarning) as caught:
        runner = launch(SMALL, "onnxruntime", **settings)
    expected = [("no-effect", "backend_options.gpu_mem_limit"), ("substituted", "precision.compute")]
    assert brief(each.message.diagnostic for each in caught) == expected
    assert runner.report["precision.compute"].actual == "float32"
    assert re.search(r"no float16 kernel for \d+ of \d+ nodes", runner.report["precision.compute"].note)
    assert brief(refusal(launch, SMALL, "onnxruntime", strict=True, **settings)) == expected


def test_openvino_capping_threads_is_reported_from_the_cache_too():
    for _ in range(2):
        with pytest.warns(compilespec.SpecWarning):
            report = launch(SMALL, "openvino", backend_options={"INFERENCE_NUM_THREADS": 4096}).report
        assert report["backend_options.INFERENCE_NUM_THREADS"].status == "substituted"
        assert (report["precision.compute"].actual, report["precision.compute"].status) == (
            "float32",
            "confirmed",
        )


@quiet
def test_openvino_reports_the_type_that_it_puts_in_place_of_float16():
    row = launch(SMALL, "openvino", precision={"compute": "float16"}).report["precision.compute"]
    has_float16 = "FP16" in openvino._core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    assert row.status == ("confirmed" if has_float16 else "substituted")


@quiet
def test_openvino_passes_bfloat16_through_numpy_and_honours_keep_fp32():
    program = export(lambda self, x: ((x + 2**-10 - x) * 1024).relu(), torch.ones(2, 3))
    precision = {"compute": "bfloat16", "keep_io_types": False, "keep_fp32": ["aten::add", "aten::sub"]}
    output = launch(program, "openvino", precision=precision)(X.astype(numpy_dtype("bfloat16")))
    assert output.dtype.name == "bfloat16"
    np.testing.assert_array_equal(output.astype(np.float32), X)


def test_inductor_compiles_dynamic_groups_in_true_float16_with_its_options(tmp_path):
    program = export(
        lambda self, x: (x * x / x).neg() * x.shape[0], torch.ones(2, 3), dynamic=({0: Dim("rows", max=9)},)
    )
    options = {"mode": "reduce-overhead", "cpp.enable_kernel_profile": True}
    with pytest.warns(compilespec.SpecWarning) as caught:
        runner = launch(
            program,
            "inductor",
            backend_options=options,
            precision={"compute": "float16"},
            fusion={"blocklist": ["aten::neg"]},
        )
    warned = [each.message.diagnostic for each in caught if each.category is compilespec.SpecWarning]
    assert brief(warned) == [("no-effect", "backend_options.mode")]
    assert runner(torch.full((2, 3), 1000.0)).isinf().all()
    with (
        torch.inference_mode(),
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile() as profile,
    ):
        assert_close(runner(torch.ones(3, 5).t()), torch.full((5, 3), -5.0))
    assert any("cpp_fused" in event.name for event in profile.events())


def test_float32_is_float32_whatever_the_process_has_set_and_its_switches_are_put_back():
    def switches():
        backends = torch.backends
        found = (backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
        return (
            torch.get_float32_matmul_precision(),
            backends.cudnn.allow_tf32,
            [each.fp32_precision for each in found],
        )

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "mm" in op.name():
                during.append(switches())
            return op(*args, **kwargs or {})

    during, x = [], torch.linspace(-1, 1, 4096).reshape(64, 64)
    exact = x @ x
    torch.set_float32_matmul_precision("medium")
    try:
        before = switches()
        runner = launch(export(lambda self, x: x @ x, x), strict=True, tolerance=1e-6)
        assert torch.equal(runner(x), exact)
        with Watching():
            runner(x)
        assert during == [("highest", False, ["ieee"] * 4)]
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_torch_that_lacks_a_private_name_gets_a_message(monkeypatch):
    monkeypatch.delattr(torch._inductor, "list_mode_options")
    (fault,) = compilespec.validate(spec("inductor", backend_options={"mode": "default"}))
    assert "list_mode_options" in fault.message
    assert "pip install 'torch>=" in fault.hint

    monkeypatch.delattr(torch._guards, "detect_fake_mode")
    assert "detect_fake_mode" in refusal(runpy.run_path, private.__file__)[0].message


@pytest.mark.parametrize(
    ("why", "path", "is_advised"),
    [
        ("no lowering for aten.linear.default", "backend", True),
        ("cannot take 'linear'", "backend", True),
        ("the driver is too old for a linear layout, or this level", "backend", False),
        ("lands_on must be a device", "backend_options.lands_on", False),
    ],
)
def test_the_blocklist_is_advised_only_when_an_operator_is_named(
    recorder, monkeypatch, why, path, is_advised
):
    def fail(self, group, target):
        raise RuntimeError(why)

    monkeypatch.setattr(recorder.Recorder, "compile", fail)
    model = torch.export.export(torch.nn.Linear(3, 3), (torch.ones(2, 3),))
    (fault,) = refusal(launch, model, "recorder", backend_options={"level": 1, "lands_on": "cpu"})
    assert (fault.path, "fusion.blocklist" in (fault.hint or "")) == (path, is_advised)


def test_inductor_takes_more_groups_than_torch_would_recompile_one_function_for(monkeypatch):
    def function(self, x):
        return functools.reduce(lambda value, _: value.sin(), range(10), x)

    monkeypatch.setattr(inductor, "_MAX_RECOMPILES", 2)
    x = torch.ones(2)
    assert_close(launch(export(function, x), "inductor", fusion={"max_group_size": 1})(x), function(None, x))


def test_inductor_switched_off_is_an_error_and_no_eager_run():
    with torch.compiler.set_stance("force_eager"):
        assert brief(refusal(launch, SMALL, "inductor")) == [("compile-failed", "backend")]


@quiet
@pytest.mark.parametrize("backend", ["eager", "inductor", "onnxruntime"])
@pytest.mark.parametrize("fusion", [{}, {"max_group_size": 4}])
def test_a_model_runs_on_cuda(backend, fusion):
    if "cuda:0" not in find_backend(backend).find_devices():
        pytest.skip("needs a CUDA GPU")
    values = json.loads(CUDA.with_suffix(".values.json").read_text())
    runner = launch(CUDA, backend, devices=["any"], fusion=fusion, tolerance=1e-4)
    output = runner(np.array(values["input"], np.float32))
    np.testing.assert_allclose(output, values["outputs"][0], atol=1e-4)
    assert (runner.report["devices"].actual, runner.report["devices"].status) == (["cuda:0"], "confirmed")


def test_openvino_refuses_numbers_that_it_would_silently_cut_to_32_bits():
    runner = launch(export(lambda self, x: x + 1, torch.tensor([1])), "openvino")
    assert runner(np.array([2**30])) == 2**30 + 1
    assert brief(refusal(runner, np.array([2**40]))) == [("call-failed", "backend")]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x % 1000,
        lambda x: x // 10,
        lambda x: x.sum(),
        lambda x: x * x,
        lambda x: x.scatter_reduce(0, torch.tensor([1]), x[:1], "prod"),
        lambda x: x.scatter_add(0, torch.tensor([1, 1]), x),
    ],
)
def test_openvino_is_exact_on_integers_or_refuses_the_call(function):
    small, large = torch.tensor([30_000, 7]), torch.tensor([20_000_001, 1_700_000_123])
    runner = launch(export(lambda self, x: function(x), small), "openvino", strict=True)
    assert torch.equal(runner(small), function(small))
    assert "fusion.blocklist" in refusal(runner, large)[0].message


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_small_epsilon_survives_the_export(backend):
    program = export(lambda self, x: x / (x.abs() + 1e-9), torch.ones(2, 3))
    assert_close(launch(program, backend)(X * 0), X * 0)


def test_an_exported_program_is_validated_like_an_archive():
    program = export(lambda self, x: x.relu(), torch.ones(2, 3))
    blocked = spec(fusion={"blocklist": [{"module": "head"}]})
    assert [each.path for each in compilespec.validate(blocked, program)] == ["fusion.blocklist[0]"]
    assert [each.code for each in compilespec.validate(blocked, torch.nn.ReLU())] == ["not-a-model"]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_float_passes_from_torch_into_a_group(backend):
    program = export(lambda self, x, gain: x * gain.item(), torch.ones(2, 3), torch.tensor(2.0))
    runner = launch(program, backend, fusion={"blocklist": ["aten::item"]})
    assert_close(runner(X, np.float32(2.5)), X * 2.5)


def test_graphs_that_trip_torchs_own_exporter_are_exported():
    def function(self, x):
        heads = x.view(2, 4, 2, 4).transpose(1, 2)
        attended = torch.nn.functional.scaled_dot_product_attention(
            heads, heads, heads, self.bias.permute(2, 0, 1)
        )
        return attended.transpose(1, 2).contiguous().view(2, 4, 8) + self.vector.t()

    x = torch.randn(2, 4, 8)
    program = export(function, x, bias=torch.randn(4, 4, 2), vector=torch.ones(8))
    assert_close(launch(program, "onnxruntime")(x), launch(program)(x))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_query_that_may_see_no_key_gets_zeros_as_in_torch(backend):
    class Attention(torch.nn.Module):
        def forward(self, x, visible):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(x, x, x, visible), attend(x, x, x, attn_mask=torch.where(visible, 0.0, -torch.inf))

    left_padded = torch.ones(4, 4, dtype=torch.bool).tril() & torch.tensor([False, False, True, True])
    inputs = (torch.linspace(-1, 1, 64).reshape(1, 2, 4, 8), left_padded)
    assert_close(launch(torch.export.export(Attention(), inputs), backend)(*inputs), Attention()(*inputs))


def test_openvino_takes_an_open_ended_slice_and_leaves_to_torch_a_constant_beyond_32_bits():
    x = torch.arange(4)
    runner = launch(export(lambda self, x: x[1:], x, dynamic=({0: Dim("n", min=3)},)), "openvino")
    assert runner(x).tolist() == [1, 2, 3]
    with pytest.warns(compilespec.SpecWarning, match="left-to-torch"):
        assert launch(export(lambda self, x: (x + 2**41, x * 2), x), "openvino")(x)[0][1] == 2**41 + 1
