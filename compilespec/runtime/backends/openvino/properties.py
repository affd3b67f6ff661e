"""The properties that OpenVINO's devices take, and how they are spelt. Checking them does not import it."""

import math
from typing import Any

PRECISION_HINT = "INFERENCE_PRECISION_HINT"
ROUNDS_ACTIVATIONS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"  # unasked, where they meet int8 weights
DENORMALS, RESERVATION, THREADS = (
    "CPU_DENORMALS_OPTIMIZATION",
    "ENABLE_CPU_RESERVATION",
    "INFERENCE_NUM_THREADS",
)

_FLAG, _TEXT, _NUMBER = {"type": "boolean"}, {"type": "string"}, {"type": "number"}
_COUNT = {"type": "integer", "minimum": 0, "maximum": 2**31 - 1}
_SIZE = {"type": "integer", "minimum": 0, "maximum": 2**64 - 1}
_PRIORITY = {"enum": ["LOW", "MEDIUM", "HIGH"]}
_LOG_LEVELS = {"NO": "LOG_NONE", "ERR": "LOG_ERROR"} | {
    name: f"LOG_{name}" for name in ("WARNING", "INFO", "DEBUG", "TRACE")
}
_CACHED = {"not": {}, "description": "compiled models are cached in COMPILESPEC_CACHE_DIR"}

_DESCRIBED: dict[str, tuple[dict[str, Any], str]] = {
    "PERFORMANCE_HINT": ({"enum": ["LATENCY", "THROUGHPUT"]}, "Whether to tune for latency or throughput."),
    "PERFORMANCE_HINT_NUM_REQUESTS": (_COUNT, "The most calls at once that it should plan for."),
    "EXECUTION_MODE_HINT": (
        {"enum": ["PERFORMANCE", "ACCURACY"]},
        "Whether it may trade accuracy for speed.",
    ),
    "NUM_STREAMS": ({"anyOf": [_COUNT, {"enum": ["AUTO"]}]}, "How many calls its threads are split among."),
    THREADS: (_COUNT, "Threads for a call; 0 leaves it to OpenVINO."),
    "COMPILATION_NUM_THREADS": (_COUNT, "Threads for compiling, on a GPU or an NPU."),
    "ENABLE_CPU_PINNING": (_FLAG, "Keep each thread on one core."),
    RESERVATION: (_FLAG, "Keep the process's other models off those cores."),
    "ENABLE_HYPER_THREADING": (_FLAG, "Use hyper-threading."),
    "SCHEDULING_CORE_TYPE": (
        {"enum": ["ANY_CORE", "PCORE_ONLY", "ECORE_ONLY"]},
        "Which cores of a hybrid CPU.",
    ),
    DENORMALS: (_FLAG, "Flush denormals to zero."),
    ROUNDS_ACTIVATIONS: (_SIZE, "The group size for dynamic quantisation of activations."),
    "ACTIVATIONS_SCALE_FACTOR": (_NUMBER, "Scale activations down against float16 overflow, on a GPU."),
    "MODEL_DISTRIBUTION_POLICY": (
        {"enum": ["TENSOR_PARALLEL", "PIPELINE_PARALLEL"]},
        "Split it over sockets.",
    ),
    "MODEL_PRIORITY": (_PRIORITY, "Its share of a GPU or an NPU."),
    "PERF_COUNT": (_FLAG, "Time each layer."),
    "LOG_LEVEL": ({"enum": list(_LOG_LEVELS.values())}, "How much it prints."),
}
_FLAGS = """
    ENABLE_TENSOR_PARALLEL GPU_DISABLE_WINOGRAD_CONVOLUTION GPU_ENABLE_LARGE_ALLOCATIONS
    GPU_ENABLE_LOOP_UNROLLING GPU_ENABLE_LORA_OPERATION GPU_ENABLE_SDPA_OPTIMIZATION NPU_BYPASS_UMD_CACHING
    NPU_COMPILER_DYNAMIC_QUANTIZATION NPU_DEFER_WEIGHTS_LOAD NPU_DISABLE_IDLE_MEMORY_PRUNING
    NPU_QDQ_OPTIMIZATION NPU_QDQ_OPTIMIZATION_AGGRESSIVE NPU_RUN_INFERENCES_SEQUENTIALLY NPU_TURBO
"""
CATALOGUE: dict[str, Any] = {
    **{name: {**kind, "description": text} for name, (kind, text) in _DESCRIBED.items()},
    **dict.fromkeys(_FLAGS.split(), _FLAG),
    **dict.fromkeys(("GPU_QUEUE_PRIORITY", "GPU_QUEUE_THROTTLE", "GPU_HOST_TASK_PRIORITY"), _PRIORITY),
    **dict.fromkeys(("KV_CACHE_PRECISION", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION"), _TEXT),
    **dict.fromkeys(("KEY_CACHE_GROUP_SIZE", "VALUE_CACHE_GROUP_SIZE", "NPU_TILES"), _COUNT),
    **dict.fromkeys(("NPU_COMPILATION_MODE_PARAMS", "NPU_ENABLE_STRIDES_FOR", "NPU_PLATFORM"), _TEXT),
    "AVAILABLE_DEVICE_MEM_SIZE": _SIZE,
    "CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE": {**_NUMBER, "minimum": 0, "maximum": 1},
    "NPU_COMPILER_TYPE": {"enum": ["DRIVER", "PLUGIN", "PREFER_PLUGIN"]},
    "TBB_PARTITIONER": {"enum": ["STATIC", "AUTO"]},
    "WORKLOAD_TYPE": {"enum": ["DEFAULT", "EFFICIENT"]},
    PRECISION_HINT: {"not": {}, "description": "set `precision.compute`"},
    "DEVICE_ID": {"not": {}, "description": "set `devices`, as in [xpu:1]"},
    **dict.fromkeys(("CACHE_DIR", "CACHE_MODE", "ENABLE_WEIGHTLESS", "WEIGHTS_PATH"), _CACHED),
}
_SPELLING = "^[A-Z][A-Z0-9_]*$"  # of every property
SCHEMA = {
    "type": "object",
    "properties": CATALOGUE,
    "patternProperties": {_SPELLING: {}},
    "additionalProperties": False,
    "propertyNames": {"if": {"pattern": _SPELLING}, "then": {"catalogue": list(CATALOGUE)}},
}


def as_text(value: object) -> str:
    return ("YES" if value else "NO") if isinstance(value, bool) else str(value)


def is_automatic(name: str, value: object) -> bool:
    """Says whether a value leaves the choice to the device, whose choice is then no substitution."""
    return value == "AUTO" or (value == 0 and name.endswith("_NUM_THREADS"))


def in_force(name: str, found: Any, requested: Any) -> Any:
    """Spells a property that was read back as the request does, if they mean the same."""
    if isinstance(found, set):
        found = " ".join(sorted(each.name for each in found))
    elif isinstance(found, float) and isinstance(requested, int | float):  # It is kept in float32.
        return requested if math.isclose(found, requested, rel_tol=1e-6) else found
    found = found.get_type_name() if hasattr(found, "get_type_name") else getattr(found, "name", found)
    found = _LOG_LEVELS.get(found, found) if name == "LOG_LEVEL" else found
    return requested if as_text(found) == as_text(requested) else found
