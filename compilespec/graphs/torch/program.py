"""A `torch.export` program as a `Program`. Each member imports what it needs: opening needs no torch."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from compilespec.accuracy.arrays import is_tensor
from compilespec.accuracy.samples import Results
from compilespec.core.diagnostics import SpecError, error, raise_or_warn
from compilespec.core.report import Outcome
from compilespec.graphs.files import ModelFiles
from compilespec.graphs.lowering import outcomes_of
from compilespec.graphs.weights import Redrawn, without_values
from compilespec.model.graph import Model, Weight
from compilespec.model.plan import Plan
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.uses import Use, convertible, kept_by
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.tensors import to_torch
from compilespec.spec.sections import Precision

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from compilespec.graphs.names import DumpFile
    from compilespec.graphs.statistics import ActivationStatistics
    from compilespec.runtime.calls import Interface
    from compilespec.runtime.steps import JobSteps

log = logging.getLogger(__name__)


class TorchProgram:
    def __init__(
        self,
        model: Model,
        load: Callable[[], ExportedProgram],
        digest: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`load` gives the program as its user has it."""
        self.model, self._load, self._digest = model, load, digest
        self._module: Any = None
        self._positional: list[str] | None = None
        self._defaults: dict[str, Any] | None = None

    @classmethod
    def of(cls, given: ExportedProgram, own_copy: bool, module: Any) -> Self:
        from compilespec.graphs.torch.describing import describe
        from compilespec.graphs.torch.reference import defaults_of, positional_names, without_weights
        from compilespec.runtime.torch.graph import Draft

        if own_copy:  # so that what its owner does later changes nothing
            with _editing("copy", "model-not-loadable"):
                draft = Draft(given)
                draft.replace_weights(
                    lambda weight: weight.detach().to("cpu", copy=True) if not weight.is_meta else weight
                )
                given = draft.finish()
        model = describe(given)
        program = cls(model, lambda: given, lambda: _digest_of(model, given))
        if module is not None:
            program._module, program._positional = without_weights(module), positional_names(module)
            program._defaults = defaults_of(module)
        return program

    @classmethod
    def in_file(cls, model: Model, files: ModelFiles) -> Self:
        def load() -> ExportedProgram:
            with files.unchanged() as path:
                log.info("Loading %s", path.name)
                try:  # torch makes a cache folder as its tracer is imported
                    from compilespec.graphs.torch.loading import load_archive
                except OSError as fault:
                    hint = "set TORCHINDUCTOR_CACHE_DIR to a folder that can be written"
                    message = f"torch cannot start: {fault}"
                    raise SpecError(error("cannot-write", message, hint=hint)) from fault
                return load_archive(path, model.producer)

        return cls(model, load, files.digest)

    @cached_property
    def _given(self) -> ExportedProgram:
        loaded = self._load()
        from compilespec.runtime.torch.graph import move_to_device

        with _editing("prepare", "model-not-loadable"):
            return move_to_device(loaded, "cpu")

    @cached_property
    def exported(self) -> ExportedProgram:
        given = self._given
        from compilespec.graphs.torch.preparing import prepare

        return prepare(given, self.model)

    @property
    def is_loaded(self) -> bool:
        return "exported" in vars(self)

    @cached_property
    def digest(self) -> str | None:
        return self._digest()

    @cached_property
    def interface(self) -> Interface:
        exported = self.exported
        from compilespec.graphs.torch.describing import interface_of
        from compilespec.graphs.torch.reference import not_by_default

        interface = interface_of(exported)
        if self._defaults is not None:
            required = list(not_by_default(interface, self.model.inputs, self._defaults))
            interface = dataclasses.replace(interface, required=required)
        if self._positional is None:
            return interface
        return dataclasses.replace(interface, positional=self._positional, is_order_known=True)

    def weights(self) -> dict[str, Any]:
        exported = self.exported
        from compilespec.runtime.torch.graph import weights_of

        return weights_of(exported)

    def as_file(self, path: Path) -> Path:
        import torch

        with _editing("save", "export-failed"):
            torch.export.save(self._given, path)
        return path

    def samples(self) -> list[Any]:
        if self.exported.example_inputs is None:
            return [None] * len(self.model.inputs)
        stored = self.exported.call_spec.in_spec.flatten_up_to(self.exported.example_inputs)
        return [value.detach().clone() if is_tensor(value) else value for value in stored]  # a call may write

    def run(self, inputs: Sequence[Any], state: Mapping[str, Any] | None = None) -> Results:
        exported, writes = self.exported, self.interface.writes
        from compilespec.runtime.torch.graph import run_flat

        results = run_flat(exported, list(map(to_torch, inputs)), state)
        return Results(results[len(writes) :], dict(zip(writes, results, strict=False)))

    def reference(self, inputs: Sequence[Any], state: Mapping[str, Any] | None = None) -> Results:
        inputs = list(map(to_torch, inputs))
        given, state = self._given, {name: to_torch(value) for name, value in (state or {}).items()}
        from compilespec.graphs.torch.reference import run_as_given

        if self._module is not None:
            with contextlib.suppress(Exception):  # It may need a device, or state, that the copy lacks.
                return run_as_given(given, self._module, inputs, state)
        return run_as_given(given, None, inputs, state)

    def lower(self, precision: Precision, input_set: InputSet | None = None) -> tuple[Self, list[Outcome]]:
        exported = self.with_values
        from compilespec.graphs.torch.operators import float_types
        from compilespec.graphs.torch.precision.casting import apply_precision
        from compilespec.graphs.torch.shapes import specialise
        from compilespec.runtime.torch.graph import all_nodes

        with _editing("apply the precision and the shapes to", "model-not-loadable"):
            kept = kept_by(precision.keep_fp32, self._convertible) if precision.keep_fp32 else {}
            lowered, changes = apply_precision(exported, precision, kept)
            types = [] if changes.lowered else float_types(all_nodes(exported.graph_module))
            lowered = specialise(lowered, input_set.sizes, input_set.ranges) if input_set else lowered
            return self._edited(lowered), list(outcomes_of(precision, changes, types))

    def cut(self, plan: Plan, state: Collection[str]) -> tuple[JobSteps, Callable[[int], ExportedProgram]]:
        from compilespec.graphs.torch.partition import Partition

        with quietly():
            partition = Partition(self.exported, plan, state)
        return partition.manifest, quietly()(partition.program)

    def save_group(self, group: ExportedProgram, path: Path) -> None:
        from compilespec.graphs.torch.exporting.to_onnx import save_group

        log.info("Exporting to ONNX")
        save_group(group, path)

    def run_group(self, group: ExportedProgram, inputs: Sequence[Any]) -> list[Any]:
        from compilespec.runtime.torch.graph import run_flat

        return run_flat(group, list(map(to_torch, inputs)))

    def pruned(self, randomize: bool) -> tuple[Self, Redrawn | None]:
        exported = self.with_values
        from compilespec.graphs.torch.saving import prune_program

        with _editing("dump", "export-failed"):
            pruned, redrawn = prune_program(exported, randomize)
        return self._edited(pruned), redrawn

    def save(self, file: DumpFile) -> Path | None:
        from compilespec.graphs.torch.saving import save_program

        with _editing("dump", "export-failed"):
            return save_program(self.exported, file)

    def statistics(self) -> ActivationStatistics:
        exported = self.exported
        from compilespec.graphs.torch.precision.statistics import TorchStatistics

        return TorchStatistics(exported)

    def _edited(self, exported: ExportedProgram) -> Self:
        edited = type(self)(self.model, lambda: exported)
        edited.exported = edited.with_values = exported
        return edited

    @cached_property
    def _convertible(self) -> list[Use]:
        return convertible(self.model)

    @cached_property
    def with_values(self) -> ExportedProgram:
        """Gives the program, or raises if a weight that it needs has no values.

        A weight exported as a fake tensor is saved without values, and torch loads it as zeros.
        """
        weights = self.weights()
        from compilespec.runtime.torch.graph import as_bytes, is_dense
        from compilespec.runtime.torch.private import FakeTensor

        def is_empty(weight: Weight) -> bool:
            tensor = weights.get(weight.input)
            if not is_dense(tensor):
                return isinstance(tensor, FakeTensor)
            return not as_bytes(tensor).any() and weight.load() is None

        raise_or_warn(without_values(self.model, is_empty))
        return self.exported


def _digest_of(model: Model, exported: ExportedProgram) -> str | None:
    # Not of the serialised program, which holds object ids that differ from one process to the next.
    content = hashlib.sha256(repr((model.graph, model.inputs, model.weights, model.ranges)).encode())
    content.update(str(exported.graph_signature).encode())
    content.update(repr(model.guards).encode())
    for weight in model.weights:
        values = weight.load()
        if values is None:
            return None
        content.update(values.tobytes())
    return content.hexdigest()


@contextlib.contextmanager
def _editing(verb: str, code: str) -> Iterator[None]:
    import torch

    with failing_as(code, f"torch {torch.__version__} cannot {verb} this model"), quietly():
        yield
