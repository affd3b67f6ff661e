"""The one comparison with the reference, and the thresholds that it goes by."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from compilespec.accuracy.batches import naming
from compilespec.accuracy.metrics import distance
from compilespec.accuracy.samples import CALIBRATION, GIVEN, MADE_UP, OWN, NoSamplesError, Results, Sample
from compilespec.core.diagnostics import SpecError
from compilespec.model.graph import Model
from compilespec.spec.compile_spec import CompileSpec

DEFAULT_TOLERANCE = 0.01  # of `tune` and `search`
TUNE = "`compilespec tune` finds the operators to keep in float32"
BISECT = "`compilespec bisect` finds the operators that the backend gets wrong"
_ROUNDING = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "int8": 5e-2}
_FAR_OFF = 10  # times that: a result is wrong, whatever its author would tolerate

Run = Callable[[Sample], Iterable[Results]]  # once on each device


def rounding_error(*dtypes: str | None) -> float:
    """The relative error that computing in these types can account for."""
    return max(_ROUNDING.get(dtype or "", 0.0) for dtype in dtypes)


class Comparison(NamedTuple):
    """One batch against the reference."""

    name: str  # its file, or "batches[2]"
    error: float
    output: str  # the output, or the written input or buffer, that is furthest off
    device: str
    relative: float  # the relative L2 error, which still ranks two results where `top1` calls them equal
    is_write: bool = False


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The errors on some batches, each the largest of any device, output and write."""

    batches: tuple[Comparison, ...] = field(default=(), repr=False)
    tolerance: float | None = None
    met: bool = True
    hint: str | None = None  # what to do, if it is not met
    origin: str = GIVEN
    is_binding: bool = True  # If not, it only gives a first impression, and the first call decides.
    skipped: str = ""  # why nothing was compared

    @property
    def errors(self) -> list[float]:
        return [each.error for each in self.batches]

    @property
    def worst(self) -> float:
        return max(self.errors, default=0.0)


class Evaluator:
    """Compares what any callable gives with the reference's results. It holds only names, so it pickles."""

    def __init__(
        self, spec: CompileSpec, model: Model, metric: str | None = None, dtypes: Iterable[str] = ()
    ) -> None:
        """`metric` replaces the spec's. `dtypes` are those that the model computes in by itself."""
        self.tolerance, self.metric = spec.tolerance, metric or spec.metric
        self._limit = _FAR_OFF * rounding_error(spec.precision.compute, spec.quantization.weights, *dtypes)
        self._hint = TUNE if spec.quantization.weights or spec.precision.compute != "float32" else BISECT
        self._outputs = model.output_names
        self._weights = {weight.input: weight.name for weight in model.weights}

    def evaluate(
        self,
        samples: Iterable[Sample],
        run: Run,
        diagnose: Callable[[Sample, float], str | None] | None = None,
        *,
        is_binding: bool = True,
    ) -> Evaluation:
        """Takes the samples one at a time. `diagnose` finds the hint for the worst, given its bound."""
        batches: list[Comparison] = []
        wrong: tuple[float, Sample] | None = None
        found = Evaluation(tolerance=self.tolerance, is_binding=is_binding)
        try:
            for sample in samples:
                found = replace(found, origin=sample.origin)
                try:
                    with naming(sample.name):
                        batches.append(comparison := self.compare(sample, run(sample)))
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
        hint = wrong and (diagnose(wrong[1], self.tolerance or self._limit) if diagnose else self._hint)
        return replace(found, batches=tuple(batches), met=wrong is None, hint=hint)

    def compare(self, sample: Sample, results: Iterable[Results]) -> Comparison:
        found = [each for one in results for each in self._comparisons(sample, one)]
        worst = max(found, key=lambda each: each.error, default=Comparison(sample.name, 0.0, "", "", 0.0))
        return worst._replace(relative=max((each.relative for each in found), default=0.0))

    def _comparisons(self, sample: Sample, found: Results) -> Iterator[Comparison]:
        def compared(name: str, got: Any, wanted: Any, is_write: bool = False) -> Comparison:
            error = distance(got, wanted, self.metric)
            relative = error if self.metric == "relative_l2" else distance(got, wanted, "relative_l2")
            return Comparison(sample.name, error, name, found.device, relative, is_write)

        for output in zip(self._outputs, found.outputs, sample.expected.outputs, strict=True):
            yield compared(*output)
        before = {**sample.state, **sample.inputs}  # which is what a side has that did not write
        for name in found.written | sample.expected.written:
            got, wanted = (side.written.get(name, before.get(name)) for side in (found, sample.expected))
            yield compared(self._weights.get(name, name), got, wanted, is_write=True)

    def _is_wrong(self, comparison: Comparison, found: Evaluation) -> bool:
        """Made-up inputs are unlike real ones, so only a tolerance can find fault with their error."""
        is_far_off = comparison.relative > self._limit and found.origin != MADE_UP
        if not self.tolerance:
            return is_far_off
        counts = found.is_binding or (is_far_off and found.origin == CALIBRATION)
        return counts and comparison.error > self.tolerance
