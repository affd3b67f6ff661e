"""Reading and editing an ExportedProgram. Every pass edits a `Draft`, so its argument is never changed."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature, graph_signature as signatures
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec

from compilespec.runtime.torch.exact_float32 import exact_float32
from compilespec.runtime.torch.private import guards_of, pytree, set_guards

_ARGUMENT_KINDS = (
    (torch.Tensor, signatures.TensorArgument),
    (torch.SymInt, signatures.SymIntArgument),
    (torch.SymFloat, signatures.SymFloatArgument),
    (torch.SymBool, signatures.SymBoolArgument),
)


def weights_of(program: ExportedProgram) -> dict[str, Any]:
    """Parameters, buffers and constants, by the name of the placeholder that carries each."""
    stored = {**program.constants, **program.state_dict}
    specs = program.graph_signature.input_specs
    return {spec.arg.name: stored[spec.target] for spec in specs if spec.target is not None}


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """Lists the placeholders of the caller's inputs: flattened, in call order, frozen constants included."""
    pairs = zip(placeholders(program.graph), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def results(graph: fx.Graph) -> list[Any]:
    returned = graph.output_node().args[0]
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def graph_modules(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Gives the module and all its subgraphs."""
    return (inner for inner in module.modules() if isinstance(inner, fx.GraphModule))


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for inner in graph_modules(module) for node in inner.graph.nodes]


def subgraphs(module: fx.GraphModule, node: fx.Node) -> list[fx.GraphModule]:
    """Lists the branches or the body of a higher-order op."""
    attributes = [getattr(module, str(used.target)) for used in node.all_input_nodes if used.op == "get_attr"]
    return [attribute for attribute in attributes if isinstance(attribute, fx.GraphModule)]


def value_of(argument: Any) -> Any:
    """Gives what is known of a node without running it, such as a fake tensor.

    A literal stands for itself.
    """
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def is_dense(weight: Any) -> TypeGuard[torch.Tensor]:
    """Whether this is an ordinary tensor, and not a sparse one, a subclass or an object."""
    return type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout is torch.strided


def is_float32(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dtype is torch.float32


def as_bytes(weight: torch.Tensor) -> NDArray[np.uint8]:
    """Works for the types that NumPy lacks, and makes no copy of a contiguous weight."""
    flat = weight.detach().resolve_conj().resolve_neg().contiguous().as_strided([weight.numel()], [1])
    return flat.view(torch.uint8).numpy()


def storage_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Gives a key that tied weights share, though loading makes them separate objects."""
    if not is_dense(tensor):
        return (id(tensor),)
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())


def arguments_of(
    program: ExportedProgram, inputs: Sequence[Any], state: Mapping[str, Any] | None = None
) -> list[Any]:
    """Lists the arguments of the program's graph. `state` stands in for some of the weights."""
    names = (node.name for node in user_inputs(program))
    values = {**weights_of(program), **(state or {}), **dict(zip(names, inputs, strict=True))}
    return [values[node.name] for node in placeholders(program.graph)]


def run_flat(
    program: ExportedProgram, inputs: Sequence[Any], state: Mapping[str, Any] | None = None
) -> list[Any]:
    """Runs a prepared program eagerly, from flat inputs to its writes and outputs. It changes nothing."""
    with torch.no_grad(), exact_float32():
        return list(program.graph_module(*arguments_of(program, inputs, state)))


def copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """Copies the graph and its subgraphs, with the same node names."""
    graph = copy.deepcopy(module.graph)
    for copied, original in zip(graph.nodes, module.graph.nodes, strict=True):
        copied.name = original.name  # FX renames what shadows a builtin, such as `input`
    attributes = {
        str(node.target): getattr(module, str(node.target)) for node in graph.find_nodes(op="get_attr")
    }
    for name, attribute in attributes.items():
        if isinstance(attribute, fx.GraphModule):
            attributes[name] = copy_module(attribute)
    return fx.GraphModule(attributes, graph)


class Draft:
    """An editable copy of a program. Edit `module`, `weights` and the specs, then call `finish`.

    Weights are shared with the original: replace them, never write into them.
    """

    def __init__(self, program: ExportedProgram, module: fx.GraphModule | None = None) -> None:
        self._original = program
        self.module = copy_module(program.graph_module) if module is None else module
        self.weights = weights_of(program)
        # By placeholder name. A placeholder that is not listed is one of the caller's inputs.
        self.input_specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self.output_specs = list(program.graph_signature.output_specs)
        self.ranges = dict(program.range_constraints)
        self.example_inputs = program.example_inputs
        self.call = program.module_call_graph[0].signature
        self._guards = guards_of(program)

    def tied_weights(self) -> list[list[str]]:
        """Groups the names of the weights by tensor."""
        tied: dict[tuple[Any, ...], list[str]] = {}
        for name, weight in self.weights.items():
            if isinstance(weight, torch.Tensor):
                tied.setdefault(storage_key(weight), []).append(name)
        return list(tied.values())

    def replace_weights(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Replaces each weight with what `change` makes of it. Tied weights stay tied."""
        for names in self.tied_weights():
            self.weights.update(dict.fromkeys(names, change(self.weights[names[0]])))

    def flatten_call(self) -> None:
        """Has it take its inputs by position, and return every result, mutations too, in one tuple."""
        graph = self.module.graph
        inputs = tuple(node.name for node in placeholders(graph) if node.name not in self.weights)
        outputs = tuple(range(len(results(graph))))
        self.output_specs = [OutputSpec(OutputKind.USER_OUTPUT, _describe(None), None) for _ in outputs]
        in_spec, out_spec = pytree.tree_structure((inputs, {})), pytree.tree_structure(outputs)
        self.call = ModuleCallSignature([], [], in_spec, out_spec, list(inputs))
        self.example_inputs = None
        self._guards = []

    def finish(self) -> ExportedProgram:
        graph = self.module.graph
        for module in graph_modules(self.module):
            if module is not self.module:  # the constructor compiles that one
                module.recompile()
        input_specs = [
            self.input_specs.get(node.name) or InputSpec(InputKind.USER_INPUT, _describe(node), None)
            for node in placeholders(graph)
        ]
        output_specs = [
            spec if spec.kind is OutputKind.TOKEN else dataclasses.replace(spec, arg=_describe(result))
            for spec, result in zip(self.output_specs, results(graph), strict=True)
        ]
        state: dict[str, Any] = {}
        constants: dict[str, Any] = {}
        for spec in input_specs:
            if spec.target is None:
                continue
            weight = self.weights[spec.arg.name]
            if spec.kind is InputKind.PARAMETER and not isinstance(weight, torch.nn.Parameter):
                weight = torch.nn.Parameter(weight, requires_grad=False)
            is_state = spec.kind is InputKind.PARAMETER or (spec.kind is InputKind.BUFFER and spec.persistent)
            (state if is_state else constants)[spec.target] = weight
        program = ExportedProgram(
            self.module,
            graph,
            signatures.ExportGraphSignature(copy.deepcopy(input_specs), output_specs),
            state,
            self.ranges,
            [ModuleCallEntry("", copy.copy(self.call))],
            self.example_inputs,
            constants,
            verifiers=self._original.verifiers,
        )
        set_guards(program, self._guards)
        return program


def _describe(argument: Any) -> signatures.ArgumentSpec:
    value = value_of(argument)
    for kind, describe in _ARGUMENT_KINDS:
        if isinstance(value, kind):
            return describe(argument.name)
    return signatures.ConstantArgument(argument.name if isinstance(argument, fx.Node) else "", value)


def move_to_device(program: ExportedProgram, device: str) -> ExportedProgram:
    """Moves a program's weights, its sample inputs and every device in its graph to `device`.

    torch's `move_to_device_pass` would untie tied weights, and leave an autocast region on the old device.
    """
    target = torch.device(device)
    nodes = all_nodes(program.graph_module)
    traced = pytree.tree_leaves([value_of(node) for node in nodes])
    autocast = torch.ops.higher_order.wrap_with_autocast
    if all(value.device == target for value in traced if isinstance(value, torch.Tensor)) and all(
        node.args[0] == target.type for node in nodes if node.target is autocast
    ):
        return program

    def move(value: Any) -> Any:
        if isinstance(value, torch.device):
            return target
        return value.to(target) if isinstance(value, torch.Tensor) else value

    draft = Draft(program)
    draft.replace_weights(lambda weight: weight.detach().to(target))
    draft.example_inputs = pytree.tree_map(move, draft.example_inputs)
    for module in graph_modules(draft.module):
        for node in module.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), move)
            if "val" in node.meta:
                node.meta["val"] = pytree.tree_map(move, node.meta["val"])
            if node.target is autocast:
                node.update_arg(0, target.type)
    return draft.finish()
