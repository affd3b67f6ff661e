"""ONNX Runtime, with any of its execution providers."""

import glob
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from compilespec.accuracy.arrays import is_tensor
from compilespec.model.readers.onnx.wire import main_nodes
from compilespec.model.wording import count_of
from compilespec.runtime.backends.onnxruntime import providers
from compilespec.runtime.backends.onnxruntime.binding import Replay, run_on_tensors
from compilespec.runtime.backends.onnxruntime.options import (
    CPU,
    CUDA,
    DISABLED_OPTIMISERS,
    as_text,
    catalogue,
    disabled_optimisers,
    is_on,
    schema,
)
from compilespec.runtime.backends.protocol import Compiled, Demand, Group, NativeOptions, Target
from compilespec.runtime.libraries import import_onnxruntime, reason

_INPUT = "input:"
_NUMBER_TYPES = {"tensor(float)": "float32", "tensor(int64)": "int64"}
_INTEGER_KERNELS = {
    **dict.fromkeys(
        ("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul", "QGemm"),
        "product",
    ),
    **dict.fromkeys(("ConvInteger", "QLinearConv"), "convolution"),
}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention")
# The first makes a float Gemm of an integer product, and the second quantises what was kept in float.
_UNDO_QUANTIZATION = ["MatMulAddFusion", "WeightBiasQuantization"]
_SLOW_NORM = "SkipLayerNormFusion"  # Its CPU kernel takes six times as long as the sum and the norm apart.
_ROUNDS_ACTIVATIONS = "session.qdq_matmulnbits_accuracy_level"  # unasked, where they meet int8 weights
_NOTES = {
    "session.set_denormal_as_zero": "the process's first session decides it for the calling thread, "
    "where it changes NumPy's results too",
    "optimized_model_filepath": "each group and input set writes it anew",
}


class Adapter:
    requires = ("onnxruntime",)
    extra = "onnxruntime"
    formats = ("torch", "onnx")
    quantisations = ("float", "dynamic", "static")
    arrays: Literal["numpy"] = "numpy"
    takes_device_tensors = True
    fails_by_operator = True
    devices = ("cuda", "cpu")
    precisions = ("float32", "float16")  # the CPU provider has no bfloat16 MatMul or Conv

    @property
    def options_schema(self) -> Mapping[str, Any]:
        return schema()

    def version(self) -> str:
        return str(import_onnxruntime().__version__)

    def find_devices(self) -> list[str]:
        return [*providers.cuda_devices(), "cpu"]

    def why_absent(self, device: str) -> str | None:
        return providers.why_no_cuda()

    def listed_names(self) -> list[str]:
        return [*_attributes(), *import_onnxruntime().get_available_providers()]

    def objections(self, demand: Demand) -> dict[str, str]:
        found = {"providers": providers.objection(demand)}
        for name in ("profile_file_prefix", "optimized_model_filepath") if demand.on_host else ():
            is_used = name != "profile_file_prefix" or demand.options.get("enable_profiling")
            folder = os.path.dirname(demand.options.get(name, ""))  # noqa: PTH120
            if is_used and not Path(folder).is_dir():
                found[name] = f"there is no folder {folder}"
        of_options = {f"backend_options.{name}": why for name, why in found.items() if why}
        if demand.activations in ("dynamic", "static") and providers.has_tensorrt(demand.options):
            return of_options | {
                "quantization.activations": "TensorRT takes no activations with a zero point"
            }
        return of_options

    def native_options(self, target: Target) -> NativeOptions:
        applies = ("device", "shapes") if providers.profile_shapes(target) else ("device",)
        return NativeOptions(_session_arguments(target), applies, _idle_options(target))

    def compile(self, group: Group, target: Target) -> Compiled:
        session = _first_session(group.onnx_file(), target)
        if any(port.type == "tensor(bfloat16)" for port in (*session.get_inputs(), *session.get_outputs())):
            raise TypeError("it neither takes nor gives bfloat16 arrays")
        _require_profile(session)
        taken = providers.placement(session) if _has_choice(target) else None
        working = {name for name in session.get_providers() if taken is None or taken[name]}
        is_plain = working <= {CPU, CUDA}  # Another provider compiles its nodes, and tells nothing of them.
        options, idle = _read_options(session, target), _idle_options(target)
        notes = {
            name: note for name, note in _NOTES.items() if target.options.get(name) not in (None, 0, "0")
        }
        if "providers" in target.options:
            entries, faults = providers.read_back(session, target, taken)
            options |= {} if entries is None else {"providers": entries}
            idle |= {"providers": faults} if faults else {}
        precision = None
        if is_on(providers.chosen(target).get(CUDA, {}).get("use_tf32")):
            notes["precision"] = "use_tf32 rounds float32 products to TF32"
        elif is_plain:
            precision, notes["precision"] = _read_precision(group, target)
        return Compiled(
            run=_runner(session, group.onnx_file(), target),
            device=_read_device(session, target, working),
            precision=precision,
            options=options,
            idle_options=idle,
            notes=notes,
            placement=taken or {},
            count_integers=(lambda: _count_integers(group, target)) if is_plain else None,
        )


def _runner(session: Any, file: Path, target: Target) -> Callable[[Sequence[Any]], Any]:
    import numpy as np

    inputs = [
        (port.name, int(port.name[len(_INPUT) :]), len(port.shape), _NUMBER_TYPES.get(port.type))
        for port in session.get_inputs()
    ]
    outputs = [port.name for port in session.get_outputs()]
    replay = Replay(session, target.device) if providers.replays(target) else None
    is_on_device = target.device != "cpu"

    # A forked process has none of the pool's threads, and a parallel session would wait for them.
    is_parallel, sessions = target.options.get("execution_mode") == "ORT_PARALLEL", {os.getpid(): session}

    def own_session() -> Any:
        if os.getpid() not in sessions:
            sessions[os.getpid()] = _open_session(file, target)
        return sessions[os.getpid()]

    def run(values: Sequence[Any]) -> Any:
        feed = {}
        for name, index, rank, dtype in inputs:
            value = values[index]
            is_number = isinstance(value, int | float)
            feed[name] = np.array(value, dtype, ndmin=rank) if is_number else value
        if replay is not None:
            return replay(feed)
        if is_on_device and any(map(is_tensor, feed.values())):
            return run_on_tensors(session, target.device, feed)
        return (own_session() if is_parallel else session).run(outputs, feed)

    return run


def _attributes() -> list[str]:
    members = vars(import_onnxruntime().SessionOptions)
    return [name for name, member in members.items() if isinstance(member, property)]


def _has_choice(target: Target) -> bool:
    return target.device != "cpu" or "providers" in target.options


def _session_options(target: Target) -> Any:
    options = import_onnxruntime().SessionOptions()
    ours = {
        "session.force_spinning_stop": target.shares_threads,  # or its pool would starve the next group
        "session.record_ep_graph_assignment_info": _has_choice(target),
        _ROUNDS_ACTIVATIONS: target.activations in (None, "float"),  # whoever quantised the weights
    }
    left_out = {*_idle_options(target), *DISABLED_OPTIMISERS}
    given = {name: value for name, value in target.options.items() if "." not in name or name not in left_out}
    for name, value in ({name: 1 for name in ours if ours[name]} | given).items():
        if "." in name:
            options.add_session_config_entry(name, as_text(value))
        elif name in _attributes():
            members = getattr(getattr(options, name), "__members__", None)
            if members and value not in members:
                raise ValueError(f"this release has no {value} for {name}")
            setattr(options, name, members[value] if members else value)
    return options


def _first_session(path: Path, target: Target) -> Any:
    try:
        return _open_session(path, target)
    except Exception as failure:
        if "providers" not in target.options:
            raise
        without = replace(
            target, options={key: each for key, each in target.options.items() if key != "providers"}
        )
        _open_session(path, without)  # If this fails too, they are not at fault.
        raise ValueError(f"one of the `providers` failed: {reason(failure)}") from None


def _session_arguments(target: Target) -> dict[str, Any]:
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


def _open_session(path: Path, target: Target) -> Any:
    model: str | bytes = str(path)
    options = {"log_severity_level": 4, **target.options}  # Every error is raised as well.
    shapes = {name.replace(":", "@"): each for name, each in target.shapes.items()}
    if providers.profile_shapes(target):  # TensorRT's provider takes a colon for the end of a name.
        model = re.sub(rb"(?<=[\x07-\x0a]input):(?=[0-9])", b"@", path.read_bytes())
        options["session.model_external_initializers_file_folder_path"] = str(path.parent)
    arguments = _session_arguments(replace(target, options=options, shapes=shapes))
    return import_onnxruntime().InferenceSession(model, **arguments)


def _read_device(session: Any, target: Target, working: set[str]) -> str | None:
    """A provider whose libraries do not load gives way to the CPU, with no more than a log line."""
    if CUDA not in session.get_providers():
        return "cpu" if working <= {CPU} or target.device != "cpu" else None
    if working == {CPU}:  # One group of several may have nothing but sizes to work out.
        return None if target.shares_threads else "cpu"
    return f"cuda:{session.get_provider_options()[CUDA]['device_id']}"


def _read_precision(group: Group, target: Target) -> tuple[str, str]:
    """Where it has no float16 kernel, ONNX Runtime casts to float32. Only its optimised graph shows that.

    That graph has no types for the values that were added, so they are known by their names.
    """
    if target.precision == "float32":
        return "float32", ""

    def probe(path: Path) -> None:
        graph = _optimised(group, target, path.parent, graph_optimization_level="ORT_DISABLE_ALL")
        nodes = [(op, "InsertedPrecisionFreeCast" in str(values)) for op, values in main_nodes(graph)]
        path.write_text(json.dumps([each for each in nodes if each[0] != "Cast"]))

    nodes = json.loads(group.cached_file("widened.json", probe).read_text())
    if not (widened := sum(is_widened for _, is_widened in nodes)):
        return target.precision, ""
    is_partly = any(op in _PRODUCTS and not is_widened for op, is_widened in nodes)
    note = f"it has no {target.precision} kernel for {widened:,} of {count_of(len(nodes), 'node')}"
    return f"partly {target.precision}" if is_partly else "float32", note


def _count_integers(group: Group, target: Target) -> Mapping[str, int]:
    def probe(path: Path) -> None:
        ops = (op for op, _ in main_nodes(_optimised(group, target, path.parent)))
        path.write_text(json.dumps(Counter(_INTEGER_KERNELS[op] for op in ops if op in _INTEGER_KERNELS)))

    if target.device != "cpu":  # Only the CPU provider has kernels for unsigned activations.
        return {}
    counts: dict[str, int] = json.loads(group.cached_file("kernels.json", probe).read_text())
    return counts


def _optimised(group: Group, target: Target, scratch: Path, **changes: Any) -> bytes:
    """The graph that a session runs, without its weights."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        changes |= {
            "enable_profiling": False,
            "optimized_model_filepath": str(file := Path(folder) / "model.onnx"),
            "session.optimized_model_external_initializers_file_name": "weights",
            "session.save_model_format": "ONNX",
        }
        probing = replace(target, options={**target.options, **changes})
        _open_session(group.onnx_file(), probing)
        return file.read_bytes()


def _read_options(session: Any, target: Target) -> dict[str, Any]:
    """Config entries are left out: a session returns whatever it was given, known to it or not."""
    options, cuda = session.get_session_options(), session.get_provider_options().get(CUDA, {})
    found = {}
    for name, value in target.options.items():
        if name in _attributes():
            found[name] = getattr(getattr(options, name), "name", getattr(options, name))
        elif name in cuda:
            found[name] = providers.option_in_force(cuda[name], value)
    return found


def _require_profile(session: Any) -> None:
    """A session opens its profile at once, and says nothing if it cannot."""
    options = session.get_session_options()
    folder, start = os.path.split(options.profile_file_prefix)
    if options.enable_profiling and not any(Path(folder).glob(f"{glob.escape(start)}_*.json")):
        raise OSError(f"enable_profiling cannot write in {folder or 'the working folder'}")


def _idle_options(target: Target) -> dict[str, str]:
    options = target.options
    idle: dict[str, str] = {}
    if options and target.device == "cpu":
        idle |= dict.fromkeys(catalogue()[CUDA], "it only applies to CUDA")
    if not _has_choice(target):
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
