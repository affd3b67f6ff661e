"""What a dump is asked for, and the faults of that request."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from compilespec.accuracy.batches import Batch, read_batches
from compilespec.compiler.read_files import files_read, is_among
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, warning
from compilespec.core.files import StrPath
from compilespec.graphs.int8 import WEIGHTS
from compilespec.model.graph import Model
from compilespec.model.readers.opening import format_of
from compilespec.model.wording import count_of
from compilespec.runtime.backends import backend_names, find_backend, is_installed, lacking_packages
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.spec.compile_spec import CompileSpec, profile_index

# For a model's format and an extension: the modules that writing it takes, and the extra that brings them.
_NEEDS = {
    ("torch", ".pt2"): (("torch",), "torch"),
    ("torch", ".onnx"): (("torch", "onnx", "onnxscript"), "onnxruntime"),
    ("onnx", ".onnx"): (("onnx", "onnx_ir"), "onnx"),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    spec: CompileSpec
    output: StrPath
    profile: str | int | None
    input_set: int
    prefer_traced_names: bool
    output_names: Sequence[str] | None
    randomize_weights: bool
    batches: Any = None

    @property
    def suffix(self) -> str:
        return Path(self.output).suffix.lower()

    @cached_property
    def backend(self) -> Backend | None:
        """Gives the spec's backend, if the file is to be in that backend's own format."""
        return None if self.suffix in (".onnx", ".pt2") else _dumping(self.spec.backend, self.suffix)

    @property
    def extension(self) -> str:
        """Gives the format of the graph. A backend makes its own file from a `.pt2`."""
        return ".pt2" if self.backend else self.suffix

    def profile_index(self) -> int | None:
        """Gives the index of the profile to dump, or None for a spec without profiles."""
        return profile_index(self.spec, 0 if self.profile is None and self.spec.profiles else self.profile)


def _dumping(name: str, suffix: str) -> Backend | None:
    with contextlib.suppress(SpecError):
        if optional(backend := find_backend(name), "dumps_as") == suffix:
            return backend
    return None


def check_input_set(request: Request) -> Iterator[Diagnostic]:
    try:
        index = request.profile_index()
    except SpecError as refusal:
        yield from refusal.diagnostics
        return
    count = 0 if index is None else len(request.spec.profiles[index].input_sets)
    if type(request.input_set) is not int or not 0 <= request.input_set < max(count, 1):
        owner, path = ("the spec", ()) if index is None else ("this profile", (index,))
        message = f"there is no input set {quoted(request.input_set)}: {owner} has {count}"
        yield error("no-such-input-set", message, ("profiles", *path), hint="they are counted from 0")
    if request.extension == ".pt2" and request.spec.value_in_force(index, *WEIGHTS):
        here = request.spec.path_in_force(index, *WEIGHTS)
        yield error(
            "unsupported", f"a {request.suffix} file cannot hold int8 weights", here, hint="dump to .onnx"
        )


def check_output(request: Request, model: object) -> Iterator[Diagnostic]:
    file = os.fspath(request.output)
    kinds = format_of(model), request.extension
    if kinds not in _NEEDS:
        ending = ".onnx, as the model is an ONNX file" if kinds[0] == "onnx" else ".onnx or .pt2"
        makers = [name for name in backend_names() if kinds[0] == "torch" and _dumping(name, request.suffix)]
        hint = f"for {request.suffix}, set backend to {makers[0]}" if makers else None
        yield error("dump-output", f"the output's name must end in {ending}", hint=hint, file=file)
        return
    if request.backend:
        yield from lacking_packages(request.spec.backend, request.backend, "torch")
    modules, extra = _NEEDS[kinds]
    if missing := [module for module in modules if not is_installed(module)]:
        message = f"writing {request.extension} takes {', '.join(missing)}"
        yield error("missing-package", message, hint=f"pip install 'compilespec[{extra}]'", file=file)
    try:
        target = Path(os.path.realpath(file))
        if not target.parent.is_dir():
            yield error("cannot-write", "cannot write this file: its folder does not exist", file=file)
        elif is_among(target, files_read(request.spec, model)):
            message = (
                "this is the source model, or another file that the spec reads, which a dump never replaces"
            )
            yield error("dump-output", message, hint="choose another name", file=file)
    except (OSError, ValueError) as fault:  # ValueError: a NUL in the path
        yield error("cannot-write", f"cannot write this file: {fault}", file=file)


def check_output_names(names: Sequence[str] | None, model: Model) -> Iterator[Diagnostic]:
    if names is None:
        return
    traced = [port.name for port in model.outputs if port.name]
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) and name.isprintable() for name in names):
        yield error("output-names", "the output names must be a list of printable strings")
    elif len(names) != len(traced):
        message = f"got {count_of(len(names), 'output name')} for {count_of(len(traced), 'output')}"
        hint = f"give one for each of {', '.join(traced)}; an empty one keeps the default" if traced else None
        yield error("output-names", message, hint=hint)


def read_inputs(request: Request) -> tuple[list[Batch], list[Diagnostic]]:
    """Gives the batches that the file is to be checked on, and their faults."""
    if request.batches is None:
        return [], []
    if request.randomize_weights:
        message = "this has no effect: a file with redrawn weights cannot be compared with its source"
        return [], [warning("no-effect", message, file="--inputs")]
    if request.extension == ".onnx" and not is_installed("onnxruntime"):
        message = "checking an ONNX file needs onnxruntime"
        return [], [error("missing-package", message, hint="pip install onnxruntime", file="--inputs")]
    try:
        return list(read_batches(request.batches)), []
    except SpecError as refusal:
        return [], refusal.diagnostics
