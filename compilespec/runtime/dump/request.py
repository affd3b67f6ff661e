"""What the caller asked for, and what can be said against it before torch is loaded."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted
from compilespec.core.files import StrPath
from compilespec.core.settings import check
from compilespec.core.suggest import did_you_mean
from compilespec.model.checks import check_model, joined
from compilespec.model.graph import Model
from compilespec.model.wording import count_of
from compilespec.runtime.backends import is_installed
from compilespec.runtime.checks import check_backend
from compilespec.spec.compile_spec import CompileSpec

# For each extension: the modules that writing it takes, and the extra that brings them.
_FORMATS = {".pt2": (("torch",), "torch"), ".onnx": (("torch", "onnx", "onnxscript"), "onnxruntime")}
# A dump removes devices, renames inputs, and leaves Glow's own dump settings aside.
_NOT_FAULTS_HERE = ("fixed-device", "input-name", "dumps-true-weights")


@dataclass(frozen=True, kw_only=True)
class Request:
    spec: CompileSpec
    output: StrPath
    profile: str | int | None
    input_set: int
    prefer_traced_names: bool
    output_names: Sequence[str] | None
    randomize_weights: bool

    @property
    def extension(self) -> str:
        return Path(self.output).suffix.lower()

    def profile_index(self) -> int | None:
        """None for a spec without profiles. A name wins over a position."""
        names = [profile.name for profile in self.spec.profiles]
        if self.profile is None:
            return 0 if names else None
        if self.profile in names:
            return names.index(str(self.profile))
        if str(self.profile) in map(str, range(len(names))):
            return int(self.profile)
        choices = [name or str(index) for index, name in enumerate(names)]
        listing = f"its profiles are {', '.join(choices)}" if choices else "it has none; leave --profile out"
        hint = did_you_mean(str(self.profile), filter(None, names)) or listing
        message = f"the spec has no profile {quoted(self.profile)}"
        raise SpecError(error("no-such-input-set", message, ("profiles",), hint=hint))


def check_request(request: Request, model: object) -> list[Diagnostic]:
    """The faults that show without reading the model. This host's backends and devices do not matter."""
    found = [each for each in check(request.spec) if each.code not in _NOT_FAULTS_HERE]
    found += [replace(each, severity="warning") for each in check_backend(request.spec)]
    return [*found, *_check_input_set(request), *_check_output(request, model)]


def with_model_checks(request: Request, model: Model, earlier: Sequence[Diagnostic]) -> list[Diagnostic]:
    found = [
        replace(each, severity="error") if each.code == "training-mode" else each
        for each in check_model(request.spec, model)
        if each.code not in _NOT_FAULTS_HERE
    ]
    return [*joined(earlier, found), *_check_output_names(request.output_names, model)]


def _check_input_set(request: Request) -> Iterator[Diagnostic]:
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


def _check_output(request: Request, model: object) -> Iterator[Diagnostic]:
    file = os.fspath(request.output)
    if request.extension not in _FORMATS:
        yield error("dump-output", "the output's name must end in .onnx or .pt2", file=file)
        return
    modules, extra = _FORMATS[request.extension]
    if missing := [module for module in modules if not is_installed(module)]:
        message = f"writing {request.extension} takes {', '.join(missing)}"
        yield error("missing-package", message, hint=f"pip install 'compilespec[{extra}]'", file=file)
    try:
        target = Path(os.path.realpath(file))
        if not target.parent.is_dir():
            yield error("cannot-write", "cannot write this file: its folder does not exist", file=file)
        elif _is_source(target, model):
            message = "this is the source model, which a dump never replaces"
            yield error("dump-output", message, hint="choose another name", file=file)
    except (OSError, ValueError) as fault:  # ValueError: a NUL in the path
        yield error("cannot-write", f"cannot write this file: {fault}", file=file)


def _is_source(target: Path, model: object) -> bool:
    """Under any name, symbolic and hard links included."""
    if not isinstance(model, str | os.PathLike):
        return False
    return target.exists() and Path(model).exists() and target.samefile(model)


def _check_output_names(names: Sequence[str] | None, model: Model) -> Iterator[Diagnostic]:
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
