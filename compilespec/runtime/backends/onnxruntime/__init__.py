"""ONNX Runtime, with any of its execution providers."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from compilespec.accuracy.arrays import is_tensor
from compilespec.core.files import sha256_of
from compilespec.runtime import forks
from compilespec.runtime.backends.onnxruntime import providers
from compilespec.runtime.backends.onnxruntime.binding import Replay, run_on_tensors
from compilespec.runtime.backends.onnxruntime.options import CPU, CUDA, is_on, schema
from compilespec.runtime.backends.onnxruntime.prepacking import (
    as_optimised,
    prepacked_file,
    return_freed_memory,
)
from compilespec.runtime.backends.onnxruntime.probes import (
    count_integers,
    read_device,
    read_options,
    read_precision,
    require_profile,
)
from compilespec.runtime.backends.onnxruntime.sessions import (
    attributes,
    first_session,
    has_choice,
    idle_options,
    open_session,
    session_arguments,
)
from compilespec.runtime.backends.protocol import Compiled, Demand, Group, NativeOptions, Target
from compilespec.runtime.cache import make_key
from compilespec.runtime.libraries import import_onnxruntime
from compilespec.runtime.steps import WEIGHTS_FILE

_INPUT, _LEVEL = "input:", "graph_optimization_level"
_NUMBER_TYPES = {"tensor(float)": "float32", "tensor(int64)": "int64"}
_NOTES = {
    "session.set_denormal_as_zero": "only the process's first session sets it on the calling thread, "
    "where it changes NumPy's results too",
    "optimized_model_filepath": "each group and input set overwrites this file",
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
        return [*attributes(), *import_onnxruntime().get_available_providers()]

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
                "quantization.activations": "TensorRT needs symmetric activation quantisation"
            }
        return of_options

    def native_options(self, target: Target) -> NativeOptions:
        applies = ("device", "shapes") if providers.profile_shapes(target) else ("device",)
        return NativeOptions(session_arguments(target), applies, idle_options(target))

    def compile(self, group: Group, target: Target) -> Compiled:
        file, opened_for, session = _open(group, target)
        if any(port.type == "tensor(bfloat16)" for port in (*session.get_inputs(), *session.get_outputs())):
            raise TypeError("it does not support bfloat16 inputs or outputs")
        require_profile(session)
        taken = providers.placement(session) if has_choice(target) else None
        working = {name for name in session.get_providers() if taken is None or taken[name]}
        is_plain = working <= {CPU, CUDA}  # Another provider compiles its nodes, and tells nothing of them.
        options, idle = read_options(session, target), idle_options(target)
        # A prepacked graph is opened with optimisation off, as the level was applied when it was saved.
        if _LEVEL in options and opened_for.options[_LEVEL] != target.options[_LEVEL]:
            options[_LEVEL] = target.options[_LEVEL]
        notes = {
            name: note for name, note in _NOTES.items() if target.options.get(name) not in (None, 0, "0")
        }
        if "providers" in target.options:
            entries, faults = providers.read_back(session, target, opened_for, taken)
            options |= {} if entries is None else {"providers": entries}
            idle |= {"providers": faults} if faults else {}
        precision = None
        if is_on(providers.chosen(target).get(CUDA, {}).get("use_tf32")):
            notes["precision"] = "use_tf32 runs float32 MatMuls and convolutions in TF32"
        elif is_plain:
            precision, notes["precision"] = read_precision(group, target)
        return Compiled(
            run=_runner(session, target),
            after_fork=_reopener(file, opened_for),
            device=read_device(session, target, working),
            precision=precision,
            options=options,
            idle_options=idle,
            notes=notes,
            placement=taken or {},
            count_integers=(lambda: count_integers(group, target)) if is_plain else None,
        )


def _open(group: Group, target: Target) -> tuple[Path, Target, Any]:
    """Gives a session, with the file and the target that open another like it."""
    if file := prepacked_file(group, target):
        session = open_session(file, as_optimised(target))
        return_freed_memory()
        return file, as_optimised(target), session
    opened_for = providers.with_own_caches(target, lambda: _digest(group))
    return group.onnx_file(), opened_for, first_session(group.onnx_file(), opened_for)


def _digest(group: Group) -> str:
    def write(path: Path) -> None:
        files = [graph := group.onnx_file(), graph.with_name(WEIGHTS_FILE)]
        path.write_text(make_key([sha256_of(each) for each in files if each.exists()]))

    return group.cached_file("digest.txt", write).read_text()


def _reopener(file: Path, target: Target) -> Callable[[], Callable[[Sequence[Any]], Any]] | None:
    """Makes the `after_fork`. A session's threads stay in the parent, so one that has any is reopened."""

    def reopen() -> Callable[[Sequence[Any]], Any]:
        if "providers" in target.options:
            raise RuntimeError("an execution provider may depend on the parent process's threads or device")
        return _runner(open_session(file, target), target)

    options = target.options
    is_serial = options.get("intra_op_num_threads") == 1 and options.get("execution_mode") != "ORT_PARALLEL"
    return None if is_serial and "providers" not in options else forks.reopener(file, reopen)


def _runner(session: Any, target: Target) -> Callable[[Sequence[Any]], Any]:
    import numpy as np

    inputs = [
        (port.name, int(port.name[len(_INPUT) :]), len(port.shape), _NUMBER_TYPES.get(port.type))
        for port in session.get_inputs()
    ]
    outputs = [port.name for port in session.get_outputs()]
    replay = (
        Replay(session, target.device, providers.keeps_one_graph(target.options))
        if providers.replays(target)
        else None
    )
    is_on_device = target.device != "cpu"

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
        return session.run(outputs, feed)

    return run
