"""Execution providers: which a session is given, and what each of them took. None has code of its own."""

import contextlib
import ctypes
import functools
import io
import logging
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from compilespec.model.wording import count_of
from compilespec.runtime.backends.onnxruntime.options import CPU, CUDA, as_text, catalogue, is_on
from compilespec.runtime.backends.protocol import Demand, Target
from compilespec.runtime.cache import make_key
from compilespec.runtime.libraries import import_onnxruntime
from compilespec.spec.devices import split_device

log = logging.getLogger(__name__)

_TENSORRT = {"TensorrtExecutionProvider": "trt", "NvTensorRTRTXExecutionProvider": "nv"}
# Python would give these "True", which they take for off. TensorRT's wants that very word.
_TAKE_DIGITS = {f"{each}ExecutionProvider" for each in ("CoreML", "QNN")}
_PACKAGES = ("onnxruntime", "onnxruntime-gpu")


def _entry(listed: Any) -> tuple[str, dict[str, Any]]:
    [(name, options)] = [(listed, None)] if isinstance(listed, str) else listed.items()
    return name, dict(options or {})


def _requested(options: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return list(map(_entry, options.get("providers", ())))


def has_tensorrt(options: Mapping[str, Any]) -> bool:
    return any(name in _TENSORRT for name, _ in _requested(options))


def chosen(target: Target) -> dict[str, dict[str, Any]]:
    """Gives the providers that the spec lists, and then the device's own, each with its options."""
    providers, (kind, index) = dict(_requested(target.options)), split_device(target.device)
    for name, shapes in profile_shapes(target).items():
        providers[name] = shapes | providers[name]
    for name in providers.keys() & _TAKE_DIGITS:
        providers[name] = {key: as_text(value) for key, value in providers[name].items()}
    if kind != "cuda":
        return providers or {CPU: {}}  # A session adds the CPU's by itself, unless it is told not to.
    flat = {name: value for name, value in target.options.items() if name in catalogue()[CUDA]}
    providers[CUDA] = {
        name: as_text(value) for name, value in ({"use_tf32": 0} | flat | providers.get(CUDA, {})).items()
    }
    for name, options in providers.items():
        if "device_id" in catalogue().get(name, ()):
            options["device_id"] = index
    return providers


def profile_shapes(target: Target) -> dict[str, dict[str, str]]:
    """Gives the options that tell TensorRT the target's shapes, unless the spec gives some of its own."""
    found = {}
    for name, own in _requested(target.options):
        keys = [f"{_TENSORRT.get(name)}_profile_{each}_shapes" for each in ("min", "opt", "max")]
        if name in _TENSORRT and target.shapes and own.keys().isdisjoint(keys):
            found[name] = {
                key: ",".join(
                    f"{port}:{'x'.join(map(str, shapes[n]))}" for port, shapes in target.shapes.items()
                )
                for n, key in enumerate(keys)
            }
    return found


def with_own_caches(target: Target, digest: Callable[[], str]) -> Target:
    """Keeps each model's engines apart. These providers tell models apart by names and paths, not weights."""

    def own(listed: Any) -> Any:
        name, options = _entry(listed)
        if name == "TensorrtExecutionProvider" and is_on(options.get("trt_engine_cache_enable")):
            key, separator = "trt_engine_cache_prefix", "_"
        elif name == "CoreMLExecutionProvider" and options.get("ModelCacheDirectory"):
            key, separator = "ModelCacheDirectory", "/"
        else:
            return listed
        # An engine also depends on the options that it was built with.
        unique = make_key(digest(), options, target.precision, target.shapes)[:32]
        return {name: options | {key: separator.join(filter(None, (str(options.get(key, "")), unique)))}}

    if "providers" not in target.options:
        return target
    return replace(
        target, options={**target.options, "providers": list(map(own, target.options["providers"]))}
    )


def keeps_one_graph(options: Mapping[str, Any]) -> bool:
    """Says whether TensorRT's CUDA graph is on. It records one, and replays it whatever the shapes."""
    own = (each for name, given in _requested(options) if name in _TENSORRT for each in given.items())
    return any("cuda_graph" in key and is_on(value) for key, value in own)


def replays(target: Target) -> bool:
    """Whether a provider records the addresses of a call, and reads them again at the next."""
    return any(
        "cuda_graph" in name and is_on(value)
        for own in chosen(target).values()
        for name, value in own.items()
    )


def objection(demand: Demand) -> str | None:
    requested, is_cuda = _requested(demand.options), demand.device.startswith("cuda")
    names = [name for name, _ in requested]
    if repeated := [name for name in names if names.count(name) > 1]:
        return f"{repeated[0]} is listed twice"
    if CPU in names[:-1] or (CPU in names and is_cuda and CUDA not in names):
        return f"{CPU} takes every node, so it must come last" + (f", after {CUDA}" if is_cuda else "")
    if CUDA in names and not is_cuda:
        return f"{CUDA} needs `devices` to name a GPU, as in [cuda:0]"
    if is_cuda and any("device_id" in options for _, options in requested):
        return "`devices` gives every provider its device_id"
    if keeps_one_graph(demand.options) and demand.dynamic_axes:
        return f"TensorRT keeps one CUDA graph, and {next(iter(demand.dynamic_axes))} is dynamic"
    available = import_onnxruntime().get_available_providers() if demand.on_host and names else names
    if absent := [name for name in names if name not in available]:
        return f"the installed package has no {absent[0]}, only {', '.join(available)}"
    return None


def placement(session: Any) -> dict[str, Counter[str]] | None:
    """Counts the nodes that each provider took, before it fused any. That needs ONNX Runtime 1.24."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    taken = {name: Counter[str]() for name in session.get_providers()}
    for part in session.get_provider_graph_assignment_info():
        taken.setdefault(part.ep_name, Counter()).update(node.op_type for node in part.get_nodes())
    return taken


def read_back(
    session: Any, target: Target, opened_for: Target, taken: Mapping[str, Counter[str]] | None
) -> tuple[Any, str]:
    """The entries that are in force, or None if that is not known, and why any others are not."""
    loaded, read = session.get_providers(), session.get_provider_options()
    entries, faults, is_known = [], [], taken is not None
    for listed, given in zip(target.options["providers"], opened_for.options["providers"], strict=True):
        name, options = _entry(given)
        if name not in loaded:
            faults.append(f"{name} did not load")
        elif taken is not None and not taken[name]:
            faults.append(f"{name} took none of {count_of(sum(map(Counter.total, taken.values())), 'node')}")
        else:
            own = read.get(name, {})
            is_known &= options.keys() <= own.keys()
            found = {key: option_in_force(own.get(key), value) for key, value in options.items()}
            entries.append(listed if found == options else {name: found})
    is_as_asked = entries == target.options["providers"]
    return None if is_as_asked and not is_known else entries, ", and ".join(faults)


def option_in_force(found: str | None, requested: Any) -> Any:
    spelt = {"true": "1", "false": "0"}
    texts = {spelt.get(text.lower(), text) for text in map(as_text, (found, requested))}
    return requested if found is None or len(texts) == 1 else found


def cuda_devices() -> list[str]:
    """Lists the GPUs by asking the driver, which spares importing torch."""
    if CUDA not in import_onnxruntime().get_available_providers():
        return []
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    has_failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return [f"cuda:{index}" for index in range(0 if has_failed else count.value)]


@functools.cache
def load_cuda_libraries() -> None:
    """Loads the libraries that pip installed, which are on no search path unless torch is imported."""
    with contextlib.redirect_stdout(io.StringIO()) as said:
        import_onnxruntime().preload_dlls()
    if said.getvalue():
        log.warning(said.getvalue().strip())


def why_no_cuda() -> str | None:
    from importlib.metadata import distributions

    if CUDA in import_onnxruntime().get_available_providers():
        return None
    cure = f"pip uninstall {' '.join(_PACKAGES)}, and then pip install 'compilespec[onnxruntime-gpu]'"
    if all(any(distributions(name=name)) for name in _PACKAGES):
        return f"the package onnxruntime has overwritten the files of onnxruntime-gpu: {cure}"
    return f"the installed package has no CUDA provider: {cure}"
