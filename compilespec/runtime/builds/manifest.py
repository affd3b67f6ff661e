"""The manifest of a build. `schemas/build.schema.json` is its format."""

import functools
import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from compilespec.core.diagnostics import Diagnostic
from compilespec.core.keypath import KeyPath
from compilespec.core.report import Outcome, Row
from compilespec.model.graph import Format, Graph, Guard, Model, Port, Share, TensorType, Weight
from compilespec.model.shapes.symbols import Expression, Range
from compilespec.runtime.calls import Interface
from compilespec.runtime.plain_spec import StoredSpec
from compilespec.runtime.steps import JobSteps
from compilespec.spec.devices import split_device
from compilespec.spec.file_names import PARTS

FORMAT, VERSION = "compilespec build", 2
SPEC, STATE = "spec.yaml", f"{PARTS}/state.npz"
_FIRST_FIGURES = re.compile(
    r"(\d+(?:\.\d+)?(?:e[+-]\d+)?|inf) from the reference"
)  # in a report of version 1


@dataclass(frozen=True)
class StoredPort:
    name: str | None
    type: TensorType | Expression | None
    value: bool | int | float | str | None
    default: tuple[bool | int | float, ...] | None = None


@dataclass(frozen=True)
class StoredState:
    name: str
    input: str
    type: TensorType


@dataclass(frozen=True)
class Signature:
    """Of one trace of the model. A module has one for each branch that its input sets take."""

    format: Format
    inputs: list[StoredPort]
    outputs: list[StoredPort]
    ranges: dict[str, Range]
    guards: list[Guard]
    state: list[StoredState]  # the weights that calls change
    interface: Interface

    @functools.cached_property
    def model(self) -> Model:
        """It has no operators."""
        inputs, outputs = (
            tuple(Port(**vars(each)) for each in ports) for ports in (self.inputs, self.outputs)
        )
        weights = tuple(Weight(**vars(each), load=lambda: None) for each in self.state)
        return Model(
            Graph(()),
            inputs,
            outputs,
            weights,
            self.ranges,
            guards=tuple(self.guards),
            format=self.format,
            **self.interface.result.names,
        )


@dataclass(frozen=True)
class StoredJob:
    path: KeyPath  # of its input set in the spec
    signature: int
    assumed: list[Guard]  # by the backend
    devices: list[str]
    steps: JobSteps
    samples: list[str]  # the name of each batch that is stored
    origin: str  # of the samples' inputs, or why there are none
    notes: list[str]
    loses_nan: dict[str, str] = field(default_factory=dict)  # by input, the operator that would
    reference: JobSteps | None = None  # the unrewritten graph, for `verify.every`
    error: float = 0.0  # the relative L2 error on its samples, where it was built

    @property
    def profile(self) -> int | None:
        return int(self.path[1]) if self.path[1:] else None

    @property
    def kinds(self) -> list[str]:
        """The kinds of device that it was built for."""
        return list(dict.fromkeys(split_device(device)[0] for device in self.devices))


@dataclass(frozen=True, kw_only=True)
class Manifest:
    __pydantic_config__: ClassVar = {"extra": "forbid"}

    format: str = FORMAT
    version: int = VERSION
    checksum: str = ""  # of all the rest of this file
    tools: dict[str, str]
    needs: dict[str, list[str]]  # the modules that serving it takes, with any causes that could be removed
    share: Share
    signatures: list[Signature]
    jobs: list[StoredJob]
    outcomes: list[Outcome]  # of the checks
    warnings: list[Diagnostic]
    report: list[Row]  # as it was where it was built
    files: dict[str, str]  # the checksum of each, by its path in the folder
    spec: StoredSpec | None = None  # what its spec.yaml means to the compilespec that built it

    def to_json(self) -> str:
        data = _adapter().dump_python(self)
        return json.dumps(data | {"checksum": manifest_digest(data)}) + "\n"


def manifest_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_adapter().json_schema()}


def migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Brings a manifest to this version. The first only counted its samples, and had their error as text."""
    if data.get("version") != 1:
        return data
    listed = len(data["files"])  # Each sample is a file.
    notes = (row["note"] for row in data["report"] if row["path"] == "tolerance")
    error = max(map(float, _FIRST_FIGURES.findall(" ".join(notes))), default=0.0)
    jobs = [
        job | {"samples": [job["origin"]] * min(job["samples"], listed), "error": error}
        for job in data["jobs"]
    ]
    return data | {"version": VERSION, "jobs": jobs}


def reference_of(job: int) -> str:
    """Stands for a job in the names of its reference's groups."""
    return f"reference-{job}"


def group_name(job: int | str, group: int) -> str:
    return f"{PARTS}/{job}-{group}"


def sample_name(job: int, sample: int) -> str:
    return f"{PARTS}/{job}-sample-{sample}.npz"


@functools.cache
def _adapter() -> Any:
    import pydantic

    return pydantic.TypeAdapter(Manifest)


def manifest_digest(data: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data | {"checksum": ""}, sort_keys=True).encode()).hexdigest()
