"""Redraws a program's weights, so that its graph can be shared and its training cannot."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.wording import list_some
from compilespec.runtime.programs import Draft, placeholders, storage_key, value_of
from compilespec.runtime.tensors import as_bytes, is_dense

_MINUS_INFINITY = -1e4  # the mildest number that models use to mean it
_UNTRAINED = (0, 1, -1)


@dataclass
class Redrawn:
    """The traced names of the weights, by what became of them."""

    changed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # indices, sizes, masks, and zeros or ones
    exposed: list[str] = field(default_factory=list)  # kept as well, though training may have made them


def randomize(draft: Draft) -> Redrawn:
    """Replace the draft's floating-point weights. Tied ones stay tied."""
    targets = {name: str(draft.input_specs[name].target) for name in draft.weights}
    if opaque := [targets[name] for name, weight in draft.weights.items() if not is_dense(weight)]:
        message = f"cannot redraw {list_some(opaque)}: only ordinary dense tensors can be"
        raise SpecError(error("weights-exposed", message, hint="export the model with plain tensors"))

    tied: dict[tuple[Any, ...], list[str]] = {}
    for name, weight in draft.weights.items():
        tied.setdefault(storage_key(weight), []).append(name)
    generator = _secret_generator([draft.weights[names[0]] for names in tied.values()])
    counted = _read_as_integers(draft)
    redrawn = Redrawn()
    for names in tied.values():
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
        if is_mask or is_index or not _redraw(values, generator):
            (redrawn.exposed if is_index and is_learnt else redrawn.kept).append(target)
            continue
        fresh = torch.from_numpy(values)
        fresh = (torch.view_as_complex(fresh) if weight.is_complex() else fresh).to(weight.dtype)
        draft.weights.update(dict.fromkeys(names, fresh))
        redrawn.changed.append(target)
    return redrawn


def _secret_generator(weights: list[torch.Tensor]) -> np.random.Generator:
    """Seeded by the weights themselves: the draws repeat, yet nobody without the model can undo them."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(as_bytes(weight).data)
    return np.random.default_rng(int.from_bytes(digest.digest()))


def _as_floats(weight: torch.Tensor) -> NDArray[np.float64]:
    real = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
    return np.asarray(real.to(torch.float64, memory_format=torch.contiguous_format, copy=True).numpy())


def _redraw(values: NDArray[np.float64], generator: np.random.Generator) -> bool:
    """In place. Returns whether there was anything to hide."""
    free = np.isfinite(values)
    lowest = values.min(initial=0, where=free)
    # Training does not give the same huge number twice, or one among nothing but zeros.
    if lowest <= _MINUS_INFINITY and (
        np.count_nonzero(values == lowest) > 1 or np.count_nonzero(values) == 1
    ):
        free &= values != lowest
    old = values[free]
    if old.size == 0 or (old.min() == old.max() and old[0] in _UNTRAINED):
        return False
    if old.min() == old.max():
        # The range is one point, so staying in it would give the value away.
        values[free] = old[0] * generator.uniform(0.5, 0.95)
    else:
        values[free] = _draw_like(old, generator)
    return True


def _draw_like(old: NDArray[np.float64], generator: np.random.Generator) -> NDArray[np.float64]:
    """A normal distribution cut to the range. A uniform one is so much wider that deep models overflow."""
    scale = np.abs(old).max()  # the squares of large values would overflow
    old = old / scale
    low, high, mean, deviation = old.min(), old.max(), old.mean(), old.std()
    drawn: NDArray[np.float64] = generator.normal(mean, deviation, old.size)
    outside = np.flatnonzero((drawn < low) | (drawn > high))
    while outside.size:
        drawn[outside] = generator.normal(mean, deviation, outside.size)
        outside = outside[(drawn[outside] < low) | (drawn[outside] > high)]
    drawn *= scale
    return drawn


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
