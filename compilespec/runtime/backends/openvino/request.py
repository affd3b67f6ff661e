"""Calls a compiled model, and refuses the inputs and results that OpenVINO would get wrong."""

from collections.abc import Sequence
from typing import Any

from compilespec.runtime.backends.openvino.exact_integers import ExactIntegers, Step, input_index
from compilespec.runtime.backends.openvino.guards import messages_of

_NARROWED = {"int64": "int32", "float64": "float32"}


def require_32_bits(name: str, values: Any) -> None:
    """Refuses a number beyond 32 bits, which OpenVINO would take and silently truncate."""
    import numpy as np

    if values.dtype.name not in _NARROWED:
        return
    limits = (np.finfo if values.dtype.kind == "f" else np.iinfo)(_NARROWED[values.dtype.name])
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if finite.size and (finite.min() < limits.min or finite.max() > limits.max):
        raise ValueError(f"{name} holds a number beyond {limits.dtype}, which OpenVINO computes in")


class Request:
    def __init__(self, model: Any, integers: Sequence[Step]) -> None:
        self._require_exact = ExactIntegers(integers)
        self._request = model.create_infer_request()
        self._inputs = [
            (position, input_index(port), len(port.get_partial_shape()))
            for position, port in enumerate(model.inputs)
        ]
        self._messages = messages_of(model.outputs)
        # The group's own come first. `mend` and `add_flags` may have added others.
        names = {name for port in model.outputs for name in port.get_names() if name.startswith("output:")}
        ports = model.outputs[: len(names)]
        self._is_bfloat16 = [port.get_element_type().get_type_name() == "bf16" for port in ports]

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        import numpy as np

        from compilespec.model.magnitudes import numpy_dtype

        feed = {}
        for position, index, rank in self._inputs:
            value = values[index]
            if not isinstance(value, np.ndarray):
                value = np.array(value, ndmin=rank)
            if value.itemsize == 8 and index not in self._require_exact.inputs:
                require_32_bits("an input", value)
            if value.dtype.char in "qQ":  # ONNX Runtime's own spelling of a 64-bit integer
                value = value.view(value.dtype.name)
            # OpenVINO passes bfloat16 as float16 with the same bits.
            feed[position] = value.view(np.float16) if value.dtype.kind == "V" else value
        self._require_exact(values)
        self._request.infer(feed, share_inputs=True, share_outputs=True)
        tensors = self._request.output_tensors
        if self._messages and (flags := tensors[-1].data).any():
            raise ValueError(self._messages[flags.argmax()])
        outputs = [tensor.data.copy() for tensor in tensors[: len(self._is_bfloat16)]]
        pairs = zip(outputs, self._is_bfloat16, strict=True)
        return [array.view(numpy_dtype("bfloat16")) if is_bfloat16 else array for array, is_bfloat16 in pairs]
