"""The element types of a call's results. Many files record none, and the checks depend on them."""

from compilespec.model.readers.onnx.calls import NodeCall, Tensor
from compilespec.model.readers.onnx.tensors import DTYPES, Stored
from compilespec.spec.ops import onnx_catalogue

_NAMING_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Where neither an input nor an attribute decides: a type, or the position of the input that is followed.
_OTHERWISE: dict[str, str | int] = {
    **dict.fromkeys(("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike"), 0),
    **dict.fromkeys(("SequenceAt", "ConcatFromSequence", "OptionalGetElement"), 0),
    **dict.fromkeys(("SequenceConstruct", "SplitToSequence", "Optional"), 0),
    **dict.fromkeys(("ConstantOfShape", "RandomNormal", "RandomUniform", "SequenceEmpty"), "float32"),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), "float32"),
    **{"LayerNormalization": "float32", "RMSNormalization": 1, "Multinomial": "int32"},
    **{"QuantizeLinear": "uint8", "DequantizeLinear": 1},
}
_CONTROL_FLOW = ("onnx::If", "onnx::Loop", "onnx::Scan")
_LIKE_THEIR_INPUT = ("Normalization", "Gelu")  # ONNX Runtime's own ops, by parts of their names
_CONTAINERS = ("sequence", "optional")


def result_types(call: NodeCall) -> list[str | None]:
    """Infers each result's dtype, or None where it cannot, as for an op of an unknown domain."""
    if call.bodies:
        results = call.bodies[0][1].outputs[call.op == "onnx::Loop" :]  # A loop's first is its condition.
        return [_dtype(each) for each in results] if call.op in _CONTROL_FLOW else []
    if call.op not in onnx_catalogue() and any(each in call.op for each in _LIKE_THEIR_INPUT):
        return [_dtype(call.inputs[0])] if call.inputs else []
    takes, gives = onnx_catalogue().get(call.op, ((), ()))
    bound: dict[str, str] = {}
    for variable, tensor in zip(_repeated(takes, len(call.inputs)), call.inputs, strict=False):
        if dtype := _dtype(tensor):
            bound.setdefault(variable, dtype)
    return [
        bound.get(variable) or _unbound(call, variable, variable in takes)
        for variable in _repeated(gives, len(call.outputs))
    ]


def _unbound(call: NodeCall, variable: str, is_taken: bool) -> str | None:
    if variable in DTYPES.values():
        return variable
    named = (call.attributes.get(name) for name in _NAMING_ATTRIBUTES)
    value = call.attributes.get("value")
    rule = _OTHERWISE.get(call.op.removeprefix("onnx::"))
    if number := next((each for each in named if each and isinstance(each, int)), None):
        dtype = DTYPES.get(number)
    elif isinstance(value, Stored):
        dtype = value.type.dtype
    elif isinstance(rule, int):
        dtype = _dtype(call.inputs[rule]) if rule < len(call.inputs) else None
    else:
        has_unknown_input = is_taken and any(each and not each.type for each in call.inputs)
        dtype = None if has_unknown_input else rule
    if dtype is None or variable in _CONTAINERS:
        return dtype and f"{variable}({dtype})"
    is_item = call.op in ("onnx::SequenceAt", "onnx::ConcatFromSequence") or dtype.startswith("optional(")
    return dtype.partition("(")[2][:-1] or None if is_item else dtype


def _dtype(tensor: Tensor | None) -> str | None:
    return tensor.type.dtype if tensor and tensor.type else None


def _repeated(variables: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Repeats the last type variable up to `count`, as the last parameter may be variadic."""
    return (variables + variables[-1:] * count)[:count]
