"""The one comparison with the reference, and the thresholds that it goes by."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from compilespec.accuracy.arrays import is_array, numeric, to_numpy
from compilespec.accuracy.batches import naming
from compilespec.accuracy.evaluation import Comparison, Diagnosis, Evaluation, keep_worst
from compilespec.accuracy.metrics import count_rows, distance, widened
from compilespec.accuracy.own_metric import MetricFunction, call_metric, name_of
from compilespec.accuracy.samples import CALIBRATION, MADE_UP, OWN, NoSamplesError, Results, Sample
from compilespec.core.diagnostics import SpecError
from compilespec.model.graph import Model
from compilespec.model.outputs import counted_outputs, masked_axes

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

DEFAULT_TOLERANCE = 0.01  # of `tune` and `search`
TUNE = "`compilespec tune` finds the operators to keep in float32"
BISECT = "`compilespec bisect` finds the operators that the backend gets wrong"
LIKE_ROUNDING = 4  # times the error that the same graph has on another runtime, or another host
_ROUNDING = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "int8": 5e-2}
_FAR_OFF = 10  # times that: a result is wrong, whatever its author would tolerate

Run = Callable[[Sample], Iterable[Results]]  # once on each device


def rounding_error(*dtypes: str | None) -> float:
    """The relative error that computing in these types can account for."""
    return max(_ROUNDING.get(dtype or "", 0.0) for dtype in dtypes)


class Evaluator:
    """Compares what any callable gives with the reference's results. It pickles, if its function does."""

    def __init__(
        self,
        spec: CompileSpec,
        model: Model,
        function: MetricFunction | None = None,
        *,
        metric: str | None = None,
        dtypes: Iterable[str] = (),
    ) -> None:
        """`function` and `metric` replace the spec's metric. The model computes in `dtypes`."""
        self.tolerance, self.metric, self.function = spec.tolerance, metric or spec.metric, function
        self.name = name_of(function) if function else self.metric  # of what its errors are by
        self.far_off = _FAR_OFF * rounding_error(spec.precision.compute, spec.quantization.weights, *dtypes)
        self._hint = TUNE if spec.quantization.weights or spec.precision.compute != "float32" else BISECT
        self._outputs = {index: model.output_names[index] for index in counted_outputs(spec, model)}
        self._counts_writes = not spec.verify.outputs
        self._mask, self._masked_axes = spec.padding.mask or "", masked_axes(spec, model)
        self._weights = {weight.input: weight.name for weight in model.weights}

    def evaluate(
        self,
        samples: Iterable[Sample],
        run: Run,
        diagnose: Callable[[Sample, float], Diagnosis] | None = None,
        *,
        is_binding: bool = True,
    ) -> Evaluation:
        """Takes the samples one at a time. `diagnose` finds the hint for the worst, given its bound."""
        batches: list[Comparison] = []
        outputs: dict[str, Comparison] = {}
        wrong: tuple[float, Sample] | None = None
        found = Evaluation(metric=self.name, tolerance=self.tolerance, is_binding=is_binding)
        try:
            for sample in samples:
                found = replace(found, origin=sample.origin)
                try:
                    with naming(sample.name):
                        batches.append(comparison := self.compare(sample, run(sample), outputs))
                except SpecError as failure:
                    if sample.origin not in (OWN, MADE_UP) or (is_binding and self.tolerance):
                        raise
                    return replace(
                        found, met=sample.origin == MADE_UP, skipped=failure.diagnostics[0].message
                    )
                if self._is_wrong(comparison, found) and (wrong is None or comparison.error > wrong[0]):
                    wrong = comparison.error, sample
        except NoSamplesError as why:
            return replace(found, skipped=str(why))
        found = replace(found, batches=tuple(batches), outputs=outputs)
        if wrong is None:
            return found
        blame = diagnose(wrong[1], self.tolerance or self.far_off) if diagnose else Diagnosis(self._hint)
        is_excused = blame.is_excused or found.origin == OWN  # An archive's samples are often random.
        return replace(found, met=False, hint=blame.hint, is_excused=is_excused)

    def compare(
        self, sample: Sample, results: Iterable[Results], by_output: dict[str, Comparison] | None = None
    ) -> Comparison:
        """Gives the worst of these results, one from each device. `by_output` gains each output's."""
        found = []
        for one in results:
            parts = list(self._comparisons(sample, one))
            keep_worst({} if by_output is None else by_output, parts)
            worst = _worst_of(sample, parts)
            if self.function and math.isfinite(worst.error):  # No function may excuse a NaN.
                error = call_metric(self.function, *self._arguments(sample, one))
                worst = worst._replace(error=error)
                for write in (each for each in parts if each.is_write and each.relative > self.far_off):
                    worst = worst._replace(
                        error=math.inf, output=write.output, is_write=True
                    )  # It sees none.
            found.append(worst)
        return _worst_of(sample, found)

    def is_padding(self, sample: Sample) -> bool:
        masks = (self._counted(sample, index) for index in self._masked_axes)
        return any(each is not None and not each.any() for each in masks)

    def shows_nothing(self, sample: Sample) -> bool:
        """Says whether a wrong backend could pass on it, as on a call that only warms a server up."""
        arrays = numeric({name: sample.expected.outputs[index] for index, name in self._outputs.items()})
        is_void = bool(arrays) and not any(np.isfinite(widened(each)).any() for each in arrays.values())
        return is_void or self.is_padding(sample)

    def count_rows(self, sample: Sample) -> int:
        """Counts what `top1` takes its share of, in the output that has the fewest."""
        outputs = ((index, sample.expected.outputs[index]) for index in self._outputs)
        arrays = ((index, each) for index, each in outputs if is_array(each) and math.prod(each.shape) > 1)
        return min((count_rows(each, self._counted(sample, index)) for index, each in arrays), default=1)

    def _comparisons(self, sample: Sample, found: Results) -> Iterator[Comparison]:
        def compared(name: str, got: Any, wanted: Any, counted: Any = None) -> Comparison:
            error = distance(got, wanted, self.metric, counted)
            relative = (
                error if self.metric == "relative_l2" else distance(got, wanted, "relative_l2", counted)
            )
            return Comparison(
                sample.name, error, name, found.device, error, relative, False, counted is not None
            )

        for index, name in self._outputs.items():
            if (counted := self._counted(sample, index)) is None or counted.any():
                yield compared(name, found.outputs[index], sample.expected.outputs[index], counted)
        before = {**sample.state, **sample.inputs}  # which is what a side has that did not write
        for name in found.written | sample.expected.written:
            got, wanted = (side.written.get(name, before.get(name)) for side in (found, sample.expected))
            write = compared(self._weights.get(name, name), got, wanted)._replace(is_write=True)
            if self._counts_writes or write.error == math.inf:  # which would spoil every later call
                yield write

    def _counted(self, sample: Sample, index: int) -> Any:
        """Gives the mask, shaped to broadcast over an output, or None if all of that counts."""
        if index not in self._masked_axes:
            return None
        mask, shape = to_numpy(sample.inputs[self._mask]), np.shape(sample.expected.outputs[index])
        if (mask < 0).any():  # It is added to scores, so its zeros are the real tokens.
            return None
        sizes = dict(zip(self._masked_axes[index] or range(mask.ndim), mask.shape, strict=True))
        if any(tuple(shape[axis : axis + 1]) != (size,) for axis, size in sizes.items()):
            return None
        return np.reshape(mask != 0, [sizes.get(axis, 1) for axis in range(len(shape))])

    def _arguments(self, sample: Sample, found: Results) -> list[dict[str, Any]]:
        """Copies the arguments of a metric function. Both sides get the reference's values for padding."""
        got, expected = (
            numeric({name: side.outputs[index] for index, name in self._outputs.items()})
            for side in (found, sample.expected)
        )
        for index, name in self._outputs.items():
            if (counted := self._counted(sample, index)) is not None:
                got[name] = np.where(counted, got[name], expected[name]).astype(got[name].dtype)
        return [
            {name: array.copy() for name, array in side.items()}
            for side in (got, expected, numeric(sample.inputs))
        ]

    def _is_wrong(self, comparison: Comparison, found: Evaluation) -> bool:
        """Judges an error. On made-up inputs, which are unlike real ones, only a tolerance counts."""
        is_far_off = (
            comparison.relative > self.far_off or comparison.error == math.inf
        ) and found.origin != MADE_UP
        if not self.tolerance:
            return is_far_off
        counts = found.is_binding or (is_far_off and found.origin == CALIBRATION)
        return counts and comparison.error > self.tolerance


def _worst_of(sample: Sample, found: Sequence[Comparison]) -> Comparison:
    if not found:
        return Comparison(sample.name)
    return max(found, key=lambda each: each.error)._replace(
        built_in=max(each.built_in for each in found), relative=max(each.relative for each in found)
    )
