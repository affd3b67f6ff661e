"""Describes an ExportedProgram as a Model and an Interface, which need no torch."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallSignature

from compilespec.model.graph import Model
from compilespec.model.magnitudes import READABLE_DTYPES, values_of
from compilespec.model.readers.pt2.archive import read_program
from compilespec.runtime.calls import Interface
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.torch.graph import Draft, as_bytes, is_dense, storage_key, user_inputs
from compilespec.runtime.torch.private import graph_json, pytree
from compilespec.runtime.trees import LiveTree, Tree


def describe(program: ExportedProgram) -> Model:
    """Describes a program through the reader of archives, so that the two agree. No weight is copied."""
    weights = {**program.constants, **program.state_dict}

    def load(name: str, dtype: str) -> Any:
        weight = weights.get(name)
        if not is_dense(weight) or weight.is_meta or dtype not in READABLE_DTYPES:
            return None
        return values_of(as_bytes(weight.cpu()), dtype).reshape(weight.shape)

    with failing_as("model-not-loadable", f"torch {torch.__version__} cannot describe this program"):
        with quietly():
            draft = Draft(program)
            # torch cannot serialise every container class, and a description has no use for them.
            inputs = tuple(range(program.call_spec.in_spec.num_leaves))
            outputs = tuple(range(program.call_spec.out_spec.num_leaves))
            in_spec, out_spec = pytree.tree_structure((inputs, {})), pytree.tree_structure(outputs)
            draft.call, draft.example_inputs = ModuleCallSignature([], [], in_spec, out_spec), None
            serialised = graph_json(draft.finish())
        names = _tree_of(program.call_spec.out_spec).names
        return dataclasses.replace(read_program(serialised, load), **names)


def interface_of(program: ExportedProgram) -> Interface:
    signature, call = program.graph_signature, program.module_call_graph[0].signature
    positional, keyword = _tree_of(program.call_spec.in_spec).children
    names = list(getattr(call, "forward_arg_names", None) or ())[: len(positional.children)]
    names += [f"args_{index}" for index in range(len(names), len(positional.children))]
    placeholder_of = {spec.target: spec.arg.name for spec in signature.input_specs if spec.target}
    writes = [
        str(spec.target if spec.kind.name == "USER_INPUT_MUTATION" else placeholder_of[str(spec.target)])
        for spec in signature.output_specs
        if spec.kind.name != "USER_OUTPUT"
    ]
    inputs = [spec.arg.name for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
    return Interface(
        dict(zip((*names, *keyword.keys), (*positional.children, *keyword.children), strict=True)),
        _tree_of(program.call_spec.out_spec),
        inputs,
        [name for name in writes if name not in inputs],
        writes,
        names if keyword.keys[1:] else [*names, *keyword.keys],
        list(_merged_inputs(program)),
    )


def _merged_inputs(program: ExportedProgram) -> Iterator[list[str]]:
    """Given one tensor for two inputs, tracing reads only one of them."""
    samples = program.example_inputs and program.call_spec.in_spec.flatten_up_to(program.example_inputs)
    by_memory: dict[object, list[fx.Node]] = {}
    for node, sample in zip(user_inputs(program), samples or (), strict=False):
        if is_dense(sample) and sample.numel() and not sample.is_meta:
            by_memory.setdefault(storage_key(sample), []).append(node)
    for nodes in by_memory.values():
        used = [node for node in nodes if node.users][:1]
        yield from ([read.name, node.name] for read in used for node in nodes if not node.users)


def _tree_of(treespec: Any) -> Tree:
    if treespec.is_leaf():
        return Tree("leaf")
    children = tuple(map(_tree_of, treespec.children()))
    container, context = treespec.type, treespec.context
    if container in (tuple, list):
        return Tree(container.__name__, children)
    if container is dict:
        return Tree("dict", children, tuple(context))
    keys = []
    if isinstance(context, type) and hasattr(context, "_fields"):  # any named tuple
        container, keys = context, context._fields
    elif issubclass(container, Mapping) and isinstance(context, list):
        keys = context
    elif dataclasses.is_dataclass(container) and isinstance(context, list) and context[1:] == [[]]:
        keys = context[0]
    if len(keys) != len(children) or not all(isinstance(key, str) for key in keys):
        keys = []
    handlers = pytree.SUPPORTED_NODES[treespec.type]

    def split(value: Any) -> list[Any]:
        if not isinstance(value, container):
            raise ValueError(f"a {container.__qualname__}")
        return list(handlers.flatten_fn(value)[0])

    def join(parts: list[Any]) -> Any:
        return handlers.unflatten_fn(parts, context)

    return LiveTree(
        "object",
        children,
        tuple(keys),
        container.__module__,
        container.__qualname__,
        issubclass(container, tuple),
        split=split,
        join=join,
    )
