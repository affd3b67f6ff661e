"""Redraws a program's weights, so that its graph can be shared and its training cannot."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx
from torch.export.graph_signature import InputKind

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.weights import Redrawn, redraw, secret_generator
from compilespec.model.wording import list_some
from compilespec.runtime.torch.graph import Draft, as_bytes, is_dense, placeholders, value_of
from compilespec.runtime.torch.private import pytree


def randomize(draft: Draft) -> Redrawn:
    """Replaces the draft's floating-point weights. Tied ones stay tied."""
    targets = {name: str(draft.input_specs[name].target) for name in draft.weights}
    if opaque := [targets[name] for name, weight in draft.weights.items() if not is_dense(weight)]:
        message = f"cannot redraw {list_some(opaque)}: only ordinary dense tensors can be"
        raise SpecError(error("weights-exposed", message, hint="export the model with plain tensors"))

    tied = draft.tied_weights()
    generator = secret_generator(as_bytes(draft.weights[names[0]]).data for names in tied)
    counted = _read_as_integers(draft)
    redrawn = Redrawn()
    for names in tied:
        weight, target = draft.weights[names[0]].detach(), targets[names[0]]
        is_parameter = draft.input_specs[names[0]].kind is InputKind.PARAMETER
        is_learnt = is_parameter and "mask" not in target.rpartition(".")[2].lower()
        if not (weight.is_floating_point() or weight.is_complex()):
            is_quantised = weight.dtype in (torch.int8, torch.uint8)
            (redrawn.exposed if is_learnt or is_quantised else redrawn.kept).append(target)
            continue
        values = _as_floats(weight)
        is_mask = not is_learnt and np.isin(values, (0, 1)).all()
        is_index = not counted.isdisjoint(names) and np.array_equal(values, values.round())
        if is_mask or is_index or not redraw(values, generator):
            (redrawn.exposed if is_index and is_learnt else redrawn.kept).append(target)
            continue
        fresh = torch.from_numpy(values)
        fresh = (torch.view_as_complex(fresh) if weight.is_complex() else fresh).to(weight.dtype)
        draft.weights.update(dict.fromkeys(names, fresh))
        redrawn.changed.append(target)
    return redrawn


def _as_floats(weight: torch.Tensor) -> NDArray[np.float64]:
    real = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
    return np.asarray(real.to(torch.float64, memory_format=torch.contiguous_format, copy=True).numpy())


def _read_as_integers(draft: Draft) -> set[str]:
    """The weights that are turned into indices, sizes or conditions before any input has touched them."""
    graph = draft.module.graph
    fixed = {node for node in placeholders(graph) if node.name in draft.weights}
    for node in graph.nodes:
        if node.op == "call_function" and all(
            used in fixed or not _tensors(used) for used in node.all_input_nodes
        ):
            fixed.add(node)
    counted: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in fixed and (node in counted or _gives_integers(node)):
            counted.update(node.all_input_nodes)
    return {node.name for node in counted}


def _gives_integers(node: fx.Node) -> bool:
    if isinstance(value_of(node), torch.SymFloat):
        return True
    return any(not (tensor.is_floating_point() or tensor.is_complex()) for tensor in _tensors(node))


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(value_of(node)) if isinstance(value, torch.Tensor)]
