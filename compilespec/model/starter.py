"""Writes a first spec, with comments, that fits a given model."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator

from compilespec.core.diagnostics import printable
from compilespec.core.text.writing import flow_yaml
from compilespec.model.checks.tracing import fixed_devices
from compilespec.model.graph import ANY_SHAPE, Model
from compilespec.model.shapes.axis_names import AxisNames
from compilespec.model.shapes.families import family_globs
from compilespec.model.shapes.signature import tensor_inputs
from compilespec.model.uses import computed_types
from compilespec.model.wording import count_of
from compilespec.spec.dtypes import DTYPES
from compilespec.spec.ops import is_catalogued
from compilespec.spec.rules.profiles import holds_nothing

_TEMPLATE = """\
# After each edit, check this file with `compilespec validate SPEC{flag}`.
bc_version: 1

backend: {backend:<20} # {backends}
devices: {devices:<20} # such as [cuda:0, cuda:1]; [any] takes the best one present
{model:<29} # relative to this file; with it, no command needs --model
# tolerance: 1e-2             # the largest error allowed against the original model, on the first call
# verify: {{every: 1000}}       # check it again on one call in 1000

precision:
  compute: {compute:<18} # float32, float16 or bfloat16
  # With 16 bits, the operators that stay in float32:
  # keep_fp32: [{kept}]

# int8, in place of 16 bits, on onnxruntime or openvino. `compilespec search` tries both.
# quantization: {{weights: int8, activations: dynamic}}

# Operators that fall back, and are not compiled. `compilespec plan` shows the effect.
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
_BACKENDS = {
    "torch": "eager, inductor, onnxruntime, openvino or executorch",
    "onnx": "onnxruntime or openvino",
}
_OFTEN_KEPT = ("norm", "softmax")


def starter_backend(model: Model | None) -> str:
    if model is None or (_device(model) == "cpu" and _compute(model) != "bfloat16"):
        return "onnxruntime"
    return "openvino" if model.format == "onnx" else "inductor"


def _device(model: Model) -> str:
    return next((device for device in fixed_devices(model.graph) if device != "cpu"), "cpu")


def _compute(model: Model) -> str:
    types = computed_types(model)
    return next((each for each in ("float32", "float16", "bfloat16") if each in types), "float32")


def starter_spec(model: Model | None, path: str | None = None) -> str:
    """`path` is the model's, as the spec is to name it."""
    suffix = ".onnx" if model and model.format == "onnx" else ".pt2"
    fill = functools.partial(
        _TEMPLATE.format,
        backend=starter_backend(model),
        model=f"model: {flow_yaml(path)}" if path else f"# model: model{suffix}",
        flag="" if path else " --model MODEL",
    )
    if model is None:
        head = fill(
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
    head = fill(
        backends=_BACKENDS[model.format],
        devices=flow_yaml([_device(model)]),
        compute=_compute(model),
        kept=printable(kept),
        blocked=printable(common[0]),
    )
    return head + "".join(f"{line}\n" for line in _profile_lines(model))


def _profile_lines(model: Model) -> Iterator[str]:
    inputs = tensor_inputs(model)
    if (
        not inputs
        or holds_nothing(tensor.shape for tensor in inputs.values())
        or any(tensor.dtype not in DTYPES or tensor.shape == ANY_SHAPE for tensor in inputs.values())
    ):
        return  # no input set could describe them
    names = AxisNames(model)
    if legend := names.describe(size for tensor in inputs.values() for size in tensor.shape):
        yield "# A name keeps a dimension dynamic; write a number in its place to fix it."
    yield from (printable(f"#   {line}") for line in legend)
    yield from ("profiles:", "  - name: default", "    input_sets:")
    kinds = {name: (tensor.dtype, tuple(map(names.of, tensor.shape))) for name, tensor in inputs.items()}
    globs = family_globs(kinds)
    counts = Counter(globs.values())
    entries = {globs.get(name, name): kind for name, kind in kinds.items()}
    for index, (name, (dtype, shape)) in enumerate(entries.items()):
        entry = flow_yaml({"name": name, "dtype": dtype, "shape": list(shape)})
        note = f"   # {count_of(counts[name], 'input')}" if name in counts else ""
        yield f"      {' ' if index else '-'} - {entry}{note}"
