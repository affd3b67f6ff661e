"""Finds the weights that an output needs, but that the model holds no values for."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic, error, raise_or_warn
from compilespec.model.effects import find_effects
from compilespec.model.graph import Model, Ref, Weight, flatten
from compilespec.model.wording import list_some

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def check_sources(model: Model, is_empty: Callable[[Weight], bool]) -> Iterator[Diagnostic]:
    """A meta tensor shows in the archive, and a fake one only once it is loaded: hence `is_empty`."""
    empty = [weight for weight in model.weights if is_empty(weight)]
    if not empty:
        return
    needed = {leaf.name for leaf in flatten(model.graph.outputs) if isinstance(leaf, Ref)}
    needed |= find_effects(model.graph).writers
    for node in reversed(model.graph.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    if lacking := [weight.name for weight in empty if weight.input in needed]:
        message = f"the model has no values for {list_some(lacking)}, which its outputs need"
        hint = "it was exported with meta or fake tensors; load the real weights, and export it again"
        yield error("no-source", message, hint=hint)


def require_values(model: Model, program: "ExportedProgram") -> None:
    """A weight that was exported as a fake tensor is saved without values, and torch loads it as zeros."""
    from torch._subclasses.fake_tensor import FakeTensor

    from compilespec.runtime.tensors import as_bytes, is_dense

    loaded = {**program.constants, **program.state_dict}

    def is_empty(weight: Weight) -> bool:
        tensor = loaded.get(weight.name)
        if not is_dense(tensor):
            return isinstance(tensor, FakeTensor)
        return not as_bytes(tensor).any() and weight.load() is None

    raise_or_warn(check_sources(model, is_empty))
