"""Gets an ExportedProgram from an archive, whatever device it was exported on."""

import contextlib
import importlib
import io
import json
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.libraries import quietly, reason
from compilespec.runtime.torch.private import load_pt2

_FLAT_GRAPH = "serialized_exported_program.json"
_GRAPH_MEMBER = re.compile(rf"{_FLAT_GRAPH}|[^/]+/models/[^/]+\.json")
_TENSOR_MEMBER = re.compile(r"serialized_\w+\.pt|[^/]+/data/(weights|constants|sample_inputs)/.+")
_ACCELERATOR = re.compile(rb'\{"type": ?"(?!cpu"|meta")\w+", ?"index"')
# A container's class, in the JSON string that gives the structure of the inputs or the outputs.
_CONTAINER_MODULE = re.compile(rb'\\"type\\": ?\\"([\w.]+)\.\w+\\"')


def load_archive(path: Path, producer: str = "") -> ExportedProgram:
    """Loads the archive's program on the CPU. `producer` names what wrote it, for the message on failure."""
    try:
        with quietly(), path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            graphs = b"".join(
                archive.read(name) for name in archive.namelist() if _GRAPH_MEMBER.fullmatch(name)
            )
            _register_containers(graphs)
            source: IO[bytes] = _rewritten_for_cpu(archive) if _ACCELERATOR.search(graphs) else stream
            source.seek(0)
            if _FLAT_GRAPH in archive.namelist():
                return torch.export.load(source)
            # torch.export.load would log the real fault and raise a vague one.
            programs = load_pt2(source).exported_programs
            return programs.get("model") or programs[min(programs)]
    except Exception as exception:  # the deserialiser raises every type there is
        written_by = f", which {producer} wrote" if producer else ""
        message = f"torch {torch.__version__} cannot load this archive{written_by}: {reason(exception)}"
        hint = _loading_hint(reason(exception))
        raise SpecError(error("model-not-loadable", message, hint=hint, file=str(path))) from exception


def _loading_hint(why: str) -> str:
    if container := re.search(r"Deserializing (\S+) in pytree|get attribute '(\w+)' on <module", why):
        return (
            f"define and register the class {container[1] or container[2]} in a module that can be imported"
        )
    return "first import the library of any custom op, or export it again with this torch"


def _register_containers(graphs: bytes) -> None:
    """torch only loads a program whose container classes, such as a Hugging Face output, are imported."""
    for module in set(_CONTAINER_MODULE.findall(graphs)):
        with contextlib.suppress(ImportError):  # torch then names the class that it misses
            importlib.import_module(module.decode())


def _rewritten_for_cpu(archive: zipfile.ZipFile) -> io.BytesIO:
    """torch.export.load has no `map_location`, so the devices are replaced in a copy of the archive."""
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as rewritten:
        for name in archive.namelist():
            data = archive.read(name)
            holds_tensors = _TENSOR_MEMBER.fullmatch(name)
            if _GRAPH_MEMBER.fullmatch(name) or (holds_tensors and name.endswith(".json")):
                data = json.dumps(json.loads(data, object_hook=_device_to_cpu)).encode()
            elif holds_tensors and name.endswith(".pt") and data:
                saved = io.BytesIO()
                torch.save(torch.load(io.BytesIO(data), map_location="cpu", weights_only=False), saved)
                data = saved.getvalue()
            rewritten.writestr(name, data)
    return copy


def _device_to_cpu(entry: dict[str, Any]) -> dict[str, Any]:
    is_accelerator = entry.keys() == {"type", "index"} and entry["type"] != "meta"
    return {"type": "cpu", "index": None} if is_accelerator else entry
