"""A sample: the inputs of one call, with the reference's results for them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.accuracy.arrays import as_array, is_array, numeric, to_numpy, write_arrays

# Where a sample's inputs are from. Builds store these words.
GIVEN, OWN, MADE_UP = "the inputs that were given", "the sample inputs", "made-up inputs"
CALIBRATION, CALL = "the calibration inputs", "a call"


class Results(NamedTuple):
    """All that a call does."""

    outputs: list[Any]
    written: dict[str, Any]  # the new values of inputs and weights, by their names in the graph
    device: str = ""  # that computed them

    def in_numpy(self) -> "Results":
        written = {name: to_numpy(each) for name, each in self.written.items()}
        return Results(list(map(to_numpy, self.outputs)), written, self.device)


class NoSamplesError(Exception):
    """A reference has nothing to compare with. The text says why."""


@dataclass(frozen=True, eq=False)
class Sample:
    name: str  # a file, "batches[2]", or else its origin
    origin: str
    inputs: dict[str, Any]  # flat and in order, by their traced names
    expected: Results
    state: Mapping[str, Any]  # the weights that calls change, as they were before this one

    @property
    def values(self) -> list[Any]:
        return list(self.inputs.values())

    @cached_property
    def digest(self) -> str:
        return digest_of(self.values)


def digest_of(values: Sequence[Any]) -> str:
    """Identifies a call's inputs, whether they came from a file, as arrays or as tensors."""
    digest = hashlib.sha256()
    for value in (as_array(to_numpy(each)) for each in values):
        digest.update(repr((value.dtype.name, value.shape) if is_array(value) else value).encode())
        digest.update(value.tobytes() if is_array(value) else b"")
    return digest.hexdigest()


def write_sample(path: Path, sample: Sample) -> None:
    arrays = {f"input:{index}": each for index, each in enumerate(sample.values)}
    arrays |= {f"output:{index}": each for index, each in enumerate(sample.expected.outputs)}
    arrays |= {f"written:{name}": each for name, each in sample.expected.written.items()}
    write_arrays(str(path), numeric(arrays))
