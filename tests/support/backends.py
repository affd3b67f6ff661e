"""What the tests of the backends share."""

import numpy as np
import pytest

import compilespec
from support.faults import brief
from support.launching import QUICK_BACKENDS, spec
from support.models import archive

ALL_BACKENDS = (*QUICK_BACKENDS, "inductor")
SMALL, X = archive("meta"), np.ones((2, 3), np.float32)  # a model, and its input
quiet = pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")


def validate(backend, model=None, host=False, **settings):
    return brief(compilespec.validate(spec(backend, **settings), model, host=host))
