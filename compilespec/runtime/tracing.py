"""Models that are given as objects: an ExportedProgram, or an nn.Module that is yet to be exported."""

import inspect
import logging
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ModuleCallSignature
from torch.utils import _pytree as pytree

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import Model
from compilespec.model.reader import read_model
from compilespec.runtime.noise import quietly, reason
from compilespec.runtime.programs import Draft
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Input

log = logging.getLogger(__name__)

_DYNAMIC_EXAMPLE_SIZE = 4  # torch would fix a size of 0 or 1


def describe(program: ExportedProgram) -> Model:
    """The program as the checks and the planner see it: saved, and read back like any other archive."""
    folder = Path(tempfile.mkdtemp(prefix="compilespec-"))
    try:
        with quietly():
            draft = Draft(program)
            # torch cannot save every container class, and a description has no use for them.
            inputs = tuple(range(program.call_spec.in_spec.num_leaves))
            outputs = tuple(range(program.call_spec.out_spec.num_leaves))
            in_spec, out_spec = pytree.tree_structure((inputs, {})), pytree.tree_structure(outputs)
            draft.call, draft.example_inputs = ModuleCallSignature([], [], in_spec, out_spec), None
            torch.export.save(draft.finish(), folder / "model.pt2")
        model = read_model(folder / "model.pt2")
    except Exception as exception:
        shutil.rmtree(folder, ignore_errors=True)
        message = (
            f"torch {torch.__version__} cannot save this program to have it checked: {reason(exception)}"
        )
        raise SpecError(error("model-not-loadable", message)) from exception
    weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
    return model


def snapshot(program: ExportedProgram) -> ExportedProgram:
    """The program with weights of its own, so that what its owner does later changes nothing."""
    draft = Draft(program)
    draft.replace_weights(lambda weight: weight.detach().clone())
    return draft.finish()


def trace(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_axes: Sequence[Sequence[int]] = (),
) -> ExportedProgram:
    """`dynamic_axes` has an entry for each input, in order."""
    log.info("Tracing %s", type(module).__name__)
    device = next(
        (weight.device for weight in module.state_dict().values() if torch.is_tensor(weight)), "cpu"
    )
    # Copies, because tracing takes one tensor that is passed twice for one input.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), (tuple(args), dict(kwargs))
    )
    dynamic: Any = torch.export.ShapesCollection()
    for tensor, axes in zip((*args, *kwargs.values()), dynamic_axes, strict=False):
        dynamic[tensor] = dict.fromkeys(axes, Dim.AUTO)
    try:
        with quietly():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic if dynamic_axes else None)
    except Exception as exception:
        message = f"torch cannot export this {type(module).__name__}: {reason(exception)}"
        hint = "check the inputs, or call torch.export.export yourself and pass its result"
        raise SpecError(error("export-failed", message, hint=hint)) from exception


def trace_for(module: torch.nn.Module, spec: CompileSpec) -> ExportedProgram:
    """Export for all the spec's input sets: an axis is dynamic if it has a name, or differs among them."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    input_sets = [_by_parameter(inputs, names) for profile in spec.profiles for inputs in profile.input_sets]
    if not input_sets:
        message = "an nn.Module has no signature of its own, and the spec has no input set to export it with"
        raise SpecError(error("export-failed", message, ("profiles",), hint="add a profile with input_sets"))
    examples, dynamic_axes = {}, []
    for key, first in input_sets[0].items():
        shapes = [inputs[key].shape for inputs in input_sets if key in inputs]
        axes = list(zip(*(shape for shape in shapes if len(shape) == len(first.shape)), strict=True))
        sizes = [[_DYNAMIC_EXAMPLE_SIZE if isinstance(size, str) else size for size in axis] for axis in axes]
        examples[key] = _zeros([max(axis) for axis in sizes], first)
        dynamic_axes.append(
            [i for i, axis in enumerate(axes) if len(set(axis)) > 1 or isinstance(axis[0], str)]
        )
    args = [example for key, example in examples.items() if isinstance(key, int)]
    kwargs = {key: example for key, example in examples.items() if isinstance(key, str)}
    return trace(module, args, kwargs, dynamic_axes)


def _by_parameter(inputs: Sequence[Input], names: Sequence[str]) -> dict[int | str, Input]:
    """Keyed by position where `forward` can take them so, and by keyword from the first gap on."""
    named = {entry.name: entry for entry in inputs if entry.name in names}
    others = [entry for entry in inputs if entry.name not in names]
    keyed: dict[int | str, Input] = {}
    for name in names:
        if name not in named and not others:
            break
        keyed[len(keyed)] = named.pop(name) if name in named else others.pop(0)
    keyed.update(enumerate(others, len(keyed)))
    return keyed | {str(name): entry for name, entry in named.items()}


def _zeros(shape: list[int], entry: Input) -> torch.Tensor:
    try:
        return torch.zeros(shape, dtype=getattr(torch, entry.dtype))
    except (RuntimeError, AttributeError) as exception:
        message = f"torch cannot make an input of type {entry.dtype} and shape {shape}: {reason(exception)}"
        raise SpecError(error("export-failed", message, ("profiles",))) from exception
