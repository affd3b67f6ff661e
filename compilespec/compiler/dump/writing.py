"""Writes a model as a static, device-neutral file: the pipeline as far as `lower`, for one job."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compilespec.compiler.check import Checked
from compilespec.compiler.check.outcomes import bounded, why_unread
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.dump.by_backend import BackendFile
from compilespec.compiler.dump.file_check import FileCheck
from compilespec.compiler.dump.request import (
    Request,
    check_input_set,
    check_output,
    check_output_names,
    read_inputs,
)
from compilespec.compiler.made_up import sample_inputs
from compilespec.compiler.quantize import Quantizer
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
from compilespec.core.keypath import KeyPath
from compilespec.core.report import Outcome, Report, Row, Status, untold, with_rows
from compilespec.core.settings import locate, located
from compilespec.core.text.writing import to_yaml
from compilespec.graphs import int8, is_module
from compilespec.graphs.lowering import LOWER
from compilespec.graphs.names import DumpFile, Names, choose_names
from compilespec.graphs.weights import Redrawn, without_values
from compilespec.model.graph import Guard, Model, TensorType
from compilespec.model.outputs import outputs_named
from compilespec.model.shapes.axis_names import SYMBOL_PREFIX
from compilespec.model.shapes.guards import fixed_ranks
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.uses import with_matrices
from compilespec.model.wording import count_of, list_some
from compilespec.runtime import calls
from compilespec.runtime.backends.protocol import Compiled
from compilespec.runtime.jobs import as_written
from compilespec.spec.compile_spec import CompileSpec, carried_settings
from compilespec.spec.globs import name_covers
from compilespec.spec.sections import OVERRIDABLE

log = logging.getLogger(__name__)

_AT_LAUNCH = "a dump only stores this setting, for a later launch"


class _DumpChecked(Checked):
    """A file has no groups, no device and no calls. It is of the input set that was named."""

    def __init__(self, spec: CompileSpec) -> None:
        super().__init__(spec, "dump", asks_backend=False)

    def outcomes(self) -> Iterator[Outcome]:
        found = super().outcomes()
        return (
            each
            for each in found
            if each.evidence == "ruled-out"
            or each.path[0] == "model"
            or (each.path[0] == "profiles" and each.path[2:3] != ("axes",))
        )

    def _why_unread(self, path: KeyPath) -> str:
        return why_unread(self.spec, path) or _AT_LAUNCH

    def _unreachable(self, input_sets: Sequence[InputSet], model: Model) -> set[InputSet]:
        return set()


def dump(request: Request, model: Any, strict: bool) -> Report:
    spec = request.spec
    with located(spec):
        batches, own = read_inputs(request)
        own = [*check_input_set(request), *check_output(request, model), *own]
        checked = _DumpChecked(spec)
        if not (own and is_module(model)):  # tracing is slow
            checked.add_model(model)
        found, source = [*own, *checked.faults], checked.program
        if source is not None:
            found += check_output_names(request.output_names, source.model)
            found += without_values(source.model, lambda weight: weight.type.device == "meta")
        if source is None or has_errors(found):
            raise SpecError(as_errors(found) if strict else found)
        of_profile = [job for job in checked.jobs if job.input_set.profile == request.profile_index()]
        job = of_profile[request.input_set]
        input_set, source = job.input_set, job.program

        # Ahead of every other pass, so that nothing is ever computed from a true weight.
        pruned, redrawn = source.pruned(request.randomize_weights)
        program, outcomes = pruned.lower(LOWER.of(job.spec).precision, input_set)
        wishes = request.extension, request.output_names, request.prefer_traced_names
        names = choose_names(input_set, source.interface.result, *wishes)
        outcomes = [*as_written(spec, input_set.profile, outcomes), _signature(job, names, request)]
        outcomes += [*_set_aside(spec, job, checked.jobs), *_kept_by_plan(job)]
        if request.extension == ".pt2":  # An ONNX file has no ranges.
            outcomes += bounded(spec, input_set)
        needs_examples = request.backend or (request.extension == ".pt2" and not redrawn)
        examples = calls.lowered(input_set, sample_inputs(source, input_set)[0]) if needs_examples else []
        own_file = request.backend and BackendFile(request.backend, job, examples)
        file_check = FileCheck(job, batches, request.randomize_weights)
        settings = int8.QUANTIZE.of(job.spec).quantization
        quantizer = Quantizer(job, settings)

        def report() -> tuple[Report, list[Diagnostic]]:
            later = [*(quantizer.outcomes() if quantizer.tallies else int8.foresee(source.model, settings))]
            later += own_file.outcomes() if own_file else ()
            return checked.report(
                [*outcomes, *as_written(spec, input_set.profile, later), *file_check.outcomes()]
            )

        warnings = report()[1]
        weights = {weight.input: weight.name for weight in source.model.weights}
        written = [weights.get(name, name) for name in source.interface.writes]
        warnings += _warnings(request, input_set, names, redrawn, written)
        raise_or_warn(locate(spec, found + warnings), strict)

        log.info("Writing %s", Path(request.output).name)
        wrong: list[Diagnostic] = []

        def verify(written: Path | Compiled) -> None:
            wrong.extend([*untold(report()[1], warnings), *file_check.run(written, names)])
            if strict or has_errors(wrong):
                raise_or_warn(wrong, strict)

        embedded = to_yaml(carried_settings(_with_names(spec, job, names, request)))
        samples = None if redrawn else examples
        quantize = quantizer.rewrite if settings.weights else None
        file = DumpFile(
            request.output,
            input_set,
            names,
            embedded,
            samples,
            verify,
            quantize,
            _guards_to_keep(request, input_set),
        )
        data_file = None
        if own_file:
            archive = file._replace(verify=lambda path: None)
            own_file.write(request.output, lambda path: program.save(archive._replace(path=path)), verify)
        else:
            data_file = program.save(file)
        raise_or_warn(locate(spec, wrong))  # Saving has warnings switched off.
        final, flags = report()[0], list(_flag_rows(request, input_set.model, names, redrawn, data_file))
        unchosen = [row.path for row in flags if row.requested is None]
        return with_rows(final, [*final, *flags], unchosen if own_file else [*unchosen, "backend"])


def _with_names(spec: CompileSpec, job: PlannedJob, names: Names, request: Request) -> CompileSpec:
    """The file's own spec calls the mask and the outputs what the file does."""
    model = job.input_set.model

    def renamed(pattern: str) -> list[str]:
        meant = [name for index in outputs_named(pattern, model) if (name := names.outputs[index])]
        covered = [name for name in names.outputs if name and name_covers(pattern, name)]
        return [pattern] if covered == meant or request.extension == ".pt2" else meant

    inputs = dict(zip((port.name for port in model.inputs), names.inputs, strict=True))
    outputs = tuple(dict.fromkeys(name for pattern in spec.verify.outputs for name in renamed(pattern)))
    padding = replace(spec.padding, mask=spec.padding.mask and inputs[spec.padding.mask])
    return replace(spec, verify=replace(spec.verify, outputs=outputs), padding=padding)


def _signature(job: PlannedJob, names: Names, request: Request) -> Outcome:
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


def _kept_by_plan(job: PlannedJob) -> Iterator[Outcome]:
    """A file is not cut, but what a launch leaves out of int8 stays in float here too."""
    weighted = with_matrices(job.input_set.model) if job.spec.quantization.weights else ()
    reasons = (job.plan.left_out.get(use.address) for use in weighted)
    for path, count in Counter(why.path[:2] for why in reasons if why and why.path[1:]).items():
        value = job.spec.value_in_force(None, *map(str, path))
        yield Outcome(path, value, "changed", f"{count_of(count, 'operator')} kept in float32")


def _set_aside(spec: CompileSpec, job: PlannedJob, jobs: Sequence[PlannedJob]) -> Iterator[Outcome]:
    """What the choice of one input set leaves out, and the backend, which every spec must name."""
    note = f"the file is not tied to one; its stored spec names {spec.backend}, for a later launch"
    yield Outcome(("backend",), None, "set-aside", note)
    for index, profile in enumerate(spec.profiles):
        input_sets = [each.input_set for each in jobs if each.input_set.profile == index]
        if index == job.input_set.profile:
            for number, other in enumerate(input_sets):
                if other is not job.input_set:
                    note = f"not in this dump; use --input-set {number}"
                    yield Outcome(other.path, None, "set-aside", note, request=(str(other),))
            continue
        note = f"not in this dump; use --profile {profile.name or index}"
        label = profile.name or "; ".join(map(str, input_sets))
        yield Outcome(("profiles", index), None, "set-aside", note, request=(label,))
        for setting in (*OVERRIDABLE, *(("axes", name) for name in spec.axes)):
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


def _open_guards(request: Request, input_set: InputSet) -> list[Guard]:
    """Gives what tracing assumed of the sizes that a call chooses. An archive keeps that by itself."""
    assumed = (*input_set.model.guards, *(() if request.backend else fixed_ranks(input_set.model)))
    return [] if request.suffix == ".pt2" else input_set.undecided(assumed)


def _guards_to_keep(request: Request, input_set: InputSet) -> list[Guard]:
    if request.suffix != ".onnx" or not (guards := _open_guards(request, input_set)):
        return []
    from compilespec.graphs.onnx.guards import can_enforce

    return list(filter(can_enforce, guards))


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
        yield error("state-dropped", message, hint="return the new values as outputs, or dump to .pt2")
    kept = _guards_to_keep(request, input_set)
    if lost := [each for each in _open_guards(request, input_set) if each not in kept]:
        assumed = list_some(each.text for each in lost)
        message = f"the graph is right only if {assumed}, and such a file cannot check that"
        # No launch can check one that is not understood either, and `guard-unchecked` has said so.
        report = error if any(each.condition for each in lost) else warning
        yield report("guard-dropped", message, hint="dump an input set with fixed sizes, or make a build")
    if redrawn and redrawn.exposed:
        message = f"{list_some(redrawn.exposed)} may be trained, but whole numbers are not redrawn"
        yield warning("weights-exposed", message, hint="dump the model from before it was quantised")
