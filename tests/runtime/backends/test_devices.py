"""Devices and execution providers. Where this host lacks the hardware, its library is stood in for."""

import importlib.metadata
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from torch.export import Dim

import compilespec
from compilespec.compiler.check import check
from compilespec.runtime.backends import openvino
from compilespec.runtime.backends.devices import explain_visible_devices
from compilespec.runtime.backends.onnxruntime import providers
from compilespec.runtime.backends.onnxruntime.binding import Replay, run_on_tensors
from compilespec.runtime.tensors import copied, share_memory
from support.backends import ALL_BACKENDS, SMALL, validate
from support.faults import brief, refusal
from support.launching import assert_close, export, inputs, launch, spec
from support.onnx_models import floats, parsed, saved

CPU, CUDA, IDLE = "CPUExecutionProvider", "CUDAExecutionProvider", "AzureExecutionProvider"
counts_nodes = pytest.mark.skipif(
    not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"),
    reason="needs ONNX Runtime 1.24",
)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_an_absent_device_is_an_error_and_no_fall_back(backend):
    devices = ["cpu", "xpu:99" if backend == "openvino" else "cuda:99"]
    assert validate(backend, devices=devices) == []
    assert validate(backend, devices=devices, host=True) == [("device-absent", "devices[1]")]
    assert brief(refusal(launch, SMALL, backend, devices=devices, lazy=True)) == [
        ("device-absent", "devices[1]")
    ]


def test_a_backend_that_lands_on_another_device_is_an_error(recorder):
    found = refusal(launch, SMALL, "recorder", devices=["npu:1"], backend_options={"lands_on": "cpu"})
    assert brief(found) == [("device-absent", "devices[0]")]


@pytest.mark.parametrize(
    ("value", "wanted", "advice"),
    [
        ("1", 1, "write cuda:0"),
        ("3, 2", 2, "write cuda:1"),
        ("GPU-8a2f,MIG-77", 2, "the last is cuda:1"),
        ("0;1", 1, "the last is cuda:0"),
        ("0,-1,2", 1, "the last is cuda:0"),
        ("", 0, "hides every GPU"),
        ("cuda:0", 0, "hides every GPU"),
        ("0,0", 0, "repeated"),
    ],
)
def test_cuda_visible_devices_is_explained(monkeypatch, value, wanted, advice):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert advice in explain_visible_devices(wanted, visible=0)


@counts_nodes
@pytest.mark.parametrize("fusion", [{}, {"max_group_size": 2}])
def test_a_provider_that_takes_no_node_is_not_confirmed(fusion):
    program = export(lambda self, x: x.relu().sin().exp(), torch.ones(2, 3))
    with pytest.warns(compilespec.SpecWarning, match=f"{IDLE} took none"):
        report = launch(
            program, "onnxruntime", backend_options={"providers": [IDLE, CPU]}, fusion=fusion
        ).report
    assert (report["backend_options.providers"].actual, report["backend_options.providers"].status) == (
        [CPU],
        "substituted",
    )
    assert report["backend_options.providers[0]"].status == "no-effect"
    assert f"{IDLE} took 0 nodes; {CPU} took 3 nodes (1 Relu, 1 Sin, 1 Exp)" in report["backend"].note

    report = launch(program, "onnxruntime", backend_options={"providers": [CPU]}, strict=True).report
    assert report["backend_options.providers"].status == "confirmed"


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_not_installed_or_does_not_load_is_not_confirmed(monkeypatch):
    options = {"providers": ["CoreMLExecutionProvider"]}
    assert validate("onnxruntime", backend_options=options) == []
    assert validate("onnxruntime", host=True, backend_options=options) == [
        ("bad-option", "backend_options.providers")
    ]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["DnnlExecutionProvider", CPU])
    with pytest.warns(compilespec.SpecWarning, match="DnnlExecutionProvider did not load"):
        report = launch(SMALL, "onnxruntime", backend_options={"providers": ["DnnlExecutionProvider"]}).report
    assert report["backend_options.providers"].actual == []


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cudas_libraries_are_loaded_first_and_a_session_left_on_the_cpu_is_an_error(monkeypatch, capsys):
    loads = []
    monkeypatch.setattr(providers, "cuda_devices", lambda: ["cuda:0"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: loads.append(print("no cuDNN")))
    providers.load_cuda_libraries.cache_clear()
    assert brief(refusal(launch, SMALL, "onnxruntime", devices=["cuda:0"])) == [
        ("device-absent", "devices[0]")
    ]
    assert (len(loads), "cuDNN" in capsys.readouterr().out) == (1, False)


def test_the_cpu_package_over_the_gpu_one_is_named(monkeypatch):
    def hint():
        return compilespec.validate(spec("onnxruntime", devices=["cuda:0"]), host=True)[0].hint

    assert "compilespec[onnxruntime-gpu]" in hint()
    assert "overwritten" not in hint()
    installed = [importlib.metadata.distribution("onnxruntime")]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name=None: installed)
    assert "overwritten" in hint()


@pytest.fixture
def session(write_onnx):
    text = """graph (float[n, 3] x, float[n, 3] y) => (float[n, 3] sum, bool[n, 3] more) {
        sum = Add(x, y)
        more = Greater(x, y)
    }"""
    return onnxruntime.InferenceSession(write_onnx(text), providers=[CPU])


def test_tensors_are_bound_where_they_lie(session):
    x, y = torch.arange(6.0).reshape(3, 2).t(), np.full((2, 3), 2, np.float32)
    assert_close(run_on_tensors(session, "cpu", {"x": x, "y": y}), [x + 2, x > 2])
    assert run_on_tensors(session, "cpu", {"x": x[:0], "y": y[:0]})[0].shape == (0, 3)


def test_a_replayed_call_reads_new_inputs_and_leaves_earlier_outputs(session):
    replay, batches = (
        Replay(session, "cpu"),
        [np.full((rows, 3), value, np.float32) for value, rows in enumerate((2, 2, 4, 2, 4))],
    )
    results = [replay({"x": each, "y": each}) for each in batches]
    assert_close([each[0] for each in results], [each * 2 for each in batches])
    assert batches[0].sum() == 0


def test_a_replay_is_for_one_value_of_an_input_that_gives_sizes(write_onnx):
    text = "graph (float[6] x, int64[2] sizes) => (float[a, b] y) { y = Reshape(x, sizes) }"
    session, x = onnxruntime.InferenceSession(write_onnx(text), providers=[CPU]), np.zeros(6, np.float32)
    many, one = Replay(session, "cpu"), Replay(session, "cpu", keeps_one=True)
    for sizes in ((2, 3), (2, 3), (3, 2), (2, 3), (3, 2)):
        assert many({"x": x, "sizes": np.array(sizes)})[0].shape == sizes
    one({"x": x, "sizes": np.array((2, 3))})
    with pytest.raises(ValueError, match="other sizes"):
        one({"x": x, "sizes": np.array((3, 2))})


def test_tensorrts_one_cuda_graph_needs_fixed_sizes():
    model = export(lambda self, x: x + 1, torch.ones(2, 3), dynamic=({0: Dim("rows")},))
    options = {"providers": [{"TensorrtExecutionProvider": {"trt_cuda_graph_enable": True}}]}
    assert validate("onnxruntime", model, backend_options=options) == [
        ("bad-option", "backend_options.providers")
    ]


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
def test_a_provider_that_caches_by_names_gets_a_place_for_each_model(tmp_path, monkeypatch):
    listed = {
        "TensorrtExecutionProvider": {"trt_engine_cache_enable": True, "trt_engine_cache_prefix": "mine"},
        "CoreMLExecutionProvider": {"ModelCacheDirectory": "kept", "RequireStaticInputShapes": True},
    }
    given, session = [], onnxruntime.InferenceSession

    def on_the_cpu(model, providers, **more):
        given.append([options for _, options in providers])
        return session(model, providers=[CPU], **more)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*listed, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    options, found = {"providers": [{name: each} for name, each in listed.items()]}, []
    for seed in (0, 1, 0):
        graph = parsed(
            "g (float[2, 32] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=floats(32, 64, seed=seed)
        )
        launch(saved(tmp_path / "m.onnx", graph), "onnxruntime", cache=False, backend_options=options)
        tensorrt, coreml = next(each for each in reversed(given) if len(each) == 2)
        found.append((tensorrt["trt_engine_cache_prefix"], coreml["ModelCacheDirectory"]))
    assert found[0] == found[2] and not set(found[0]) & set(found[1])
    assert found[0][0].startswith("mine_") and found[0][1].startswith("kept/")
    assert (tensorrt["trt_engine_cache_enable"], coreml["RequireStaticInputShapes"]) == (True, "1")


def test_the_fall_back_to_the_cpu_can_be_switched_off():
    options = {"providers": [IDLE], "session.disable_cpu_ep_fallback": 1}
    [fault] = refusal(
        launch, export(lambda self, x: x + 1, torch.ones(2)), "onnxruntime", backend_options=options
    )
    assert "assigned to the default CPU EP" in fault.message


def test_a_written_tensor_stays_on_its_device_and_disjoint_views_share_nothing():
    assert copied(torch.ones(2, device="meta")).device.type == "meta"
    cache = torch.ones(2, 4, dtype=torch.bfloat16)
    assert not share_memory(*cache) and not share_memory(cache[:, 0], cache[:, 1])
    assert share_memory(cache[0], cache[:, 1]) and not share_memory(cache[:0], cache)


@pytest.fixture
def intel_laptop(monkeypatch):
    """An integrated GPU, another vendor's card, Intel's own, and an NPU."""
    gpus = {
        "GPU.0": ("0x8086", "INTEGRATED"),
        "GPU.1": ("0x10de", "DISCRETE"),
        "GPU.2": ("0x8086", "DISCRETE"),
    }

    def get_property(device, name):
        if name == "SUPPORTED_PROPERTIES":
            return {}
        vendor, kind = gpus[device]
        return (
            f"GPU: vendor={vendor} arch=v12" if name == "DEVICE_ARCHITECTURE" else SimpleNamespace(name=kind)
        )

    core = SimpleNamespace(available_devices=["CPU", *gpus, "NPU"], get_property=get_property)
    monkeypatch.setattr(openvino, "_core", lambda: core)
    monkeypatch.setattr(openvino, "_present_devices", openvino._present_devices.__wrapped__)
    return core


def test_an_xpu_is_intels_and_discrete_first(intel_laptop):
    assert openvino._present_devices() == {"xpu:0": "GPU.2", "xpu:1": "GPU.0", "npu:0": "NPU", "cpu": "CPU"}


def test_an_npu_is_refused_what_it_cannot_run_and_any_passes_it_over(intel_laptop):
    intel_laptop.available_devices = ["CPU", "NPU"]
    model = export(lambda self, x: x.relu() + 1, torch.ones(2, 3), dynamic=({0: Dim("rows")},))
    half, fixed = {"precision": {"compute": "float16"}}, {"profiles": [{"input_sets": [inputs((2, 3))]}]}
    assert validate("openvino", devices=["npu"]) == [("unsupported", "precision.compute")]
    assert validate("openvino", model, devices=["npu"], **half) == [("unsupported", "devices[0]")]
    assert validate("openvino", model, devices=["npu"], **half, **fixed) == []

    def chosen(**settings):
        return check(spec("openvino", devices=["any"], **settings), model, "launch", "torch").jobs[0].devices

    assert [chosen(**half), chosen(**fixed), chosen(**half, **fixed)] == [("cpu",), ("cpu",), ("npu:0",)]
