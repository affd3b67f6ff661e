"""TorchInductor, through `torch.compile`. It keeps its kernels in a cache of its own."""

from __future__ import annotations

import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from compilespec.runtime.backends import eager
from compilespec.runtime.protocol import Compiled, Group, Target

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
_GPU_PREFIXES = ("triton.", "cuda.", "cutlass.", "rocm.", "xpu.")


class Adapter(eager.Adapter):
    @property
    def options_schema(self) -> Mapping[str, Any]:
        """Read from the installed torch, because the options change with every release."""
        from torch._inductor import config, list_mode_options, list_options

        properties = {name: _schema_of(config.get_type(name)) for name in list_options()}  # type: ignore[attr-defined]
        properties["mode"] = {"enum": list(list_mode_options())}
        return {"type": "object", "properties": properties, "additionalProperties": False}

    def compile(self, group: Group, target: Target) -> Compiled:
        import torch
        from torch._inductor import config, list_mode_options

        from compilespec.runtime.noise import quietly
        from compilespec.runtime.programs import move_to_device, user_inputs, value_of

        program = move_to_device(group.program(), target.device)
        # torch.compile refuses a mode together with options, so the mode is expanded into options.
        options = dict(list_mode_options(target.options.get("mode", "default")))
        options |= {name: value for name, value in target.options.items() if name != "mode"}
        if target.precision != "float32":
            options.setdefault("emulate_precision_casts", True)  # or fused operators would not round
        if not target.use_cache:
            options["force_disable_caches"] = True
        options_seen: dict[str, Any] = {}

        def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            with config.patch(options):
                options_seen.update({name: _read_option(config, name) for name in options})
                return torch._inductor.compile(graph, inputs)

        forward = program.module(check_guards=False).forward
        compiled = torch.compile(  # type: ignore[call-overload]
            forward, backend=compile_graph, fullgraph=True, recompile_limit=_MAX_RECOMPILES
        )
        call = eager.in_inference(compiled, target.device)
        reuses_outputs = bool(options.get("triton.cudagraphs")) and target.device != "cpu"

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            # Another layout would be compiled anew.
            outputs = call([value.contiguous() if torch.is_tensor(value) else value for value in inputs])
            if reuses_outputs:
                return [value.clone() if torch.is_tensor(value) else value for value in outputs]
            return outputs

        traced = map(value_of, user_inputs(program))
        examples = [
            _marked(*pair, target.device) for pair in zip(group.example_inputs(), traced, strict=True)
        ]
        with quietly(), config.patch(options):  # tracing reads some options too, such as `freezing`
            call(examples)
        if not options_seen and _is_switched_off():
            raise RuntimeError("torch.compile is switched off in this process, and ran the model eagerly")

        emulates = target.precision == "float32" or options["emulate_precision_casts"]
        return Compiled(
            run=run,
            device=target.device,
            precision=eager.precision_in_force(program, target) if emulates else "float32",
            options=options_seen,
            idle_options=_idle_options(target),
        )


def _read_option(config: Any, name: str) -> Any:
    for part in name.split("."):
        config = getattr(config, part)
    return config


def _marked(example: Any, traced: Any, device: str) -> Any:
    """A fresh example whose dynamic axes are compiled as such from the start."""
    import torch

    if not torch.is_tensor(example):
        return example
    marked = example.to(device).clone(memory_format=torch.contiguous_format)
    for axis, size in enumerate(traced.shape):
        if isinstance(size, torch.SymInt):
            torch._dynamo.maybe_mark_dynamic(marked, axis)
    return marked


def _is_switched_off() -> bool:
    """Inductor is also not called for a graph that computes nothing, so this asks with one that does."""
    import torch

    calls = []

    def note(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        calls.append(graph)
        return graph

    probe = torch.compile(lambda value: value + 1, backend=note, isolate_recompiles=True)  # type: ignore[call-overload]
    probe(torch.zeros(1))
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
    return {"not": {}, "description": "it takes a Python object, so set it in torch._inductor.config"}
