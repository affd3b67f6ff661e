"""Real archives, launched whole and cut up, against what torch itself computes."""

import json
import shutil

import numpy as np
import pytest
import torch

from compilespec.model.readers.opening import read_model
from support.faults import brief, refusal
from support.launching import QUICK_BACKENDS, as_numpy, assert_close, cloned, launch
from support.models import CUDA, archive, repack

EXPORTABLE = (
    "args block cnn cond dynamic floordiv intinput kwargs multi mutation nan tied unbacked views while"
)
OTHERS = "block_core cnn_core complex dtypes many map meta modes multi_core mutation_core unbounded"
OLDER = [
    ("cond", "2.7"),
    ("modes", "2.7"),
    ("multi", "2.7"),
    ("kwargs", "2.8"),
    ("unbacked", "2.8"),
    ("tied", "2.9"),
]


def every_other_operator(path):
    return {"blocklist": [{"node": node.name} for node in read_model(path).graph.operators[1::2]]}


def assert_runs_like_torch(path, backend, **settings):
    program = torch.export.load(path)
    module, runner = program.module(), launch(path, backend, **settings)
    args, kwargs = cloned(program.example_inputs)
    our_args, our_kwargs = as_numpy((args, kwargs))
    for _ in range(2):  # the second call shows what the first wrote to buffers and inputs
        with torch.no_grad():
            assert_close(runner(*our_args, **our_kwargs), module(*args, **kwargs))
    assert_close(our_args, args)


@pytest.mark.parametrize(
    "path",
    [*map(archive, f"{EXPORTABLE} {OTHERS}".split()), *(archive(*each) for each in OLDER)],
    ids=lambda path: path.stem,
)
def test_an_archive_runs_eagerly_whole_and_cut_after_every_operator(path):
    assert_runs_like_torch(path, "eager")
    assert_runs_like_torch(path, "eager", fusion={"max_group_size": 1})


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "onnxruntime") for name in EXPORTABLE.split()),
        *((name, "openvino") for name in ("cnn", "cond", "intinput", "kwargs", "multi", "views", "while")),
    ],
)
@pytest.mark.usefixtures("shared_cache")
def test_an_archive_runs_whole_through_onnx(name, backend):
    assert_runs_like_torch(archive(name), backend)


@pytest.mark.parametrize(
    ("name", "backend"), [("dynamic", "onnxruntime"), ("mutation", "onnxruntime"), ("unbacked", "openvino")]
)
def test_an_archive_runs_with_every_other_operator_blocked(name, backend):
    assert_runs_like_torch(archive(name), backend, fusion=every_other_operator(archive(name)))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_a_model_exported_on_a_gpu_gives_the_gpus_outputs_on_a_cpu(backend):
    values = json.loads(CUDA.with_suffix(".values.json").read_text())
    output = launch(CUDA, backend, strict=True)(np.array(values["input"], np.float32))
    np.testing.assert_allclose(output, values["outputs"][0], atol=1e-5)


@pytest.mark.parametrize(
    "path", [archive("cnn", "2.4"), archive("customop", "2.5")], ids=lambda path: path.stem
)
def test_an_archive_that_torch_cannot_load_is_refused_in_one_message(path):
    (fault,) = refusal(launch, path)
    assert (fault.code, fault.file) == ("model-not-loadable", str(path))
    assert torch.__version__ in fault.message


def test_an_op_that_onnx_lacks_is_left_to_torch():
    path = archive("map")
    found = brief(refusal(launch, path, "onnxruntime", strict=True))
    assert found == [("left-to-torch", "backend"), ("substituted", "backend")]  # It is the only operator.
    with pytest.warns(UserWarning):
        assert_runs_like_torch(path, "onnxruntime")


def test_a_model_replaced_before_a_lazy_compile_is_refused(tmp_path):
    path = shutil.copy(archive("meta"), tmp_path / "model.pt2")
    runner = launch(path, lazy=True)
    shutil.copy(archive("cond"), path)
    assert [each.code for each in refusal(runner, np.zeros((2, 3), np.float32))] == ["model-not-loadable"]


def test_weights_that_were_saved_without_values_are_refused(tmp_path):
    path = repack(
        archive("meta"), tmp_path / "fake.pt2", lambda name, data: b"" if "/weight_" in name else data
    )
    assert [each.code for each in refusal(launch, path)] == ["no-source"]
