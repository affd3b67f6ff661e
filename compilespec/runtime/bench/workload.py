"""What candidates are run on: a model's file, and inputs with the reference's results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.settings import locate
from compilespec.model.graph import Port
from compilespec.model.readers.opening import format_of
from compilespec.runtime import calls
from compilespec.runtime.arrays import to_numpy
from compilespec.runtime.backends import FOR_THE_REST
from compilespec.runtime.builds import samples
from compilespec.runtime.builds.folder import Folder, sample_name
from compilespec.runtime.check import check
from compilespec.runtime.compare import Call, bind_batches, sample_inputs
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build
from compilespec.spec.sections import Profile


class Workload(NamedTuple):
    model: str
    batches: list[dict[str, Any]]
    expected: list[list[Any]] | None  # None where there is no reference
    files: Sequence[str | None] = ()  # of each batch that came from one; a build's are not recorded


def workload_of(spec: CompileSpec, model: Any, given: Sequence[Call], scratch: Path) -> Workload:
    """With no calls, it has the model's samples. A model that is no file is saved in `scratch`."""
    if is_build(model):
        return _of_build(model, given)
    # Only the shapes count here, so that a fault in the other settings is its candidate's alone.
    shapes = tuple(Profile(input_sets=each.input_sets) for each in spec.profiles)
    checked = check(CompileSpec(backend=FOR_THE_REST[format_of(model)][0], profiles=shapes), None, "tune")
    checked.add_model(model, [(call.args, call.kwargs) for call in given])
    if not checked.jobs or (program := checked.program) is None:
        raise SpecError(locate(spec, checked.faults))
    input_sets, ports = [job.input_set for job in checked.jobs], program.model.inputs
    given = given or [
        Call("its sample inputs", (), _named(ports, sample_inputs(program, each)[0]))
        for each in input_sets[:1]
    ]
    bound = bind_batches(given, dict.fromkeys(input_sets, program))
    file = model if isinstance(model, str | os.PathLike) else program.as_file(scratch / "model.pt2")
    files = {each.name: os.path.abspath(each.name) for each in given if each.is_file}  # noqa: PTH100
    return Workload(
        os.path.abspath(file),  # noqa: PTH100 (a link's name may say what it is)
        [_named(ports, each.inputs) for each in bound],
        None if program.is_random else [list(map(to_numpy, each.expected.outputs)) for each in bound],
        [files.get(each.name) for each in bound],
    )


def _of_build(path: Any, given: Sequence[Call]) -> Workload:
    """It has a reference for the inputs that it stores, and for no others."""
    folder = Folder(path)
    signature, stored = folder.manifest.signatures[0], folder.manifest.jobs[0].samples
    ports, interface = signature.model.inputs, signature.interface
    if given:
        values = (interface.flatten(ports, each.args, calls.by_input(each.kwargs, ports)) for each in given)
        return Workload(str(folder.root), [_named(ports, each) for each in values], None)
    if not stored:
        raise SpecError(
            error("bad-batch", "this build stores no inputs", hint="give --inputs", file=folder.name)
        )
    found = [
        samples.read_sample(folder.file(sample_name(0, each)), ports, interface) for each in range(stored)
    ]
    return Workload(
        str(folder.root),
        [_named(ports, each.values) for each in found],
        [each.expected.outputs for each in found],
    )


def _named(ports: Sequence[Port], values: Sequence[Any]) -> dict[str, Any]:
    return {
        str(port.name): to_numpy(value)
        for port, value in zip(ports, values, strict=True)
        if port.type is not None
    }
