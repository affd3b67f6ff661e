"""OpenVINO, on a CPU, an Intel GPU (`xpu`) or an NPU."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime import forks
from compilespec.runtime.backends.openvino.exact_integers import integer_steps
from compilespec.runtime.backends.openvino.guards import add_flags, makes_integers
from compilespec.runtime.backends.openvino.mending import fuses_int8_layers, mend
from compilespec.runtime.backends.openvino.properties import (
    CATALOGUE,
    DENORMALS,
    PRECISION_HINT,
    RESERVATION,
    ROUNDS_ACTIVATIONS,
    SCHEMA,
    THREADS,
    as_text,
    in_force,
    is_automatic,
)
from compilespec.runtime.backends.openvino.request import Request, require_32_bits
from compilespec.runtime.backends.protocol import Compiled, Demand, Group, NativeOptions, Target
from compilespec.runtime.libraries import import_openvino
from compilespec.runtime.steps import WEIGHTS_FILE

_KINDS = {"GPU": "xpu", "NPU": "npu", "CPU": "cpu"}
_TYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_PRECISIONS = {short: name for name, short in _TYPE_NAMES.items()}
_SHARES_WEIGHTS = (2026, 5)  # Before it, a blob that points into float16 weights reads them wrongly.
_BRANCHES = (2026, 3)  # Before it, an If gives stale values when a call takes the other branch.
_BLOB_VERSION = 4  # Raise it when what is compiled of a graph changes, as builds hold their blobs.
_INTEL = "vendor=0x8086"
_KINDS_OF_LAYER = {"FullyConnected": "product", "MatMul": "product", "Convolution": "convolution"}
# Layers that may compute something else, or never end, once they are imported. The last two hold subgraphs.
_CHANGED_BY_A_BLOB = {"RoPE", "If", "TensorIterator"}


class _Library:
    """What a process has one of."""

    def __init__(self) -> None:
        self.core = import_openvino().Core()
        self.compiled_in: int | None = None  # the process that started its threads
        forks.never_free_in_a_fork(self)


_library = functools.cache(_Library)


def _core() -> Any:
    return _library().core


def release() -> tuple[int, ...]:
    return tuple(map(int, import_openvino().__version__.split(".")[:2]))


@functools.cache
def _present_devices() -> dict[str, str]:
    """Maps our device names to OpenVINO's, whose GPUs are any with OpenCL, the integrated first."""
    core = _core()
    by_kind = {
        kind: [each for each in core.available_devices if each.partition(".")[0] == kind] for kind in _KINDS
    }
    by_kind["GPU"] = sorted(
        (name for name in by_kind["GPU"] if _INTEL in core.get_property(name, "DEVICE_ARCHITECTURE")),
        key=lambda name: core.get_property(name, "DEVICE_TYPE").name != "DISCRETE",
    )
    return {
        "cpu" if kind == "CPU" else f"{_KINDS[kind]}:{index}": name
        for kind, names in by_kind.items()
        for index, name in enumerate(names)
    }


def _device_name(name: str) -> str:
    """Gives our name for a device. A compiled model may say `GPU.0` of the one listed as `GPU`."""
    names = {own.removesuffix(".0"): ours for ours, own in _present_devices().items()}
    return names.get(name.removesuffix(".0"), name)


class Adapter:
    requires = ("openvino",)
    extra = "openvino"
    fails_by_operator = True
    formats = ("torch", "onnx")
    quantisations = ("float", "dynamic", "static")
    arrays: Literal["numpy"] = "numpy"
    devices = tuple(_KINDS.values())
    precisions = tuple(_TYPE_NAMES)
    options_schema: Mapping[str, Any] = SCHEMA

    def version(self) -> str:
        return str(import_openvino().__version__)

    def find_devices(self) -> list[str]:
        return list(_present_devices())

    def listed_names(self) -> list[str]:
        tables = (_core().get_property(each, "SUPPORTED_PROPERTIES") for each in _present_devices().values())
        return [name for table in tables for name, access in table.items() if access != "RO"]

    def objections(self, demand: Demand) -> dict[str, str]:
        found = {}
        if demand.device.startswith("npu"):
            if demand.precision != "float16":
                found["precision.compute"] = "an NPU computes in float16 alone"
            elif demand.keeps_float32:
                found["precision.keep_fp32"] = "an NPU computes in float16 alone"
            if demand.dynamic_axes:
                found["devices"] = (
                    f"an NPU needs fixed sizes, and {next(iter(demand.dynamic_axes))} is dynamic"
                )
        if demand.device == "cpu" and demand.options.get(RESERVATION) and (why := _overbooked(demand)):
            found[f"backend_options.{RESERVATION}"] = why
        return found

    def native_options(self, target: Target) -> NativeOptions:
        device = _present_devices()[target.device]
        known = _core().get_property(device, "SUPPORTED_PROPERTIES")
        idle = [name for name in target.options if name not in known and name in CATALOGUE]
        config = {name: as_text(value) for name, value in target.options.items() if name not in idle}
        # Left alone, a CPU with bfloat16 would use it. A 16-bit hint lowers every operator, the kept ones
        # too, whereas "dynamic" follows the types in the graph.
        config[PRECISION_HINT] = "dynamic" if target.keeps_float32 else _TYPE_NAMES[target.precision]
        is_asked = target.activations in ("dynamic", "static") or (
            not target.activations and ROUNDS_ACTIVATIONS in config
        )
        if ROUNDS_ACTIVATIONS in known and not is_asked:  # whoever quantised the weights
            config[ROUNDS_ACTIVATIONS] = "0"
        return NativeOptions(
            {"device_name": device, "config": config},
            ("device",) if target.keeps_float32 else ("device", "precision"),
            dict.fromkeys(idle, f"{device} has no such property"),
        )

    def compile(self, group: Group, target: Target) -> Compiled:
        if _library().compiled_in not in (None, os.getpid()):
            raise forks.fork_refusal("OpenVINO cannot compile once its threads were started before a fork")
        _library().compiled_in = os.getpid()
        if DENORMALS not in target.options:
            return self._compile(group, target)
        # That property is a mode of the thread that compiles, which importing a blob does not set. So the
        # group gets a thread of its own, and the caller's arithmetic stays as it is.
        apart = ThreadPoolExecutor(1)
        compiled = apart.submit(self._compile, group, target).result()
        return replace(
            compiled,
            run=lambda inputs: apart.submit(compiled.run, inputs).result(),
            after_fork=_lacks_threads,
        )

    def _compile(self, group: Group, target: Target) -> Compiled:
        def note_facts(path: Path) -> None:
            """Records the integer arithmetic, and sizes worked out in floats, which 16 bits would round."""
            graph = _core().read_model(group.onnx_file())
            found = any(map(makes_integers, graph.get_ops()))
            path.write_text(json.dumps({"integers": integer_steps(graph), "makes_integers": found}))

        facts = json.loads(group.cached_file("facts.json", note_facts).read_text())
        keeps_float32 = target.keeps_float32 or (facts["makes_integers"] and target.precision != "float32")
        keywords, _, idle = self.native_options(replace(target, keeps_float32=keeps_float32))
        try:
            model = _compile_or_import(group, keywords["device_name"], keywords["config"])
        except RuntimeError as failure:
            if "No CPU resources" not in str(failure):
                raise
            message = f"other models in this process hold every core, by {RESERVATION}"
            raise SpecError(error("backend-unavailable", message, ("backend",))) from None

        readable = model.get_property("SUPPORTED_PROPERTIES")
        return Compiled(
            run=Request(model, facts["integers"]),
            device=_device_name("".join(model.get_property("EXECUTION_DEVICES"))),
            precision=_read_precision(model),
            options={
                name: in_force(name, model.get_property(name), value)
                for name, value in target.options.items()
                if name in readable and name not in idle and not is_automatic(name, value)
            },
            idle_options=idle,
            count_integers=lambda: _count_integers(model),
            # With one stream, the calling thread does the work that it finds no other thread for.
            after_fork=_lacks_threads
            if "NUM_STREAMS" in readable and int(model.get_property("NUM_STREAMS")) > 1
            else None,
        )


def _lacks_threads() -> NoReturn:
    raise RuntimeError(
        "with these options OpenVINO computes on threads of its own, which a fork does not copy"
    )


def _overbooked(demand: Demand) -> str | None:
    threads, each = demand.options.get(THREADS), f"each of {demand.copies} compiled copies reserves"
    if demand.copies > 1 and not threads:
        return f"{each} every core; set {THREADS}"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if demand.on_host and threads and demand.copies > 1 and demand.copies * threads > cores:
        return f"{each} {threads} of {cores} cores"
    return None


def _compile_or_import(group: Group, device: str, config: Mapping[str, str]) -> Any:
    import numpy as np

    def compile_anew(**more: str) -> Any:
        model = core.read_model(graph)
        if release() < _BRANCHES and any(each.get_type_name() == "If" for each in model.get_ops()):
            raise NotImplementedError("before OpenVINO 2026.3, a branch may give stale values")
        for constant in (each for each in model.get_ops() if each.get_type_name() == "Constant"):
            if constant.get_element_type().bitwidth == 64 and not _means_no_limit(constant):
                require_32_bits(constant.get_friendly_name(), constant.data)
        mend(model)
        add_flags(model)
        compiled = core.compile_model(model, device, {**config, **more})
        if device == "CPU" and fuses_int8_layers(model, compiled):
            return core.compile_model(model, device, {**config, **more, "SNIPPETS_MODE": "DISABLE"})
        return compiled

    core, graph = _core(), group.onnx_file()
    if DENORMALS in config or "EXPORT_IMPORT" not in core.get_property(device, "OPTIMIZATION_CAPABILITIES"):
        return compile_anew()
    # A blob can point into the graph's weights, which are then stored and mapped once.
    # Of a graph with none in that file, it would point there for the constants.
    weights, content = graph.with_name(WEIGHTS_FILE), graph.read_bytes()
    points = device == "CPU" and WEIGHTS_FILE.encode() in content and release() >= _SHARES_WEIGHTS

    def export(path: Path) -> None:
        compiled = compile_anew(CACHE_MODE="OPTIMIZE_SIZE") if points else compile_anew()
        path.write_bytes(
            b"" if _CHANGED_BY_A_BLOB & _layer_types(compiled) else compiled.export_model().getbuffer()
        )

    # A blob only suits the hardware it was compiled on, and machines may share a cache.
    hardware = [core.get_property(device, name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    digest = hashlib.sha256(repr([hardware, _BLOB_VERSION]).encode() + content).hexdigest()
    if not (file := group.cached_file(f"{digest[:16]}.blob", export)).stat().st_size:
        return compile_anew()
    blob = import_openvino().Tensor(np.memmap(file, mode="c"), False)
    source = {"CACHE_MODE": "OPTIMIZE_SIZE", "WEIGHTS_PATH": str(weights)} if points else {}
    try:  # Even one that is new, so that what is checked now is what runs later.
        return core.import_model(blob, device, {**config, **source})
    except RuntimeError:  # the same name, but another instruction set or driver
        return compile_anew()


def _layer_types(model: Any) -> set[str]:
    return {each.get_rt_info()["layerType"].astype(str) for each in model.get_runtime_model().get_ops()}


def _count_integers(model: Any) -> Mapping[str, int]:
    """Counts int8 layers by their kernels, as a layer's precision says i8 even if it dequantises."""
    layers = (each.get_rt_info() for each in model.get_runtime_model().get_ops())
    kernels = ((each["layerType"].astype(str), each["primitiveType"].astype(str).lower()) for each in layers)
    return Counter(
        _KINDS_OF_LAYER.get(layer, "") for layer, kernel in kernels if kernel.endswith(("_i8", "_u8"))
    )


def _means_no_limit(constant: Any) -> bool:
    """Says whether a constant is a slice's end or its type's limit, which OpenVINO narrows rightly."""
    import numpy as np

    values, users = constant.data, constant.output(0).get_target_inputs()
    limits = (np.finfo if values.dtype.kind == "f" else np.iinfo)(values.dtype)
    if all("Slice" in each.get_node().get_type_name() and each.get_index() for each in users):
        return True
    return bool(values.size == 1 and abs(values.item()) >= limits.max)


def _read_precision(model: Any) -> str:
    hint = model.get_property(PRECISION_HINT).get_type_name()
    if hint in _PRECISIONS:
        return _PRECISIONS[hint]
    layers = [operation.get_rt_info() for operation in model.get_runtime_model().get_ops()]
    used = {
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) not in ("Input", "Output", "Const", "Convert", "Reorder")
    }
    return next((_PRECISIONS[short] for short in ("f16", "bf16") if short in used), "float32")
