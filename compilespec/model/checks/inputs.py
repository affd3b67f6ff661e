"""Input sets against the model's signature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import nearest
from compilespec.model.graph import Model
from compilespec.model.plan import Plan
from compilespec.model.signature import bind, broken, example_symbols, match_shapes, size_range, tensor_inputs
from compilespec.model.symbols import Expression
from compilespec.model.wording import count_of
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.rules.scopes import input_set_places
from compilespec.spec.sections import Input


@except_for(plan="skip")
def signatures(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    for path, entries in _input_sets(spec):
        yield from _check_input_set(entries, model, path)


@except_for(plan="skip", dump="skip")  # a dump gives the input the new name
def names(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    traced = tensor_inputs(model)
    for path, entries in _input_sets(spec):
        for name, index in _positions(entries, model).items():
            given = entries[index].name
            if given not in (None, name, *traced):  # a repeated name is a fault without any model
                meant = nearest(str(given), traced) or name
                message = f"the model has no input {quoted(given)}; its inputs are {', '.join(traced)}"
                yield error("input-name", message, (*path, index, "name"), hint=f"write {meant}")


def _input_sets(spec: CompileSpec) -> Iterator[tuple[KeyPath, Sequence[Input]]]:
    return ((path, entries) for _, path, entries in input_set_places(spec) if entries is not None)


def _positions(entries: Sequence[Input], model: Model) -> dict[str, int]:
    """The entry that describes each traced input."""
    bound = bind([entry.name for entry in entries], model)
    if len(entries) != len(tensor_inputs(model)):
        # Positions mean nothing now, so only the entries that name their input can be checked.
        bound = [name if name == entry.name else None for entry, name in zip(entries, bound, strict=True)]
    return {name: index for index, name in enumerate(bound) if name is not None}


def _check_input_set(entries: Sequence[Input], model: Model, path: KeyPath) -> Iterator[Diagnostic]:
    traced, index_of = tensor_inputs(model), _positions(entries, model)
    if len(entries) != len(traced):
        yield _wrong_count(entries, model, path)
    for name, index in index_of.items():
        entry = entries[index]
        if entry.dtype != traced[name].dtype:
            message = f"{name} is {traced[name].dtype} in the model, not {entry.dtype}"
            hint = f"write {traced[name].dtype}"
            if "float" in entry.dtype and "float" in traced[name].dtype:
                hint += "; an input set describes the traced model, and `precision` converts it"
            yield error("input-dtype", message, (*path, index, "dtype"), hint=hint)

    shapes = {name: entries[index].shape for name, index in index_of.items()}
    match = match_shapes(model, shapes)
    for message in broken(model.guards, match.symbols):
        yield error("input-shape", message, path, hint="export the model with inputs of these shapes")
    for mismatch in match.mismatches:
        where = (*path, index_of[mismatch.input], "shape")
        if mismatch.axis is None:
            yield error("input-rank", mismatch.message, where, hint=mismatch.hint)
        elif mismatch.tolerated:
            yield warning("input-shape", mismatch.message, (*where, mismatch.axis), hint=mismatch.hint)
        else:
            yield error("input-shape", mismatch.message, (*where, mismatch.axis), hint=mismatch.hint)


def _wrong_count(entries: Sequence[Input], model: Model, path: KeyPath) -> Diagnostic:
    traced = tensor_inputs(model)
    message = f"this input set has {count_of(len(entries), 'input')}, but the model takes {len(traced)}"
    if traced:
        message += f": {', '.join(traced)}"
    hint = "`compilespec init MODEL` writes an input set that fits"
    numbers = [str(port.name) for port in model.inputs if port.name not in traced]
    if numbers and len(entries) > len(traced):
        hint = f"leave out what is not a tensor: {', '.join(numbers)}"
    return error("input-count", message, path, hint=hint)


def largest_symbols(entries: Sequence[Input], model: Model) -> dict[str, int]:
    """The sizes that an input set gives. One it leaves open is at its limit or, with none, as traced."""
    values = example_symbols(model)
    for symbol in values:
        values[symbol] = size_range(model, Expression("Symbol", (symbol,)))[1] or values[symbol]
    bound = bind([entry.name for entry in entries], model)
    shapes = {name: entry.shape for name, entry in zip(bound, entries, strict=True) if name is not None}
    return values | match_shapes(model, shapes).symbols
