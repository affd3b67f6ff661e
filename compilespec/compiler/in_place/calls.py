"""A call of one of a module's methods, from its start to its end."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compilespec.accuracy.batches import positional_name
from compilespec.runtime.torch.private import pytree
from compilespec.spec.sections import Axis


def by_name(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each argument under its parameter's name. One that has none is `arr_0`, as in an .npz file."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names) or any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        names = list(map(positional_name, range(len(args))))
    return {**dict(zip(names, args, strict=False)), **kwargs}


def flat_name(path: Sequence[Any]) -> str:
    """Names a leaf of the arguments as an export does."""
    return "_".join(str(*dataclasses.astuple(step)) for step in path)


@dataclass
class Call:
    scope: Any  # None while torch runs the call
    module: torch.nn.Module  # whose code is running now
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    wants_gradients: bool = False
    profile: int | None = None
    axes: Mapping[str, Mapping[int, Axis]] = field(default_factory=dict)  # by input
    is_calibrating: bool = False
    keeps_turn: bool = False
    graphs: int = 0
    seconds_in_graphs: float = 0.0
    has_compiled: bool = False
    by_torch: set[str] = field(default_factory=set)  # why torch has run some of its graphs
    at_end: list[Callable[[Any], None]] = field(default_factory=list)  # Each gets the result.

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        leaves = pytree.tree_leaves_with_path(by_name(self.function, self.args, self.kwargs))
        return {flat_name(path).lower(): leaf for path, leaf in leaves if torch.is_tensor(leaf)}


class _Running(threading.local):
    call: Call | None = None


running = _Running()
