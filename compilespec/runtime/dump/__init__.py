"""Writes a model as a static, device-neutral file: the pipeline as far as `lower`, for one job."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import (
    Diagnostic,
    SpecError,
    as_errors,
    error,
    has_errors,
    quoted,
    raise_or_warn,
    warning,
)
from compilespec.core.files import StrPath
from compilespec.core.settings import locate, located
from compilespec.core.suggest import did_you_mean
from compilespec.core.text.writing import to_yaml
from compilespec.model.graph import Model, TensorType
from compilespec.model.guards import fixed_ranks
from compilespec.model.input_sets import InputSet
from compilespec.model.reader import format_of
from compilespec.model.wording import count_of, list_some
from compilespec.runtime import calls
from compilespec.runtime.backends import backend_names, find_backend, is_installed, lacking_packages
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.runtime.check import AT_LAUNCH, check
from compilespec.runtime.compare import sample_inputs
from compilespec.runtime.dump.by_backend import BackendFile, Run
from compilespec.runtime.dump.file_check import FileCheck
from compilespec.runtime.dump.quantizing import Quantizer
from compilespec.runtime.formats import is_module
from compilespec.runtime.formats.int8 import WEIGHTS
from compilespec.runtime.formats.lowering import LOWER
from compilespec.runtime.formats.names import SYMBOL_PREFIX, Names, choose_names
from compilespec.runtime.formats.weights import Redrawn, without_values
from compilespec.runtime.jobs import Job, as_written
from compilespec.runtime.report import Outcome, Report, Row, Status, untold
from compilespec.spec.compile_spec import CompileSpec, carried_settings
from compilespec.spec.sections import OVERRIDABLE

log = logging.getLogger(__name__)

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
        """The spec's, if the file is to be in that backend's own format."""
        return None if self.suffix in (".onnx", ".pt2") else _dumping(self.spec.backend, self.suffix)

    @property
    def extension(self) -> str:
        """Of the graph, from which such a backend makes its file."""
        return ".pt2" if self.backend else self.suffix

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


def _dumping(name: str, suffix: str) -> Backend | None:
    with contextlib.suppress(SpecError):
        if optional(backend := find_backend(name), "dumps_as") == suffix:
            return backend
    return None


def dump(request: Request, model: Any, strict: bool) -> Report:
    spec = request.spec
    with located(spec):
        own = [*_check_input_set(request), *_check_output(request, model)]
        checked = check(spec, None, "dump")
        file_check = FileCheck(request.batches, request.extension, request.randomize_weights)
        own += file_check.faults
        if not (own and is_module(model)):  # tracing is slow
            checked.add_model(model)
        found, source = [*own, *checked.faults], checked.program
        if source is not None:
            found += _check_output_names(request.output_names, source.model)
            found += without_values(source.model, lambda weight: weight.type.device == "meta")
        if source is None or has_errors(found):
            raise SpecError(as_errors(found) if strict else found)
        job = [job for job in checked.jobs if job.input_set.profile == request.profile_index()][
            request.input_set
        ]
        input_set, source = job.input_set, job.program

        # Ahead of every other pass, so that nothing is ever computed from a true weight.
        pruned, redrawn = source.pruned(request.randomize_weights)
        program, outcomes = pruned.lower(LOWER.of(job.spec).precision, input_set.sizes)
        names = choose_names(
            input_set,
            source.interface.result,
            request.extension,
            request.output_names,
            request.prefer_traced_names,
        )
        outcomes = [*as_written(spec, input_set.profile, outcomes), _signature(job, names, request)]
        outcomes += _set_aside(spec, job)
        examples = (
            calls.lowered(input_set, sample_inputs(source, input_set)[0])
            if request.backend or not redrawn
            else []
        )
        own_file = request.backend and BackendFile(request.backend, job, examples)
        file_check.bind(job)
        quantizer = Quantizer(spec, job)

        def report() -> tuple[Report, list[Diagnostic]]:
            of_backend = as_written(spec, input_set.profile, own_file.outcomes() if own_file else ())
            return checked.report([*outcomes, *of_backend, *quantizer.outcomes, *file_check.outcomes()])

        warnings = report()[1]
        weights = {weight.input: weight.name for weight in source.model.weights}
        written = [weights.get(name, name) for name in source.interface.writes]
        warnings += _warnings(request, input_set, names, redrawn, written)
        raise_or_warn(locate(spec, found + warnings), strict)

        log.info("Writing %s", Path(request.output).name)
        samples = None if redrawn else examples
        embedded = to_yaml(carried_settings(spec))

        wrong: list[Diagnostic] = []

        def verify(written: Path | Run) -> None:
            wrong.extend([*untold(report()[1], warnings), *file_check.run(written, names)])
            if strict:
                raise_or_warn(wrong, strict)

        quantize = quantizer if job.spec.quantization.weights else None

        def save(path: StrPath, verify: Callable[[Path], None] = lambda path: None) -> Path | None:
            saved: Path | None = program.save(path, input_set, names, embedded, samples, verify, quantize)
            return saved

        data_file = None
        if own_file:
            own_file.write(request.output, save, verify)
        else:
            data_file = save(request.output, verify)
        raise_or_warn(locate(spec, wrong))  # Saving has warnings switched off.
        return Report((*report()[0], *_flag_rows(request, input_set.model, names, redrawn, data_file)))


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
    if request.extension == ".pt2" and request.spec.value_in_force(index, *WEIGHTS):
        here = request.spec.path_in_force(index, *WEIGHTS)
        yield error(
            "unsupported", f"a {request.suffix} file cannot hold int8 weights", here, hint="dump to .onnx"
        )


def _check_output(request: Request, model: object) -> Iterator[Diagnostic]:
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


def _signature(job: Job, names: Names, request: Request) -> Outcome:
    """The input set as the file has it."""
    input_set, prefix = job.input_set, SYMBOL_PREFIX if request.extension == ".pt2" else ""
    inputs, notes = [], [] if input_set.entries else ["the model's own signature"]
    for port, name in zip(input_set.model.inputs, names.inputs, strict=True):
        if not isinstance(port.type, TensorType):
            continue
        shape = input_set.shapes.get(str(port.name), port.type.shape)
        sizes = (prefix + size if isinstance(size, str) else str(size) for size in shape)
        inputs.append(f"{name}: {input_set.type_of(port.type)}[{', '.join(sizes)}]")
        if name != port.name:
            notes.append(f"{name} was traced as {port.name}")
    return replace(job.outcome("changed"), actual=", ".join(inputs), note=", ".join(notes))


def _set_aside(spec: CompileSpec, job: Job) -> Iterator[Outcome]:
    """What the choice of one input set leaves out, and the backend, which every spec must name."""
    yield Outcome(("backend",), None, "set-aside", AT_LAUNCH)
    for index, profile in enumerate(spec.profiles):
        if index == job.input_set.profile:
            for number in range(len(profile.input_sets)):
                if (path := ("profiles", index, "input_sets", number)) != job.input_set.path:
                    yield Outcome(
                        path,
                        None,
                        "set-aside",
                        f"not in this dump; use --input-set {number}",
                        request=(None,),
                    )
            continue
        note = f"not in this dump; use --profile {profile.name or index}"
        yield Outcome(("profiles", index), None, "set-aside", note, request=(profile.name,))
        for setting in OVERRIDABLE:
            if (
                spec.path_in_force(index, *setting)
                == setting
                != spec.path_in_force(job.input_set.profile, *setting)
            ):
                yield Outcome(setting, None, "set-aside", note)


def _flag_rows(
    request: Request, model: Model, names: Names, redrawn: Redrawn | None, data_file: Path | None
) -> Iterator[Row]:
    given, output = request.output_names, os.fspath(request.output)
    status: Status = "substituted" if _changed_output_names(request, model, names) else "confirmed"
    yield Row(
        "--output-names", None if given is None else list(given), list(filter(None, names.outputs)), status
    )
    if redrawn:
        note = f"{count_of(len(redrawn.changed), 'weight')} redrawn"
        if left := [*redrawn.exposed, *redrawn.kept]:
            note += f"; left as they are: {list_some(left)}"
        yield Row("--randomize-weights", True, {"kept": left}, "confirmed", note)
    yield Row(
        "--output", output, output, "confirmed", f"its weights are in {data_file.name}" if data_file else ""
    )


def _changed_output_names(request: Request, model: Model, names: Names) -> list[tuple[str, str]]:
    outputs = zip(model.outputs, names.outputs, strict=True)
    actual_names = (name or "a constant" for port, name in outputs if port.name)
    pairs = zip(request.output_names or (), actual_names, strict=False)
    return [(given, actual) for given, actual in pairs if given and given != actual]


def _warnings(
    request: Request, input_set: InputSet, names: Names, redrawn: Redrawn | None, written: Sequence[str]
) -> Iterator[Diagnostic]:
    rule = "names are unique" + (
        ", and in a .pt2 file only variables have them, as Python identifiers"
        if request.extension == ".pt2"
        else ""
    )
    changed = _changed_output_names(request, input_set.model, names)
    for port, actual in zip(input_set.model.inputs, names.inputs, strict=True):
        given = input_set.names.get(str(port.name))
        if given and given != actual and not (request.prefer_traced_names and actual == port.name):
            changed.append((given, actual))
    if changed:
        listing = list_some(f"{quoted(given)} became {actual}" for given, actual in changed)
        yield warning("renamed", f"{listing}: {rule}")
    if request.backend and written:
        message = f"the model writes to {list_some(written)}, which a {request.suffix} dump would not keep"
        yield error("unsupported", message, hint="return the new values as outputs, or make a build")
    if request.extension == ".onnx" and written:
        message = f"the model writes to {list_some(written)}, and an ONNX graph cannot"
        yield warning("state-dropped", message, hint="return the new values as outputs, or dump to .pt2")
    open_guards = input_set.undecided(
        (*input_set.model.guards, *(() if request.backend else fixed_ranks(input_set.model)))
    )
    if request.suffix != ".pt2" and open_guards:
        assumed = list_some(each.text for each in open_guards)
        message = f"the graph is right only if {assumed}, and such a file cannot check that"
        yield warning(
            "guard-dropped", message, hint="dump an input set with fixed sizes, or check it in the caller"
        )
    if redrawn and redrawn.exposed:
        message = f"{list_some(redrawn.exposed)} may be trained, but whole numbers are not redrawn"
        yield warning("weights-exposed", message, hint="dump the model from before it was quantised")
