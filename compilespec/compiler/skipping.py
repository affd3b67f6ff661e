"""The `skip` stage of one job: leaves padding out of its groups, and shows that no real position changes."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compilespec.accuracy.arrays import to_numpy
from compilespec.accuracy.evaluator import Evaluator, rounding_error
from compilespec.accuracy.metrics import distance
from compilespec.accuracy.samples import MADE_UP, Sample
from compilespec.compiler.cut import Cut, RewrittenCut
from compilespec.compiler.made_up import unlike_inputs
from compilespec.compiler.reference import inputs_by_name
from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs import padding
from compilespec.model.outputs import SKIP, masked_axes
from compilespec.runtime import calls
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.cache import make_key
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.steps import GroupEntry, JobSteps
from compilespec.spec.compile_spec import CompileSpec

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
        return self.with_shapes(dataclasses.replace(entry, inputs=[*entry.inputs, self._mask]))

    @functools.cached_property
    def manifest(self) -> JobSteps:
        plain = self.source.manifest
        files = (self.onnx_file(index) for index, entry in enumerate(plain.groups) if entry.compiled)
        skipped = [padding.Skipped(*json.loads(each.with_name("skipped.json").read_text())) for each in files]
        outcomes = [*plain.outcomes, *padding.outcomes_of(skipped, self._mask)]
        steps = dataclasses.replace(plain, groups=list(map(self._with_mask, plain.groups)), outcomes=outcomes)
        if not any(each.matmuls for each in skipped):
            return steps

        key = make_key(self.key, self.files.backend_key, "proof")
        moved, zeroed = self.files.cache.value(key, "proof.json", lambda: self._compare(steps))
        _require_unchanged(moved, self.files.job.spec.precision.compute)
        return dataclasses.replace(steps, zeroed=zeroed)

    def reaching(self, index: int, values: dict[str, Any]) -> list[Any]:
        self.source.reaching(index, values)
        return [values[name] for name in self._with_mask(self.source.manifest.groups[index]).inputs]

    def write(self, index: int, path: Path) -> None:
        from compilespec.graphs.onnx.passes.padding import skip_padding
        from compilespec.graphs.onnx.pipeline import rewrite_group

        def skip(model: Any) -> Any:
            model, skipped = skip_padding(model, entry.inputs.index(self._mask), probes)
            path.with_name("skipped.json").write_text(json.dumps(skipped))
            return model

        entry = self._with_mask(self.source.manifest.groups[index])
        exported = self.source.onnx_file(index)
        probes = []
        for values in self._probes:
            with contextlib.suppress(Exception):  # The model takes no such sizes.
                probes.append(self.reaching(index, values))
        log.info("Rewriting the graph to skip padding")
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

    def _compare(self, steps: JobSteps) -> tuple[float | None, dict[str, Any]]:
        """Runs the job with and without skipping, on its own backend, under masks of every kind.

        Gives how far real positions move, and the mask's axes in each output whose padding is not computed.
        """
        files, job, model = self.files, self.files.job, self.files.job.input_set.model
        plain = self.source.compile(job.devices[0])
        skipping = CompiledJob(
            job, files.interface, files.backend, steps, self.group, job.devices[0], self.cache.is_enabled
        )
        spec = CompileSpec(backend=job.spec.backend, padding=job.spec.padding)  # Every output counts.
        evaluator, axes, errors, zeroed = Evaluator(spec, model), masked_axes(spec, model), [], {}
        state = {name: job.program.weights()[name] for name in files.state_names}
        for inputs in self._padded():
            with contextlib.suppress(SpecError):  # The model takes no such inputs.
                sample = Sample(MADE_UP, MADE_UP, inputs, plain.call(list(inputs.values()), state), state)
                errors.append(math.inf)  # unless the other gives a result too
                found = skipping.call(sample.values, state)
                errors[-1] = evaluator.compare(sample, [found]).relative
                for index, own in axes.items():
                    moved = distance(found.outputs[index], sample.expected.outputs[index], "relative_l2")
                    if moved > errors[-1] + _UNCHANGED:
                        zeroed[str(index)] = own or (0, 1)
        return max(errors, default=None), zeroed

    def _padded(self) -> Iterator[dict[str, Any]]:
        for values in self._made_up:
            inputs = inputs_by_name(self.files.job.input_set.model, values)
            given = to_numpy(inputs[self._mask])
            for mask in _masks(*given.shape):
                yield inputs | {self._mask: mask.astype(given.dtype)}


def _require_unchanged(moved: float | None, compute: str) -> None:
    if moved is None:
        message = "the model fails on generated inputs with padding, so skipping cannot be shown to be safe"
    elif moved > (_UNCHANGED if compute == "float32" else rounding_error(compute)):
        message = f"padding affects this model's results: skipping it changes the real tokens by {moved:.2g}"
    else:
        return
    raise SpecError(error("wrong-result", message, SKIP, hint="remove padding.skip"))


def _masks(rows: int, length: int) -> Sequence[Any]:
    """Gives padding at the end, at the start, in the middle, and throughout the first row."""
    lengths = np.fromiter(itertools.islice(itertools.cycle([length // 2 or 1, length]), rows), int)
    at_end = np.arange(length) < lengths[:, None]
    empty = at_end & (np.arange(rows) > 0)[:, None]
    return at_end, at_end[:, ::-1], np.broadcast_to(np.arange(length) % 3 != 1, at_end.shape), empty
