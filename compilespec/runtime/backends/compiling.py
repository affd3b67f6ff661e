"""The `compile` stage: hands a job's groups to the backend, and says what came back."""

import dataclasses
import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from compilespec.core.declare.dynamic import plain
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.model.wording import RUNS_THE_REST, list_some
from compilespec.runtime.arrays import is_array, to_numpy, to_torch
from compilespec.runtime.backends import FOR_THE_REST, find_backend
from compilespec.runtime.backends.protocol import Backend, Compiled, Group, Target
from compilespec.runtime.jobs import Reads
from compilespec.runtime.manifest import GroupEntry, JobManifest, list_kinds
from compilespec.runtime.noise import reason
from compilespec.runtime.report import Outcome
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)

COMPILE = Reads("backend", "backend_options", "devices", "precision.compute")
_ACTIVATIONS = ("quantization", "activations")
Groups = Callable[[int, Target], Group]  # by position in the manifest


class _Link(NamedTuple):
    entry: GroupEntry
    target: Target
    compiled: Compiled
    convert: Callable[[Any], Any]  # to the kind of array that it takes
    freed: list[str]


class CompiledJob:
    """A job's groups, compiled for one device. They run in order, for one call at a time."""

    def __init__(
        self,
        settings: CompileSpec,
        backend: Backend,
        manifest: JobManifest,
        groups: Groups,
        device: str,
        use_cache: bool,
    ) -> None:
        self._settings, self.manifest = settings, manifest
        self._lock = threading.Lock()
        self._links: list[_Link] = []
        compute = settings.precision.compute
        rest, rest_options = FOR_THE_REST[manifest.format]
        rest_device = device if backend.arrays == "torch" == manifest.format else "cpu"
        for index, (entry, freed) in enumerate(zip(manifest.groups, manifest.last_uses(), strict=True)):
            is_lowered = compute != "float32" and compute in entry.float_types
            is_lowered &= entry.compiled or manifest.format == "torch"  # The other rounds through casts.
            target = Target(
                device=device if entry.compiled else rest_device,
                precision=compute if is_lowered else "float32",
                keeps_float32=is_lowered and "float32" in entry.float_types,
                options=plain(settings.backend_options) if entry.compiled else rest_options,
                shares_threads=len(manifest.groups) > 1,
                use_cache=use_cache,
                activations=entry.activations,
            )
            runs_on = backend if entry.compiled else find_backend(rest)
            log.info("Compiling step %d of %d for %s", index + 1, len(manifest.groups), target.device)
            try:
                compiled = runs_on.compile(groups(index, target), target)
            except Exception as exception:
                raise SpecError(self._compile_fault(entry, exception)) from exception
            convert = (
                to_numpy if runs_on.arrays == "numpy" else functools.partial(to_torch, device=target.device)
            )
            self._links.append(_Link(entry, target, compiled, convert, freed))

    @property
    def stray_device(self) -> str | None:
        """Where the backend put a group, if that is not where it was told to."""
        devices = ((link.compiled.device, link.target.device) for link in self._links)
        return next((found for found, wanted in devices if found not in (None, wanted)), None)

    def outcomes(self, devices: tuple[str, ...]) -> Iterator[Outcome]:
        """`devices` are all that the job is on."""
        settings = self._settings
        yield from self.manifest.outcomes
        is_readable = all(link.compiled.device for link in self._links)
        note = "the best device present" if devices != settings.devices else ""
        yield Outcome(("devices",), devices, "measured" if is_readable else "handed-over", note)

        path, compute = ("precision", "compute"), settings.precision.compute
        for entry, target, compiled, *_ in self._links:
            if compiled.precision not in (None, target.precision):
                note = f"{self._describe(entry)} computes in {compiled.precision} on {target.device}"
                yield Outcome(path, compiled.precision, "read-back", note)
            elif compiled.precision is None and target.precision == compute:
                yield Outcome(path, None, "handed-over")

        yield from self._of_integers()

        groups = [link.compiled for link in self._links if link.entry.compiled]
        if not settings.backend_options:
            yield Outcome(("backend_options",))
        for name in settings.backend_options:
            if not groups:
                yield Outcome(("backend_options", name), note="the backend compiles nothing")
            for compiled in groups:
                if name in compiled.idle_options:
                    yield Outcome(("backend_options", name), note=compiled.idle_options[name])
                elif name in compiled.options:
                    yield Outcome(("backend_options", name), compiled.options[name], "read-back")
                else:
                    yield Outcome(("backend_options", name), None, "handed-over")

    def _of_integers(self) -> Iterator[Outcome]:
        links = [link for link in self._links if link.entry.integers]
        wanted, found = Counter[str](), Counter[str]()
        for link in links:
            if link.compiled.count_integers is None:
                yield Outcome(_ACTIVATIONS, None, "handed-over")
                return
            wanted += Counter(link.entry.integers)
            found += Counter(link.compiled.count_integers()) & Counter(link.entry.integers)
        if links:
            mode = links[0].target.activations
            actual = mode if found == wanted else f"partly {mode}" if found else "float"
            note = f"{self._settings.backend} runs {list_kinds(found, of=wanted)} as integers"
            yield Outcome(_ACTIVATIONS, actual, "read-back", note)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The model's results, mutations first, each as whichever kind of array produced it."""
        values = {**self.manifest.literals, **inputs}
        with self._lock:
            for entry, target, compiled, convert, freed in self._links:
                try:
                    outputs = compiled.run([convert(values[name]) for name in entry.inputs])
                    if is_array(outputs):  # Its rows would pass for the outputs.
                        raise TypeError(
                            "the backend's `run` must return a sequence of outputs, not one array"
                        )
                    values.update(zip(entry.outputs, outputs, strict=True))
                except Exception as exception:
                    raise SpecError(self._call_fault(entry, target, exception)) from exception
                for name in entry.numbers:
                    if is_array(values[name]):
                        values[name] = values[name].item()
                for name in freed:
                    del values[name]
        return [values[name] for name in self.manifest.results]

    def _compile_fault(self, entry: GroupEntry, exception: Exception) -> list[Diagnostic]:
        rest = RUNS_THE_REST[self.manifest.format]
        hint = f"add the operator that it names to fusion.blocklist, to have {rest} run it"
        if isinstance(exception, SpecError):
            return [
                dataclasses.replace(fault, path="backend", hint=hint)
                if fault.code == "export-failed"
                else fault
                for fault in exception.diagnostics
            ]
        message = f"{self._describe(entry)} cannot compile {list_some(entry.operators)}: {reason(exception)}"
        return [error("compile-failed", message, ("backend",), hint=hint if entry.compiled else None)]

    def _call_fault(self, entry: GroupEntry, target: Target, exception: Exception) -> Diagnostic:
        why = reason(exception)
        lacks_kernel = target.precision != "float32" and ("Half" in why or "BFloat16" in why)
        hint = "add that operator to precision.keep_fp32" if lacks_kernel else None
        operators = entry.operators
        where = (
            f"somewhere from {operators[0]} to {operators[-1]}"
            if len(operators) > 1
            else list_some(operators)
        )
        message = f"{self._describe(entry)} failed ({where}): {why}"
        return error("call-failed", message, ("backend",), hint=hint)

    def _describe(self, entry: GroupEntry) -> str:
        return self._settings.backend if entry.compiled else RUNS_THE_REST[self.manifest.format]
