"""The files that static activations are calibrated on. Checking them needs no framework."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compilespec.accuracy.arrays import dtype_name, is_array, read_arrays, to_numpy
from compilespec.accuracy.batches import files_in
from compilespec.accuracy.samples import digest_of
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.keypath import KeyPath, format_path
from compilespec.graphs.int8 import ACTIVATIONS, CALIBRATION, WEIGHTS
from compilespec.model.graph import Model
from compilespec.model.shapes.input_sets import InputSet
from compilespec.runtime import calls
from compilespec.runtime.jobs import Job
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import EMBEDDED, is_build
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import launched_scopes


def lacking_calibration(path: KeyPath = ACTIVATIONS) -> Diagnostic:
    hint = (
        "list .npz files of real inputs, or a folder of them, in quantization.calibration, or write dynamic"
    )
    return error("bad-calibration", "static activations need inputs to be calibrated on", path, hint=hint)


def calibration_files(spec: CompileSpec) -> Sequence[Path]:
    """Gives those that are in use, by a spec that has its profile applied."""
    settings = spec.quantization
    in_use = settings.calibration if settings.weights and settings.activations == "static" else ()
    return [Path(file) for entry in in_use for file in files_in(entry)]


def calibration_inputs(job: Job) -> Iterator[tuple[Path, list[Any]]]:
    """Reads each file that fits the job, one at a time."""
    read = ((file, _values(read_arrays(str(file)), job.input_set)) for file in calibration_files(job.spec))
    return ((file, values) for file, values in read if isinstance(values, list))


def input_ranges(job: Job) -> dict[str, list[float]]:
    """Gives the lowest and the highest value of each float input. One with an infinity is a mask."""
    found: dict[str, list[float]] = {}
    for _, values in calibration_inputs(job):
        for port, value in zip(job.input_set.model.inputs, values, strict=True):
            if is_array(value) and "float" in dtype_name(value):
                low, high = found.get(name := str(port.name), (0, 0))
                found[name] = [
                    float(to_numpy(value).min(initial=low)),
                    float(to_numpy(value).max(initial=high)),
                ]
    return {name: each for name, each in found.items() if all(map(math.isfinite, each))}


def calibration_digests(spec: CompileSpec, model: Model) -> set[str]:
    """Gives the digests of the calibration batches, which cannot serve as held-out ones."""
    files = {file for scope in launched_scopes(spec) for file in calibration_files(spec.for_profile(scope))}
    read = (_values(read_arrays(str(file)), InputSet(model, None, (), {}, "float32")) for file in files)
    return {digest_of(values) for values in read if isinstance(values, list)}


@except_for(plan="skip")
def calibration_faults(spec: CompileSpec, input_sets: Sequence[InputSet]) -> Iterator[Diagnostic]:
    """Checks the calibration files against the input sets. With no model, it only reads them."""
    users: dict[KeyPath, list[int | None]] = {}
    for scope in launched_scopes(spec):
        if spec.value_in_force(scope, *WEIGHTS) and spec.value_in_force(scope, *ACTIVATIONS) == "static":
            users.setdefault(spec.path_in_force(scope, *CALIBRATION), []).append(scope)
    for path, scopes in users.items():
        if files := spec.value_in_force(scopes[0], *CALIBRATION):
            yield from _misfits(path, files, [each for each in input_sets if each.profile in scopes])
            continue
        path = spec.path_in_force(scopes[0], *ACTIVATIONS)
        if not is_build(spec.model) and EMBEDDED not in str(spec.origin_of(path)):  # or it has been applied
            yield lacking_calibration(path)


def _misfits(path: KeyPath, entries: Sequence[Path], input_sets: Sequence[InputSet]) -> Iterator[Diagnostic]:
    unserved = list(input_sets)
    found: list[Diagnostic] = []

    def refuse(index: int, file: Path, fault: Diagnostic) -> None:
        found.append(
            error("bad-calibration", f"{file.name}: {fault.message}", (*path, index), hint=fault.hint)
        )

    for index, entry in enumerate(entries):
        try:
            files = list(map(Path, files_in(entry)))
        except SpecError as refusal:
            refuse(index, entry, refusal.diagnostics[0])
            continue
        for file in files:
            try:
                arrays = read_arrays(str(file))
            except SpecError as refusal:
                refuse(index, file, refusal.diagnostics[0])
                continue
            results = {input_set: _values(arrays, input_set) for input_set in input_sets}
            unserved = [each for each in unserved if not isinstance(results[each], list)]
            faults = [each for each in results.values() if isinstance(each, Diagnostic)]
            if faults and len(faults) == len(results):
                refuse(index, file, faults[0])
    yield from found
    for input_set in () if found else unserved:
        message = f"none of these files fits {format_path(input_set.path)}"
        yield error("bad-calibration", message, path, hint=f"add one with {input_set}")


def _values(arrays: Mapping[str, Any], input_set: InputSet) -> list[Any] | Diagnostic:
    """Gives a value for each of the model's inputs, or the reason that the arrays do not fit."""
    ports = input_set.model.inputs
    names = [str(port.name) for port in ports]
    # torch lowers the case of a parameter's name.
    named = {key.lower() if key not in names and key.lower() in names else key: arrays[key] for key in arrays}
    try:
        values = calls.Interface.flat(names).flatten(ports, (), calls.by_input(named, ports))
        calls.choose([input_set], values)
    except SpecError as refusal:
        return refusal.diagnostics[0]
    return values
