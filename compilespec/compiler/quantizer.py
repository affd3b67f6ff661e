"""The `quantize` stage of one job: calibrates, and then rewrites, for a launch and a dump alike."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from compilespec.compiler.calibration import calibration_inputs
from compilespec.compiler.check.jobs import PlannedJob
from compilespec.graphs import int8
from compilespec.runtime.report import Outcome
from compilespec.spec.sections import Quantization

log = logging.getLogger(__name__)


class Quantizer:
    def __init__(self, job: PlannedJob, settings: Quantization, also_kept: Collection[str] = ()) -> None:
        """What the plan leaves out stays in float. A trial keeps more operators, by their addresses."""
        self._job, self._model, self._settings = job, job.input_set.model, settings
        self._kept = {*int8.kept_operators(self._model, settings), *job.plan.left_out, *also_kept}
        self.tallies: dict[int, int8.Tally] = {}  # by the position of each graph

    def rewrite(self, model: Any, index: int = 0, ranges: Callable[[Any], int8.Ranges] | None = None) -> Any:
        """Uses an ONNX model up, and gives another. Without `ranges`, that model is the whole graph."""
        from compilespec.graphs.int8.rewrite import quantize

        model, self.tallies[index] = quantize(model, self._settings, self._kept, ranges or self.calibrate)
        return model

    def calibrate(self, model: Any, inputs: Iterable[Sequence[Any]] | None = None) -> int8.Ranges:
        """A whole graph has no input for an argument that was frozen in tracing."""
        from compilespec.graphs.int8.rewrite import measure_ranges

        log.info("Calibrating")
        is_input = [port.type is not None for port in self._model.inputs]
        whole = (list(itertools.compress(values, is_input)) for _, values in calibration_inputs(self._job))
        return measure_ranges(model, whole if inputs is None else inputs)

    def outcomes(self) -> Iterator[Outcome]:
        return int8.outcomes_of(self._model, self._settings, list(self.tallies.values()))
