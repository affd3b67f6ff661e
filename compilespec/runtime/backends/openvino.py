"""OpenVINO, on a CPU, an Intel GPU (`xpu`) or an NPU."""

from __future__ import annotations

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from compilespec.runtime.backends.exact_integers import ExactIntegers, Step, input_index, integer_steps
from compilespec.runtime.backends.protocol import Compiled, Group, Target
from compilespec.runtime.manifest import WEIGHTS_FILE

_KINDS = {"GPU": "xpu", "NPU": "npu", "CPU": "cpu"}
_TYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_PRECISIONS = {short: name for name, short in _TYPE_NAMES.items()}
_PRECISION_HINT = "INFERENCE_PRECISION_HINT"
_ROUNDS_ACTIVATIONS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"  # unasked, where they meet int8 weights
_KINDS_OF_LAYER = {"FullyConnected": "product", "MatMul": "product", "Convolution": "convolution"}
_NARROWED = {"int64": "int32", "float64": "float32"}
# Layers that may compute something else, or never end, once they are imported. The last two hold subgraphs.
_CHANGED_BY_A_BLOB = {"RoPE", "If", "TensorIterator"}
_FLAG = {"type": "boolean"}
_COUNT = {"type": "integer", "minimum": 0, "maximum": 2**31 - 1}
_PRIORITY = {"enum": ["LOW", "MEDIUM", "HIGH"]}
_PROPERTIES = {
    "PERFORMANCE_HINT": {"enum": ["LATENCY", "THROUGHPUT"]},
    "PERFORMANCE_HINT_NUM_REQUESTS": _COUNT,
    "EXECUTION_MODE_HINT": {"enum": ["PERFORMANCE", "ACCURACY"]},
    "NUM_STREAMS": {"anyOf": [_COUNT, {"enum": ["AUTO"]}]},
    "INFERENCE_NUM_THREADS": _COUNT,
    "COMPILATION_NUM_THREADS": _COUNT,
    "ENABLE_CPU_PINNING": _FLAG,
    "ENABLE_CPU_RESERVATION": _FLAG,
    "ENABLE_HYPER_THREADING": _FLAG,
    "SCHEDULING_CORE_TYPE": {"enum": ["ANY_CORE", "PCORE_ONLY", "ECORE_ONLY"]},
    "CPU_DENORMALS_OPTIMIZATION": _FLAG,
    "PERF_COUNT": _FLAG,
    "MODEL_PRIORITY": _PRIORITY,
    "GPU_QUEUE_PRIORITY": _PRIORITY,
    "GPU_QUEUE_THROTTLE": _PRIORITY,
    "GPU_HOST_TASK_PRIORITY": _PRIORITY,
    "NPU_TURBO": _FLAG,
    _PRECISION_HINT: {"not": {}, "description": "set `precision.compute`"},
    "DEVICE_ID": {"not": {}, "description": "set `devices`, as in [xpu:1]"},
    "CACHE_DIR": {"not": {}, "description": "compiled models are cached in COMPILESPEC_CACHE_DIR"},
}


@functools.cache
def _core() -> Any:
    import openvino

    return openvino.Core()


def _device_name(name: str) -> str:
    """`GPU.1` as `xpu:1`."""
    kind, _, index = name.partition(".")
    return "cpu" if kind == "CPU" else f"{_KINDS.get(kind, kind)}:{index or 0}"


@functools.cache
def _present_devices() -> dict[str, str]:
    names = [name for name in _core().available_devices if name.partition(".")[0] in _KINDS]
    return {_device_name(name): name for name in names}


class Adapter:
    requires = ("openvino",)
    formats = ("torch", "onnx")
    quantisations = ("float", "dynamic", "static")
    arrays: Literal["numpy"] = "numpy"
    devices = tuple(_KINDS.values())
    precisions = tuple(_TYPE_NAMES)
    options_schema: Mapping[str, Any] = {
        "type": "object",
        "properties": _PROPERTIES,
        "additionalProperties": False,
    }

    def version(self) -> str:
        import openvino

        return str(openvino.__version__)

    def find_devices(self) -> list[str]:
        return list(_present_devices())

    def compile(self, group: Group, target: Target) -> Compiled:
        device = _present_devices()[target.device]
        known = _core().get_property(device, "SUPPORTED_PROPERTIES")
        config = {name: _as_text(value) for name, value in target.options.items() if name in known}
        # Left alone, a CPU with bfloat16 would use it. A 16-bit hint lowers every operator, the kept ones
        # too, whereas "dynamic" follows the types in the graph.
        config[_PRECISION_HINT] = "dynamic" if target.keeps_float32 else _TYPE_NAMES[target.precision]
        if target.activations == "float" and _ROUNDS_ACTIVATIONS in known:
            config[_ROUNDS_ACTIVATIONS] = "0"
        model = _compile_or_import(group, device, config)

        def note_integers(path: Path) -> None:
            path.write_text(json.dumps(integer_steps(_core().read_model(group.onnx_file()))))

        readable = model.get_property("SUPPORTED_PROPERTIES")
        return Compiled(
            run=_Request(model, json.loads(group.cached_file("integers.json", note_integers).read_text())),
            device=_device_name("".join(model.get_property("EXECUTION_DEVICES"))),
            precision=_read_precision(model),
            options={
                name: _read_option(model.get_property(name), value)
                for name, value in target.options.items()
                if name in readable and name in known and not _is_automatic(name, value)
            },
            idle_options={
                name: f"{device} has no such property" for name in target.options if name not in known
            },
            count_integers=lambda: _count_integers(model),
        )


def _compile_or_import(group: Group, device: str, config: Mapping[str, str]) -> Any:
    import numpy as np
    import openvino

    def compile_anew(**more: str) -> Any:
        model = core.read_model(graph)
        for constant in (each for each in model.get_ops() if each.get_type_name() == "Constant"):
            if constant.get_element_type().bitwidth == 64 and not _means_no_limit(constant):
                _require_32_bits(constant.get_friendly_name(), constant.data)
        return core.compile_model(model, device, {**config, **more})

    core, graph = _core(), group.onnx_file()
    if "EXPORT_IMPORT" not in core.get_property(device, "OPTIMIZATION_CAPABILITIES"):
        return compile_anew()
    # A blob can point into the graph's weights, which are then stored and mapped once.
    weights = graph.with_name(WEIGHTS_FILE)
    points = device == "CPU" and weights.exists() and weights.stat().st_size > 0

    def export(path: Path) -> None:
        compiled = compile_anew(CACHE_MODE="OPTIMIZE_SIZE") if points else compile_anew()
        path.write_bytes(
            b"" if _CHANGED_BY_A_BLOB & _layer_types(compiled) else compiled.export_model().getbuffer()
        )

    # A blob only suits the hardware it was compiled on, and machines may share a cache.
    hardware = [core.get_property(device, name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    digest = hashlib.sha256(repr(hardware).encode() + graph.read_bytes()).hexdigest()
    if not (file := group.cached_file(f"{digest[:16]}.blob", export)).stat().st_size:
        return core.compile_model(graph, device, config)
    blob = openvino.Tensor(np.memmap(file, mode="c"), False)
    source = {"CACHE_MODE": "OPTIMIZE_SIZE", "WEIGHTS_PATH": str(weights)} if points else {}
    try:  # Even one that is new, so that what is checked now is what runs later.
        return core.import_model(blob, device, {**config, **source})
    except RuntimeError:  # the same name, but another instruction set or driver
        return core.compile_model(graph, device, config)


def _layer_types(model: Any) -> set[str]:
    return {each.get_rt_info()["layerType"].astype(str) for each in model.get_runtime_model().get_ops()}


def _count_integers(model: Any) -> Mapping[str, int]:
    """By the kernel's name: a layer's own precision says i8 for int8 weights that it makes float."""
    layers = (each.get_rt_info() for each in model.get_runtime_model().get_ops())
    kernels = ((each["layerType"].astype(str), each["primitiveType"].astype(str).lower()) for each in layers)
    return Counter(
        _KINDS_OF_LAYER.get(layer, "") for layer, kernel in kernels if kernel.endswith(("_i8", "_u8"))
    )


def _means_no_limit(constant: Any) -> bool:
    """The ends of a slice, or one number at the edge of its type. OpenVINO keeps those at the edge."""
    import numpy as np

    values, users = constant.data, constant.output(0).get_target_inputs()
    limits = (np.finfo if values.dtype.kind == "f" else np.iinfo)(values.dtype)
    if all("Slice" in each.get_node().get_type_name() and each.get_index() for each in users):
        return True
    return bool(values.size == 1 and abs(values.item()) >= limits.max)


def _require_32_bits(name: str, values: Any) -> None:
    """OpenVINO takes 64-bit numbers, and silently computes with 32."""
    import numpy as np

    if values.dtype.name not in _NARROWED:
        return
    limits = (np.finfo if values.dtype.kind == "f" else np.iinfo)(_NARROWED[values.dtype.name])
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if finite.size and (finite.min() < limits.min or finite.max() > limits.max):
        raise ValueError(f"{name} holds a number beyond {limits.dtype}, which OpenVINO computes in")


class _Request:
    def __init__(self, model: Any, integers: Sequence[Step]) -> None:
        self._require_exact = ExactIntegers(integers)
        self._request = model.create_infer_request()
        self._inputs = [
            (position, input_index(port), len(port.get_partial_shape()))
            for position, port in enumerate(model.inputs)
        ]
        self._is_bfloat16 = [port.get_element_type().get_type_name() == "bf16" for port in model.outputs]

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        import numpy as np

        from compilespec.runtime.arrays import numpy_dtype

        feed = {}
        for position, index, rank in self._inputs:
            value = values[index]
            if not isinstance(value, np.ndarray):
                value = np.array(value, ndmin=rank)
            if value.itemsize == 8 and index not in self._require_exact.inputs:
                _require_32_bits("an input", value)
            if value.dtype.char in "qQ":  # ONNX Runtime's own spelling of a 64-bit integer
                value = value.view(value.dtype.name)
            # OpenVINO passes bfloat16 as float16 with the same bits.
            feed[position] = value.view(np.float16) if value.dtype.kind == "V" else value
        self._require_exact(values)
        self._request.infer(feed, share_inputs=True, share_outputs=True)
        outputs = [tensor.data.copy() for tensor in self._request.output_tensors]
        pairs = zip(outputs, self._is_bfloat16, strict=True)
        return [array.view(numpy_dtype("bfloat16")) if is_bfloat16 else array for array, is_bfloat16 in pairs]


def _as_text(value: object) -> str:
    return ("YES" if value else "NO") if isinstance(value, bool) else str(value)


def _is_automatic(name: str, value: object) -> bool:
    """Whatever the device chose for such a value is no substitute for it."""
    return value == "AUTO" or (value == 0 and name.endswith("_NUM_THREADS"))


def _read_option(found: Any, requested: Any) -> Any:
    """A property comes back as a number, an enum or text, whatever it was set with."""
    value = getattr(found, "name", found)
    return requested if _as_text(value) == _as_text(requested) else value


def _read_precision(model: Any) -> str:
    hint = model.get_property(_PRECISION_HINT).get_type_name()
    if hint in _PRECISIONS:
        return _PRECISIONS[hint]
    layers = [operation.get_rt_info() for operation in model.get_runtime_model().get_ops()]
    used = {
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) not in ("Input", "Output", "Const", "Convert", "Reorder")
    }
    return next((_PRECISIONS[short] for short in ("f16", "bf16") if short in used), "float32")
