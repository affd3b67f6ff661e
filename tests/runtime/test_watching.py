"""A write to a frozen weight is seen, however it is made."""

import os

import numpy as np
import pytest
import torch

from compilespec.runtime.torch.page_writes import can_track_writes
from compilespec.runtime.torch.watching import Watch

pytestmark = pytest.mark.skipif(not can_track_writes(), reason="this kernel does not track writes")


def mapped(folder):
    np.zeros(50_000, np.float32).tofile(folder / "weights")
    return torch.from_numpy(np.memmap(folder / "weights", np.float32, "c"))[3:]


@pytest.mark.parametrize("make", [lambda _: torch.zeros(50_000), mapped])
@pytest.mark.parametrize("index", [1, 20_001, -2])
def test_each_watch_of_the_same_memory_sees_one_value_change(tmp_path, make, index):
    whole = make(tmp_path)
    watches = [(Watch([each]), [each]) for each in (whole, whole, whole[1:-1])]
    whole.data[index] = 0
    assert [watch.changed(weights) for watch, weights in watches] == [[]] * 3
    whole.data[index] = 1
    assert [watch.changed(weights) for watch, weights in watches] == [[0]] * 3


def test_a_weight_that_moves_has_changed():
    watch = Watch(weights := [torch.zeros(5_000_000)])
    weights[0].share_memory_()
    assert watch.changed(weights) == [0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_sees_its_own_writes_and_no_others():
    watch = Watch(weights := [torch.zeros(50_000)])
    if not (child := os.fork()):
        try:
            before = watch.changed(weights)
            weights[0].numpy()[20_001] = 1
            os._exit(int((before, watch.changed(weights)) != ([], [0])))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and watch.changed(weights) == []
