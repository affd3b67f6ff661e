"""A whole model from an ONNX file."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import ANY_SHAPE, Model, Port, TensorType
from compilespec.model.readers.damage import reporting_damage
from compilespec.model.readers.onnx.calls import (
    MAX_DEPTH,
    MAX_NODES,
    OWN_DOMAIN,
    Resolver,
    Tensor,
    TooLargeError,
)
from compilespec.model.readers.onnx.graphs import Builder
from compilespec.model.readers.onnx.tensors import Store
from compilespec.model.readers.onnx.wire import Message

_GRAPH, _OPSETS, _PROPERTIES = 7, 8, 14
_NAMES_ITS_OPSET = 3  # the first IR version that does


def read_onnx(stream: IO[bytes], file: str) -> Model:
    with _opened(stream, file) as model:
        store = Store(file)
        try:
            resolver = Resolver(model, store)
        except TooLargeError:
            message = f"the model has more than {MAX_NODES:,} nodes, or nests them more than {MAX_DEPTH} deep"
            raise SpecError(error("model-too-large", message, file=file)) from None
        builder = Builder(resolver)
        return Model(
            graph=builder.graph,
            inputs=tuple(map(_port, resolver.main.inputs)),
            outputs=tuple(map(_port, resolver.main.outputs)),
            output_names=tuple(tensor.name for tensor in resolver.main.outputs),
            weights=tuple(builder.weights),
            extra_files=model.pairs(_PROPERTIES),
            producer=f"{model.text(2) or 'an unnamed producer'} {model.text(3)}".strip(),
            format="onnx",
            opset=next(
                (each.integer(2) for each in model.messages(_OPSETS) if each.text(1) in OWN_DOMAIN), 0
            ),
            data_files=store.data_files,
        )


def read_properties(stream: IO[bytes], file: str) -> dict[str, str]:
    """This needs no external data."""
    with _opened(stream, file) as model:
        return model.pairs(_PROPERTIES)


@contextmanager
def _opened(stream: IO[bytes], file: str) -> Iterator[Message]:
    with reporting_damage(file, "its graph"), mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = Message(data, slice(0, len(data)))
        if _GRAPH in model and _OPSETS not in model and 0 < model.integer(1) < _NAMES_ITS_OPSET:
            message = f"this file is of ONNX's IR version {model.integer(1)}, which no runtime takes any more"
            raise SpecError(error("not-a-model", message, hint="export the model again", file=file))
        if _GRAPH not in model or _OPSETS not in model:
            raise ValueError("it has no graph or no opset, so it is probably truncated")
        yield model


def _port(tensor: Tensor) -> Port:
    return Port(tensor.name, tensor.type or TensorType("unknown", ANY_SHAPE), default=tensor.default)
