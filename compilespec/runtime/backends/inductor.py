"""TorchInductor, through `torch.compile`. It keeps its kernels in a cache of its own."""

from __future__ import annotations

import contextlib
import threading
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compilespec.accuracy.arrays import is_tensor
from compilespec.runtime.backends import eager
from compilespec.runtime.backends.protocol import Compiled, Group, NativeOptions, Target
from compilespec.runtime.libraries import quietly

_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    tuple: "array",
    dict: "object",
    type(None): "null",
}
# Sizes of 0 and 1, and some ranges of sizes, each get kernels of their own.
_MAX_RECOMPILES = 64
_MOST_SIGNATURES = 4096
_GPU_PREFIXES = ("triton.", "cuda.", "cutlass.", "rocm.", "xpu.")

# CUDA graphs on one device share torch's tree of recordings and its memory, which take no lock.
_replaying: dict[str, threading.Lock] = {}


class Adapter(eager.Adapter):
    @property
    def options_schema(self) -> Mapping[str, Any]:
        """Read from the installed torch, because the options change with every release."""
        from compilespec.runtime.torch.private import inductor_options

        annotations, modes = inductor_options()
        properties = {name: _schema_of(each) for name, each in annotations.items()}
        properties["mode"] = {"enum": list(modes), "description": "A preset of the other options."}
        return {"type": "object", "properties": properties, "additionalProperties": False}

    def native_options(self, target: Target) -> NativeOptions:
        from compilespec.runtime.torch.private import inductor_options

        # torch.compile refuses a mode together with options, so the mode is expanded into options.
        annotations, modes = inductor_options()
        options = dict(modes[target.options.get("mode", "default")])
        for name, value in target.options.items():
            if name != "mode":
                options[name] = float(value) if annotations[name] is float else value
        if target.precision != "float32":
            options.setdefault("emulate_precision_casts", True)  # or fused operators would not round
        if not target.use_cache:
            options |= {"fx_graph_cache": False, "autotune_local_cache": False}
        return NativeOptions({"backend": "inductor", "options": options}, idle_options=_idle_options(target))

    def compile(self, group: Group, target: Target) -> Compiled:
        import torch

        keywords, _, idle = self.native_options(target)
        function, options = through_dynamo(group, target.device, keywords), keywords["options"]
        # Before 2.13, its C++ ignored the option.
        can_round = target.device != "cpu" or torch.__version__ >= "2.13"
        emulates = target.precision == "float32" or (options["emulate_precision_casts"] and can_round)
        return Compiled(
            run=function,
            device=target.device,
            precision=target.precision if emulates else "float32",
            idle_options=idle,
        )


def through_dynamo(
    group: Group, device: str, keywords: Mapping[str, Any]
) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Gives the group to `torch.compile`, with these keyword arguments, and has it compiled now."""
    from compilespec.runtime.torch.graph import move_to_device, user_inputs, value_of

    program, examples = group.program(), group.example_inputs()
    with quietly():
        program = move_to_device(program, device)
        module = _refusing_negative_indices(program.module(check_guards=False))
        function = _CompiledFunction(module.forward, keywords, device)
        function.warm_up(examples, [value_of(node) for node in user_inputs(program)])
        if _is_switched_off():
            raise RuntimeError("torch.compile is switched off in this process, and ran the model eagerly")
    return function


class _CompiledFunction:
    def __init__(self, forward: Callable[..., Any], keywords: Mapping[str, Any], device: str) -> None:
        import torch

        from compilespec.runtime.torch.capturing import with_own_code

        options = keywords["options"] if keywords["backend"] == "inductor" else {}
        self._options, self._device = options, device
        self._reuses_outputs = bool(options.get("triton.cudagraphs")) and device != "cpu"
        self._turn = (
            _replaying.setdefault(device, threading.Lock())
            if self._reuses_outputs
            else contextlib.nullcontext()
        )
        self._signatures: set[tuple[Any, ...]] = set()
        compiled = torch.compile(with_own_code(forward), **keywords, fullgraph=True)
        self._call = eager.in_inference(compiled, device)

    def warm_up(self, examples: Sequence[Any], traced: Sequence[Any]) -> None:
        """Compile now, with the dynamic axes dynamic from the start."""
        import torch

        from compilespec.runtime.torch.private import dynamo

        with torch.inference_mode(False):
            inputs = [
                value.to(self._device).clone(memory_format=torch.contiguous_format)
                if is_tensor(value)
                else value
                for value in examples
            ]
        for value, recorded in zip(inputs, traced, strict=True):
            for axis, size in enumerate(getattr(recorded, "shape", ())):
                if isinstance(size, torch.SymInt):
                    dynamo.maybe_mark_dynamic(value, axis)
        self(inputs)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        import torch

        # Inference mode, its tensors and another layout would each be compiled anew.
        with torch.inference_mode(False), self._turn:
            inputs = [_ordinary(value) if is_tensor(value) else value for value in inputs]
            signature = tuple(value.shape if is_tensor(value) else value for value in inputs)
            outputs = (
                self._call(inputs) if signature in self._signatures else self._call_first(inputs, signature)
            )
            if self._reuses_outputs:
                return [value.clone() if is_tensor(value) else value for value in outputs]
        return outputs

    def _call_first(self, inputs: Sequence[Any], signature: tuple[Any, ...]) -> Sequence[Any]:
        """Makes a call that may compile. torch would give the function up if another thread were tracing."""
        from compilespec.runtime.torch.private import dynamo, inductor_config

        # Tracing reads some options too, such as `freezing`.
        with (
            quietly(),
            inductor_config.patch(self._options),
            dynamo.config.patch(recompile_limit=_MAX_RECOMPILES),
        ):
            outputs = self._call(inputs)
        if len(self._signatures) >= _MOST_SIGNATURES:
            self._signatures.clear()
        self._signatures.add(signature)
        return outputs


def _refusing_negative_indices(module: Any) -> Any:
    """Sends a negative index past the end, as Inductor would wrap it where torch refuses it."""
    import torch

    aten, graph = torch.ops.aten, module.graph
    for target in (aten.index_select.default, aten.index_add.default, aten.index_copy.default):
        for node in graph.find_nodes(op="call_function", target=target):
            with graph.inserting_before(node):
                is_negative = graph.call_function(aten.lt.Scalar, (node.args[2], 0))
                node.update_arg(
                    2, graph.call_function(aten.masked_fill.Scalar, (node.args[2], is_negative, 2**31 - 1))
                )
    module.recompile()
    return module


def _ordinary(tensor: Any) -> Any:
    return (tensor.clone() if tensor.is_inference() else tensor).contiguous()


def _is_switched_off() -> bool:
    """Detects that torch.compile is disabled, when it silently runs a function as it is."""
    import torch

    from compilespec.runtime.torch.capturing import with_own_code

    calls = []

    def note(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        calls.append(graph)
        return graph

    torch.compile(with_own_code(torch.neg), backend=note)(torch.zeros(1))
    return not calls


def _idle_options(target: Target) -> dict[str, str]:
    idle = {}
    for name, value in target.options.items():
        if name.startswith("aot_inductor"):
            idle[name] = "it is AOTInductor's, and this backend uses torch.compile"
        elif target.device == "cpu" and (name.startswith(_GPU_PREFIXES) or value == "reduce-overhead"):
            idle[name] = "it only applies to GPUs"
    return idle


def _schema_of(annotation: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin in (types.UnionType, typing.Union):
        members = [schema for schema in map(_schema_of, arguments) if "not" not in schema]
        if all(member.keys() == {"type"} for member in members):
            return {"type": list(dict.fromkeys(member["type"] for member in members))}
        return {"anyOf": members}
    if annotation is Any:
        return {}
    if (origin or annotation) in _JSON_TYPES:
        return {"type": _JSON_TYPES[origin or annotation]}
    return {"not": {}, "description": "it takes a Python object, so set it in Inductor's own config"}
