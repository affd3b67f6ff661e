"""The only code that edits a graph: a Program for torch and one for ONNX, and their passes."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from compilespec.accuracy.arrays import imported
from compilespec.accuracy.samples import Results
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.report import Outcome
from compilespec.graphs.files import ModelFiles
from compilespec.graphs.torch.program import TorchProgram
from compilespec.model.graph import Model
from compilespec.model.plan import Plan
from compilespec.model.readers.opening import read_model
from compilespec.model.shapes.input_sets import InputSet
from compilespec.spec.sections import Precision

if TYPE_CHECKING:  # Checking a spec has no need of these.
    from compilespec.graphs.names import DumpFile
    from compilespec.graphs.statistics import ActivationStatistics
    from compilespec.graphs.weights import Redrawn
    from compilespec.runtime.calls import Interface
    from compilespec.runtime.steps import JobSteps


class Program(Protocol):
    """The editable model. Its framework is imported by the first member that needs it. None changes it."""

    model: Model

    @property
    def is_loaded(self) -> bool: ...

    @property
    def digest(self) -> str | None:
        """Gives a digest of the content, or None if some weights cannot be read."""

    @property
    def interface(self) -> Interface: ...

    def weights(self) -> dict[str, Any]:
        """Gives the weights, by the name of the graph input that carries each."""

    def as_file(self, path: Path) -> Path:
        """Gives the model as a file, for another process.

        It is written to `path` unless it is a file already.
        """

    def samples(self) -> list[Any]:
        """Gives the value that each input was traced with, or None."""

    def run(self, inputs: Sequence[Any], state: Mapping[str, Any] | None = None) -> Results:
        """Runs it on flat inputs, with no backend. `state` stands in for some of the weights."""

    def reference(self, inputs: Sequence[Any], state: Mapping[str, Any] | None = None) -> Results:
        """Runs the user's own program, without any rewriting. It changes nothing."""

    def lower(self, precision: Precision, input_set: InputSet | None = None) -> tuple[Self, list[Outcome]]:
        """Applies the precision, and the sizes that the input set fixes or bounds."""

    def cut(self, plan: Plan, state: Collection[str]) -> tuple[JobSteps, Callable[[int], Any]]:
        """Cuts it by a plan. Gives the groups' wiring, and a function from a group's position to its graph.

        `state` names the weights that change, which groups take as inputs.
        """

    def save_group(self, group: Any, path: Path) -> None:
        """Writes a graph from `cut` as the ONNX file that a backend is given."""

    def run_group(self, group: Any, inputs: Sequence[Any]) -> list[Any]:
        """Runs a graph from `cut` with no backend."""

    def pruned(self, randomize: bool) -> tuple[Self, Redrawn | None]:
        """Drops what no output needs, and redraws the weights on request."""

    def save(self, file: DumpFile) -> Path | None:
        """Writes a dump. Gives any file of external data."""

    def statistics(self) -> ActivationStatistics: ...


def is_module(model: object) -> bool:
    """Whether this is a `torch.nn.Module`, which has no graph until it is traced."""
    return isinstance(model, imported("torch.nn", "Module"))


def is_graph_module(model: object) -> bool:
    return isinstance(model, imported("torch.fx", "GraphModule"))


def description_of(model: Any) -> Model:
    """Describes any model that has a graph, with no trace of a module."""
    if not is_graph_module(model):
        return open_program(model).model
    from compilespec.graphs.torch.captured import describe

    return describe(model)


def open_program(model: Any, *, own_copy: bool = False, module: Any = None) -> Program:
    """Opens a `.pt2` or ONNX file, or an ExportedProgram, whose weights are copied on request.

    `module` is the one that was exported, if that is known.
    """
    if isinstance(model, TorchProgram):
        return model
    if isinstance(model, Model):  # It can be checked and planned, and no more.
        return TorchProgram(model, _no_program)
    if isinstance(model, str | os.PathLike):
        described = read_model(model)
        files = ModelFiles(Path(model), described.data_files.values())
        if described.format == "onnx":
            from compilespec.graphs.onnx.program import OnnxProgram

            return OnnxProgram(described, files)
        return TorchProgram.in_file(described, files)
    if isinstance(model, imported("torch.export", "ExportedProgram")):
        return TorchProgram.of(model, own_copy, module)
    if is_module(model):
        message = "a model to check is a path or an ExportedProgram, not an nn.Module"
        raise SpecError(error("not-a-model", message, hint="export a module with torch.export.export"))
    message = f"a model is a path, an ExportedProgram or an nn.Module, not a {type(model).__name__}"
    raise SpecError(error("not-a-model", message))


def _no_program() -> Any:
    raise SpecError(error("not-a-model", "this is only the description of a model"))
