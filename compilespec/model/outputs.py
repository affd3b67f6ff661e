"""Which of a model's results count, as `verify.outputs` and `padding.mask` say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.suggest import did_you_mean
from compilespec.model.graph import ANY_SHAPE, UNKNOWN_SIZE, Model, TensorType
from compilespec.model.shapes.signature import tensor_inputs
from compilespec.model.shapes.symbols import Size, symbols_in
from compilespec.model.wording import count_of, list_some
from compilespec.spec.globs import is_glob, name_covers

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

OUTPUTS, MASK, SKIP = ("verify", "outputs"), ("padding", "mask"), ("padding", "skip")


def outputs_named(pattern: str, model: Model) -> list[int]:
    """Gives the positions of those that have this name, or that the result holds under this key."""
    names = [*enumerate(model.output_names), *enumerate(model.output_keys)]
    is_pattern = is_glob(pattern, model.output_names)
    found = (
        index for index, name in names if (name_covers(pattern, name) if is_pattern else pattern == name)
    )
    return [index for index in sorted(set(found)) if model.outputs[index].name]  # A constant is always right.


def counted_outputs(spec: CompileSpec, model: Model) -> list[int]:
    named = {index for pattern in spec.verify.outputs for index in outputs_named(pattern, model)}
    return sorted(named) if spec.verify.outputs else list(range(len(model.output_names)))


def masked_axes(spec: CompileSpec, model: Model) -> dict[int, tuple[int, ...]]:
    """Gives where the mask's axes are in each counted output that has them. () means the leading ones."""
    inputs = dict(tensor_inputs(model))
    if (mask := inputs.pop(spec.padding.mask or "", None)) is None:
        return {}
    others = {symbol for kind in inputs.values() for size in kind.shape for symbol in symbols_in(size)}
    types = {index: model.outputs[index].type for index in counted_outputs(spec, model)}
    found = {
        index: _align(mask.shape, kind.shape, others)
        for index, kind in types.items()
        if isinstance(kind, TensorType)
    }
    return {index: axes for index, axes in found.items() if axes is not None}


def _align(mask: Sequence[Size], output: Sequence[Size], others: set[str]) -> tuple[int, ...] | None:
    """Finds the mask's axes in an output: by symbol, or else by position, which each call then checks."""
    if ANY_SHAPE in (mask, output):
        return ()
    axes: list[int] = []
    for position, size in enumerate(mask):
        start = axes[-1] + 1 if axes else 0
        if not isinstance(size, int) and size != UNKNOWN_SIZE and size in output[start:]:
            axes.append(output.index(size, start))
        elif start <= position < len(output) and _may_be_same(size, output[position], others):
            axes.append(position)
        else:
            return None
    return tuple(axes)


def _may_be_same(of_mask: Size, of_output: Size, others: set[str]) -> bool:
    """Says whether two sizes can be one axis. They cannot if both follow `others`, other inputs' symbols."""
    if isinstance(of_output, int):
        return of_mask == of_output
    return others.isdisjoint(symbols_in(of_mask)) or others.isdisjoint(symbols_in(of_output))


def output_faults(spec: CompileSpec, model: Model) -> Iterator[Diagnostic]:
    unknown = [each for each in enumerate(spec.verify.outputs) if not outputs_named(each[1], model)]
    for index, pattern in unknown:
        message = f"the model has no output {quoted(pattern)}"
        yield error("no-such-output", message, (*OUTPUTS, index), hint=_hint_for_output(pattern, model))
    mask, inputs = spec.padding.mask, tensor_inputs(model)
    if mask is not None and mask not in inputs:
        hint = did_you_mean(mask, inputs) or f"its inputs are {list_some(inputs)}"
        yield error("input-name", f"the model has no input {quoted(mask)}", MASK, hint=hint)
    elif mask is not None and spec.padding.skip:
        if (shape := inputs[mask].shape) != ANY_SHAPE and len(shape) != 2:
            message = (
                f"this needs a mask of [batch, tokens], and {mask} has {count_of(len(shape), 'dimension')}"
            )
            yield error("unsupported", message, SKIP, hint="leave it out")
    elif mask is not None and not unknown and not masked_axes(spec, model):
        message = f"this has no effect, as no output that is compared has the axes of {mask}"
        yield warning("no-effect", message, MASK, hint="leave it out, or set padding.skip too")


def _hint_for_output(pattern: str, model: Model) -> str:
    for port, name in zip(model.outputs, model.output_names, strict=True):
        if port.name == pattern:
            return f"write {name}, which was traced as {pattern}"
    names = [
        name
        for side in (model.output_keys, model.output_names)
        for port, name in zip(model.outputs, side, strict=False)
        if port.name
    ]
    return (
        did_you_mean(pattern, names) or f"its outputs are {list_some(names)}, as `compilespec inspect` shows"
    )
