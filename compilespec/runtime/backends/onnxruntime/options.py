"""The options that ONNX Runtime takes. Checking them does not import it."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
DISABLED_OPTIMISERS = ("disabled_optimizers", "optimization.disable_specified_optimizers")

_FLAG, _TEXT = {"type": "boolean"}, {"type": "string"}
_SWITCH = {"enum": [True, False, 0, 1, "0", "1"]}
_VALUE = {"type": ["string", "number", "boolean"]}
_THREADS = {"type": "integer", "minimum": 0, "maximum": 4096}
_LEVELS = [
    f"ORT_{each}"
    for each in ("DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED", "ENABLE_LAYOUT", "ENABLE_ALL")
]

_ATTRIBUTES = {
    "intra_op_num_threads": (_THREADS, "Threads within an operator; 0 is one for each core."),
    "inter_op_num_threads": (_THREADS, "Threads across operators, under ORT_PARALLEL."),
    "execution_mode": ({"enum": ["ORT_SEQUENTIAL", "ORT_PARALLEL"]}, "Whether branches run side by side."),
    "execution_order": (
        {"enum": ["DEFAULT", "PRIORITY_BASED", "MEMORY_EFFICIENT"]},
        "How nodes are ordered.",
    ),
    "graph_optimization_level": ({"enum": _LEVELS}, "Which graph optimisations are applied."),
    "optimized_model_filepath": (_TEXT, "Where to save the optimised graph."),
    "enable_cpu_mem_arena": (_FLAG, "Use the CPU memory arena, which reuses freed memory."),
    "enable_mem_pattern": (_FLAG, "Plan one allocation for each set of shapes."),
    "enable_mem_reuse": (_FLAG, "Let values share memory."),
    "enable_profiling": (_FLAG, "Write a profile of every call."),
    "profile_file_prefix": (_TEXT, "The prefix of the profile's path."),
    "log_severity_level": ({"type": "integer", "minimum": 0, "maximum": 4}, "From 0 (verbose) to 4 (fatal)."),
    "log_verbosity_level": ({"type": "integer", "minimum": 0}, "More detail, in a debug build."),
    "logid": (_TEXT, "A tag for its log lines."),
    "use_deterministic_compute": (_FLAG, "Use deterministic kernels."),
    "use_per_session_threads": (_FLAG, "If false, the session uses the global thread pools."),
}
_CUDA_OPTIONS = {
    "gpu_mem_limit": ({"type": "integer", "minimum": 1}, "The size limit of the GPU memory arena, in bytes."),
    "arena_extend_strategy": ({"enum": ["kNextPowerOfTwo", "kSameAsRequested"]}, "How the arena grows."),
    "cudnn_conv_algo_search": (
        {"enum": ["EXHAUSTIVE", "HEURISTIC", "DEFAULT"]},
        "How convolutions are chosen.",
    ),
    "cudnn_conv_use_max_workspace": (_SWITCH, "Let cuDNN's algorithm search use the largest workspace."),
    "do_copy_in_default_stream": (_SWITCH, "Copy on the compute stream."),
    "prefer_nhwc": (_SWITCH, "Prefer the NHWC layout for convolutions."),
    "enable_cuda_graph": (_SWITCH, "Capture a CUDA graph for each set of shapes, and replay it."),
    "use_tf32": (_SWITCH, "Run float32 MatMuls and convolutions in TF32. It is off unless you set it."),
}
_DEVICE_ID = {"not": {}, "description": "set `devices`, as in [cuda:1]"}


@functools.cache
def catalogue() -> Mapping[str, Sequence[str]]:
    names: dict[str, list[str]] = {}
    for line in Path(__file__).with_name("catalogue.txt").read_text("utf-8").splitlines():
        if not line.startswith("#"):
            kind, *more = line.split()
            names.setdefault(kind, []).extend(more)
    return names


def schema() -> dict[str, Any]:
    def described(table: Mapping[str, tuple[Any, str]], prefix: str = "") -> dict[str, Any]:
        return {name: {**kind, "description": prefix + text} for name, (kind, text) in table.items()}

    names = catalogue()
    optimiser = {"title": "optimiser", "catalogue": names["optimiser"]}
    optimisers = {
        **optimiser,
        "type": ["array", "string"],
        "items": {**optimiser, **_TEXT},
        "separators": ";,",
        "description": "Graph optimisers to disable, by name.",
    }
    cuda = {
        **dict.fromkeys(names[CUDA], _VALUE),
        **described(_CUDA_OPTIONS, "CUDA: "),
        "device_id": _DEVICE_ID,
    }
    properties = {
        "providers": _providers_schema(cuda),
        **described(_ATTRIBUTES),
        **dict.fromkeys(DISABLED_OPTIMISERS, optimisers),
        **cuda,
        **dict.fromkeys(names["switch"], _SWITCH),
        **dict.fromkeys(names["entry"], _VALUE),
        "session.dynamic_block_base": {"type": "integer", "minimum": 1},
        "session.intra_op_thread_affinities": _TEXT,
    }
    # Only a config entry can be passed on unknown, and each has a dot in its name.
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": {r"\.": {}},
        "additionalProperties": False,
        "propertyNames": {"if": {"pattern": r"\."}, "then": {"catalogue": list(properties)}},
    }


def _providers_schema(cuda: Mapping[str, Any]) -> dict[str, Any]:
    providers = {name: options for name, options in catalogue().items() if name.endswith("Provider")}
    name = {"title": "provider", "catalogue": list(providers)}
    options = {"type": ["object", "null"], "additionalProperties": _VALUE}
    of_each = {each: {**options, "propertyNames": {"catalogue": own}} for each, own in providers.items()}
    of_each[CUDA]["properties"] = cuda
    entry = {
        **name,
        "type": ["string", "object"],
        "propertyNames": name,
        "description": "write one provider's name, and a colon only if its options follow",
        "minProperties": 1,
        "maxProperties": 1,
        "properties": of_each,
        "additionalProperties": options,
    }
    description = "Execution providers, the preferred first: each a name, or `NAME: {its options}`."
    return {"type": "array", "items": entry, "minItems": 1, "description": description}


def disabled_optimisers(options: Mapping[str, Any]) -> list[str]:
    given = (options.get(key, ()) for key in DISABLED_OPTIMISERS)
    return [
        name for each in given for name in (re.findall(r"[^;,\s]+", each) if isinstance(each, str) else each)
    ]


def as_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def is_on(value: object) -> bool:
    return as_text(value).lower() in ("1", "true")
