"""The conformance suite for backends. It needs torch, which makes its models and gives the right results."""

import dataclasses
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from compilespec.accuracy.evaluator import rounding_error
from compilespec.api.running import build, dump
from compilespec.api.validating import validate
from compilespec.core.diagnostics import Diagnostic, SpecError, SpecWarning, error, has_errors
from compilespec.core.load.layers import Overrides, read_settings
from compilespec.core.text.text_file import TextFile
from compilespec.core.text.writing import to_json
from compilespec.launching import launch
from compilespec.runtime.backends import find_backend, lacking_packages
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.runtime.libraries import reason
from compilespec.runtime.runner import Runner
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Precision

__all__ = ["check_backend"]

log = logging.getLogger(__name__)

_THREADS, _CALLS = 4, 200


def check_backend(name: str, *, overrides: Overrides = ()) -> list[Diagnostic]:
    """Run tiny models on a backend, and list what it gets wrong. The list is empty if all is well.

    Each fault's `path` names the check that found it. `overrides` are as for `load`, and give the spec that
    it is tested with such settings as `backend_options` or `devices`.
    """
    file = TextFile("the suite's spec.json", to_json({"backend": name, "devices": ["any"]}))
    spec, found = read_settings(CompileSpec, file, overrides=overrides)
    if spec is None or has_errors(found := validate(spec, host=True)):
        return found
    backend = find_backend(spec.backend)
    if lacking := lacking_packages(spec.backend, backend, "torch"):
        return lacking
    with scratch_folder() as folder:
        (folder / "suite").mkdir()  # `build` locks the folder that it writes in, and this one is locked.
        return [*found, *_Suite(spec, backend, folder / "suite").faults()]


class _Suite:
    def __init__(self, spec: CompileSpec, backend: Backend, folder: Path) -> None:
        from compilespec.graphs.torch import probes

        self._spec, self._backend, self._folder, self._probes = spec, backend, folder, probes
        self._random = np.random.default_rng(0)
        self._plain, self._example = probes.one_output(), self._floats()

    def faults(self) -> Iterator[Diagnostic]:
        """Runs the checks. If the plainest model fails, that is the only fault, as the rest would follow."""
        if first := self._faults_of("results", self.results):
            yield from first
            return
        for check in (
            self.overwriting,
            self.threads,
            self.read_back,
            self.dynamic_sizes,
            self.dtypes,
            self.several_outputs,
            self.build,
        ):
            yield from self._faults_of(check.__name__.replace("_", "-"), check)

    def _faults_of(self, name: str, check: Callable[[], Iterator[str]]) -> list[Diagnostic]:
        log.info("Checking %s", name.replace("-", " "))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SpecWarning)
            try:
                messages = list(check())
            except SpecError as refusal:
                messages = [each.message for each in refusal.diagnostics]
            except Exception as exception:
                messages = [reason(exception)]
        told = (each.message.diagnostic for each in caught if isinstance(each.message, SpecWarning))
        # A launch hides a fault by leaving the operator to torch, and says so.
        messages += (each.message for each in told if each.code in ("left-to-torch", "wrong-result"))
        return [error("nonconforming", each, name, file=self._spec.backend) for each in messages[:1]]

    def results(self) -> Iterator[str]:
        self._model = self._as_taken(self._plain.exported(self._example))
        self._runner = self._launch(self._model, replicas=2)
        if self._runner.report["backend"].status != "confirmed":
            yield "it takes none of a MatMul, a ReLU and an addition"
        yield from self._compare(self._runner, self._plain, self._floats())

    def overwriting(self) -> Iterator[str]:
        given = self._floats()
        before, [first] = given.copy(), self._outputs(self._runner(given))
        kept = first.copy()
        for _ in range(2):  # one for each replica
            self._runner(self._floats())
        if not np.array_equal(first, kept):
            yield "a later call overwrote the result of an earlier one"
        if not np.array_equal(given, before):
            yield "a call changed its input"

    def threads(self) -> Iterator[str]:
        batches = [self._floats() for _ in range(_CALLS)]
        with ThreadPoolExecutor(_THREADS) as pool:
            found = list(pool.map(lambda each: self._outputs(self._runner(each))[0].copy(), batches))
        for outputs, batch in zip(found, batches, strict=True):
            for fault in _differences([outputs], self._plain.expected(batch), "float32"):
                yield f"with two replicas called from {_THREADS} threads, {fault}"

    def read_back(self) -> Iterator[str]:
        for row in self._runner.report:
            if row.status == "substituted":
                yield f"{row.path} is read back as {row.actual!r}, where {row.requested!r} was asked for"
            elif row.status == "no-effect" and row.path.startswith("backend_options"):
                yield f"{row.path} has no effect: {row.note}"

    def dynamic_sizes(self) -> Iterator[str]:
        model = self._as_taken(self._plain.exported(self._example, is_dynamic=True))
        if not any(each.code == "unsupported" for each in validate(self._spec, model, host=True)):
            runner = self._launch(model)
            for rows in (self._probes.MOST_ROWS, 1, 2, 7, self._probes.MOST_ROWS):
                yield from (
                    f"with {rows} rows, {each}"
                    for each in self._compare(runner, self._plain, self._floats(rows))
                )

    def dtypes(self) -> Iterator[str]:
        probe, x = self._probes.other_types(), self._floats()
        inputs = x, self._random.integers(-(10**6), 10**6, x.shape), self._floats() > 0
        yield from self._compare(self._launch(self._as_taken(probe.exported(*inputs))), probe, *inputs)
        for compute in (each for each in self._backend.precisions if each != "float32"):
            spec = dataclasses.replace(self._spec, precision=Precision(compute=compute))  # type: ignore[arg-type]
            if not has_errors(validate(spec, self._model, host=True)):
                found = self._outputs(launch(spec, self._model, cache=False)(x))
                yield from (
                    f"in {compute}, {each}" for each in _differences(found, self._plain.expected(x), compute)
                )

    def several_outputs(self) -> Iterator[str]:
        probe = self._probes.several_outputs()
        yield from self._compare(
            self._launch(self._as_taken(probe.exported(self._example))), probe, self._floats()
        )

    def build(self) -> Iterator[str]:
        build(self._spec, self._model, self._folder / "built", cache=False)
        shipped = shutil.move(self._folder / "built", self._folder / "shipped")
        yield from self._compare(launch(self._spec, shipped, cache=False), self._plain, self._floats())

    def _floats(self, rows: int | None = None) -> Any:
        return self._random.standard_normal((rows or self._probes.ROWS, self._probes.WIDTH), np.float32)

    def _as_taken(self, program: Any) -> Any:
        if "torch" in optional(self._backend, "formats"):
            return program
        path = self._folder / f"{self._random.integers(2**62)}.onnx"
        dump(CompileSpec(backend="onnxruntime"), program, path)
        return path

    def _launch(self, model: Any, **changes: Any) -> Runner:
        return launch(dataclasses.replace(self._spec, **changes), model, cache=False)

    def _outputs(self, result: Any) -> list[Any]:
        return list(result.values() if isinstance(result, dict) else result)

    def _compare(self, runner: Runner, probe: Any, *inputs: Any) -> Iterator[str]:
        expected = probe.expected(*inputs)
        return _differences(self._outputs(runner(*inputs)), expected, "float32")


def _differences(found: Sequence[Any], expected: Sequence[Any], compute: str) -> Iterator[str]:
    for index, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        bound = rounding_error(compute) if wanted.dtype.kind == "f" else 0
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            yield f"output {index} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        elif not np.linalg.norm(got.astype(float) - wanted) <= bound * np.linalg.norm(wanted):
            yield f"output {index} is not what torch gives"
