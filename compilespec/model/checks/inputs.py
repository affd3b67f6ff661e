"""Input sets, and the names of outputs, against the model's signature."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import nearest
from compilespec.model.graph import Model
from compilespec.model.outputs import output_faults
from compilespec.model.plan import Plan
from compilespec.model.shapes.binding import Binding, bind
from compilespec.model.shapes.families import family_globs
from compilespec.model.shapes.signature import (
    ShapeMatch,
    broken,
    example_symbols,
    match_shapes,
    size_range,
    tensor_inputs,
)
from compilespec.model.shapes.symbols import Expression
from compilespec.model.wording import count_of, list_some
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.folding import InputFault, folded
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import input_set_places
from compilespec.spec.sections import Input


@except_for(plan="skip")
def signatures(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    for path, binding in _bindings(spec, model):
        yield from binding.glob_faults(path)
        if len(binding.unplaced) != len(binding.unclaimed) and all(binding.matches.values()):
            yield _wrong_count(binding, model, path)
        match = match_shapes(model, {name: entry.shape for name, entry in binding.by_input.items()})
        faults = [*_wrong_dtypes(binding, model, path), *_wrong_shapes(binding, match, path)]
        yield from folded(_with_safe_hints(faults, binding))
        if message := broken(model.guards, match.symbols):
            yield error("input-shape", message, path, hint="export the model with inputs of these shapes")


@except_for(plan="skip", dump="skip")  # a dump gives the input the new name
def names(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    for path, binding in _bindings(spec, model):
        traced, faults = binding.inputs, []
        listing = _list_inputs(model)
        for name, index in binding.positions.items():
            given = binding.entries[index].name
            # A repeated name is a fault without any model.
            if given is not None and given not in traced and index not in binding.matches:
                message = f"the model, whose inputs are {listing}, has no input {quoted(given)}"
                hint = f"write {nearest(given, binding.unclaimed) or name}"
                faults.append(
                    (quoted(given), error("input-name", message, (*path, index, "name"), hint=hint))
                )
        yield from folded(faults)


@except_for(plan="skip")
def outputs(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    return output_faults(spec, model)


def _bindings(spec: CompileSpec, model: Model) -> Iterator[tuple[KeyPath, Binding]]:
    traced = tensor_inputs(model)
    return (
        (path, bind(entries, traced)) for _, path, entries in input_set_places(spec) if entries is not None
    )


def _list_inputs(model: Model) -> str:
    traced = tensor_inputs(model)
    globs = family_globs(dict.fromkeys(traced))
    return ", ".join(dict.fromkeys(globs.get(name, name) for name in traced))


def _wrong_dtypes(binding: Binding, model: Model, path: KeyPath) -> Iterator[InputFault]:
    traced = tensor_inputs(model)
    for name, index in binding.positions.items():
        given, dtype = binding.entries[index].dtype, traced[name].dtype
        if given != dtype:
            hint = f"write {dtype}"
            if "float" in given and "float" in dtype:
                hint += "; an input set describes the traced model, and `precision` converts it"
            message = f"{name} is {dtype} in the model, not {given}"
            yield name, error("input-dtype", message, (*path, index, "dtype"), hint=hint)


def _wrong_shapes(binding: Binding, match: ShapeMatch, path: KeyPath) -> Iterator[InputFault]:
    positions = binding.positions
    for each in match.mismatches:
        where = (*path, positions[each.input], "shape")
        if each.axis is None:
            yield each.input, error("input-rank", each.message, where, hint=each.hint)
        else:
            report = warning if each.tolerated else error
            yield each.input, report("input-shape", each.message, (*where, each.axis), hint=each.hint)


def _with_safe_hints(faults: Sequence[InputFault], binding: Binding) -> Iterator[InputFault]:
    """Replaces a hint that suits only some of a glob's inputs, as following it would break the others."""
    counts = Counter((fault.path, fault.hint) for _, fault in faults)
    for name, fault in faults:
        if counts[fault.path, fault.hint] < len(binding.matches.get(binding.named.get(name, -1), ())):
            hint = "the glob matches inputs that differ: narrow it, or give these entries of their own"
            fault = dataclasses.replace(fault, hint=hint)
        yield name, fault


def _wrong_count(binding: Binding, model: Model, path: KeyPath) -> Diagnostic:
    traced, count = binding.inputs, len(binding.named) + len(binding.unplaced)
    message = f"this input set has {count_of(count, 'input')}, but the model takes {len(traced)}"
    if not binding.unplaced:
        message += f"; it lacks {list_some(binding.unclaimed)}"
    elif traced:
        message += f": {_list_inputs(model)}"
    hint = "`compilespec init MODEL` writes an input set that fits"
    numbers = [str(port.name) for port in model.inputs if port.name not in traced]
    if numbers and count > len(traced):
        hint = f"leave out what is not a tensor: {', '.join(numbers)}"
    return error("input-count", message, path, hint=hint)


def largest_symbols(entries: Sequence[Input], model: Model) -> dict[str, int]:
    """Gives each symbol's largest value: the input set's, else the model's limit, else the traced size."""
    values = example_symbols(model)
    for symbol in values:
        values[symbol] = size_range(model, Expression("Symbol", (symbol,)))[1] or values[symbol]
    shapes = {name: entry.shape for name, entry in bind(entries, tensor_inputs(model)).by_input.items()}
    return values | match_shapes(model, shapes).symbols
