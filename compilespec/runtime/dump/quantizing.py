"""The `quantize` stage, for the one graph of a dump."""

from collections.abc import Sequence
from typing import Any

from compilespec.runtime.formats import int8
from compilespec.runtime.jobs import Job, as_written
from compilespec.runtime.report import Outcome
from compilespec.spec.compile_spec import CompileSpec


class Quantizer:
    """`outcomes` are what is foreseen, until it has been called."""

    def __init__(self, spec: CompileSpec, job: Job) -> None:
        self._spec, self._input_set = spec, job.input_set
        self._settings = int8.QUANTIZE.of(job.spec).quantization
        self._outcomes = list(int8.foresee(job.input_set.model, self._settings))

    @property
    def outcomes(self) -> list[Outcome]:
        return list(as_written(self._spec, self._input_set.profile, self._outcomes))

    def __call__(self, model: Any) -> Any:
        from compilespec.runtime.formats.int8 import rewrite

        described, settings = self._input_set.model, self._settings
        model = rewrite.with_integer_operators(model, settings.activations)
        kept = int8.kept_operators(described, settings)
        tally = rewrite.quantize(
            model, settings, kept, lambda: rewrite.measure_ranges(model, self._batches())
        )
        self._outcomes = list(int8.outcomes_of(described, settings, [tally]))
        return model

    def _batches(self) -> list[Sequence[Any]]:
        """The file has no input for an argument that was frozen in tracing."""
        from compilespec.runtime.formats.int8.calibration import batches_for

        ports = self._input_set.model.inputs
        return [
            [value for port, value in zip(ports, batch, strict=True) if port.type is not None]
            for batch in batches_for(self._settings.calibration, self._input_set)
        ]
