"""Runs a graph on ONNX Runtime with every optimisation off, as the reference and for trials."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.accuracy.arrays import to_numpy
from compilespec.graphs.onnx.graph import FLOAT, fix_names, infer_shapes, is_stored_apart
from compilespec.graphs.onnx.loading import read_graph
from compilespec.graphs.onnx.rounding import as_float32, use_cast_pairs
from compilespec.runtime.libraries import import_onnxruntime


class Session:
    """An ONNX Runtime session that takes its inputs, and gives its outputs, as lists."""

    def __init__(
        self,
        model: Path | bytes,
        weights: dict[str, Any] | None = None,
        optional: Sequence[str] | None = (),
        optimises: bool = False,
    ) -> None:
        """`optional` names the inputs with defaults that it is given too, after the others. None is all."""
        library = import_onnxruntime()
        options = library.SessionOptions()
        options.log_severity_level = 4  # every error is raised as well
        if not optimises:
            options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.force_spinning_stop", "1")  # The backend runs next.
        self._session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._weights = weights or {}
        self._ports = [port for port in self._session.get_inputs() if port.name not in self._weights]
        overridable = {port.name: port for port in self._session.get_overridable_initializers()}
        self._ports += (overridable[name] for name in (overridable if optional is None else optional))

    @classmethod
    def of(cls, model: ir.Model, *, rounds: bool) -> "Session":
        """Opens a model in memory, which it uses up.

        Weights are fed like inputs, so they are never copied.
        """
        if rounds:
            use_cast_pairs(model)
        fix_names(model)
        graph, weights = model.graph, {}
        for name, weight in list(graph.initializers.items()):
            tensor = weight.const_value
            if tensor and is_stored_apart(tensor) and tensor.dtype.numpy().isbuiltin == 1:
                weights[name] = as_float32(tensor) if tensor.dtype is FLOAT else tensor.numpy()
                del graph.initializers[name]
                weight.const_value = None
                graph.inputs.append(weight)
        ir.external_data.load_to_model(model)
        return cls(ir.to_proto(model).SerializeToString(), weights)

    @classmethod
    def stock(cls, file: Path) -> "Session":
        """Opens a file with the default optimisations, which choose the integer kernels.

        It takes every input.
        """
        return cls(file, optional=None, optimises=True)

    @classmethod
    def rounding(cls, file: Path) -> "Session":
        """Opens a file with true 16-bit rounding. It takes every input, those with a default too."""
        model = read_graph(file)
        for value in (each for each in model.graph.inputs if each.is_initializer()):
            del model.graph.initializers[str(value.name)]
            value.const_value = None
        infer_shapes(model)
        return cls.of(model, rounds=True)

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self._ports]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        feed = {
            port.name: np.array(to_numpy(value), dtype, ndmin=len(port.shape))
            for port, value in zip(self._ports, inputs, strict=True)
            for dtype in [{"tensor(float)": np.float32, "tensor(string)": object}.get(port.type)]
        }
        return list(self._session.run(None, feed | self._weights))
