"""A commented first spec, which fits the model it was written for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from compilespec.core.diagnostics import printable
from compilespec.core.text.writing import flow_yaml
from compilespec.model.checks.tracing import fixed_devices
from compilespec.model.checks.uses import computed_types
from compilespec.model.graph import ANY_SHAPE, Model
from compilespec.model.signature import show_range, size_range, tensor_inputs
from compilespec.model.symbols import Expression, as_linear, show
from compilespec.spec.dtypes import DTYPES
from compilespec.spec.ops import is_catalogued

_TEMPLATE = """\
# After each edit, check this file with `compilespec validate SPEC --model MODEL`.
bc_version: 1

backend: {backend:<20} # {backends}
devices: {devices:<20} # such as [cuda:0, cuda:1]; [any] takes the best one present
# tolerance: 1e-2             # compare the first outputs with the model's own

precision:
  compute: {compute:<18} # float32, float16 or bfloat16
  # With 16 bits, the operators that stay in float32:
  # keep_fp32: [{kept}]

# Operators to keep away from the backend. `compilespec plan` shows the effect.
# fusion:
#   blocklist: [{blocked}]

# The shapes to compile for. Without any, the model's own signature is used.
"""
_SAMPLE_PROFILES = """\
# profiles:
#   - name: default
#     input_sets:
#       - - {name: input_ids, dtype: int64, shape: [batch, 32]}   # a name keeps a dimension dynamic
"""
_BACKENDS = {"torch": "eager, inductor, onnxruntime or openvino", "onnx": "onnxruntime or openvino"}
_OFTEN_KEPT = ("norm", "softmax")


def starter_spec(model: Model | None) -> str:
    if model is None:
        head = _TEMPLATE.format(
            backend="onnxruntime",
            backends=_BACKENDS["torch"],
            devices="[cpu]",
            compute="float32",
            kept="aten::layer_norm",
            blocked="aten::gelu",
        )
        return head + _SAMPLE_PROFILES
    ops = Counter(
        node.op for node in model.graph.operators if is_catalogued(node.op) and not node.is_bookkeeping
    )
    common = [op for op, _ in ops.most_common()] or ["aten::add"]
    kept = next((op for op in common if any(word in op.lower() for word in _OFTEN_KEPT)), common[0])
    device = next((device for device in fixed_devices(model.graph) if device != "cpu"), "cpu")
    types = computed_types(model)
    compute = next((each for each in ("float32", "float16", "bfloat16") if each in types), "float32")
    other = "openvino" if model.format == "onnx" else "inductor"
    head = _TEMPLATE.format(
        backend="onnxruntime" if device == "cpu" and compute != "bfloat16" else other,
        backends=_BACKENDS[model.format],
        devices=flow_yaml([device]),
        compute=compute,
        kept=printable(kept),
        blocked=printable(common[0]),
    )
    return head + "".join(f"{line}\n" for line in _profile_lines(model))


def _profile_lines(model: Model) -> Iterator[str]:
    inputs = tensor_inputs(model)
    if not inputs or any(
        tensor.dtype not in DTYPES or 0 in tensor.shape or tensor.shape == ANY_SHAPE
        for tensor in inputs.values()
    ):
        return  # no input set could describe them
    names = _name_dimensions(model)
    symbol_names = {str(size): name for size, name in names.items() if size.head == "Symbol"}
    if names:
        yield "# A name keeps a dimension dynamic; write a number in its place to fix it."
    for size, name in names.items():
        yield printable(f"#   {name}: {show_range(size_range(model, size))}{_relation(size, symbol_names)}")
    yield from ("profiles:", "  - name: default", "    input_sets:")
    for index, (name, tensor) in enumerate(inputs.items()):
        shape = [size if isinstance(size, int) else names[size] for size in tensor.shape]
        entry = flow_yaml({"name": name, "dtype": tensor.dtype, "shape": shape})
        yield f"      {' ' if index else '-'} - {entry}"


def _name_dimensions(model: Model) -> dict[Expression, str]:
    """An archive does not keep the names of its dimensions, and an ONNX file need not."""
    names: dict[Expression, str] = {}
    for tensor in tensor_inputs(model).values():
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, Expression) and size not in names:
                name = "batch" if axis == 0 and not names else f"size{len(names)}"
                if model.format == "onnx" and str(size).isascii() and str(size).isidentifier():
                    name = str(size)
                while name in names.values():
                    name += "_"
                names[size] = name
    return names


def _relation(size: Expression, symbol_names: dict[str, str]) -> str:
    if size.head == "Symbol":
        return ""
    linear = as_linear(size)
    if linear is None or linear[0] in symbol_names:
        return f", always {show(size, symbol_names)}"
    return f", of the form {show(size, {linear[0]: 'n'})}"
