"""Exports an nn.Module, for a spec's input sets or for the calls that it is to take."""

import copy
import functools
import inspect
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from compilespec.accuracy.arrays import is_array
from compilespec.accuracy.batches import Batch, positional_name
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.keypath import KeyPath
from compilespec.model.shapes.binding import bind
from compilespec.runtime.libraries import failing_as, quietly, reason
from compilespec.runtime.tensors import to_torch
from compilespec.runtime.torch.graph import user_inputs, value_of
from compilespec.runtime.torch.private import dynamic_integer, pytree
from compilespec.spec.sections import Axis, Input

log = logging.getLogger(__name__)

_DYNAMIC_EXAMPLE_SIZE = 4  # torch would fix a size of 0 or 1


def trace(
    module: torch.nn.Module,
    input_sets: Mapping[KeyPath, Sequence[Input]],
    calls: Sequence[Batch] = (),
    axes: Mapping[KeyPath, Mapping[str, Axis]] | None = None,
    ties_shapes: bool = False,
) -> ExportedProgram:
    """Exports a module for input sets or for calls.

    With no input sets, the axes in which the calls differ are dynamic. `axes` has those of each set.
    With `ties_shapes`, two matrices that have the same shape in all of the calls share their axes.
    """
    if input_sets or not calls:
        return _trace_input_sets(module, input_sets, axes or {})
    try:
        given = [pytree.tree_map(to_torch, _arguments(call)) for call in calls]
    except TypeError as fault:
        raise SpecError(error("call-mismatch", reason(fault))) from fault
    shapes = [
        {path: each.shape for path, each in pytree.tree_leaves_with_path(call) if is_array(each)}
        for call in given
    ]
    # torch fixes an axis that it sees at size 1.
    best = max(
        range(len(calls)), key=lambda n: sum(size > 1 for shape in shapes[n].values() for size in shape)
    )
    leaves, structure = pytree.tree_flatten_with_path(given[best])
    examples, dynamic_axes = [], []
    for path, value in leaves:
        alike = [
            each[path]
            for each in shapes
            if path in each and len(each[path]) == len(shapes[best].get(path, ()))
        ]
        varying = [axis for axis, sizes in enumerate(zip(*alike, strict=True)) if len(set(sizes)) > 1]
        for axis in (each for each in varying if value.shape[each] == 1):
            value = torch.cat([value, value], axis)
        examples.append(value)
        dynamic_axes.append(dict.fromkeys(varying, Axis()))
    args, kwargs = structure.unflatten(examples)
    matrices = [path for path, shape in shapes[best].items() if ties_shapes and len(shape) == 2]
    if pairs := [
        (one, other)
        for one, other in itertools.combinations(matrices, 2)
        if all(each.get(one) == each.get(other) for each in shapes)
    ]:
        module = _tying(module, pairs)
    return export(module, args, kwargs, dynamic_axes if any(dynamic_axes) else ())


def _tying(module: torch.nn.Module, pairs: Sequence[tuple[Any, Any]]) -> torch.nn.Module:
    """Gives a twin that tells torch which inputs have one shape. Indexing a mask does not tell it that."""
    twin = copy.copy(module)
    method = twin.forward

    @functools.wraps(method)
    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves = dict(pytree.tree_leaves_with_path((args, kwargs)))
        for one, other in pairs:
            if leaves[one].shape != leaves[other].shape:  # Comparing them gives their sizes one symbol.
                raise ValueError("two inputs that had the same shape now differ")
        return method(*args, **kwargs)

    vars(twin)["forward"] = forward
    return twin


def _arguments(call: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Gives a batch's positional and keyword arguments. A file stores both by name."""
    kwargs = dict(call.kwargs)
    keys = map(positional_name, range(len(kwargs) if call.is_file else 0))
    return (*call.args, *(kwargs.pop(key) for key in keys if key in kwargs)), kwargs


def export(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_axes: Sequence[Mapping[int, Axis]] = (),
) -> ExportedProgram:
    """Exports a module. `dynamic_axes` has an entry for each leaf; an integer that has any is dynamic."""
    log.info("Tracing %s", type(module).__name__)
    device = next(
        (weight.device for weight in module.state_dict().values() if torch.is_tensor(weight)), "cpu"
    )
    # Copies, because tracing takes one tensor that is passed twice for one input.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), (tuple(args), dict(kwargs))
    )
    dynamic: Any = torch.export.ShapesCollection()
    leaves, structure = pytree.tree_flatten((args, kwargs))
    for index, axes in enumerate(dynamic_axes):
        if torch.is_tensor(leaves[index]):
            dynamic[leaves[index]] = {position: _dimension(axis) for position, axis in axes.items()}
        elif axes:
            leaves[index] = dynamic_integer(leaves[index], dynamic)
    hint = "check the inputs, or call torch.export.export yourself and pass its result"
    with (
        failing_as("export-failed", f"torch cannot export this {type(module).__name__}", hint=hint),
        quietly(),
    ):
        module = _naming_keywords(module, kwargs) if dynamic_axes else module
        shapes = dynamic.dynamic_shapes(module, *structure.unflatten(leaves)) if dynamic_axes else None
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    for node, axes in zip(user_inputs(program), dynamic_axes, strict=False):
        for index, axis in axes.items():  # torch starts each range at 2, and runs smaller sizes all the same.
            size: Any = value_of(node).shape[index] if axis != Axis() else None
            bounds = program.range_constraints.get(size.node.expr) if isinstance(size, torch.SymInt) else None
            if bounds is not None and bounds.lower == 2:
                least = 1 if axis.min is None else min(axis.min, 2)
                program.range_constraints[size.node.expr] = type(bounds)(least, bounds.upper)
    return program


def _naming_keywords(module: torch.nn.Module, kwargs: Mapping[str, Any]) -> torch.nn.Module:
    """torch cannot match dynamic shapes to what goes into `**kwargs`, so a twin gets parameters for those."""
    signature = inspect.signature(module.forward)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    if len(own) == len(signature.parameters) or not (
        extra := [each for each in kwargs if each not in (one.name for one in own)]
    ):
        return module
    twin = copy.copy(module)
    method = twin.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        return method(*args, **keywords)

    added = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra)
    vars(forward)["__signature__"] = signature.replace(parameters=[*own, *added])
    vars(twin)["forward"] = forward
    return twin


def _dimension(axis: Axis) -> Any:
    least = max(axis.min or 0, 2)
    largest = None if axis.max is None else max(axis.max, least + 1)  # or torch would fix the size
    return Dim.AUTO(min=least, max=largest) if axis != Axis() else Dim.AUTO


def _spanning(sizes: Sequence[int | str], named: Sequence[Mapping[str, Axis]]) -> Axis:
    """Gives the range of an axis over several input sets, each with its size and its `axes`."""
    axes = [
        own.get(size, Axis()) if isinstance(size, str) else Axis(min=size, typical=size, max=size)
        for size, own in zip(sizes, named, strict=True)
    ]
    if not any(size in own for size, own in zip(sizes, named, strict=True)):
        return Axis()
    least, largest = ([getattr(each, key) for each in axes] for key in ("min", "max"))
    return Axis(
        min=None if None in least else min(least),
        typical=max((each.typical for each in axes if each.typical is not None), default=None),
        max=None if None in largest else max(largest),
    )


def _example_size(sizes: Sequence[int | str], axis: Axis) -> int:
    size = axis.typical or max(_DYNAMIC_EXAMPLE_SIZE if isinstance(each, str) else each for each in sizes)
    return size if axis == Axis() else max(min(size, axis.max or size), axis.min or 0, 2)


def _trace_input_sets(
    module: torch.nn.Module,
    given: Mapping[KeyPath, Sequence[Input]],
    named: Mapping[KeyPath, Mapping[str, Axis]],
) -> ExportedProgram:
    """Export for all these input sets: an axis is dynamic if it has a name, or differs among them."""
    signature = inspect.signature(module.forward).parameters.values()
    parameters = [each for each in signature if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    input_sets = [
        _by_parameter(_without_globs(inputs, parameters, path), parameters) for path, inputs in given.items()
    ]
    if not input_sets:
        message = "an nn.Module has no signature of its own, and the spec has no input set to export it with"
        raise SpecError(error("export-failed", message, ("profiles",), hint="add a profile with input_sets"))
    examples, dynamic_axes = {}, []
    for key, first in input_sets[0].items():
        shapes = {
            path: inputs[key].shape
            for path, inputs in zip(given, input_sets, strict=True)
            if key in inputs and len(inputs[key].shape) == len(first.shape)
        }
        columns = list(zip(*shapes.values(), strict=True))
        axes = [_spanning(sizes, [named.get(path, {}) for path in shapes]) for sizes in columns]
        examples[key] = _zeros(list(map(_example_size, columns, axes)), first)
        dynamic_axes.append(
            {
                i: axes[i]
                for i, sizes in enumerate(columns)
                if len(set(sizes)) > 1 or isinstance(sizes[0], str)
            }
        )
    args = [example for key, example in examples.items() if isinstance(key, int)]
    kwargs = {key: example for key, example in examples.items() if isinstance(key, str)}
    return export(module, args, kwargs, dynamic_axes)


def _without_globs(
    entries: Sequence[Input], parameters: Sequence[inspect.Parameter], path: KeyPath
) -> list[Input]:
    """An entry for each parameter that a glob matches. One that defaults to a constant is no tensor."""
    traced = {  # torch names an input after its parameter, in lower case.
        each.name.lower(): each.name
        for each in parameters
        if each.default is each.empty or each.default is None or torch.is_tensor(each.default)
    }
    binding = bind(entries, traced)
    if faults := list(binding.glob_faults(path)):
        hint = "a glob matches the parameters of `forward`; for *args or a container, export the module first"
        is_unmatched = not all(binding.matches.values())
        raise SpecError(replace(each, hint=hint) if is_unmatched else each for each in faults)
    found: list[Input] = []
    for index, entry in enumerate(entries):
        found += [replace(entry, name=traced[name]) for name in binding.matches.get(index, ())] or [entry]
    return found


def _by_parameter(inputs: Sequence[Input], parameters: Sequence[inspect.Parameter]) -> dict[int | str, Input]:
    """Keyed by position where `forward` can take them so, and by keyword from the first gap on."""
    names = [each.name for each in parameters]
    named = {entry.name: entry for entry in inputs if entry.name in names}
    others = [entry for entry in inputs if entry.name not in names]
    keyed: dict[int | str, Input] = {}
    for name in (each.name for each in parameters if each.kind != each.KEYWORD_ONLY):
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
