"""The known issues. Each has an example in the tests, which fails once a release makes it needless."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from compilespec.graphs.known_issues.calls import OperatorCall
from compilespec.model.effects import RANDOM
from compilespec.model.graph import TensorType
from compilespec.model.shapes.symbols import symbols_in

EXPORTER = "torch's ONNX exporter"
ONNX, ORT, OPENVINO, BOTH = (EXPORTER,), ("onnxruntime",), ("openvino",), ("onnxruntime", "openvino")

LOSES_NAN, _LOSING_NAN = "refuse a NaN", (*BOTH, "executorch")


class Issue(NamedTuple):
    where: tuple[str, ...]
    ops: str  # without `aten::`, apart by spaces; none stands for all
    fault: str  # It completes "openvino ...".
    # "torch" leaves it out of the backend's groups, and LOSES_NAN has a call with a NaN refused. Any other
    # names a function in graphs/torch/exporting/remedies.py, which takes the operator's place in the export.
    remedy: str = "torch"
    when: Callable[[OperatorCall], object] = lambda call: True


def _having(*dtypes: str) -> Callable[[OperatorCall], bool]:
    return lambda call: any(tensor.dtype.startswith(dtypes) for tensor in call.tensors)


def _of_integers(call: OperatorCall) -> bool:
    return all("int" in tensor.dtype for tensor in call.tensors[:-1])


def _gives_integers(call: OperatorCall) -> bool:
    return "int" in getattr(call.result, "dtype", "")


def _of_a_scalar(call: OperatorCall) -> bool:
    return any(not tensor.shape for tensor in call.tensors[:-1])


def _computes_nothing(call: OperatorCall) -> bool:
    is_empty = [0 in tensor.shape for tensor in call.tensors]
    return any(is_empty) and call.op not in _MOVING


def _per_axis(call: OperatorCall, name: str, default: Any) -> list[int]:
    value = call(name) or default
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, int)]


def _has_window_in_padding(call: OperatorCall) -> bool:
    """torch leaves out a last window that would start there."""
    kernel = _per_axis(call, "kernel_size", call("kernel_shape", 1))
    stride = _per_axis(call, "stride", call("strides", 1) if call("kernel_shape") else kernel)
    reach = max(stride, default=1) + max(_per_axis(call, "padding", call("pads", 0)), default=0)
    return call("ceil_mode") and reach > min(kernel, default=1)


def _repeats_by_sizes(call: OperatorCall) -> bool:
    """Along three axes or more, and not all of them by a constant."""
    counts = call("repeats", call("dims", ()))
    return sum(each != 1 for each in counts) > 2 and not all(isinstance(each, int) for each in counts)


def _tiles_by_sizes(call: OperatorCall) -> bool:
    return isinstance(call("1"), TensorType) and call("1").shape not in ((1,), (2,), (3,))


def _crops(call: OperatorCall) -> bool:
    return any(each < 0 for each in _per_axis(call, "pad", 0))


def _asserts_on_values(call: OperatorCall) -> bool:
    """torch starts the symbol of a number that comes from data with a u."""
    return call.op == "_assert_async" or any(name.startswith("u") for name in symbols_in(call("self", 0)))


def _adds_epsilon_to_offset(call: OperatorCall) -> bool:
    """Whether it adds an epsilon to an offset, as in `1 - p + 1e-9`, perhaps after a factor."""
    if not isinstance(call("other"), float) or not 0 < abs(call("other")) < 1e-4:
        return False
    source = call.source()
    while source and source.op in ("mul", "div", "neg") and len(source.tensors) == 2:
        source = source.source()
    return bool(source and source.op in ("add", "sub", "rsub") and len(source.tensors) == 2)


_MOVING = ("cat", "concat", "lift_fresh_copy", "detach", "to", "_to_copy", "clone", "zeros", "empty")
_FOR_COMPLEX = """
    abs add complex expand fft_fft fft_ifft fft_irfft fft_rfft flatten imag mul permute polar real reshape
    select slice stft sub transpose unsqueeze view view_as_complex view_as_real
"""
_POOLS = " ".join(f"max_pool{n}d max_pool{n}d_with_indices" for n in (1, 2, 3))
_TOPS = ("max", "max_val")
_AVERAGES = "avg_pool1d avg_pool2d avg_pool3d"
_NORMS = "batch_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update"
_INVERSE_FFTS = "fft_hfft fft_hfft2 fft_hfftn fft_irfft fft_irfft2 fft_irfftn"
_SHIFTS = "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ __ilshift__ __irshift__"
_ONNX_DRAWS = "onnx::Bernoulli onnx::Multinomial " + " ".join(
    f"onnx::Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
)
_COMPARING = f"""
    argmax argmin amax amin aminmax max min sign sgn linalg_vector_norm linalg_norm norm {_POOLS}
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d scatter_reduce index_reduce embedding_bag
"""
_BOUNDING = """
    relu relu6 clamp clamp_min clamp_max clip hardtanh hardsigmoid maximum minimum exp softmax _softmax
    log_softmax _log_softmax logsumexp scaled_dot_product_attention cross_entropy_loss sort argsort topk
""" + " ".join(
    f"onnx::{name}"
    for name in """
    Relu Clip HardSigmoid Max Min Exp Softmax LogSoftmax Hardmax Attention Sign ArgMax ArgMin ReduceMax
    ReduceMin ReduceLogSumExp MaxPool GlobalMaxPool
    """.split()  # noqa: SIM905
)

# fmt: off
KNOWN_ISSUES = (
    # Types
    Issue(ONNX, "", "cannot be trusted with complex numbers here",
        when=lambda call: _having("complex")(call) and call.op not in _FOR_COMPLEX.split()),
    Issue(ONNX, "abs", "gives the size of a complex number another axis", "modulus", _having("complex")),
    Issue(ORT, "", "has no bfloat16 arithmetic",
        when=lambda call: getattr(call.result, "dtype", "") == "bfloat16" and call.op not in _MOVING),
    Issue(OPENVINO, "", "computes float64 in float32",
        when=lambda call: any(t.dtype == "float64" and (t.shape or t is call.result) for t in call.tensors)),
    Issue(OPENVINO, "add sub rsub mul neg pow square sum to _to_copy type_as",
        "saturates small integers, where torch wraps them",
        when=lambda call: getattr(call.result, "dtype", "") in ("uint8", "int8", "int16")
        and (call.first.dtype not in ("bool", call.result.dtype) or call.op not in (*_MOVING, "type_as"))),
    Issue(OPENVINO, "to _to_copy type_as", "rounds to bfloat16 in another way",
        when=lambda call: getattr(call.result, "dtype", "") == "bfloat16" != call.first.dtype),
    Issue(BOTH, "", "cannot be trusted with an empty tensor", when=_computes_nothing),
    Issue(BOTH, " ".join(RANDOM), "repeats its random numbers"),
    # Integers
    Issue(ONNX, "div divide", "divides integers in float32", "divide_integers",
        lambda call: call("rounding_mode") and _gives_integers(call)),
    Issue(BOTH, "pow prod addbmm", "rounds large integers",
        when=lambda call: _gives_integers(call) and call("exponent") != 2),
    Issue(ONNX, "angle special_erfcx", "gives integers for integers", when=_of_integers),
    Issue(OPENVINO, _AVERAGES, "rounds an average of integers", when=_of_integers),
    Issue(OPENVINO, _SHIFTS, "shifts wrongly"),
    # Large or small values
    Issue(ONNX, "logaddexp logaddexp2", "overflows on large values", "logaddexp"),
    Issue(ONNX, "log_sigmoid", "gives minus infinity below -17", "log_sigmoid"),
    Issue(ONNX, "binary_cross_entropy_with_logits", "overflows on large logits", "decompose"),
    Issue(ONNX, "logcumsumexp special_erfcx special_log_ndtr", "overflows on large values"),
    Issue(OPENVINO, "add sub", "adds two constants together first, and loses the small one",
        when=_adds_epsilon_to_offset),
    Issue(OPENVINO, "soft_margin_loss", "stays finite where torch overflows"),
    Issue(ONNX, "atan2 arctan2", "has the wrong sign on the negative axis", "atan2"),
    Issue(ONNX, "clamp", "clips an infinity where a bound is missing", "clamp",
        lambda call: "float" in call.first.dtype and len(call.tensors) == 2),
    # Arguments
    Issue(ONNX, "scaled_dot_product_attention", "gives no zeros for a query that sees no key", "attention"),
    Issue(ONNX, "t", "renames a vector that is transposed", "copy", lambda call: len(call.first.shape) < 2),
    Issue(ONNX, "argmax argmin", "loses the axes that keepdim keeps", "arg_of_all",
        lambda call: call("keepdim") and call("dim") is None),
    Issue(ONNX, "linalg_norm", "loses the axes that keepdim keeps", "norm_of_all",
        lambda call: call("keepdim") and call("dim") is None),
    Issue(ONNX, "hardtanh clamp", "merges a negative bound into the next relu", "bounds",
        lambda call: any(isinstance(call(name), int | float) and call(name) < 0 for name in _TOPS)),
    Issue(ONNX, "cross_entropy_loss", "ignores label_smoothing", when=lambda call: call("label_smoothing")),
    Issue(ONNX, "scatter_reduce", "takes the last value for a mean", "scatter_mean",
        lambda call: call("reduce") == "mean"),
    Issue(ONNX, _NORMS, "gives wrong statistics",
        when=lambda call: call("training") or call.op != "batch_norm"),
    Issue(ONNX, _AVERAGES, "ignores divisor_override", when=lambda call: call("divisor_override")),
    Issue(ONNX, "_upsample_bilinear2d_aa _upsample_bicubic2d_aa", "antialiases in another way"),
    Issue(ONNX, "nonzero argwhere nonzero_numpy", "gives a scalar an axis", when=_of_a_scalar),
    Issue(ONNX, "linspace logspace", "loses the axis where a bound is a tensor",
        when=lambda call: call.tensors[1:]),
    Issue(OPENVINO, f"{_POOLS} {_AVERAGES}", "adds a window in the padding", when=_has_window_in_padding),
    Issue(OPENVINO, _AVERAGES, "counts what lies past the padding",
        when=lambda call: call("ceil_mode") and call("count_include_pad", True)),
    Issue(OPENVINO, _INVERSE_FFTS, "loses an axis"),
    Issue(OPENVINO, "repeat tile", "leaves a part of the result unwritten", when=_repeats_by_sizes),
    Issue(OPENVINO, "cosine_similarity", "crashes on a scalar", when=_of_a_scalar),
    Issue(ORT, "gather scatter scatter_add scatter_reduce", "fails on a scalar", when=_of_a_scalar),
    Issue(ORT, "pad", "fails at the call",
        when=lambda call: call("mode", "constant") != "constant" and _crops(call)),
    Issue(ORT, "conv_transpose1d conv_transpose2d conv_transpose3d", "fails at the call",
        when=lambda call: max(_per_axis(call, "output_padding", 0)) >= min(_per_axis(call, "stride", 1))),
    Issue(ONNX, "embedding index_select gather scatter scatter_add scatter_reduce index_add index_copy",
        "counts a negative index from the end, where torch refuses it", "refuse_negative"),
    # With no translation, or one that does not load
    Issue(ONNX, "amax amin aminmax", "needs the axes", "extremes", lambda call: call("dim") in (None, ())),
    Issue(ONNX, "fmax fmin", "has no translation", "extreme_of_numbers"),
    Issue(ONNX, "copysign", "has no translation", "copysign"),
    Issue(ONNX, "diagonal_scatter", "has no translation", "diagonal_scatter"),
    Issue(ONNX, "index_reduce", "has no translation", "index_reduce"),
    Issue(ONNX, "median nanmedian", "has no translation", "median", lambda call: call("dim") is None),
    Issue(ONNX, "softmax log_softmax", "converts to dtype last", "softmax", lambda call: call("dtype")),
    # Nodes of an ONNX model. An input goes by its position.
    Issue(OPENVINO, "onnx::Attention", "ignores the window",
        when=lambda call: max(call("left_window_size", -1), call("right_window_size", -1)) >= 0),
    Issue(OPENVINO, "onnx::BitShift", "shifts wrongly"),
    Issue(OPENVINO, "onnx::DFT", "mistakes the axes",
        when=lambda call: call("onesided") or isinstance(call("2"), TensorType)),
    Issue(OPENVINO, "onnx::LSTM", "ignores peepholes", when=lambda call: call("7")),
    Issue(OPENVINO, "onnx::MaxPool onnx::AveragePool", "adds a window in the padding",
        when=_has_window_in_padding),
    Issue(OPENVINO, "onnx::Resize", "ignores antialias, exclude_outside and keep_aspect_ratio_policy",
        when=lambda call: call("antialias") or call("exclude_outside")
        or call("keep_aspect_ratio_policy", "stretch") != "stretch"),
    Issue(OPENVINO, "onnx::SpaceToDepth", "ignores the mode", when=lambda call: call("mode") == "CRD"),
    Issue(OPENVINO, "onnx::Tile", "leaves a part of the result unwritten", when=_tiles_by_sizes),
    Issue(OPENVINO, "onnx::Unique", "sorts the values", when=lambda call: call("sorted") == 0),
    Issue(OPENVINO, "onnx::TopK", "may choose another of equal values"),
    Issue(OPENVINO, "onnx::NonMaxSuppression", "drops a box whose overlap is exactly the threshold"),
    Issue(OPENVINO, "onnx::Pad", "crashes where it crops too much",
        when=lambda call: min(_per_axis(call, "1", call("pads", 0)), default=-1) < 0),  # or may, if computed
    Issue(OPENVINO, _ONNX_DRAWS, "repeats its random numbers"),
    Issue(("executorch",), "_assert_async _assert_scalar", "drops an assertion on values, or fails on it",
        when=_asserts_on_values),
    # Only with a NaN
    Issue(_LOSING_NAN[1:], _BOUNDING, "may turn a NaN into a number", LOSES_NAN),
    Issue(_LOSING_NAN, _COMPARING, "may pass over a NaN", LOSES_NAN,
        lambda call: "norm" not in call.op or call("ord", call("p")) in (math.inf, -math.inf)),
)
# fmt: on
