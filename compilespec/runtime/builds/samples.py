"""Compares each cold compile with the reference, on sample inputs.

The samples and the reference's results are cached, so a compile with other options needs no framework.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import SpecError
from compilespec.runtime import calls
from compilespec.runtime.arrays import Results, numeric, read_arrays, write_arrays
from compilespec.runtime.backends.compiling import COMPILE, CompiledJob
from compilespec.runtime.builds.cut import Cut, JobFiles
from compilespec.runtime.cache import make_key
from compilespec.runtime.compare import EXPLAINED, sample_inputs, worst_result
from compilespec.runtime.formats import Program
from compilespec.runtime.noise import reason
from compilespec.runtime.runner import SampleCheck, call_job

log = logging.getLogger(__name__)

_ARRAYS = ("inputs.npz", "outputs.npz", "written.npz")
_FAR_BEYOND = 10  # times what the precision explains
State = Callable[[], Mapping[str, Any]]
Remedy = Callable[[Sequence[Any], float], str]


def check_on_samples(
    cut: Cut, compiled: CompiledJob, state: State, are_own: bool, remedy: Remedy
) -> SampleCheck:
    """`are_own` says that the program's samples came from its author."""
    files = cut.files

    def write(path: Path) -> None:
        path.write_text(json.dumps(_compared(cut, compiled, state, are_own, remedy)))

    key = make_key(cut.key, files.backend_key, COMPILE.key(files.job.spec), files.job.devices, are_own)
    return SampleCheck(*json.loads(files.cache.file(key, "compared.json", write).read_text()))


def _compared(cut: Cut, compiled: CompiledJob, state: State, are_own: bool, remedy: Remedy) -> SampleCheck:
    files, job = cut.files, cut.files.job
    program: Program = job.program
    if program.is_random:
        return SampleCheck(None, "not compared, as the model is random")
    log.info("Comparing with the reference")
    file = files.cache.file(make_key(files.key, "samples"), "samples.json", lambda path: _store(files, path))
    stored = json.loads(file.read_text())
    if "failure" in stored:
        return SampleCheck(None, f"not compared, as the model fails on sample inputs: {stored['failure']}")
    inputs, outputs, written = (read_arrays(str(file.with_name(name))) for name in _ARRAYS)
    ports, interface, before = program.model.inputs, files.interface, state()
    named = calls.by_input(inputs, ports)
    values = [named.get(str(port.name), port.value) for port in ports]
    expected = Results([outputs.get(str(index)) for index in range(interface.result.size)], written)
    try:
        found = call_job(job, interface, compiled, values, before)
    except SpecError as refusal:
        return SampleCheck(None, f"not compared, as {refusal.diagnostics[0].message}")
    distance, where = worst_result(program, interface, found, expected, values, before)
    are_own = are_own and not stored["is_seeded"]
    note = f"{distance:.3g} from the reference, on {'the sample inputs' if are_own else 'made-up inputs'}"
    types = (each for group in cut.manifest.groups for each in group.float_types)
    limit = _FAR_BEYOND * max(EXPLAINED.get(each, 0) for each in (job.spec.precision.compute, *types))
    if distance <= limit or not are_own:
        return SampleCheck(distance, note)
    message = f"on the model's own sample inputs, the error of {where} is {distance:.3g}"
    return SampleCheck(distance, note, message, remedy(values, limit))


def _store(files: JobFiles, path: Path) -> None:
    program: Program = files.job.program
    try:
        values, is_seeded = sample_inputs(program, files.job.input_set)
        outputs, written = program.reference(values)
        ports = zip(program.model.inputs, values, strict=True)
        inputs = {str(port.name): value for port, value in ports if port.type is not None}
        parts = [
            numeric(each) for each in (inputs, {str(n): each for n, each in enumerate(outputs)}, written)
        ]
    except Exception as exception:  # The model may raise anything on inputs that were made up.
        path.write_text(json.dumps({"failure": reason(exception)}))
        return
    for name, arrays in zip(_ARRAYS, parts, strict=True):
        write_arrays(str(path.with_name(name)), arrays)
    path.write_text(json.dumps({"is_seeded": is_seeded}))
