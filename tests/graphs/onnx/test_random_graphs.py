"""A launch, a build and a dump of random graphs, against stock ONNX Runtime."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from support.random_graphs import judge

# One mask that is applied twice, and an integer convolution that a branch reads.
RARE = (272, 817)


@pytest.mark.parametrize("seed", [*range(36), *RARE])
def test_a_random_graph_is_right(seed):
    assert judge(seed) == ("right", "")


@pytest.mark.sweep
def test_of_many_none_is_wrong_and_few_are_refused(monkeypatch):
    """A crash of a worker, or any exception but a refusal, fails this too."""
    monkeypatch.setenv("COMPILESPEC_CACHE_LIMIT", "2MB")  # Each cold launch measures every entry.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        found = list(pool.map(judge, range(2000), chunksize=10))
    print(Counter(verdict for verdict, _ in found), *filter(None, (detail for _, detail in found)), sep="\n")
    assert [detail for verdict, detail in found if verdict == "wrong"] == []
    assert sum(verdict == "right" for verdict, _ in found) >= 0.97 * len(found)
