"""Adds names from the model to an editor's schema: ops, modules, inputs, outputs and axes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from compilespec.api.editor.patterns import GLOB, any_case, choices, either, escaped, offer
from compilespec.core.declare.schema_reading import Schema
from compilespec.model.graph import Model, Node
from compilespec.model.shapes.axis_names import AxisNames
from compilespec.model.shapes.signature import tensor_inputs
from compilespec.model.wording import count_of, is_writable, modules_by_layer, show_shape
from compilespec.spec.ops import NAMESPACES, catalogue, is_catalogued, is_op_name, onnx_catalogue, split_op

# Typos of these are flagged even where no model has them.
_COMMON_OPS = (
    *(f"aten::{name}" for name in ("gelu", "relu", "silu", "sigmoid", "softmax", "linear", "matmul")),
    *(f"aten::{name}" for name in ("conv2d", "embedding", "layer_norm", "batch_norm", "group_norm")),
    *(
        f"onnx::{name}"
        for name in ("Gelu", "Relu", "Softmax", "MatMul", "Gemm", "Conv", "LayerNormalization")
    ),
)
_SHORTEST_WITH_TYPOS = 4


def add_ops(schema: Schema, model: Model | None) -> None:
    if model is None:
        public = (op for op in (*catalogue(), *onnx_catalogue()) if re.search(r"::[a-z]\w*[^_]$|^onnx::", op))
        offered = dict.fromkeys(public, "")
    else:
        nodes = [node for node in _operators(model) if not node.is_bookkeeping]
        ops = Counter(split_op(op)[0] for node in nodes for op in {node.target, node.wrapped_target} if op)
        offered = {op: _count(count) for op, count in sorted(ops.items()) if is_op_name(op)}
    prefixes = either(map(any_case, (*NAMESPACES, "onnx", "ai.onnx", "torch", "math", "_operator")))
    # An op that the catalogue lacks may be a newer one, so only typos of known ops are flagged.
    typos = _typos([*_COMMON_OPS, *(filter(is_catalogued, offered) if model else ())])
    accepted = rf"\s*(?!{typos}(?:\..*)?$)(?:[^\s,*]+::|{prefixes}\.)[^\s,*]+\s*"
    message = "There is no such op. Write one as aten::gelu or onnx::MatMul, and a module as {module: PATH}."
    schema["$defs"]["Op"] = {"anyOf": choices(offered, accepted, message)}
    members = schema["$defs"]["Selector"]["anyOf"]
    members[0] = {"$ref": "#/$defs/Op"}
    offer(members[-1], "op", members[:1])


def _typos(ops: Iterable[str]) -> str:
    """Matches each op with a letter swapped, dropped or doubled, or with other capitals and underscores."""

    def spellings(op: str) -> Iterator[str]:
        name = op.partition("::")[2]
        yield any_case(name.replace("_", ""), "_?")
        for at in range(len(name)) if len(name) >= _SHORTEST_WITH_TYPOS else ():
            before, letter, after = name[:at], name[at], name[at + 1 :]
            yield from (before + after, before + 2 * letter + after, before + after[:1] + letter + after[1:])

    near = either(
        f"{op.partition('::')[0]}::{either(spellings(op))}"
        for op in ops
        if op.startswith(("aten::", "onnx::"))
    )
    real = filter(re.compile(near).fullmatch, (*catalogue(), *onnx_catalogue()))
    return rf"(?!{either(real)}(?:\..*)?$){near}"


def add_model(schema: Schema, model: Model) -> None:
    _add_selectors(schema["$defs"]["Selector"]["anyOf"][-1], model)
    _add_signature(schema, model)


def _add_selectors(selector: Schema, model: Model) -> None:
    nodes = _operators(model)
    counts = Counter(module for node in nodes for module in node.modules)
    rows = [*modules_by_layer(nodes), *((path, cls, count) for (path, cls), count in counts.items())]
    modules = {
        path: f"{_short(cls) or 'A module'}, with {count_of(count, 'operator')}."
        for path, cls, count in rows
        if path and is_writable(path.replace("*", ""))
    }
    paths = [path.split(".") for path, _ in counts]
    ancestors = {".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)} - modules.keys()
    # A glob is checked segment by segment, which finds a typo without matching it against each path.
    segment = either([*(escaped(each) for path in paths for each in path), r"[^.]*\*[^.]*"])
    accepted = either([*map(escaped, sorted(ancestors)), rf"(?={GLOB}){segment}(?:\.{segment})*"])
    offer(selector, "module", choices(modules, accepted, "The model has no such module."))

    classes = Counter(filter(None, (_short(node.modules[-1][1]) for node in nodes if node.modules)))
    offered = {name: _count(count) for name, count in sorted(classes.items())}
    accepted = rf".*\.{either(map(escaped, classes))}"
    message = "No module of this class calls an op in its own forward."
    offer(selector, "module_class", choices(offered, accepted, message))
    if model.format == "onnx":  # torch numbers its nodes anew at each export.
        offer(selector, "node", choices({node.name: node.op for node in nodes if node.name}))


def _add_signature(schema: Schema, model: Model) -> None:
    sections, names, tensors = schema["$defs"], AxisNames(model), tensor_inputs(model)
    inputs = {name: f"{each.dtype}{show_shape(map(names.of, each.shape))}" for name, each in tensors.items()}
    offer(sections["Input"], "name", choices(inputs))  # `dump` takes another name as a renaming.
    offer(sections["Padding"], "mask", choices(inputs, either(()), "The model has no such input."))
    outputs = dict.fromkeys(
        filter(None, (*model.output_names, *model.output_keys)), "An output of the model."
    )
    members = choices(outputs, GLOB, "The model has no such output.")
    offer(sections["Verify"], "outputs", [{"type": "array", "items": {"anyOf": members}}])

    sizes = {str(names.of(size)): size for each in tensors.values() for size in each.shape}
    axes = {
        name: f"The axis {names.describe([size])[0]}." for name, size in sizes.items() if name.isidentifier()
    }
    sections["Input"]["properties"]["shape"]["anyOf"][0]["items"]["anyOf"] += choices(axes)[:-1]
    for holder in (schema, sections["Profile"]):
        by_name = holder["properties"]["axes"]["anyOf"][0]
        axis = by_name["additionalProperties"]
        by_name["properties"] = {name: axis | {"description": text} for name, text in axes.items()}


def _operators(model: Model) -> list[Node]:
    return [node for _, node in model.graph.walk()]


def _short(cls: str) -> str:
    return cls.rpartition(".")[2]


def _count(count: int) -> str:
    return f"{count_of(count, 'operator')} in the model."
