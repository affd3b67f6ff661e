"""ONNX Runtime, with its CPU or CUDA execution provider."""

from __future__ import annotations

import ctypes
import glob
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from compilespec.model.onnx.wire import op_types
from compilespec.runtime.backends.protocol import Compiled, Group, Target
from compilespec.runtime.noise import import_onnxruntime
from compilespec.spec.devices import split_device

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NUMBER_TYPES = {"tensor(float)": "float32", "tensor(int64)": "int64"}
_FLAG = {"type": "boolean"}
_THREADS = {"type": "integer", "minimum": 0, "maximum": 4096}
_SWITCH = {"enum": [True, False, 0, 1, "0", "1"]}
_LEVELS = [
    "ORT_DISABLE_ALL",
    "ORT_ENABLE_BASIC",
    "ORT_ENABLE_EXTENDED",
    "ORT_ENABLE_LAYOUT",
    "ORT_ENABLE_ALL",
]

# ONNX Runtime ignores a misspelt config entry or provider option, so only those listed here pass.
_ATTRIBUTES: dict[str, Mapping[str, Any]] = {
    "intra_op_num_threads": _THREADS,
    "inter_op_num_threads": _THREADS,
    "execution_mode": {"enum": ["ORT_SEQUENTIAL", "ORT_PARALLEL"]},
    "execution_order": {"enum": ["DEFAULT", "PRIORITY_BASED"]},
    "graph_optimization_level": {"enum": _LEVELS},
    "enable_cpu_mem_arena": _FLAG,
    "enable_mem_pattern": _FLAG,
    "enable_mem_reuse": _FLAG,
    "enable_profiling": _FLAG,
    "profile_file_prefix": {"type": "string"},
    "log_severity_level": {"type": "integer", "minimum": 0, "maximum": 4},
    "use_deterministic_compute": _FLAG,
}
_CONFIG_ENTRIES = {
    "session.intra_op.allow_spinning": _SWITCH,
    "session.inter_op.allow_spinning": _SWITCH,
    "session.force_spinning_stop": _SWITCH,
    "session.intra_op_thread_affinities": {"type": "string"},
    "session.dynamic_block_base": {"type": "integer", "minimum": 1},
    "session.set_denormal_as_zero": _SWITCH,
    "session.disable_prepacking": _SWITCH,
    "session.disable_cpu_ep_fallback": _SWITCH,
    "optimization.enable_gelu_approximation": _SWITCH,
}
_CUDA_OPTIONS = {
    "gpu_mem_limit": {"type": "integer", "minimum": 1},
    "arena_extend_strategy": {"enum": ["kNextPowerOfTwo", "kSameAsRequested"]},
    "cudnn_conv_algo_search": {"enum": ["EXHAUSTIVE", "HEURISTIC", "DEFAULT"]},
    "cudnn_conv_use_max_workspace": _SWITCH,
    "do_copy_in_default_stream": _SWITCH,
    "prefer_nhwc": _SWITCH,
}
_INTEGER_KERNELS = {
    **dict.fromkeys(
        ("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul", "QGemm"),
        "product",
    ),
    **dict.fromkeys(("ConvInteger", "QLinearConv"), "convolution"),
}
# The first makes a float Gemm of an integer product, and the second quantises what was kept in float.
_UNDO_QUANTIZATION = ["MatMulAddFusion", "WeightBiasQuantization"]
_DECIDED_BY_SPEC = {
    "providers": {"not": {}, "description": "`devices` chooses the provider"},
    "device_id": {"not": {}, "description": "set `devices`, as in [cuda:1]"},
    "use_tf32": {"not": {}, "description": "`precision.compute` decides, and float32 means float32"},
}


class Adapter:
    requires = ("onnxruntime",)
    formats = ("torch", "onnx")
    quantisations = ("float", "dynamic", "static")
    arrays: Literal["numpy"] = "numpy"
    devices = ("cuda", "cpu")
    precisions = ("float32", "float16")  # the CPU provider has no bfloat16 MatMul or Conv
    options_schema: Mapping[str, Any] = {
        "type": "object",
        "properties": _ATTRIBUTES | _CONFIG_ENTRIES | _CUDA_OPTIONS | _DECIDED_BY_SPEC,
        "additionalProperties": False,
    }

    def version(self) -> str:
        return str(import_onnxruntime().__version__)

    def find_devices(self) -> list[str]:
        count = _count_cuda_devices() if _CUDA in import_onnxruntime().get_available_providers() else 0
        return [*(f"cuda:{index}" for index in range(count)), "cpu"]

    def compile(self, group: Group, target: Target) -> Compiled:
        import numpy as np

        session = _open_session(group.onnx_file(), target, _session_options(target))
        if any(port.type == "tensor(bfloat16)" for port in (*session.get_inputs(), *session.get_outputs())):
            raise TypeError("it neither takes nor gives bfloat16 arrays")
        inputs = [
            (port.name, int(port.name.partition(":")[2]), len(port.shape), _NUMBER_TYPES.get(port.type))
            for port in session.get_inputs()
        ]
        outputs = [port.name for port in session.get_outputs()]

        # A forked process has none of the pool's threads, and a parallel session would wait for them.
        file, is_parallel = group.onnx_file(), target.options.get("execution_mode") == "ORT_PARALLEL"
        sessions = {os.getpid(): session}

        def own_session() -> Any:
            if os.getpid() not in sessions:
                sessions[os.getpid()] = _open_session(file, target, _session_options(target))
            return sessions[os.getpid()]

        def run(values: Sequence[Any]) -> Any:
            feed = {}
            for name, index, rank, dtype in inputs:
                value = values[index]
                is_number = isinstance(value, int | float)
                feed[name] = np.array(value, dtype, ndmin=rank) if is_number else value
            return (own_session() if is_parallel else session).run(outputs, feed)

        # A CUDA provider whose libraries do not load gives way to the CPU, with no more than a log line.
        cuda = session.get_provider_options().get(_CUDA) if _CUDA in session.get_providers() else None
        return Compiled(
            run=run,
            device="cpu" if cuda is None else f"cuda:{cuda['device_id']}",
            precision=_read_precision(group, target),
            options=_read_options(session.get_session_options(), cuda or {}, target.options),
            idle_options=_idle_options(target) | _without_profile(session),
            count_integers=lambda: _count_integers(group, target),
        )


def _count_cuda_devices() -> int:
    """From the driver, which spares importing torch."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return count.value if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _session_options(target: Target) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = 4  # every error is raised as well
    if target.shares_threads:  # a pool that spins on after its group would starve the next one
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if target.activations == "float":  # or it would round them to int8, unasked
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    for name, value in target.options.items():
        if name in _CONFIG_ENTRIES and name not in _idle_options(target):
            options.add_session_config_entry(name, _as_text(value))
        elif name in _ATTRIBUTES:
            is_enum = "enum" in _ATTRIBUTES[name]
            setattr(options, name, getattr(type(getattr(options, name)), value) if is_enum else value)
    return options


def _open_session(path: Path, target: Target, options: Any) -> Any:
    kind, index = split_device(target.device)
    provider: Any = _CPU
    if kind == "cuda":
        chosen = {name: _as_text(value) for name, value in target.options.items() if name in _CUDA_OPTIONS}
        provider = (_CUDA, {**chosen, "device_id": str(index), "use_tf32": "0"})
    disabled = _UNDO_QUANTIZATION if target.activations else None
    return import_onnxruntime().InferenceSession(
        str(path), options, providers=[provider], enable_fallback=False, disabled_optimizers=disabled
    )


def _read_precision(group: Group, target: Target) -> str:
    """Where it has no float16 kernel, ONNX Runtime casts to float32. Only its optimised graph shows that.

    That graph has no types for the values that were added, so they are known by their names.
    """
    if target.precision == "float32":
        return "float32"

    def probe(path: Path) -> None:
        graph = _optimised(group, target, path.parent, graph_optimization_level="ORT_DISABLE_ALL")
        path.write_text(json.dumps(b"InsertedPrecisionFreeCast" in graph))

    return "float32" if json.loads(group.cached_file("widens.json", probe).read_text()) else target.precision


def _count_integers(group: Group, target: Target) -> Mapping[str, int]:
    def probe(path: Path) -> None:
        ops = op_types(_optimised(group, target, path.parent))
        path.write_text(json.dumps(Counter(_INTEGER_KERNELS[op] for op in ops if op in _INTEGER_KERNELS)))

    counts: dict[str, int] = json.loads(group.cached_file("kernels.json", probe).read_text())
    return counts


def _optimised(group: Group, target: Target, scratch: Path, **changes: Any) -> bytes:
    """The graph that a session runs, without its weights."""
    options = _session_options(
        replace(target, options={**target.options, "enable_profiling": False, **changes})
    )
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        options.optimized_model_filepath = str(file := Path(folder) / "model.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        _open_session(group.onnx_file(), target, options)
        return file.read_bytes()


def _read_options(options: Any, cuda: Mapping[str, str], requested: Mapping[str, Any]) -> dict[str, Any]:
    """Config entries are left out: a session returns whatever it was given, known to it or not."""
    found = {}
    for name, value in requested.items():
        if name in _ATTRIBUTES:
            found[name] = getattr(getattr(options, name), "name", getattr(options, name))
        elif name in cuda:
            found[name] = value if cuda[name] == _as_text(value) else cuda[name]
    return found


def _without_profile(session: Any) -> dict[str, str]:
    """A session opens its profile at once, and says nothing if it cannot."""
    options = session.get_session_options()
    folder, start = os.path.split(options.profile_file_prefix)
    if not options.enable_profiling or any(Path(folder).glob(f"{glob.escape(start)}_*.json")):
        return {}
    why = f"no profile can be written in {folder or 'the working folder'}"
    return dict.fromkeys(("enable_profiling", "profile_file_prefix"), why)


def _idle_options(target: Target) -> dict[str, str]:
    options = target.options
    idle: dict[str, str] = {}
    if target.device == "cpu":
        idle |= dict.fromkeys((*_CUDA_OPTIONS, "session.disable_cpu_ep_fallback"), "it only applies to CUDA")
    if options.get("execution_mode") != "ORT_PARALLEL":
        between = ("inter_op_num_threads", "session.inter_op.allow_spinning")
        idle |= dict.fromkeys(between, "execution_mode is not ORT_PARALLEL")
    if not options.get("enable_profiling"):
        idle["profile_file_prefix"] = "enable_profiling is off"
    return {name: why for name, why in idle.items() if name in options}
