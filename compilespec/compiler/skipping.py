"""The `skip` stage of one job: leaves padding out of its groups, and shows that no real position changes."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compilespec.accuracy.arrays import to_numpy
from compilespec.accuracy.evaluator import rounding_error
from compilespec.accuracy.samples import MADE_UP, Sample
from compilespec.compiler.cut import Cut, RewrittenCut
from compilespec.compiler.made_up import unlike_inputs
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.graphs import padding
from compilespec.model.outputs import SKIP
from compilespec.runtime import calls
from compilespec.runtime.cache import make_key
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.reference import Reference, evaluator_of
from compilespec.runtime.steps import GroupEntry, JobSteps

log = logging.getLogger(__name__)

_UNCHANGED = 1e-4  # in float32, where a kernel for fewer rows may add in another order


class SkippingCut(RewrittenCut):
    def __init__(self, source: Cut) -> None:
        spec = source.files.job.spec
        super().__init__(source, make_key(source.key, padding.SKIP.key(spec)))
        self._mask = str(padding.SKIP.of(spec).padding.mask)

    def _with_mask(self, entry: GroupEntry) -> GroupEntry:
        if not entry.compiled or self._mask in entry.inputs:
            return entry
        return dataclasses.replace(entry, inputs=[*entry.inputs, self._mask], shapes=[])

    @functools.cached_property
    def skipped(self) -> list[padding.Skipped]:
        groups = (index for index, entry in enumerate(self.source.manifest.groups) if entry.compiled)
        files = (self.onnx_file(index).with_name("skipped.json") for index in groups)
        return [padding.Skipped(*json.loads(each.read_text())) for each in files]

    @functools.cached_property
    def manifest(self) -> JobSteps:
        plain = self.source.manifest
        outcomes = [*plain.outcomes, *padding.outcomes_of(self.skipped, self._mask)]
        return dataclasses.replace(plain, groups=list(map(self._with_mask, plain.groups)), outcomes=outcomes)

    def reaching(self, index: int, values: dict[str, Any]) -> list[Any]:
        self.source.reaching(index, values)
        return [values[name] for name in self._with_mask(self.source.manifest.groups[index]).inputs]

    def write(self, index: int, path: Path) -> None:
        from compilespec.graphs.onnx.padding import skip_padding
        from compilespec.graphs.onnx.pipeline import rewrite_group

        def skip(model: Any) -> Any:
            model, skipped = skip_padding(model, entry.inputs.index(self._mask), probes, returned)
            path.with_name("skipped.json").write_text(json.dumps(skipped))
            return model

        plain, exported, probes = self.source.manifest, self.source.onnx_file(index), []
        entry, passed_on = (
            self._with_mask(plain.groups[index]),
            {n for each in plain.groups for n in each.inputs},
        )
        returned = [n for n, name in enumerate(entry.outputs) if name in set(plain.results) - passed_on]
        for values in self._probes:
            with contextlib.suppress(Exception):  # The model takes no such sizes.
                probes.append(self.reaching(index, values))
        log.info("Leaving the padding out")
        with (
            failing_as("compile-failed", "cannot skip this model's padding", SKIP, passing=(OSError,)),
            quietly(),
        ):
            rewrite_group(exported, path, skip=skip)

    @functools.cached_property
    def _made_up(self) -> list[list[Any]]:
        return list(unlike_inputs(self.files.job.program, self.files.job.input_set))

    @functools.cached_property
    def _probes(self) -> list[dict[str, Any]]:
        job, names = self.files.job, self.files.interface.inputs
        given = (zip(names, calls.lowered(job.input_set, each), strict=True) for each in self._made_up)
        return [job.program.weights() | dict(each) for each in given]

    def faults(self, reference: Reference) -> list[Diagnostic]:
        """Runs the job with and without skipping, on its own backend, under masks of every kind."""

        def write(path: Path) -> None:
            job = self.files.job
            plain, skipping = (each.compile(job.devices[0]) for each in (self.source, self))
            evaluator, errors = evaluator_of(job), []
            for inputs in self._padded():
                with contextlib.suppress(SpecError):  # The model takes no such inputs.
                    values = list(inputs.values())
                    sample = Sample(
                        MADE_UP, MADE_UP, inputs, plain.call(values, reference.state), reference.state
                    )
                    errors.append(float("inf"))  # unless the other gives a result too
                    errors[-1] = evaluator.compare(sample, [skipping.call(values, sample.state)]).relative
            path.write_text(json.dumps(max(errors, default=None)))

        if not any(each.products for each in self.skipped):
            return []
        spec = self.files.job.spec
        parts = self.key, self.files.backend_key, spec.verify.outputs, "proof"
        found = json.loads(self.files.cache.file(make_key(*parts), "error.json", write).read_text())
        compute = spec.precision.compute
        if found is not None and found <= (_UNCHANGED if compute == "float32" else rounding_error(compute)):
            return []
        message = (
            "the model fails on made-up inputs with padding, so nothing shows that skipping it is safe"
            if found is None
            else f"this model's padding reaches its real positions: skipping it moves them by {found:.2g}"
        )
        return [error("wrong-result", message, SKIP, hint="leave it out")]

    def _padded(self) -> Iterator[dict[str, Any]]:
        ports = self.files.job.input_set.model.inputs
        for values in self._made_up:
            inputs = {str(port.name): value for port, value in zip(ports, values, strict=True)}
            given = to_numpy(inputs[self._mask])
            for mask in _masks(*given.shape):
                yield inputs | {self._mask: mask.astype(given.dtype)}


def _masks(rows: int, length: int) -> Sequence[Any]:
    """Gives padding at the end, at the start, in the middle, and throughout the first row."""
    lengths = np.fromiter(itertools.islice(itertools.cycle([length // 2 or 1, length]), rows), int)
    at_end = np.arange(length) < lengths[:, None]
    empty = at_end & (np.arange(rows) > 0)[:, None]
    return at_end, at_end[:, ::-1], np.broadcast_to(np.arange(length) % 3 != 1, at_end.shape), empty
