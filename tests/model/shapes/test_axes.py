import numpy as np
import pytest

import compilespec
from compilespec import CompileSpec, SpecError, validate
from support.faults import ROOT, brief

MODEL, ONNX = ROOT / "examples/model.pt2", ROOT / "examples/model.onnx"
TOKENS = [[{"name": "input_ids", "dtype": "int64", "shape": ["rows", 8]}]]


def spec(axes, *profiles, backend="eager", **more):
    return CompileSpec.from_dynamic({"backend": backend, "axes": axes, "profiles": profiles, **more})


def tokens(rows):
    return np.zeros((rows, 8), np.int64)


def test_a_spec_without_axes_keeps_its_fingerprint():
    assert spec({}).fingerprint() == CompileSpec(backend="eager").fingerprint()


def test_the_sizes_are_in_order_and_the_name_is_used():
    found = validate(spec({"rows": {"min": 4, "typical": 2}, "row": {"max": 3}}, {"input_sets": TOKENS}))
    assert brief(found) == [("min-above-max", "axes.rows.min"), ("unknown-axis", "axes.row")]
    assert found[1].hint == "did you mean 'rows'?"


def test_they_are_checked_against_the_model():
    assert validate(spec({"batch": {"min": 1, "typical": 8, "max": 32}}), MODEL) == []
    assert brief(validate(spec({"batches": {"max": 8}}), MODEL)) == [("unknown-axis", "axes.batches")]
    too_many = spec({}, {"input_sets": TOKENS, "axes": {"rows": {"max": 10**6}}})
    assert brief(validate(too_many, MODEL)) == [("input-shape", "profiles[0].axes.rows.max")]


def test_a_profile_overrides_each_axis_whole():
    both = spec({"rows": {"min": 2, "max": 8}, "other": {"max": 1}}, {"axes": {"rows": {"max": 4}}})
    assert both.for_profile(0).axes == {"rows": compilespec.Axis(max=4), "other": compilespec.Axis(max=1)}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(("model", "backend"), [(MODEL, "eager"), (ONNX, "onnxruntime")])
def test_each_call_is_checked_in_a_launch_and_in_a_build(torch, model, backend, tmp_path):
    bounded = spec({"rows": {"min": 2, "max": 5}}, {"input_sets": TOKENS}, backend=backend)
    compilespec.build(bounded, model, tmp_path / "built", strict=True)
    for runner in (
        compilespec.launch(bounded, model, strict=True),
        compilespec.launch(tmp_path / "built", strict=True),
    ):
        assert runner.report["axes.rows"].status == "confirmed"
        runner(tokens(2)), runner(tokens(5))
        for rows in (1, 6):
            with pytest.raises(SpecError, match=f"rows is {rows}, and `axes` allows 2 to 5"):
                runner(tokens(rows))


def test_a_call_goes_to_the_profile_whose_range_it_is_in(torch):
    wide = {"input_sets": TOKENS}
    narrow = {
        "input_sets": TOKENS,
        "axes": {"rows": {"max": 4}},
        "precision": {"compute": "float16", "keep_io_types": False},
    }
    runner = compilespec.launch(spec({"rows": {"max": 16}}, wide, narrow), MODEL, strict=True)
    assert [runner(tokens(rows)).dtype.name for rows in (1, 4, 5)] == ["float16", "float16", "float32"]


def test_made_up_inputs_and_bench_have_the_typical_size(torch, cli, write, tmp_path):
    from compilespec.tuning.candidates.workload import workload_of

    file = write("backend: eager\naxes: {batch: {typical: 7}}")
    assert "float32[7, 8, 16]" in cli("run", file, "--model", MODEL).output
    [sample] = workload_of(compilespec.load(file), MODEL, [], tmp_path).samples
    assert sample.values[0].shape == (7, 8)


def test_they_set_a_modules_export_and_the_ranges_of_a_dump(torch, tmp_path):
    class Branches(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 10 else x + 1

    rows = [[{"dtype": "float32", "shape": ["rows"]}]]
    for axis, size, result in (({"min": 11, "max": 20}, 12, 0), ({"max": 10}, 1, 1)):
        bounded = spec({"rows": axis}, {"input_sets": rows})
        assert compilespec.launch(bounded, Branches(), strict=True)(np.zeros(size, "float32"))[0] == result
    compilespec.dump(spec({"batch": {"min": 3, "max": 9}}), MODEL, tmp_path / "dump.pt2", strict=True)
    [bounds] = torch.export.load(tmp_path / "dump.pt2").range_constraints.values()
    assert (bounds.lower, bounds.upper) == (3, 9)


def test_they_give_executorch_its_bounds(torch):
    pytest.importorskip("executorch")
    module = torch.nn.Linear(4, 2).eval()
    program = torch.export.export(
        module, (torch.ones(30, 4),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    assert brief(validate(spec({}, backend="executorch"), program)) == [("unsupported", "backend")]
    runner, x = (
        compilespec.launch(spec({"batch": {"max": 6}}, backend="executorch"), program, strict=True),
        torch.randn(6, 4),
    )
    torch.testing.assert_close(runner(x), module(x).detach())


@pytest.mark.filterwarnings("ignore")
def test_they_give_tensorrt_its_profile(torch, monkeypatch):
    from compilespec.runtime.libraries import import_onnxruntime

    library, opened = import_onnxruntime(), []
    session, available = library.InferenceSession, ["TensorrtExecutionProvider", "CPUExecutionProvider"]

    def without_tensorrt(model, providers, **more):
        opened.append((session(model, providers=available[1:], **more), providers[0][1]))
        return opened[-1][0]

    monkeypatch.setattr(library, "get_available_providers", lambda: available)
    monkeypatch.setattr(library, "InferenceSession", without_tensorrt)
    options = {"providers": available[:1]}
    bounded = spec(
        {"rows": {"typical": 4, "max": 16}},
        {"input_sets": TOKENS},
        backend="onnxruntime",
        backend_options=options,
    )
    shapes = {"min": "1x8", "opt": "4x8", "max": "16x8"}
    [(_, given)] = compilespec.native_options(bounded)["providers"]
    assert given == {f"trt_profile_{key}_shapes": f"input_ids:{shape}" for key, shape in shapes.items()}
    assert compilespec.launch(bounded, MODEL)(tokens(3)).shape == (3, 8, 16)
    name, given = opened[0][0].get_inputs()[0].name, opened[0][1]
    assert ":" not in name  # which would end the name for TensorRT's provider
    assert given == {f"trt_profile_{key}_shapes": f"{name}:{shape}" for key, shape in shapes.items()}
