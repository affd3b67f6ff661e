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
from compilespec.model.readers.onnx.fields import ModelProto, OperatorSetIdProto
from compilespec.model.readers.onnx.graphs import Builder
from compilespec.model.readers.onnx.tensors import Store
from compilespec.model.readers.onnx.wire import Message

_NAMES_ITS_OPSET = 3  # the first IR version that does


def read_onnx(stream: IO[bytes], file: str) -> Model:
    with _opened(stream, file) as model:
        store = Store(file)
        try:
            resolver = Resolver(model, store)
        except TooLargeError:
            message = f"the model has more than {MAX_NODES:,} nodes, or nests them more than {MAX_DEPTH} deep"
            raise SpecError(error("model-too-large", message, file=file)) from None
        builder, producer = Builder(resolver), model.text(ModelProto.PRODUCER_NAME) or "an unnamed producer"
        return Model(
            graph=builder.graph,
            inputs=tuple(map(_port, resolver.main.inputs)),
            outputs=tuple(map(_port, resolver.main.outputs)),
            output_names=tuple(tensor.name for tensor in resolver.main.outputs),
            weights=tuple(builder.weights),
            extra_files=model.pairs(ModelProto.METADATA_PROPS),
            producer=f"{producer} {model.text(ModelProto.PRODUCER_VERSION)}".strip(),
            format="onnx",
            opset=_own_opset(model),
            data_files=store.data_files,
        )


def read_properties(stream: IO[bytes], file: str) -> dict[str, str]:
    """Reads the model's metadata properties, which needs none of its external data."""
    with _opened(stream, file) as model:
        return model.pairs(ModelProto.METADATA_PROPS)


@contextmanager
def _opened(stream: IO[bytes], file: str) -> Iterator[Message]:
    with reporting_damage(file, "its graph"), mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = Message(data, slice(0, len(data)))
        has_graph, has_opset = ModelProto.GRAPH in model, ModelProto.OPSET_IMPORT in model
        version = model.integer(ModelProto.IR_VERSION)
        if has_graph and not has_opset and 0 < version < _NAMES_ITS_OPSET:
            message = f"this file is of ONNX's IR version {version}, which no runtime takes any more"
            raise SpecError(error("not-a-model", message, hint="export the model again", file=file))
        if not has_graph or not has_opset:
            raise ValueError("it has no graph or no opset, so it is probably truncated")
        yield model


def _own_opset(model: Message) -> int:
    for opset in model.messages(ModelProto.OPSET_IMPORT):
        if opset.text(OperatorSetIdProto.DOMAIN) in OWN_DOMAIN:
            return opset.integer(OperatorSetIdProto.VERSION)
    return 0


def _port(tensor: Tensor) -> Port:
    return Port(tensor.name, tensor.type or TensorType("unknown", ANY_SHAPE), default=tensor.default)
