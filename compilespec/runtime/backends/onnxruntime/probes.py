"""Reads back from a session what is in force."""

import glob
import json
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from compilespec.model.readers.onnx.wire import main_nodes
from compilespec.model.wording import count_of
from compilespec.runtime.backends.onnxruntime import providers
from compilespec.runtime.backends.onnxruntime.options import CPU, CUDA
from compilespec.runtime.backends.onnxruntime.sessions import attributes, open_session
from compilespec.runtime.backends.protocol import Group, Target

_INTEGER_KERNELS = {
    **dict.fromkeys(
        ("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul", "QGemm"),
        "product",
    ),
    **dict.fromkeys(("ConvInteger", "QLinearConv"), "convolution"),
}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention")


def read_device(session: Any, target: Target, working: set[str]) -> str | None:
    """Finds the device in use. A provider that fails to load gives way to the CPU with only a log line."""
    if CUDA not in session.get_providers():
        return "cpu" if working <= {CPU} or target.device != "cpu" else None
    if working == {CPU}:  # One group of several may have nothing but sizes to work out.
        return None if target.shares_threads else "cpu"
    return f"cuda:{session.get_provider_options()[CUDA]['device_id']}"


def read_precision(group: Group, target: Target) -> tuple[str, str]:
    """Finds the precision in use. Only the optimised graph shows the casts round a missing kernel.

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


def count_integers(group: Group, target: Target) -> Mapping[str, int]:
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
        open_session(group.onnx_file(), probing)
        return file.read_bytes()


def read_options(session: Any, target: Target) -> dict[str, Any]:
    """Reads the options back, but no config entries: a session echoes even those that it ignores."""
    options, cuda = session.get_session_options(), session.get_provider_options().get(CUDA, {})
    found = {}
    for name, value in target.options.items():
        if name in attributes():
            found[name] = getattr(getattr(options, name), "name", getattr(options, name))
        elif name in cuda:
            found[name] = providers.option_in_force(cuda[name], value)
    return found


def require_profile(session: Any) -> None:
    """Raises if profiling is on and its file could not be opened, which a session does not report."""
    options = session.get_session_options()
    folder, start = os.path.split(options.profile_file_prefix)
    if options.enable_profiling and not any(Path(folder).glob(f"{glob.escape(start)}_*.json")):
        raise OSError(f"enable_profiling cannot write in {folder or 'the working folder'}")
