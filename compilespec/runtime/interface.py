"""How a model is called: its parameters, the structure of its result, and what it writes to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.suggest import did_you_mean
from compilespec.model.graph import Port
from compilespec.runtime.trees import Tree

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_MISSING = object()


@dataclass(frozen=True)
class Interface:
    parameters: dict[str, Tree]  # in call order, keyword arguments last
    result: Tree
    inputs: list[str]  # the placeholders of the flattened arguments
    state: list[str]  # the placeholders of the weights that a call changes
    writes: list[str]  # the placeholder that each extra result, ahead of the real ones, is written to

    @classmethod
    def of(cls, program: ExportedProgram) -> Interface:
        signature, call = program.graph_signature, program.module_call_graph[0].signature
        positional, keyword = Tree.from_treespec(program.call_spec.in_spec).children
        names = list(getattr(call, "forward_arg_names", None) or ())[: len(positional.children)]
        names += [f"args_{index}" for index in range(len(names), len(positional.children))]
        placeholder_of = {spec.target: spec.arg.name for spec in signature.input_specs if spec.target}
        writes = [
            str(spec.target if spec.kind.name == "USER_INPUT_MUTATION" else placeholder_of[str(spec.target)])
            for spec in signature.output_specs
            if spec.kind.name != "USER_OUTPUT"
        ]
        inputs = [spec.arg.name for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        return cls(
            dict(zip((*names, *keyword.keys), (*positional.children, *keyword.children), strict=True)),
            Tree.from_treespec(program.call_spec.out_spec),
            inputs,
            [name for name in writes if name not in inputs],
            writes,
        )

    @property
    def is_portable(self) -> bool:
        return all(tree.is_portable for tree in (*self.parameters.values(), self.result))

    def to_dynamic(self) -> list[Any]:
        parameters = [[name, tree.to_dynamic()] for name, tree in self.parameters.items()]
        return [parameters, self.result.to_dynamic(), self.inputs, self.state, self.writes]

    @classmethod
    def from_dynamic(cls, data: list[Any]) -> Interface:
        parameters, result, *names = data
        trees = {name: Tree.from_dynamic(tree) for name, tree in parameters}
        return cls(trees, Tree.from_dynamic(result), *names)

    @cached_property
    def _starts(self) -> dict[str, int]:
        sizes = (tree.size for tree in self.parameters.values())
        return dict(zip(self.parameters, accumulate(sizes, initial=0), strict=False))

    def flatten(self, ports: Sequence[Port], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One value for each of the model's inputs, `ports`.

        A keyword is a parameter's name, or the traced name of one tensor inside a container. An argument that
        was frozen in tracing may be left out.
        """
        if len(args) > len(self.parameters):
            raise self._refusal(
                f"the call has {len(args)} inputs, but the model takes {len(self.parameters)}"
            )
        values = [_MISSING] * len(ports)
        for name, value in (*zip(self.parameters, args, strict=False), *kwargs.items()):
            start, leaves = self._place(ports, name, value)
            for index, leaf in enumerate(leaves, start):
                if values[index] is not _MISSING:
                    raise self._refusal(f"the call gives {ports[index].name} twice")
                values[index] = leaf
        missing = []
        for index, port in enumerate(ports):
            if values[index] is _MISSING and port.type is None:
                values[index] = port.value
            elif values[index] is _MISSING:
                missing.append(str(port.name))
        if missing:
            raise self._refusal(f"the call lacks {', '.join(missing)}")
        return values

    def _place(self, ports: Sequence[Port], name: str, value: Any) -> tuple[int, list[Any]]:
        if name in self.parameters:
            try:
                return self._starts[name], self.parameters[name].flatten(value)
            except ValueError as expected:
                raise self._refusal(
                    f"{name} is not nested as it was in tracing: expected {expected}"
                ) from None
        names = [str(port.name) for port in ports]
        if name not in names:
            raise self._refusal(f"the model has no input {quoted(name)}", did_you_mean(name, names))
        return names.index(name), [value]

    def _refusal(self, message: str, hint: str | None = None) -> SpecError:
        hint = hint or f"the model takes {', '.join(self.parameters) or 'no inputs'}"
        return SpecError(error("call-mismatch", message, hint=hint))
