"""Protobuf's wire format. A long field is only located, so weights are never touched."""

import struct
from collections.abc import Iterator
from typing import Any

from compilespec.model.readers.onnx.fields import GraphProto, ModelProto, NodeProto

_WIDTHS = {1: 8, 5: 4}  # by wire type


class Message:
    """A protobuf message, with its fields by number. Malformed bytes raise ValueError or IndexError."""

    __slots__ = ("data", "fields", "span")

    def __init__(self, data: Any, span: slice) -> None:
        self.data, self.span = data, span
        self.fields: dict[int, list[Any]] = {}  # A varint is an int, and anything else a slice of `data`.
        at, end = span.start, span.stop
        while at < end:
            key, at = _varint(data, at)
            if key & 7 == 0:
                value, at = _varint(data, at)
                self.fields.setdefault(key >> 3, []).append(value)
                continue
            if key & 7 == 2:
                length, at = _varint(data, at)
            elif (length := _WIDTHS.get(key & 7, 0)) == 0:
                raise ValueError(f"byte {at - 1:,} starts no field")
            self.fields.setdefault(key >> 3, []).append(slice(at, at + length))
            at += length
        if at > end:
            raise ValueError("it ends in the middle of a field, so it is probably truncated")

    def __contains__(self, field: int) -> bool:
        return field in self.fields

    def integer(self, field: int) -> int:
        return _signed(self.fields[field][-1]) if field in self.fields else 0

    def integers(self, field: int) -> Iterator[int]:
        """Yields the values of a repeated integer field, packed or not."""
        for value in self.fields.get(field, ()):
            if isinstance(value, int):
                yield _signed(value)
                continue
            at = value.start
            while at < value.stop:
                number, at = _varint(self.data, at)
                yield _signed(number)

    def floats(self, field: int) -> tuple[float, ...]:
        return tuple(each for (each,) in struct.iter_unpack("<f", self.bytes(field)))

    def bytes(self, field: int) -> Any:
        """Gives a field's bytes. Repeated fixed-width numbers give the same bytes, packed or not."""
        parts = [self.data[span] for span in self._spans(field)]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def texts(self, field: int) -> list[str]:
        return [str(self.data[span], "utf-8", "replace") for span in self._spans(field)]

    def text(self, field: int) -> str:
        return self.texts(field)[-1] if field in self.fields else ""

    def messages(self, field: int) -> Iterator["Message"]:
        return (Message(self.data, span) for span in self._spans(field))

    def message(self, field: int) -> "Message":
        """Gives a nested message. Protobuf merges its copies, as when weights were appended to a file."""
        first, *later = self.messages(field) if field in self.fields else [Message(self.data, slice(0, 0))]
        for copy in later:
            for number, values in copy.fields.items():
                first.fields.setdefault(number, []).extend(values)
        return first

    def pairs(self, field: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.messages(field)}

    def _spans(self, field: int) -> list[slice]:
        spans = self.fields.get(field, [])
        if int in map(type, spans):
            raise ValueError("a field has the wrong type")
        return spans


def main_nodes(model: bytes) -> list[tuple[str, list[str]]]:
    """The op of each node in the main graph, and the names of the values that it takes and gives."""
    nodes = Message(model, slice(0, len(model))).message(ModelProto.GRAPH).messages(GraphProto.NODE)
    return [
        (node.text(NodeProto.OP_TYPE), node.texts(NodeProto.INPUT) + node.texts(NodeProto.OUTPUT))
        for node in nodes
    ]


def _varint(data: Any, at: int) -> tuple[int, int]:
    if (value := data[at]) < 0x80:
        return value, at + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        at += 1
        value |= (data[at] & 0x7F) << shift
        if data[at] < 0x80:
            return value, at + 1
    raise ValueError("a number does not end")


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
