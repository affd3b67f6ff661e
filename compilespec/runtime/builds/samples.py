"""Inputs with the reference's results, as a file, and the check of a compiled job against them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.core.diagnostics import SpecError
from compilespec.model.graph import Port
from compilespec.runtime import calls
from compilespec.runtime.arrays import Results, numeric, read_arrays, write_arrays
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.jobs import Job
from compilespec.runtime.metrics import EXPLAINED, FAR_BEYOND, Distance, worst_result
from compilespec.runtime.runner import SampleCheck, call_job

OWN, GIVEN, MADE_UP = "the sample inputs", "the inputs that were given", "made-up inputs"
RANDOM = "the model is random"
Remedy = Callable[[Job, Sequence[Any], float], str | None]  # for these values, and this bound


class Sample(NamedTuple):
    values: list[Any]
    expected: Results


def write_sample(path: Path, ports: Sequence[Port], sample: Sample) -> None:
    given = zip(ports, sample.values, strict=True)
    arrays = {f"input:{index}": value for index, (port, value) in enumerate(given) if port.type is not None}
    arrays |= {f"output:{index}": each for index, each in enumerate(sample.expected.outputs)}
    arrays |= {f"written:{name}": each for name, each in sample.expected.written.items()}
    write_arrays(str(path), numeric(arrays))


def read_sample(path: Path, ports: Sequence[Port], interface: calls.Interface) -> Sample:
    arrays = read_arrays(str(path))
    given = {str(port.name): arrays[f"input:{n}"] for n, port in enumerate(ports) if port.type is not None}
    named = calls.by_input(given, ports)
    outputs = [arrays.get(f"output:{index}") for index in range(interface.result.size)]
    written = {key.removeprefix("written:"): arrays[key] for key in arrays if key.startswith("written:")}
    return Sample([named.get(str(port.name), port.value) for port in ports], Results(outputs, written))


def metric_of(job: Job) -> str:
    return job.spec.metric if job.spec.tolerance else "relative_l2"


def distance_of(
    job: Job,
    interface: calls.Interface,
    sample: Sample,
    state: Mapping[str, Any],
    found: Results,
    metric: str,
) -> Distance:
    before = {**state, **dict(zip(interface.inputs, sample.values, strict=True))}
    return worst_result(job.input_set.model, interface, found, sample.expected, before, metric)


def check_samples(
    job: Job,
    interface: calls.Interface,
    copies: Sequence[CompiledJob],
    samples: Iterable[Sample],
    state: Mapping[str, Any],
    *,
    origin: str,
    tolerance: float | None,
    remedy: Remedy,
) -> SampleCheck:
    """Raises beyond `tolerance`. With none, only a result that is far off on real inputs is warned of."""
    worst, values = Distance(-1, ""), []
    for sample, copy in ((sample, copy) for sample in samples for copy in copies):
        try:
            found = call_job(job, interface, copy, sample.values, state)
        except SpecError as refusal:
            if tolerance:
                raise
            return not_compared(refusal.diagnostics[0].message)
        distance = distance_of(
            job, interface, sample, state, found, job.spec.metric if tolerance else "relative_l2"
        )
        if distance.error > worst.error:
            worst, values = distance, sample.values
    if tolerance and worst.error > tolerance:
        raise worst.beyond(tolerance, remedy(job, values, tolerance), f"on {origin}, ")
    note = f"{worst.error:.3g} from the reference, on {origin}"
    groups = copies[0].manifest.groups
    types = (each for group in groups for each in (["int8"] if group.has_int8 else group.float_types))
    limit = FAR_BEYOND * max(EXPLAINED.get(each, 0) for each in (job.spec.precision.compute, *types))
    if tolerance or worst.error <= limit or origin == MADE_UP:
        return SampleCheck(worst.error, note)
    inputs = "the model's own sample inputs" if origin == OWN else origin
    message = f"on {inputs}, the error of {worst.where} is {worst.error:.3g}"
    return SampleCheck(worst.error, note, message, remedy(job, values, limit))


def not_compared(why: str) -> SampleCheck:
    return SampleCheck(None, f"not compared, as {why}")
