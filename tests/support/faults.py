"""Short ways to ask what is wrong with a document."""

from pathlib import Path

import pytest

from compilespec import CompileSpec, SpecError
from compilespec.core.load.layers import read_settings

ROOT = Path(__file__).parents[2]


def faults(path, cls=CompileSpec, **options):
    """What `load` would raise or warn of."""
    return read_settings(cls, path, **options)[1]


def brief(diagnostics):
    return [(each.code, each.path) for each in diagnostics]


def refusal(function, *arguments, **options):
    with pytest.raises(SpecError) as caught:
        function(*arguments, **options)
    return caught.value.diagnostics
