"""A spec and a model that have passed the checks: compiling their variants, and running calls on them."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.keypath import format_path
from compilespec.core.settings import locate
from compilespec.model.plan import make_plan
from compilespec.runtime import calls
from compilespec.runtime.accuracy import relative_error
from compilespec.runtime.arrays import as_type, is_array, to_torch
from compilespec.runtime.backends import find_backend
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.devices import resolve_devices
from compilespec.runtime.findings import make_report
from compilespec.runtime.input_sets import input_sets_of
from compilespec.runtime.interface import Interface
from compilespec.runtime.noise import reason, tracing_lock
from compilespec.runtime.report import Report, warnings_of
from compilespec.runtime.source import Source
from compilespec.runtime.variant import Variant, tool_versions
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)

_MOST_SIGNATURES = 4096  # remembered; a server with dynamic shapes may see many more


class Deployment:
    def __init__(
        self,
        spec: CompileSpec,
        source: Source,
        *,
        strict: bool,
        cache: bool,
        is_lazy: bool,
        warned: Sequence[Diagnostic],
    ) -> None:
        """`warned` holds what the checks have told the user already."""
        self.spec, self.source = spec, source
        self._strict = strict
        self._warned = {(each.path, each.code == "substituted") for each in warned}
        self._cache = Cache(cache, is_shared=cache and source.digest is not None)
        self._backend = find_backend(spec.backend)
        self._plan = make_plan(source.model, spec.fusion)
        present = self._backend.find_devices()
        self.variants = []
        for input_set in input_sets_of(spec, source.model):
            in_force = spec.for_profile(input_set.profile)
            devices = resolve_devices(in_force.devices, present, self._backend.devices)
            self.variants.append(
                Variant(in_force, input_set, devices, spec.path_in_force(input_set.profile, "devices"))
            )
        self._variant_of: dict[tuple[Any, ...], Variant] = {}
        self._compiling = threading.RLock()
        self._writing = threading.Lock()
        self._is_lazy = is_lazy
        self._announce()
        if not is_lazy:
            self._compile(self.variants)

    @property
    def report(self) -> Report:
        return make_report(self.spec, self.source.model, self._plan, self.variants, self._is_lazy)

    def _announce(self) -> None:
        """Tell the user of each warning once. Under `strict`, raise for as long as there is one."""
        found = [
            each
            for each in warnings_of(self.report)
            if (each.path, each.code == "substituted") not in self._warned
        ]
        faults, self._cache.warnings = self._cache.warnings, []
        if found or faults:
            with tracing_lock:  # a thread that is tracing has warnings switched off
                raise_or_warn(faults)  # no setting is at fault, so `strict` does not apply
                raise_or_warn(locate(self.spec, found), self._strict)
        self._warned.update((each.path, each.code == "substituted") for each in found)

    def _compile(self, variants: Sequence[Variant]) -> None:
        with self._compiling:
            waiting = [variant for variant in variants if not variant.is_ready]
            for variant in waiting:
                if not variant.replicas:
                    variant.compile(self._backend, self.source, self.interface, self._plan, self._cache)
            self._announce()
            for variant in waiting:
                variant.is_ready = True

    @cached_property
    def interface(self) -> Interface:
        with self._compiling:
            return self._find_interface()

    def _find_interface(self) -> Interface:
        """It takes torch to work out, so it is cached."""
        if self.source.is_loaded or self._cache.folder is None:
            return Interface.of(self.source.program)

        def write(path: Path) -> None:
            interface = Interface.of(self.source.program)
            path.write_text(json.dumps(interface.to_dynamic() if interface.is_portable else None))

        key = make_key("interface", self.source.digest, tool_versions())
        stored = json.loads(self._cache.file(key, "interface.json", write).read_text())
        if stored is None or self.source.is_loaded:
            return Interface.of(self.source.program)
        return Interface.from_dynamic(stored)

    @cached_property
    def _state(self) -> dict[str, Any]:
        """The buffers that calls change. Every input set and replica shares them, as one model's."""
        from compilespec.runtime.programs import weights_of

        weights = weights_of(self.source.program)
        return {name: weights[name].detach().clone() for name in self.interface.state}

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        values = self.interface.flatten(self.source.model.inputs, args, kwargs)
        return self.interface.result.build(map(calls.converter(values), self.call_flat(values)))

    def call_flat(self, values: Sequence[Any], variant: Variant | None = None) -> list[Any]:
        """From a value for each of the model's inputs to one for each output."""
        values = calls.checked(self.source.model.inputs, values)
        variant = variant or self._choose(values)
        if not variant.is_ready:
            self._compile([variant])
        with self._writing if self.interface.writes else contextlib.nullcontext():
            return self._run(variant, values)

    def _choose(self, values: Sequence[Any]) -> Variant:
        signature = calls.signature(values)
        if variant := self._variant_of.get(signature):
            return variant
        faults = []
        for variant in sorted(self.variants, key=lambda each: each.input_set.freedom):
            mismatches = variant.input_set.mismatches(values, variant.spec.precision)
            if not mismatches:
                if len(self._variant_of) < _MOST_SIGNATURES:
                    self._variant_of[signature] = variant
                return variant
            faults.append((variant.input_set, "; ".join(mismatches)))
        nearest, why = min(faults, key=lambda fault: len(fault[1]))
        if len(faults) == 1:
            path = nearest.path if nearest.entries else ()
            raise SpecError(
                error("call-mismatch", f"the call does not fit: {why}", path, hint=f"expected {nearest}")
            )
        message = (
            f"the call fits none of the {len(faults)} input sets; for {format_path(nearest.path)}, {why}"
        )
        raise SpecError(
            error("call-mismatch", message, ("profiles",), hint="add an input set for these shapes")
        )

    def _run(self, variant: Variant, values: Sequence[Any]) -> list[Any]:
        interface = self.interface
        given = dict(zip(interface.inputs, values, strict=True))
        for name in interface.writes:
            calls.require_writable(name, given.get(name))
        state = self._state if interface.state else {}
        inputs = variant.input_set.converted(values, variant.spec.precision)
        results = variant.next_replica().run({**state, **dict(zip(interface.inputs, inputs, strict=True))})
        written, outputs = results[: len(interface.writes)], results[len(interface.writes) :]
        if self.spec.tolerance is not None and variant.error is None:
            variant.error = self._measure(variant, values, state, outputs, self.spec.tolerance)
        # Copied first, because one result may be a view of what another overwrites.
        for name, value in zip(interface.writes, [to_torch(value).clone() for value in written], strict=True):
            if name in state:
                state[name] = value
            else:
                calls.write_into(given[name], value)
        return outputs

    def _measure(
        self,
        variant: Variant,
        values: Sequence[Any],
        state: Mapping[str, Any],
        outputs: Sequence[Any],
        tolerance: float,
    ) -> float:
        from compilespec.runtime.programs import run_flat

        log.info("Comparing with eager float32")
        inputs = [
            as_type(to_torch(value), port.type.dtype) if is_array(value) else value  # type: ignore[union-attr]
            for port, value in zip(self.source.model.inputs, values, strict=True)
        ]
        program = self.source.program
        try:
            expected = run_flat(program, inputs, state)
        except Exception as exception:
            message = f"cannot compare with eager float32, which fails on this call: {reason(exception)}"
            raise SpecError(error("call-failed", message, ("tolerance",))) from exception
        found = relative_error(outputs, expected)
        if found > tolerance:
            message = f"the error against eager float32 is {found:.3g}, beyond the tolerance of {tolerance:g}"
            is_reduced = variant.spec.precision.compute != "float32"
            hint = "`compilespec tune` finds the operators to keep in float32" if is_reduced else None
            raise SpecError(error("tolerance-exceeded", message, ("tolerance",), hint=hint))
        return found
