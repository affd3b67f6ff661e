"""`backend_options`: every real one can be set, a misspelt one is caught, and each has its effect."""

import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import compilespec
from compilespec.runtime.backends import find_backend, openvino
from compilespec.runtime.backends.onnxruntime.options import catalogue
from support.backends import SMALL, X, quiet, validate
from support.faults import ROOT, brief, refusal
from support.launching import assert_close, export, launch, spec


@pytest.mark.parametrize(
    ("backend", "options", "code"),
    [
        ("eager", {"threads": 1}, "unknown-option"),
        ("inductor", {"max_autotun": True}, "unknown-option"),
        ("inductor", {"triton": {"cudagraphs": True}}, "unknown-option"),
        ("inductor", {"max_autotune": "yes"}, "bad-option"),
        ("inductor", {"mode": "fastest"}, "bad-option"),
        ("onnxruntime", {"intra_op_threads": 1}, "unknown-option"),
        ("onnxruntime", {"session.intra_op.allow_spining": 0}, "unknown-option"),
        ("onnxruntime", {"intra_op_num_threads": 2.0}, "bad-option"),
        ("onnxruntime", {"intra_op_num_threads": -1}, "bad-option"),
        ("onnxruntime", {"device_id": 1}, "bad-option"),
        ("onnxruntime", {"disabled_optimizers": ["ConstantFoldng"]}, "unknown-option"),
        (
            "onnxruntime",
            {"optimization.disable_specified_optimizers": "ConvBNFusion;GeluFusion"},
            "unknown-option",
        ),
        ("onnxruntime", {"session.brand_new_switch": 1}, "uncatalogued-option"),
        ("onnxruntime", {"providers": ["TensorRT"]}, "unknown-option"),
        (
            "onnxruntime",
            {"providers": [{"TensorrtExecutionProvider": {"trt_fp16_enabled": 1}}]},
            "unknown-option",
        ),
        (
            "onnxruntime",
            {"providers": [{"QNNExecutionProvider": {"backend_type": "htp"}}]},
            "uncatalogued-option",
        ),
        ("onnxruntime", {"providers": ["CPUExecutionProvider", "DmlExecutionProvider"]}, "bad-option"),
        ("onnxruntime", {"providers": ["CUDAExecutionProvider"]}, "bad-option"),
        ("onnxruntime", {"providers": "DmlExecutionProvider"}, "bad-option"),
        ("executorch", {"thread": 1}, "unknown-option"),
        ("openvino", {"SNIPPETS_MODE": "DISABLE"}, "uncatalogued-option"),
        ("openvino", {"num_streams": 1}, "unknown-option"),
        ("openvino", {"NUM_STREAMS": "many"}, "bad-option"),
        ("openvino", {"INFERENCE_PRECISION_HINT": "bf16"}, "bad-option"),
    ],
)
def test_a_misspelt_or_mistyped_option_is_an_error_wherever_it_is_written(backend, options, code):
    (top,) = compilespec.validate(spec(backend, backend_options=options))
    assert top.code == code
    assert next(iter(options)) in top.path
    assert validate(backend, profiles=[{"backend_options": options}]) == [(code, f"profiles[0].{top.path}")]


def test_options_are_checked_without_importing_the_backend():
    script = (
        "import sys, compilespec\n"
        "for name in ('eager', 'onnxruntime', 'openvino', 'executorch'):\n"
        "    assert compilespec.validate(compilespec.CompileSpec(backend=name, backend_options={'x': 1}))\n"
        "assert not {'torch', 'onnxruntime', 'openvino'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_onnxruntime_options_take_effect_and_are_read_back(tmp_path):
    options = {
        "intra_op_num_threads": 1,
        "graph_optimization_level": "ORT_DISABLE_ALL",
        "enable_profiling": True,
        "profile_file_prefix": str(tmp_path / "profile"),
        "session.intra_op.allow_spinning": False,
    }
    runner = launch(SMALL, "onnxruntime", backend_options=options, strict=True)
    statuses = [row.status for row in runner.report if row.path.startswith("backend_options")]
    assert statuses == ["confirmed"] * 4 + ["passed"]
    assert list(tmp_path.glob("profile*"))


def test_the_catalogues_have_what_the_installed_libraries_list(capfd):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 0
    onnxruntime.InferenceSession(ROOT / "examples/model.onnx", options, providers=["CPUExecutionProvider"])
    ran = set(re.findall(r"GraphTransformer (\w+)", capfd.readouterr().err))
    always_run = {"CastFloat16Transformer", "MemcpyTransformer", "RemoveDuplicateCastTransformer"}
    assert len(ran) > 30
    assert ran - always_run <= set(catalogue()["optimiser"])
    for name in ("onnxruntime", "openvino"):
        backend = find_backend(name)
        assert set(backend.listed_names()) <= {*backend.options_schema["properties"], *catalogue()}


def test_a_name_that_only_the_installed_library_lists_is_taken_on_its_host(monkeypatch):
    schema = openvino.Adapter.options_schema
    older = [name for name in schema["properties"] if name != "ENABLE_CPU_PINNING"]
    monkeypatch.setitem(schema, "propertyNames", {"catalogue": older})
    options = {"ENABLE_CPU_PINNING": False}
    assert validate("openvino", backend_options=options)
    assert validate("openvino", host=True, backend_options=options) == []


@quiet
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_the_installed_backend_takes_every_documented_option(backend, tmp_path, monkeypatch):
    def example(schema):
        schema = schema.get("anyOf", [schema])[0]
        by_type = {"boolean": False, "integer": 2, "number": 0.1, "string": "name"}
        return schema["enum"][0] if "enum" in schema else by_type[schema["type"]]

    monkeypatch.chdir(tmp_path)
    declared = find_backend(backend).options_schema["properties"]
    apart = (
        "providers",
        "disabled_optimizers",
        "optimization.disable_specified_optimizers",
        "use_per_session_threads",
    )
    options = {
        name: example(each)
        for name, each in declared.items()
        if "description" in each and "not" not in each and name not in apart
    }
    runner = launch(SMALL, backend, backend_options=options)
    assert_close(runner(X), launch(SMALL)(X))
    assert {row.path for row in runner.report if row.status == "substituted"} <= {
        "backend_options.INFERENCE_NUM_THREADS",
        "backend_options.NUM_STREAMS",
    }


@pytest.mark.parametrize(
    "disabling",
    [
        {},
        {"disabled_optimizers": ["ConvActivationFusion"]},
        {"optimization.disable_specified_optimizers": "ConstantFolding, ConvActivationFusion"},
    ],
)
def test_a_disabled_optimiser_does_not_run(tmp_path, disabling):
    model = torch.export.export(
        torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.ReLU()), (torch.ones(1, 2, 3),)
    )
    options = {
        "optimized_model_filepath": str(tmp_path / "seen.onnx"),
        "graph_optimization_level": "ORT_ENABLE_EXTENDED",
    }
    launch(model, "onnxruntime", backend_options=options | disabling, strict=True)
    ops = [node.op_type for node in onnx.load(tmp_path / "seen.onnx").graph.node]
    assert ops == (["Conv", "Relu"] if disabling else ["FusedConv"])


def test_an_option_beyond_the_catalogue_reaches_the_library():
    with pytest.warns(compilespec.SpecWarning, match="uncatalogued-option"):
        report = launch(SMALL, "openvino", backend_options={"SNIPPETS_MODE": "DISABLE"}).report
        found = refusal(launch, SMALL, "openvino", backend_options={"NO_SUCH_THING": 1})
    assert report["backend_options.SNIPPETS_MODE"].status == "passed"
    assert brief(found) == [("bad-option", "backend_options.NO_SUCH_THING")]


def test_a_profile_that_cannot_be_written_is_an_error(tmp_path):
    options = {"enable_profiling": True, "profile_file_prefix": str(tmp_path / "absent" / "profile")}
    found = refusal(launch, SMALL, "onnxruntime", backend_options=options)
    assert brief(found) == [("bad-option", "backend_options.profile_file_prefix")]


def test_openvino_flushes_denormals_cold_and_warm_and_leaves_numpy_alone():
    tiny = np.full(64, 1e-39, np.float32)
    program = export(lambda self, x: x * 0.5, torch.ones(64))
    for _ in range(2):
        runner = launch(
            program, "openvino", backend_options={"CPU_DENORMALS_OPTIMIZATION": True}, strict=True
        )
        assert not runner(tiny).view(np.int32).any()
        assert (tiny * np.float32(0.5)).view(np.int32).all()
    assert launch(program, "openvino")(tiny).view(np.int32).all()


def test_onnxruntimes_denormal_switch_says_that_it_reaches_the_caller():
    launch(SMALL, "onnxruntime")  # The first session decides, and this keeps it from the other tests.
    report = launch(SMALL, "onnxruntime", backend_options={"session.set_denormal_as_zero": True}).report
    assert "NumPy" in next(row.note for row in report if "denormal" in row.path)


def test_reserving_more_cores_than_there_are_is_refused_before_it_is_tried():
    reserving, refused = (
        {"ENABLE_CPU_RESERVATION": True},
        [("bad-option", "backend_options.ENABLE_CPU_RESERVATION")],
    )
    assert validate("openvino", backend_options=reserving) == []
    assert validate("openvino", backend_options=reserving, replicas=2) == refused
    assert validate("openvino", SMALL, backend_options=reserving, fusion={"max_group_size": 1}) == refused
    options = reserving | {"INFERENCE_NUM_THREADS": 4096}
    assert brief(refusal(launch, SMALL, "openvino", backend_options=options, replicas=2)) == refused
    assert_close(launch(SMALL, "openvino", strict=True)(X), launch(SMALL)(X))
