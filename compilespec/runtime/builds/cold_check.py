"""Compares each cold compile with the reference, on sample inputs.

The samples and the reference's results are cached, so a compile with other options needs no framework.
"""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from compilespec.runtime.backends import is_installed
from compilespec.runtime.backends.compiling import COMPILE, CompiledJob
from compilespec.runtime.builds import samples
from compilespec.runtime.builds.cut import Cut, JobFiles
from compilespec.runtime.cache import make_key
from compilespec.runtime.compare import sample_inputs
from compilespec.runtime.formats import Program
from compilespec.runtime.noise import reason
from compilespec.runtime.runner import SampleCheck

log = logging.getLogger(__name__)

State = Callable[[], Mapping[str, Any]]


def check_once(
    cut: Cut, compiled: CompiledJob, state: State, are_own: bool, remedy: samples.Remedy
) -> SampleCheck:
    """`are_own` says that the program's samples came from its author."""
    files, job = cut.files, cut.files.job

    def compared() -> SampleCheck:
        log.info("Comparing with the reference")
        file, origin = sample_file(files, are_own)
        if file is None:
            return samples.not_compared(origin)
        sample = samples.read_sample(file, job.input_set.model.inputs, files.interface)
        return samples.check_samples(
            job, files.interface, [compiled], [sample], state(), origin=origin, tolerance=None, remedy=remedy
        )

    def write(path: Path) -> None:
        path.write_text(json.dumps(compared()))

    key = make_key(cut.key, files.backend_key, COMPILE.key(job.spec), job.devices, are_own)
    return SampleCheck(*json.loads(files.cache.file(key, "compared.json", write).read_text()))


def sample_file(files: JobFiles, are_own: bool) -> tuple[Path | None, str]:
    """One sample, and where its inputs are from. Or none, and why."""
    program: Program = files.job.program
    if program.is_random:
        return None, samples.RANDOM
    if program.model.format == "onnx" and not is_installed("onnxruntime"):
        return None, "the reference takes onnxruntime, which is not installed"

    def write(path: Path) -> None:
        try:
            values, is_seeded = sample_inputs(program, files.job.input_set, are_own)
            sample = samples.Sample(values, program.reference(values))
            samples.write_sample(path.with_name("sample.npz"), program.model.inputs, sample)
            path.write_text(samples.MADE_UP if is_seeded or not are_own else samples.OWN, "utf-8")
        except OSError:
            raise
        except Exception as exception:  # The model may raise anything on inputs that were made up.
            path.write_text(f"the model fails on sample inputs: {reason(exception)}", "utf-8")

    origin = files.cache.file(make_key(files.key, "sample", are_own), "origin.txt", write)
    file = origin.with_name("sample.npz")
    return file if file.exists() else None, origin.read_text("utf-8")
