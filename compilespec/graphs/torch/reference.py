"""Runs the user's program as it was given, with its writes and views, on copies of what it could change."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from compilespec.accuracy.arrays import is_tensor
from compilespec.accuracy.samples import Results
from compilespec.graphs.torch.operators import is_mutation
from compilespec.model.graph import Port
from compilespec.runtime.calls import Interface
from compilespec.runtime.libraries import running_as_written
from compilespec.runtime.torch.exact_float32 import exact_float32
from compilespec.runtime.torch.graph import all_nodes, arguments_of, is_dense, placeholders, user_inputs
from compilespec.runtime.torch.private import pytree


def run_as_given(
    program: ExportedProgram, module: torch.nn.Module | None, inputs: Sequence[Any], state: Mapping[str, Any]
) -> Results:
    """Runs the program, or `module` with the program's weights if there is one."""
    names = [node.name for node in placeholders(program.graph)]
    before = dict(zip(names, arguments_of(program, inputs, state), strict=True))
    specs = program.graph_signature.input_specs
    writes = any(map(is_mutation, all_nodes(program.graph_module)))
    fixed = {spec.arg.name for spec in specs if spec.kind.name == "PARAMETER"} - state.keys()
    exposed = [name for name in names if is_dense(before[name]) and name not in fixed] if writes else []
    after = before | {name: before[name].clone() for name in exposed}
    written = {}
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu", enabled=False),
        exact_float32(),
        running_as_written(),
    ):
        if module is not None:
            args, kwargs = program.call_spec.in_spec.unflatten(
                [after[each.name] for each in user_inputs(program)]
            )
            weights = {
                str(spec.target): after[spec.arg.name] for spec in specs if _is_held(module, spec.target)
            }
            result = torch.func.functional_call(module, weights, args, kwargs, tie_weights=False)
            outputs = pytree.tree_leaves(result)
            after |= {spec.arg.name: weights[str(spec.target)] for spec in specs if spec.target in weights}
        else:
            outputs, carriers = [], {spec.target: spec.arg.name for spec in specs}
            for spec, value in zip(
                program.graph_signature.output_specs, program.graph_module(*after.values()), strict=True
            ):
                if spec.kind.name == "USER_OUTPUT":
                    outputs.append(value)
                else:
                    written[carriers.get(spec.target, str(spec.target))] = value
    changed = (
        name for name in exposed if not torch.equal(before[name].nan_to_num(), after[name].nan_to_num())
    )
    return Results(outputs, {name: after[name] for name in changed} | written)


def without_weights(module: torch.nn.Module) -> torch.nn.Module | None:
    """Copies a module with meta weights, so later changes do not reach it. Gives None if it cannot."""
    hollow = {id(each): torch.nn.Parameter(each.to("meta"), False) for each in module.parameters()}
    try:
        return copy.deepcopy(module, hollow)
    except Exception:  # It may hold anything, such as a lock.
        return None


def positional_names(module: torch.nn.Module) -> list[str] | None:
    parameters = inspect.signature(module.forward).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    return [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def defaults_of(module: torch.nn.Module) -> dict[str, Any]:
    """Gives the default of each parameter of `forward`, or `inspect.Parameter.empty`."""
    return {name: each.default for name, each in inspect.signature(module.forward).parameters.items()}


def not_by_default(interface: Interface, ports: Sequence[Port], defaults: Mapping[str, Any]) -> Iterator[str]:
    """Names the constants that a call would change by leaving them out. Of `**kwargs`, any might be one."""
    remaining = iter(ports)
    for name, tree in interface.parameters.items():
        own = list(itertools.islice(remaining, tree.size))
        is_default = name in defaults and (
            defaults[name] is inspect.Parameter.empty
            or repr(pytree.tree_leaves(defaults[name])) == repr([each.value for each in own])
        )
        yield from (str(each.name) for each in own if each.type is None and not is_default)


def _is_held(module: torch.nn.Module, target: str | None) -> bool:
    holder: Any = module
    for step in (target or "").split("."):
        holder = getattr(holder, step, None)
    return is_tensor(holder)
