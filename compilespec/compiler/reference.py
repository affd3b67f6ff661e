"""The reference of a model that is at hand, and the samples that it makes of a user's batches."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compilespec.accuracy.arrays import as_array, is_array, numeric, to_numpy
from compilespec.accuracy.batches import Batch, all_padding, gathering_faults, naming, nothing_but_padding
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.metrics import widened
from compilespec.accuracy.samples import CALIBRATION, GIVEN, MADE_UP, OWN, NoSamplesError, Results, Sample
from compilespec.compiler.calibration import calibration_inputs
from compilespec.compiler.check import Checked
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.made_up import other_inputs, sample_inputs
from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn, warning
from compilespec.core.settings import locate
from compilespec.model.effects import draws_random_numbers
from compilespec.model.graph import Model
from compilespec.model.readers.opening import format_of
from compilespec.runtime.backends import FALLBACK_BACKENDS, is_installed
from compilespec.runtime.jobs import job_for
from compilespec.runtime.reference import Reference
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Profile

_NEEDS = {
    "torch": (("torch",), "'compilespec[torch]'"),
    "onnx": (("onnx", "onnx_ir", "onnxruntime"), "'compilespec[onnx]' onnxruntime"),
}


class ProgramReference(Reference):
    def __init__(self, job: PlannedJob, state: Mapping[str, Any] | None = None, own: bool = True) -> None:
        """`own` says that the program's samples came from its author, and not from our tracing."""
        if state is None:
            state = {name: job.program.weights()[name] for name in job.program.interface.state}
        super().__init__(job.input_set.model, state)
        self.job, self._own = job, own

    def run(self, values: Sequence[Any], state: Mapping[str, Any]) -> Results:
        return self.job.program.reference(values, state)

    def example(self) -> tuple[list[Any], str]:
        values, is_made_up = sample_inputs(self.job.program, self.job.input_set, self._own)
        return (values, OWN) if self._own and not is_made_up else (self._unmasked(values), MADE_UP)

    def _unmasked(self, values: list[Any]) -> list[Any]:
        for index, port in enumerate(self._ports):
            if port.name == self.job.spec.padding.mask:  # A made-up one could hide every result.
                values[index] = np.ones_like(to_numpy(values[index]))
        return values

    def samples(self) -> Iterator[Sample]:
        self.require_comparable()
        try:
            values, origin = self.example()
            sample = self.sample(origin, origin, values)
        except SpecError as refusal:
            raise NoSamplesError(refusal.diagnostics[0].message) from refusal
        yield sample

    def other_samples(self) -> Iterator[Sample]:
        """Gives a made-up one, with another size for each dynamic axis."""
        self.require_comparable()
        with contextlib.suppress(SpecError):  # It is too large to make up.
            for values in other_inputs(self.job.program, self.job.input_set):
                try:
                    sample = self.sample(MADE_UP, MADE_UP, self._unmasked(values))
                except SpecError:  # The model takes no such inputs.
                    continue
                if not has_nan_in(sample):
                    yield sample
                    return
        raise NoSamplesError("the model refuses generated inputs of other sizes")

    def calibration_samples(self) -> Iterator[Sample]:
        for file, values in calibration_inputs(self.job):
            self.require_comparable()
            with naming(file.name):
                sample = self.sample(file.name, CALIBRATION, values)
            yield sample

    def require_comparable(self) -> None:
        if draws_random_numbers(self.job.program.model):
            raise NoSamplesError("the model is random")
        if self.job.program.model.format == "onnx" and not is_installed("onnxruntime"):
            raise NoSamplesError("the reference needs onnxruntime, which is not installed")


def require_reference_packages(user: str, model: Any) -> None:
    modules, packages = _NEEDS[format_of(model)]
    if missing := [each for each in modules if not is_installed(each)]:
        message = f"{user} needs {', '.join(missing)}, which cannot be imported"
        raise SpecError(error("missing-package", message, hint=f"pip install {packages}"))


def references_of(spec: CompileSpec, model: Any, batches: Sequence[Batch]) -> list[ProgramReference]:
    """Makes one for each input set. Only the shapes count, so a fault in the other settings stops nothing."""
    require_reference_packages("the reference", model)
    shapes = tuple(Profile(input_sets=each.input_sets, axes=each.axes) for each in spec.profiles)
    checked = Checked(
        CompileSpec(backend=FALLBACK_BACKENDS[format_of(model)][0], axes=spec.axes, profiles=shapes), "tune"
    )
    checked.add_model(model, batches)
    if not checked.jobs:
        raise SpecError(locate(spec, checked.faults))
    return list(map(ProgramReference, checked.jobs))


def samples_of(
    batches: Sequence[Batch], references: Sequence[ProgramReference], spec: CompileSpec | None = None
) -> dict[Sample, PlannedJob]:
    """Runs the reference on each distinct batch. Gives the job that a launch would send each to.

    `spec` says what is padding, where the references' own does not.
    """
    by_job = {each.job: each for each in references}
    program, distinct, found = references[0].job.program, dict[str, Sample](), {}

    def bound(batch: Batch) -> tuple[Sample, PlannedJob]:
        try:
            values, warnings = program.interface.values_of(program.model.inputs, batch)
            raise_or_warn(warnings)
            sample = by_job[job := job_for(list(by_job), values)].sample(batch.name, GIVEN, values)
        except SpecError as refusal:
            raise SpecError(
                replace(each, file=batch.name, path="") for each in refusal.diagnostics
            ) from refusal.__cause__
        raise_or_warn(non_finite_outputs(sample))
        return sample, job

    for sample, job in gathering_faults(bound, batches):
        if Evaluator(spec or job.spec, job.input_set.model).is_padding(sample):
            raise_or_warn([all_padding(sample.name)])
        elif (twin := distinct.setdefault(sample.digest, sample)) is sample:
            found[sample] = job
        else:
            message = f"this is the same batch as {twin.name}, and counts once"
            raise_or_warn([warning("bad-batch", message, file=sample.name)])
    if batches and not found:
        raise nothing_but_padding()
    return found


def inputs_by_name(model: Model, values: Sequence[Any]) -> dict[str, Any]:
    return {str(port.name): value for port, value in zip(model.inputs, values, strict=True)}


def has_nan_in(sample: Sample) -> bool:
    return any(
        np.isnan(widened(each)).any() for each in numeric(dict(enumerate(sample.expected.outputs))).values()
    )


def random_model(hint: str = "pass any random numbers as inputs", file: str | None = None) -> SpecError:
    message = "the model is random, so no result can be called wrong"
    return SpecError(error("bad-reference", message, hint=hint, file=file))


def non_finite_outputs(sample: Sample) -> Iterator[Diagnostic]:
    """Reports a reference that cannot be compared with.

    Some infinities are healthy, as in masked logits. NaN is not, though it leaves the rest to compare.
    """
    hint = "check the inputs; no choice of precision repairs a model that fails in float32"
    try:
        arrays = {
            index: widened(value)
            for index, value in enumerate(map(as_array, sample.expected.outputs))
            if is_array(value)
        }
    except TypeError as fault:  # a tensor subclass, or a sparse tensor
        yield error(
            "bad-reference", f"the model's outputs cannot be compared: {fault}", hint="return plain tensors"
        )
        return
    if arrays and not any(array.size for array in arrays.values()):
        yield error("bad-batch", "this batch is empty, so there is nothing to compare", file=sample.name)
        return
    if not any(np.isfinite(array).any() for array in arrays.values()):
        message = "even in float32 the model gives no finite value for this batch"
        yield error("bad-reference", message, hint=hint, file=sample.name)
        return
    for index, array in arrays.items():
        if count := int(np.isnan(array).sum()):
            message = f"even in float32, output {index} is NaN in {count:,} of its {array.size:,} values"
            report = error if count == array.size else warning
            yield report("bad-reference", message, hint=hint, file=sample.name)
