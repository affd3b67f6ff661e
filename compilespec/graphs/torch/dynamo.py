"""Makes a program of a graph that Dynamo captured, with its weights frozen and its sizes derived again."""

import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from compilespec.graphs.torch.captured import CALLER, Modules, Replay
from compilespec.graphs.torch.describing import describe, interface_of
from compilespec.graphs.torch.operators import is_mutation
from compilespec.graphs.torch.preparing import prepare
from compilespec.graphs.torch.tracing import export
from compilespec.model.graph import CAPTURED
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.torch.graph import all_nodes, graph_modules, placeholders
from compilespec.runtime.torch.private import SerializedArtifact, deserialize, graph_json, set_grad_enabled
from compilespec.spec.sections import Axis

_LABEL = "compilespec_modules"
_CONSTANTS = "constants.pt"
_KNOWN_CODE = ("torch", "_operator", "operator", "math", "builtins")


class DynamoGraph:
    """A graph from Dynamo.

    Its tensors, weights, sizes and numbers are all arguments, which go by position.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, nodes = module, placeholders(module.graph)
        cause = getattr(module, "compile_subgraph_reason", None)
        self.ends_in_a_break = bool(getattr(cause, "graph_break", False))
        self.why_it_ends = str(getattr(cause, "reason", "")).strip().partition("\n")[0]
        self.sources = [_source_of(node) for node in nodes]
        self._examples = [node.meta["example_value"] for node in nodes]
        tensors = [index for index, each in enumerate(self._examples) if torch.is_tensor(each)]
        self.weights = [index for index in tensors if _is_weight(self.sources[index], self._examples[index])]
        # A float may come as a tensor. Ops such as dropout need it fixed, so each value gets its own program.
        self.floats = [index for index in tensors if _is_number(nodes[index])]
        self.inputs = [index for index in tensors if index not in (*self.weights, *self.floats)]
        sizes = {
            size.node.expr: (index, axis)
            for index in self.inputs[::-1]
            for axis, size in enumerate(self._examples[index].shape)
            if isinstance(size, torch.SymInt)
        }
        self._sizes: dict[int, tuple[int, int]] = {}
        for index, number in enumerate(self._examples):
            if isinstance(number, torch.SymInt) and number.node.expr in sizes:
                self._sizes[index] = sizes[number.node.expr]
            elif isinstance(number, torch.SymInt) and number.node.expr.free_symbols and nodes[index].users:
                self.inputs.append(index)
        modes = (node.args[0] for node in module.graph.nodes if node.target is set_grad_enabled)
        self.enables_gradients = next(modes, False) is True  # A later one may only end a `no_grad`.
        self.has_tensors = any(
            torch.is_tensor(node.meta.get("example_value"))
            for node in module.graph.nodes
            if node.op.startswith("call")
        )

    def default_name(self, index: int) -> str:
        """Names an argument after the last part of the expression that Dynamo found it at."""
        return str(re.findall(r"[A-Za-z_]\w*", f"input {self.sources[index][1:]}")[-1]).lower()

    def label(self, modules_of: Callable[[fx.Node], Modules]) -> list[Modules]:
        """Notes each node's modules where a trace keeps them, and gives them all."""
        nodes = [node for node in all_nodes(self.module) if node.op.startswith("call")]
        for node in nodes:
            node.meta["custom"] = {**node.meta.get("custom", {}), _LABEL: modules_of(node)}
        return [node.meta["custom"][_LABEL] for node in nodes]

    def key(self, values: Sequence[Any]) -> object | None:
        """Gives all that decides its export, or None if it calls code or holds values that may change."""
        for node in all_nodes(self.module):
            is_held = node.op == "get_attr" and not isinstance(
                getattr(node.graph.owning_module, str(node.target), None), fx.GraphModule
            )
            package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
            if (
                is_held
                or node.op == "call_module"
                or (node.op == "call_function" and package not in _KNOWN_CODE)
            ):
                return None
        kinds = [
            (str(each.dtype), str(each.device), str(each.shape), str(each.stride()))
            if torch.is_tensor(each)
            else str(each)
            for each in self._examples
        ]
        floats = [repr(values[index].item()) for index in self.floats]
        return (
            [each.code for each in graph_modules(self.module)],
            kinds,
            floats,
            str(torch.get_default_dtype()),
        )

    def write(
        self,
        path: Path,
        values: Sequence[Any],
        names: Mapping[int, str],
        live: Collection[int],
        axes: Mapping[int, Mapping[int, Axis]],
    ) -> None:
        """Exports it for this call, and saves it without its weights. Those that are `live` stay inputs."""
        program = self._export(values, names, live, axes)
        # A weight that it writes to must be the module's own, and so an input.
        if any(map(is_mutation, all_nodes(program.graph_module))):
            state = interface_of(prepare(program, describe(program))).state
            written = {spec.target for spec in program.graph_signature.input_specs if spec.arg.name in state}
            if more := [index for index in self.weights if names[index] in written]:
                program = self._export(values, names, live := [*live, *more], axes)
        with failing_as("export-failed", "torch cannot save this graph"), quietly():
            torch.save(
                {name: each.clone() for name, each in program.constants.items()}, path.with_name(_CONSTANTS)
            )
            path.write_text(json.dumps({"live": sorted(live), "program": json.loads(graph_json(program))}))

    def read(
        self, path: Path, values: Sequence[Any], names: Mapping[int, str]
    ) -> tuple[ExportedProgram, dict[str, int]]:
        """Gives what `write` saved, with this call's weights, and the position of each of its inputs."""
        document = json.loads(path.read_bytes())
        weights: Any = {
            names[index]: _frozen(values[index]) for index in self.weights if index not in document["live"]
        }
        constants = torch.load(path.with_name(_CONSTANTS), weights_only=True)
        with quietly():
            program = deserialize(
                SerializedArtifact(json.dumps(document["program"]).encode(), weights, constants, b"")
            )
        positions = self._positions(names, document["live"])
        program.example_inputs = (), {name: _copy(values[index]) for name, index in positions.items()}
        return program, positions

    def _positions(self, names: Mapping[int, str], live: Collection[int]) -> dict[str, int]:
        return {names[index]: index for index in self.inputs} | {
            f"weight_{index}": index for index in sorted(live)
        }

    def _export(
        self,
        values: Sequence[Any],
        names: Mapping[int, str],
        live: Collection[int],
        axes: Mapping[int, Mapping[int, Axis]],
    ) -> ExportedProgram:
        positions = self._positions(names, live)
        frozen = [index for index in self.weights if index not in live]

        def run(holder: torch.nn.Module, inputs: Mapping[str, Any]) -> Any:
            arguments = {index: inputs[name] for name, index in positions.items()}
            arguments |= {
                index: functools.reduce(getattr, names[index].split("."), holder) for index in frozen
            }
            arguments |= {
                index: arguments[source].shape[axis] for index, (source, axis) in self._sizes.items()
            }
            arguments |= {index: _Float(values[index].item()) for index in self.floats}
            with fx.traceback.preserve_node_meta():
                # An export cannot hold Dynamo's record of modules.
                interpreter = Replay(self.module, ("custom", "stack_trace"))
                outputs = interpreter.run(*(arguments.get(index, each) for index, each in enumerate(values)))
                return tuple(outputs) or (torch.zeros(1),)  # A program needs one, even if it only writes.

        holder = CapturedGraph(run, {names[index]: _frozen(values[index]) for index in frozen})
        dynamic = [self._dynamic_axes(index, axes.get(index, {})) for index in positions.values()]
        with torch.inference_mode(False), torch.no_grad():
            program = export(holder, (), {name: values[index] for name, index in positions.items()}, dynamic)
        for node in all_nodes(program.graph_module):
            custom = {key: each for key, each in node.meta.pop("custom", {}).items() if key != CALLER}
            if node.op == "call_function":
                node.meta["nn_module_stack"] = {str(n): each for n, each in enumerate(custom.pop(_LABEL, ()))}
                node.meta["custom"] = custom | {CAPTURED: True}
                node.meta.pop("source_fn_stack", None)
        return program

    def _dynamic_axes(self, index: int, given: Mapping[int, Axis]) -> dict[int, Axis]:
        example = self._examples[index]
        sizes = example.shape if torch.is_tensor(example) else [example]
        dynamic = (
            axis
            for axis, size in enumerate(sizes)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        )
        return {axis: given.get(axis, Axis()) for axis in dynamic}


class _Float(float):
    """Stands for the tensor that Dynamo wraps a float in."""

    def item(self) -> float:
        return float(self)


class CapturedGraph(torch.nn.Module):
    """A module that runs a graph, and has each weight under the name that it has in the user's module."""

    def __init__(self, run: Callable[..., Any], weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._run = run
        for name, weight in weights.items():
            (*steps, last), owner = name.split("."), self
            for step in steps:
                owner = owner._modules.setdefault(step, torch.nn.Module())  # type: ignore[assignment]
            setattr(
                owner, last, weight if isinstance(weight, torch.nn.Parameter) else torch.nn.Buffer(weight)
            )

    def forward(self, **inputs: Any) -> Any:
        return self._run(self, inputs)


def _source_of(node: fx.Node) -> str:
    name = getattr(node.meta["grapharg"].source, "name", node.name)
    return str(name() if callable(name) else name)


def _is_number(node: fx.Node) -> bool:
    example = node.meta["example_value"]
    is_wrapped = (
        node.meta["grapharg"].pass_arg_as_tensor and not example.dim() and example.is_floating_point()
    )
    return bool(is_wrapped and all(each.target == "item" for each in node.users))


def _is_weight(source: str, example: Any) -> bool:
    is_static = not any(
        isinstance(size, torch.SymInt) and size.node.expr.free_symbols for size in example.shape
    )
    return is_static and bool(re.search(r"\._(parameters|buffers)\['[^']*'\]$", source))


def _frozen(weight: torch.Tensor) -> torch.Tensor:
    return (
        torch.nn.Parameter(weight.detach(), False)
        if isinstance(weight, torch.nn.Parameter)
        else weight.detach()
    )


def _copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value
