"""Opens a session for a target."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from compilespec.runtime.backends.onnxruntime import providers
from compilespec.runtime.backends.onnxruntime.options import (
    CUDA,
    DISABLED_OPTIMISERS,
    as_text,
    catalogue,
    disabled_optimisers,
)
from compilespec.runtime.backends.protocol import Target
from compilespec.runtime.libraries import import_onnxruntime, reason

# The first makes a float Gemm of an integer product, and the second quantises what was kept in float.
_UNDO_QUANTIZATION = ["MatMulAddFusion", "WeightBiasQuantization"]
_SLOW_NORM = "SkipLayerNormFusion"  # Its CPU kernel takes six times as long as the sum and the norm apart.
_ROUNDS_ACTIVATIONS = "session.qdq_matmulnbits_accuracy_level"  # unasked, where they meet int8 weights


def attributes() -> list[str]:
    members = vars(import_onnxruntime().SessionOptions)
    return [name for name, member in members.items() if isinstance(member, property)]


def has_choice(target: Target) -> bool:
    return target.device != "cpu" or "providers" in target.options


def _session_options(target: Target) -> Any:
    options = import_onnxruntime().SessionOptions()
    ours = {
        "session.force_spinning_stop": target.shares_threads,  # or its pool would starve the next group
        "session.record_ep_graph_assignment_info": has_choice(target),
        _ROUNDS_ACTIVATIONS: target.activations in (None, "float"),  # whoever quantised the weights
    }
    left_out = {*idle_options(target), *DISABLED_OPTIMISERS}
    given = {name: value for name, value in target.options.items() if "." not in name or name not in left_out}
    for name, value in ({name: 1 for name in ours if ours[name]} | given).items():
        if "." in name:
            options.add_session_config_entry(name, as_text(value))
        elif name in attributes():
            members = getattr(getattr(options, name), "__members__", None)
            if members and value not in members:
                raise ValueError(f"this release has no {value} for {name}")
            setattr(options, name, members[value] if members else value)
    return options


def first_session(path: Path, target: Target) -> Any:
    try:
        return open_session(path, target)
    except Exception as failure:
        if "providers" not in target.options:
            raise
        without = replace(
            target, options={key: each for key, each in target.options.items() if key != "providers"}
        )
        open_session(path, without)  # If this fails too, they are not at fault.
        raise ValueError(f"one of the `providers` failed: {reason(failure)}") from None


def session_arguments(target: Target) -> dict[str, Any]:
    if target.device != "cpu":
        providers.load_cuda_libraries()
    # One list, as this argument overrides the config entry.
    disabled = disabled_optimisers(target.options) + (_UNDO_QUANTIZATION if target.activations else [])
    disabled += [_SLOW_NORM] if target.device == "cpu" and target.precision == "float32" else []
    return {
        "sess_options": _session_options(target),
        "providers": list(providers.chosen(target).items()),
        "enable_fallback": False,
        "disabled_optimizers": disabled,
    }


def open_session(path: Path, target: Target) -> Any:
    model: str | bytes = str(path)
    options = {"log_severity_level": 4, **target.options}  # Every error is raised as well.
    shapes = {name.replace(":", "@"): each for name, each in target.shapes.items()}
    if providers.profile_shapes(target):  # TensorRT's provider takes a colon for the end of a name.
        model = re.sub(rb"(?<=[\x07-\x0a]input):(?=[0-9])", b"@", path.read_bytes())
        options["session.model_external_initializers_file_folder_path"] = str(path.parent)
    arguments = session_arguments(replace(target, options=options, shapes=shapes))
    return import_onnxruntime().InferenceSession(model, **arguments)


def idle_options(target: Target) -> dict[str, str]:
    options = target.options
    idle: dict[str, str] = {}
    if options and target.device == "cpu":
        idle |= dict.fromkeys(catalogue()[CUDA], "it only applies to CUDA")
    if not has_choice(target):
        idle["session.disable_cpu_ep_fallback"] = "the CPU is the only provider"
    if options.get("execution_mode") != "ORT_PARALLEL":
        between = (name for name in options if name.startswith(("inter_op", "session.inter_op")))
        idle |= dict.fromkeys(between, "execution_mode is not ORT_PARALLEL")
    if options.get("graph_optimization_level") == "ORT_DISABLE_ALL":
        idle |= dict.fromkeys(DISABLED_OPTIMISERS, "graph_optimization_level disables them all")
    if not options.get("enable_profiling"):
        idle["profile_file_prefix"] = "enable_profiling is off"
    if target.activations == "float":
        idle[_ROUNDS_ACTIVATIONS] = "quantization.activations is float"
    return {name: why for name, why in idle.items() if name in options}
