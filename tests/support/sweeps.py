"""One test at two sizes: a small one for every run, and a large one for scripts/sweep."""

import pytest
from hypothesis import given, settings


def sample_sizes(*, quick, swept):
    return pytest.mark.parametrize("size", [quick, pytest.param(swept, marks=pytest.mark.sweep)])


def given_samples(*strategies, quick, swept):
    """Hypothesis's `given`, for a test that takes no fixture."""

    def decorate(check):
        @sample_sizes(quick=quick, swept=swept)
        def test(size):
            settings(max_examples=size)(given(*strategies)(check))()

        return test

    return decorate
