"""The `quantize` stage of one job. It starts from the exported groups, so it never exports again."""

import dataclasses
import functools
import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.builds.cut import Cut
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.formats import int8
from compilespec.runtime.formats.int8.calibration import batches_for, digests_of
from compilespec.runtime.manifest import GroupEntry, JobManifest
from compilespec.runtime.noise import quietly, reason
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)


class QuantizedCut(Cut):
    def __init__(self, source: Cut, spec: CompileSpec, cache: Cache, also_kept: Collection[str] = ()) -> None:
        """A trial has a `cache` of its own for the quantised files, and keeps more operators, by address."""
        super().__init__(source.files, source.plan)
        self.source, self.cache, self._settings = source, cache, int8.QUANTIZE.of(spec).quantization
        self._files = self._settings.calibration if self._settings.activations == "static" else ()
        self._digests = digests_of(self._files)
        self._kept = {*int8.kept_operators(source.files.job.input_set.model, self._settings), *also_kept}
        self.key = make_key(
            source.key,
            sorted(also_kept),
            int8.QUANTIZE.key(spec) | {".".join(int8.CALIBRATION): self._digests},
        )

    @functools.cached_property
    def tallies(self) -> dict[int, int8.Tally]:
        """By the position of each group that the backend has."""
        compiled = (index for index, entry in enumerate(self.source.manifest.groups) if entry.compiled)
        return {
            index: int8.Tally(**json.loads(self.onnx_file(index).with_name("tally.json").read_text()))
            for index in compiled
        }

    @functools.cached_property
    def manifest(self) -> JobManifest:
        def marked(entry: GroupEntry, tally: int8.Tally | None) -> GroupEntry:
            if tally is None or not tally.int8:
                return entry
            mode = self._settings.activations
            integers = tally.integers if any(each == mode for _, each in tally.int8) else {}
            return dataclasses.replace(entry, has_int8=True, activations=mode, integers=integers)

        plain, model = self.source.manifest, self.files.job.input_set.model
        return dataclasses.replace(
            plain,
            groups=[marked(entry, self.tallies.get(index)) for index, entry in enumerate(plain.groups)],
            outcomes=[*plain.outcomes, *int8.outcomes_of(model, self._settings, list(self.tallies.values()))],
            calibration=self._digests,
        )

    def program(self, index: int) -> Any:
        if self.source.manifest.groups[index].compiled:
            raise TypeError("a quantised group has only its `onnx_file`")
        return self.source.program(index)

    def onnx_file(self, index: int) -> Path:
        def write(path: Path) -> None:
            from compilespec.runtime.formats.int8 import rewrite

            exported, settings = self.source.onnx_file(index), self._settings
            log.info("Quantising")
            try:
                with quietly():
                    model = rewrite.load_group(exported, settings.activations)
                    tally = rewrite.quantize(model, settings, self._kept, lambda: self._ranges(index, model))
                    rewrite.save_group(model, path)
            except (SpecError, OSError):
                raise
            except Exception as exception:  # The model may fail on a calibration file, in any way.
                message = f"cannot quantise this model: {reason(exception)}"
                raise SpecError(error("compile-failed", message, int8.WEIGHTS)) from exception
            path.with_name("tally.json").write_text(json.dumps(vars(tally)))

        if not self.source.manifest.groups[index].compiled:
            return self.source.onnx_file(index)
        return self.file([index], "model.onnx", write)

    def _ranges(self, index: int, model: Any) -> int8.Ranges:
        def write(path: Path) -> None:
            from compilespec.runtime.formats.int8.rewrite import measure_ranges

            log.info("Calibrating")
            batches = (self.source.reaching(index, values) for values in self._calibration_values)
            path.write_text(json.dumps(measure_ranges(model, batches)))

        ranges: int8.Ranges = json.loads(
            self.source.file([index, self._digests], "ranges.json", write).read_text()
        )
        return ranges

    @functools.cached_property
    def _calibration_values(self) -> list[dict[str, Any]]:
        files = self.files
        state = files.job.program.weights() if files.state_names else {}
        batches = batches_for(self._files, files.job.input_set)
        return [state | dict(zip(files.interface.inputs, each, strict=True)) for each in batches]
