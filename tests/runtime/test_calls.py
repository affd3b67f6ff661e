"""What a runner takes and returns, and which input set a call goes to."""

import collections
import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.export import Dim

from compilespec.runtime.trees import Tree
from support.faults import brief, refusal
from support.launching import QUICK_BACKENDS, assert_close, export, inputs, launch
from support.models import archive

Pair = collections.namedtuple("Pair", ["low", "high"])
ONES = np.ones((2, 3), np.float32)


@pytest.fixture(scope="module")
def square():
    return export(lambda self, x: x * x, torch.ones(2, 3), dynamic=({0: Dim("batch", min=1, max=8)},))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_any_array_goes_in_and_the_same_kind_comes_out_and_stays(backend):
    program = export(lambda self, x: (x + self.bias, self.bias[:2]), torch.ones(2, 3), bias=torch.ones(3))
    runner = launch(program, backend)
    x = np.arange(6, dtype=np.float32).reshape(3, 2).T
    read_only = np.broadcast_to(np.float32(2), (2, 3))
    arrays = [x, x[::-1], read_only, x.astype(">f4")]
    outputs = [runner(array) for array in arrays]
    for array, (output, _) in zip(arrays, outputs, strict=True):
        assert type(output) is np.ndarray
        np.testing.assert_array_equal(output, array + 1)
    outputs[0][1][:] = 99
    tensor = torch.from_numpy(x).requires_grad_()
    assert_close(runner(tensor), (tensor.detach() + 1, torch.ones(2)))


def test_inputs_go_by_position_or_name_and_frozen_arguments_may_be_left_out():
    runner = launch(archive("kwargs"))
    left, right, mask = np.ones(3, np.float32), np.zeros(1, np.float32), np.ones((2, 3), bool)
    nested = runner(ONES, {"right": [right], "left": left}, 2, None, scale=0.5, mask=mask)
    assert_close(nested, {"y": ONES * 2, "same": ONES, "none": None, "count": 3})
    assert_close(runner(mask=mask, pair_right_0=right, pair_left=left, x=ONES), nested)
    assert brief(refusal(runner, ONES, {"left": left}, mask=mask)) == [("call-mismatch", "")]
    assert brief(refusal(runner, ONES, {"left": left, "right": [right]}, 3, mask=mask)) == [
        ("call-mismatch", "")
    ]


def test_a_named_tuple_comes_back_as_one():
    result = launch(export(lambda self, x: Pair(x - 1, x + 1), torch.ones(2, 3)))(ONES)
    assert_close(result, Pair(ONES - 1, ONES + 1))


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((), {}),
        ((ONES, ONES), {}),
        ((ONES,), {"inputs_0": ONES}),
        ((), {"y": ONES}),
        ((ONES.tolist(),), {}),
        ((None,), {}),
        ((ONES.astype(np.float64),), {}),
        ((ONES.astype(object),), {}),
        ((ONES[0],), {}),
        ((ONES[:, :2],), {}),
        ((np.ones((9, 3), np.float32),), {}),
    ],
)
def test_a_wrong_call_never_reaches_the_backend(recorder, square, args, kwargs):
    runner = launch(square, "recorder")
    recorder.calls.clear()
    assert [each.code for each in refusal(runner, *args, **kwargs)] == ["call-mismatch"]
    assert recorder.calls == []


def test_each_call_gets_its_own_profiles_settings_and_the_narrowest_set_wins(square):
    profiles = [
        {"input_sets": [inputs(("batch", 3))]},
        {"input_sets": [inputs((1, 3)), inputs((4, 3))], "precision": {"compute": "float16"}},
    ]
    runner = launch(square, profiles=profiles)
    overflows = [bool(runner(torch.full((batch, 3), 1000.0)).isinf().any()) for batch in (1, 2, 4, 8)]
    assert overflows == [True, False, True, False]


def test_a_call_that_fits_the_model_but_no_input_set_is_refused(square):
    runner = launch(square, profiles=[{"input_sets": [inputs((1, 3)), inputs((4, 3))]}])
    assert brief(refusal(runner, ONES)) == [("call-mismatch", "profiles")]


def test_one_name_on_two_axes_makes_them_equal():
    program = export(lambda self, x: x * 2, torch.ones(2, 3), dynamic=({0: Dim("a"), 1: Dim("b")},))
    runner = launch(program, profiles=[{"input_sets": [inputs(("n", "n"))]}])
    assert runner(torch.ones(5, 5)).shape == (5, 5)
    assert brief(refusal(runner, ONES)) == [("call-mismatch", "profiles[0].input_sets[0]")]


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_dynamic_dimensions_work_across_a_blocklist(backend):
    def function(self, x):
        rows = x.shape[0]
        return x.exp().flatten().tanh().view(rows, -1).t() * rows

    program = export(function, torch.ones(4, 6), dynamic=({0: Dim("a", max=9), 1: Dim("b", max=9)},))
    settings = {"fusion": {"blocklist": ["aten::tanh"]}, "profiles": [{"input_sets": [inputs(("rows", 6))]}]}
    runner = launch(program, backend, **settings)
    for rows in (1, 3, 9):
        x = torch.randn(rows, 6)
        assert_close(runner(x), function(None, x))


def test_a_static_input_set_reaches_the_backend_with_fixed_sizes(recorder, square):
    launch(square, "recorder", profiles=[{"input_sets": [inputs((5, 3))]}])
    ((program, _),) = recorder.groups
    assert [type(size) for size in next(iter(program.graph.nodes)).meta["val"].shape] == [int, int]


def test_lazy_compiles_each_input_set_once_at_its_first_call_from_any_thread(recorder, square):
    runner = launch(
        square, "recorder", lazy=True, profiles=[{"input_sets": [inputs((2, 3)), inputs((4, 3))]}]
    )
    assert (recorder.groups, runner.report["backend"].status) == ([], "pending")
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(runner, [ONES] * 8)), [ONES] * 8)
    assert len(recorder.groups) == 1


def test_calls_take_the_replicas_of_every_device_in_turn(recorder, square):
    runner = launch(square, "recorder", devices=["npu:1", "cpu"], replicas=2)
    recorder.calls.clear()
    for _ in range(6):
        runner(ONES)
    assert [target.device for _, target in recorder.groups] == ["npu:1", "cpu", "npu:1", "cpu"]
    assert recorder.calls == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_threads_get_their_own_results(backend, square):
    runner = launch(square, backend, replicas=2)
    arrays = [np.full((1 + number % 8, 3), number, np.float32) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(runner, arrays)), [array * array for array in arrays])


def test_replicas_share_a_buffer_that_the_model_writes_to_and_the_callers_copy_is_untouched():
    program = export(lambda self, x: x + self.count.add_(1), torch.ones(1), buffers={"count": torch.zeros(1)})
    before = str(program), copy.deepcopy(program.state_dict)
    runner = launch(program, replicas=2, tolerance=1e-2, precision={"compute": "float16"})
    with ThreadPoolExecutor(4) as pool:
        assert sorted(int(output) for output in pool.map(runner, [torch.zeros(1)] * 20)) == list(range(1, 21))
    assert (str(program), program.state_dict) == before


def test_a_read_only_input_that_the_model_writes_to_is_refused():
    x = np.ones(3, np.float32)
    assert brief(refusal(launch(archive("mutation")), x, np.broadcast_to(x, 3))) == [("call-mismatch", "")]


def test_tolerance_checks_the_first_call_of_each_input_set(square):
    profiles = [{"input_sets": [inputs((2, 3)), inputs((1, 3))]}]
    runner = launch(square, tolerance=1e-2, precision={"compute": "float16"}, profiles=profiles)
    assert runner.report["tolerance"].status == "pending"
    runner(ONES * 1.1)
    assert 0 < runner.report["tolerance"].actual < 1e-2
    assert np.isinf(runner(ONES * 1000)).all()
    for _ in range(2):
        assert brief(refusal(runner, ONES[:1] * 1000)) == [("tolerance-exceeded", "tolerance")]


def test_a_module_is_traced_for_its_input_sets_and_left_as_it_was():
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU(inplace=True)).eval()
    runner = launch(module, precision={"compute": "float16"}, profiles=[{"input_sets": [inputs(("n", 3))]}])
    x = torch.randn(7, 3)
    expected = module(x).detach()
    module[0].weight.data.zero_()
    assert_close(runner(x), expected, 1e-2)
    assert_close(runner(input=x[:1]), expected[:1], 1e-2)
    assert module[0].weight.dtype == torch.float32


def test_a_module_without_input_sets_is_traced_at_its_first_call():
    module = torch.nn.Linear(3, 2)
    runner = launch(module, lazy=True, strict=True)
    assert {row.status for row in runner.report} == {"pending"}
    assert_close(runner(ONES), module(torch.from_numpy(ONES)).detach())


@dataclasses.dataclass
class Result:
    doubled: torch.Tensor


torch.export.register_dataclass(Result, serialized_type_name="nowhere.Result")


def test_a_result_class_survives_the_cache(tmp_path):
    torch.export.save(export(lambda self, x: Result(x * 2), torch.ones(2, 3)), tmp_path / "model.pt2")
    for _ in range(2):
        assert_close(launch(tmp_path / "model.pt2", "onnxruntime")(ONES).doubled, ONES * 2)


def test_a_result_class_that_is_not_imported_is_read_by_key_name_or_position():
    tree = Tree("object", (Tree("leaf"), Tree("leaf")), ("low", "high"), "not_imported", "Pair")
    result = tree.build(iter([1, 2]))
    assert (result["low"], result.high, result[0]) == (1, 2, 1)


def test_what_is_no_model_is_refused():
    assert [each.code for each in refusal(launch, {"weight": torch.ones(1)})] == ["not-a-model"]
