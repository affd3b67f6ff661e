"""The passes that lead from a loaded program to the file. This module is the first to need torch."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.dump.embedded import spec_text
from compilespec.runtime.dump.metadata import clean_metadata
from compilespec.runtime.dump.names import Names, choose_names
from compilespec.runtime.dump.placement import remove_devices, without_autocast
from compilespec.runtime.dump.pruning import merge_tied_weights, prune
from compilespec.runtime.dump.pt2_file import compact_weights, write_pt2
from compilespec.runtime.dump.pt2_signature import with_signature
from compilespec.runtime.dump.randomizing import Redrawn, randomize
from compilespec.runtime.dump.request import Request
from compilespec.runtime.input_sets import InputSet
from compilespec.runtime.interface import Interface
from compilespec.runtime.missing_weights import require_values
from compilespec.runtime.noise import quietly, reason
from compilespec.runtime.precision import apply_precision
from compilespec.runtime.programs import Draft, all_nodes, user_inputs, value_of
from compilespec.runtime.samples import sample_inputs
from compilespec.runtime.shapes import specialise

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frozen:
    """A program with the spec's precision and shapes, and what was found on the way to it."""

    request: Request
    input_set: InputSet
    source: ExportedProgram
    program: ExportedProgram
    names: Names
    redrawn: Redrawn | None

    @property
    def computed_types(self) -> set[str]:
        nodes = all_nodes(self.program.graph_module)
        values = pytree.tree_leaves([value_of(node) for node in nodes if node.op == "call_function"])
        return {str(value.dtype).removeprefix("torch.") for value in values if torch.is_tensor(value)}

    @property
    def written_state(self) -> list[str]:
        """The buffers and inputs that a call changes."""
        specs = self.program.graph_signature.output_specs
        return [str(spec.target) for spec in specs if spec.kind is not OutputKind.USER_OUTPUT]


def freeze(request: Request, input_set: InputSet, source: ExportedProgram) -> Frozen:
    with _reporting_failure():
        require_values(input_set.model, source)
        draft = Draft(source)
        merge_tied_weights(draft)
        prune(draft)
        # Ahead of every other pass, so that nothing is ever computed from a true weight.
        redrawn = randomize(draft) if request.randomize_weights else None
        program = apply_precision(draft.finish(), request.spec.for_profile(input_set.profile).precision)
        program = specialise(program, input_set.sizes)
        names = choose_names(request, input_set, Interface.of(source).result)
    if request.extension == ".pt2":
        # A size that the input set fixes is now a literal, and in an archive a literal has no name.
        outputs = zip(names.outputs, program.graph_signature.user_outputs, strict=True)
        names = Names(names.inputs, [name if isinstance(traced, str) else None for name, traced in outputs])
    return Frozen(request, input_set, source, program, names, redrawn)


def write(frozen: Frozen) -> Path | None:
    """Returns the file of external data, if there is one."""
    request = frozen.request
    log.info("Writing %s", Path(request.output).name)
    spec = spec_text(request.spec)
    with _reporting_failure():
        if request.extension == ".pt2":
            write_pt2(_for_pt2(frozen), frozen.input_set.dimension_names, spec, request.output)
            return None
        from compilespec.runtime.dump.onnx_file import write_onnx
        from compilespec.runtime.dump.onnx_graph import build_onnx

        keep_traces = not request.randomize_weights
        model = build_onnx(frozen.program, frozen.input_set, frozen.names, keep_traces)
        return write_onnx(model, spec, request.output)


def _for_pt2(frozen: Frozen) -> ExportedProgram:
    is_private = frozen.request.randomize_weights
    draft = Draft(without_autocast(frozen.program))
    prune(draft)  # fixing the sizes leaves more operators without a use
    remove_devices(draft)
    compact_weights(draft)
    clean_metadata(draft, keep_traces=not is_private)
    samples = None if is_private else _samples(frozen)
    return with_signature(draft, Interface.of(frozen.source), frozen.names, samples)


def _samples(frozen: Frozen) -> list[object]:
    samples = sample_inputs(frozen.input_set.model, frozen.source, frozen.input_set.example_shapes).values
    expected = map(value_of, user_inputs(frozen.program))
    return [
        sample.to(value.dtype) if isinstance(sample, torch.Tensor) else sample
        for sample, value in zip(samples, expected, strict=True)
    ]


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        with quietly():
            yield
    except SpecError:
        raise
    except Exception as exception:  # torch's passes and its serialiser raise every type there is
        message = f"torch {torch.__version__} cannot dump this model: {reason(exception)}"
        raise SpecError(error("export-failed", message)) from exception
