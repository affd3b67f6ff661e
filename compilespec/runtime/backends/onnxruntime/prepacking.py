"""A graph as ONNX Runtime has optimised it for this processor, with its weights prepacked.

A session on it starts sooner, and maps its weights and copies none. ONNX Runtime saves them all in one file.
That is cut into a file for each weight, so that the cache can share those between profiles and builds.
"""

import ctypes
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from compilespec.model.readers.onnx.wire import Message
from compilespec.runtime.backends.onnxruntime.sessions import has_choice, open_session
from compilespec.runtime.backends.protocol import Group, Target

_SAVED = "w" * 6  # The graph is edited in place, so each weight's file gets a name of this length.
_SMALLEST_MAPPED = 2**16  # bytes
_ALIGNMENT, _BLOCK = 64, 2**22
_ABOUT_FILES = re.compile("optimized_model|external|model_format|model_bytes")
_PACKED_SPAN = re.compile(rb"(?<=\|)([0-9]+);([0-9]+)(?=;)")  # in "KEY|OFFSET;LENGTH;CHECKSUM"


def prepacked_file(group: Group, target: Target) -> Path | None:
    """Gives the prepacked graph, or None if this target cannot have one or it would not be kept."""

    def write(path: Path) -> None:
        saving = {
            "enable_profiling": False,
            "optimized_model_filepath": str(path),
            "session.optimized_model_external_initializers_file_name": _SAVED,
            "session.optimized_model_external_initializers_min_size_in_bytes": _SMALLEST_MAPPED,
            "session.save_external_prepacked_constant_initializers": 1,
        }
        open_session(group.onnx_file(), replace(target, options={**target.options, **saving}))
        _split_weights(path)
        path.with_name(_SAVED).unlink(missing_ok=True)
        # ONNX Runtime cannot load every graph that it saves.
        open_session(
            path, as_optimised(replace(target, options={**target.options, "enable_profiling": False}))
        )

    is_possible = not has_choice(target) and not any(map(_ABOUT_FILES.search, target.options))
    return group.host_file("prepacked.onnx", write) if is_possible else None


def as_optimised(target: Target) -> Target:
    return replace(target, options={**target.options, "graph_optimization_level": "ORT_DISABLE_ALL"})


def return_freed_memory() -> None:
    """Trims glibc's heap, which would otherwise keep the buffers that the weights were packed in."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _split_weights(path: Path) -> None:
    model = bytearray(path.read_bytes())
    tensors = list(_external_data(Message(model, slice(0, len(model))).message(7)))
    for number, entries in enumerate(tensors):
        name = f"{number:0{len(_SAVED)}}"
        with path.with_name(_SAVED).open("rb") as source, path.with_name(name).open("wb") as own:
            _put(model, entries["location"], number)
            offset, length = (int(model[entries[key]]) for key in ("offset", "length"))
            _put(model, entries["offset"], _append(source, offset, length, own))
            packed = (span for key, span in entries.items() if key.startswith("prepacked"))
            for part in [
                each for span in packed for each in _PACKED_SPAN.finditer(model, span.start, span.stop)
            ]:
                _put(model, slice(*part.span(1)), _append(source, int(part[1]), int(part[2]), own))
    path.write_bytes(model)


def _external_data(graph: Message) -> Iterator[dict[str, slice]]:
    """For each weight in another file, subgraphs' too, gives where each of its entries' values is."""
    for tensor in (each for each in graph.messages(5) if 13 in each):
        yield {entry.text(1): entry.fields[2][-1] for entry in tensor.messages(13)}
    for attribute in (each for node in graph.messages(1) for each in node.messages(5)):
        for subgraph in itertools.chain(attribute.messages(6), attribute.messages(11)):
            yield from _external_data(subgraph)


def _append(source: BinaryIO, offset: int, length: int, target: BinaryIO) -> int:
    target.write(bytes(-target.tell() % _ALIGNMENT))
    start = target.tell()
    source.seek(offset)
    for done in range(0, length, _BLOCK):
        target.write(source.read(min(_BLOCK, length - done)))
    if target.tell() != start + length:
        raise OSError("ONNX Runtime could not save every weight")
    return start


def _put(model: bytearray, span: slice, number: int) -> None:
    """Overwrites a number. Leading zeros keep its length, and so that of each message around it."""
    if len(text := b"%0*d" % (span.stop - span.start, number)) != span.stop - span.start:
        raise ValueError("the number does not fit")
    model[span] = text
