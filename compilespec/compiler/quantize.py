"""The `quantize` stage of one job: calibrates, and then rewrites, for a launch and a dump alike."""

import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from compilespec.compiler.calibration import calibration_files, calibration_inputs, input_ranges
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.cut import Cut, RewrittenCut
from compilespec.core.diagnostics import SpecError
from compilespec.core.files import sha256_of
from compilespec.core.report import Outcome
from compilespec.graphs import int8
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.steps import GroupEntry, JobSteps
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Quantization

log = logging.getLogger(__name__)
T = TypeVar("T")


class Quantizer:
    def __init__(self, job: PlannedJob, settings: Quantization, also_kept: Collection[str] = ()) -> None:
        """Operators in `also_kept`, by address, and those that the plan leaves out stay in float."""
        self._job, self._model, self._settings = job, job.input_set.model, settings
        self._kept = {*int8.kept_operators(self._model, settings), *job.plan.left_out, *also_kept}
        self.tallies: dict[int, int8.Tally] = {}  # by the position of each graph

    def rewrite(self, model: Any, index: int = 0, ranges: Callable[[Any], int8.Ranges] | None = None) -> Any:
        """Uses an ONNX model up, and gives another. Without `ranges`, that model is the whole graph."""
        from compilespec.graphs.int8.rewrite import quantize

        model, self.tallies[index] = quantize(model, self._settings, self._kept, ranges or self.calibrate)
        return model

    def calibrate(self, model: Any, inputs: Iterable[tuple[str, Sequence[Any]]] | None = None) -> int8.Ranges:
        """Measures the ranges of the activations. A whole graph has no input for a frozen argument."""
        from compilespec.graphs.int8.ranges import measure_ranges

        log.info("Calibrating")
        is_input = [port.type is not None for port in self._model.inputs]
        whole = (
            (file.name, list(itertools.compress(each, is_input)))
            for file, each in calibration_inputs(self._job)
        )
        return measure_ranges(model, whole if inputs is None else inputs)

    def outcomes(self) -> Iterator[Outcome]:
        return int8.outcomes_of(
            self._model, self._settings, list(self.tallies.values()), self._job.plan.left_out
        )


class QuantizedCut(RewrittenCut):
    def __init__(self, source: Cut, spec: CompileSpec, cache: Cache, also_kept: Collection[str] = ()) -> None:
        """A trial has a `cache` of its own for the quantised files, and keeps more operators, by address."""
        self._digests = sorted(map(sha256_of, calibration_files(spec)))
        read = int8.QUANTIZE.key(spec) | {".".join(int8.CALIBRATION): self._digests}
        super().__init__(source, make_key(source.key, sorted(also_kept), read))
        self.cache, self._settings = cache, int8.QUANTIZE.of(spec).quantization
        self._quantizer = Quantizer(source.files.job, self._settings, also_kept)

    @functools.cached_property
    def tallies(self) -> dict[int, int8.Tally]:
        """Gives what was quantised in each compiled group, by the group's position."""
        for index in (index for index, entry in enumerate(self.source.manifest.groups) if entry.compiled):
            text = self.onnx_file(index).with_name("tally.json").read_text()
            self._quantizer.tallies[index] = int8.Tally(**json.loads(text))
        return self._quantizer.tallies

    @functools.cached_property
    def manifest(self) -> JobSteps:
        def marked(entry: GroupEntry, tally: int8.Tally | None) -> GroupEntry:
            if tally is None or not tally.int8:
                return entry
            mode = self._settings.activations
            integers = tally.integers if any(each == mode for _, each in tally.int8) else {}
            return dataclasses.replace(entry, has_int8=True, activations=mode, integers=integers)

        plain, job = self.source.manifest, self.files.job
        is_calibrated = any(each.calibrated for each in self.tallies.values())
        return dataclasses.replace(
            plain,
            groups=[marked(entry, self.tallies.get(index)) for index, entry in enumerate(plain.groups)],
            outcomes=[*plain.outcomes, *self._quantizer.outcomes()],
            calibration=self._digests,
            input_ranges=self._measured([], "inputs.json", lambda: input_ranges(job))
            if is_calibrated
            else {},
        )

    def write(self, index: int, path: Path) -> None:
        from compilespec.graphs.onnx.pipeline import rewrite_group

        exported, ranges = self.source.onnx_file(index), functools.partial(self._ranges, index)
        log.info("Quantising")
        rewrite = functools.partial(self._quantizer.rewrite, index=index, ranges=ranges)
        passing = SpecError, OSError
        with (
            failing_as("compile-failed", "cannot quantise this model", int8.WEIGHTS, passing=passing),
            quietly(),
        ):
            rewrite_group(exported, path, quantize=rewrite)
        path.with_name("tally.json").write_text(json.dumps(vars(self._quantizer.tallies[index])))

    def _ranges(self, index: int, model: Any) -> int8.Ranges:
        def measure() -> int8.Ranges:
            given = self._calibration_values if index else self._read_calibration()
            batches = ((name, self.source.reaching(index, values)) for name, values in given)
            return self._quantizer.calibrate(model, batches)

        return self._measured([index], "ranges.json", measure)

    def _measured(self, parts: Sequence[object], name: str, measure: Callable[[], T]) -> T:
        found: T = self.source.cache.value(
            make_key(self.source.key, *parts, self._digests, name), name, measure
        )
        return found

    def _read_calibration(self) -> Iterator[tuple[str, dict[str, Any]]]:
        files = self.files
        state = files.job.program.weights() if files.state_names else {}
        for file, values in calibration_inputs(files.job):
            yield file.name, state | dict(zip(files.interface.inputs, values, strict=True))

    @functools.cached_property
    def _calibration_values(self) -> list[tuple[str, dict[str, Any]]]:
        """Holds the calibration batches.

        Each group adds its results, so that the next need not run it again.
        """
        return list(self._read_calibration())
