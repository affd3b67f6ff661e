"""Writes a program as a .pt2 archive whose bytes depend on nothing but the program."""

import json
import re
from collections.abc import Mapping
from typing import IO, Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive.constants import EXTRA_DIR, MODELS_FILENAME_FORMAT

from compilespec.core.files import atomic_path
from compilespec.graphs.names import DumpFile
from compilespec.model.readers.opening import SPEC_KEY
from compilespec.model.shapes.axis_names import SYMBOL_PREFIX
from compilespec.runtime.torch.graph import Draft, is_dense
from compilespec.runtime.torch.private import PT2ArchiveWriter, package_programs

_PROGRAM = "model"


def compact_weights(draft: Draft) -> None:
    """Copies each weight that is a slice, as torch would save its whole storage."""
    in_full_use = {
        weight.untyped_storage().data_ptr()
        for weight in filter(is_dense, draft.weights.values())
        if weight.is_contiguous() and weight.nbytes == weight.untyped_storage().nbytes()
    }

    def compact(weight: torch.Tensor) -> torch.Tensor:
        is_slice = is_dense(weight) and weight.untyped_storage().data_ptr() not in in_full_use
        return weight.detach().clone() if is_slice else weight

    draft.replace_weights(compact)


def write_pt2(program: ExportedProgram, file: DumpFile) -> None:
    # Given a path and not a stream, torch would name the archive's root folder after it.
    with atomic_path(file.path) as temporary, temporary.open("wb") as stream:
        sink = _Sink(stream)
        with _Writer(cast(IO[bytes], sink), file.input_set.dimension_names) as writer:
            package_programs(writer, {_PROGRAM: program})
            writer.write_string(EXTRA_DIR + SPEC_KEY, file.spec)
        if sink.fault is not None:
            raise sink.fault
        stream.flush()
        file.verify(temporary)


class _Sink:
    """Holds back a fault, such as a full disk: once torch's writer has seen one, it aborts the process."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.fault: BaseException | None = None

    def write(self, data: bytes) -> None:
        try:
            if self.fault is None:
                self._stream.write(data)
        except (OSError, KeyboardInterrupt) as fault:
            self.fault = fault


class _Writer(PT2ArchiveWriter):
    """Renames symbols as the graph is written; a live program has them in too many places."""

    def __init__(self, stream: IO[bytes], dimension_names: Mapping[str, str]) -> None:
        super().__init__(stream)
        self._names = {symbol: SYMBOL_PREFIX + name for symbol, name in dimension_names.items()}

    def write_bytes(self, name: str, data: bytes) -> None:
        if name == MODELS_FILENAME_FORMAT.format(_PROGRAM):
            document = json.loads(data, object_hook=self._rename_in_expression)
            document["range_constraints"] = self._renamed_ranges(document["range_constraints"])
            data = json.dumps(document).encode()
        super().write_bytes(name, data)

    def _rename(self, text: str) -> str:
        return re.sub(r"\w+", lambda word: self._names.get(word[0], word[0]), text)

    def _rename_in_expression(self, entry: dict[str, Any]) -> dict[str, Any]:
        if isinstance(entry.get("expr_str"), str):
            entry["expr_str"] = self._rename(entry["expr_str"])
        return entry

    def _renamed_ranges(self, ranges: dict[str, Any]) -> dict[str, Any]:
        """Two symbols that get one name must fit both their ranges."""
        renamed: dict[str, Any] = {}
        for size, bounds in sorted(ranges.items()):
            merged = renamed.setdefault(self._rename(size), bounds)
            for key, tightest in (("min_val", max), ("max_val", min)):
                limits = [limit for limit in (merged[key], bounds[key]) if limit is not None]
                merged[key] = tightest(limits, default=None)
        return renamed
