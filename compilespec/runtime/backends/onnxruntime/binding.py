"""Calls whose values stay in a device's memory."""

import threading
from collections.abc import Mapping
from typing import Any

from compilespec.accuracy.arrays import dtype_name, is_tensor, to_numpy
from compilespec.model.magnitudes import numpy_dtype
from compilespec.runtime.libraries import import_onnxruntime
from compilespec.spec.devices import split_device

_MOST_RECORDINGS = 64  # Each holds its values in the device's memory for good.
_UNRECORDED = -1
_HIGHEST_RANK = 8
# Another thread's allocation or copy on the device would spoil a recording that is being made.
_device_locks: dict[str, threading.Lock] = {}


def _binding(session: Any, device: str) -> Any:
    kind, index = split_device(device)
    binding = session.io_binding()
    for port in session.get_outputs():
        binding.bind_output(port.name, kind, index or 0)
    return binding


def run_on_tensors(session: Any, device: str, feed: Mapping[str, Any]) -> list[Any]:
    """Runs a session on torch tensors that are on the device, and leaves its outputs there."""
    import torch
    from torch.utils.dlpack import from_dlpack

    (kind, index), binding = split_device(device), _binding(session, device)
    held = {
        name: each.contiguous() if is_tensor(each) and each.numel() else to_numpy(each)
        for name, each in feed.items()
    }
    for name, value in held.items():
        if is_tensor(value):
            dtype = numpy_dtype(dtype_name(value)).type
            binding.bind_input(name, kind, index or 0, dtype, tuple(value.shape), value.data_ptr())
        else:
            binding.bind_cpu_input(name, value)
    getattr(torch, kind).synchronize(device)  # The two compute on streams of their own.
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    outputs = ((from_dlpack(each._get_c_value().to_dlpack()), each) for each in binding.get_outputs())
    return [
        tensor.view(torch.bool) if each.data_type() == "tensor(bool)" else tensor for tensor, each in outputs
    ]


def _may_be_sizes(array: Any) -> bool:
    """Says whether an input could give sizes, which a recording would keep, as it runs no host code."""
    return bool(array.dtype.kind in "iub" and array.ndim <= 1 and array.size <= _HIGHEST_RANK)


class Replay:
    """A recorded graph uses the addresses of its first call, so each set of shapes keeps its own."""

    def __init__(self, session: Any, device: str, keeps_one: bool = False) -> None:
        """`keeps_one` says that the provider replays its first recording, whichever it is asked for."""
        self._session, self._device, self._keeps_one = session, device, keeps_one
        self._recordings: dict[object, tuple[int, Any, dict[str, Any]]] = {}
        self._lock = _device_locks.setdefault(device, threading.Lock())

    def __call__(self, feed: Mapping[str, Any]) -> list[Any]:
        with self._lock:
            return self._call({name: to_numpy(each) for name, each in feed.items()})

    def _call(self, arrays: Mapping[str, Any]) -> list[Any]:
        shapes = tuple((each.shape, _may_be_sizes(each) and each.tobytes()) for each in arrays.values())
        if self._keeps_one and self._recordings and shapes not in self._recordings:
            raise ValueError("its CUDA graph was captured for other sizes")
        if shapes in self._recordings:
            number, binding, inputs = self._recordings[shapes]
            for name, array in arrays.items():
                inputs[name].update_inplace(array)
            return self._run(binding, number)

        (kind, index), binding = split_device(self._device), _binding(self._session, self._device)
        place = import_onnxruntime().OrtValue.ortvalue_from_numpy
        inputs = {name: place(array.copy(), kind, index or 0) for name, array in arrays.items()}
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        outputs = self._run(binding, _UNRECORDED)  # which gives the outputs their places
        if len(self._recordings) < _MOST_RECORDINGS:
            for port, value in zip(self._session.get_outputs(), binding.get_outputs(), strict=True):
                binding.bind_ortvalue_output(port.name, value)
            self._recordings[shapes] = len(self._recordings) + 1, binding, inputs
        return outputs

    def _run(self, binding: Any, number: int) -> list[Any]:
        options = import_onnxruntime().RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(number))
        self._session.run_with_iobinding(binding, options)
        return [each.copy() for each in binding.copy_outputs_to_cpu()]
