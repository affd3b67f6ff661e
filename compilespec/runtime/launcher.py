"""Runs every check, then puts the model on its backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, raise_or_warn
from compilespec.core.settings import check, locate
from compilespec.model.checks import check_model, joined
from compilespec.runtime.arrays import to_torch
from compilespec.runtime.checks import check_backend, check_host
from compilespec.runtime.deployment import Deployment
from compilespec.runtime.runner import Runner, located
from compilespec.runtime.source import is_module, open_source
from compilespec.spec.compile_spec import CompileSpec

_HANDLED_BY_LAUNCHING = "fixed-device"  # the model is moved to its devices


def launch(spec: CompileSpec, model: Any, *, strict: bool = False, cache: bool = True) -> Runner:
    if not is_module(model):
        return Runner(spec, deploy(spec, model, strict=strict, cache=cache))

    found = locate(spec, _check_spec(spec))
    raise_or_warn(found, strict)  # before tracing, which is slow
    from torch.utils._pytree import tree_map

    from compilespec.runtime.tracing import trace, trace_for

    if any(profile.input_sets for profile in spec.profiles):
        with located(spec):
            program = trace_for(model, spec)
        return Runner(spec, deploy(spec, program, strict=strict, cache=cache, warned=found))

    def deploy_for_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Deployment:
        program = trace(model, *tree_map(to_torch, (args, kwargs)))
        return deploy(spec, program, strict=strict, cache=cache, warned=found, is_late=True)

    return Runner(spec, deploy_for_call)


def deploy(
    spec: CompileSpec,
    model: Any,
    *,
    strict: bool,
    cache: bool,
    warned: Sequence[Diagnostic] = (),
    is_late: bool = False,
) -> Deployment:
    """`warned` holds what the user has been told already. `is_late` says that a call is waiting."""
    with located(spec):
        found = _check_spec(spec)
        try:
            source = open_source(model)
        except SpecError as refusal:
            raise SpecError([*found, *refusal.diagnostics]) from refusal.__cause__
        from_model = [each for each in check_model(spec, source.model) if each.code != _HANDLED_BY_LAUNCHING]
        found = locate(spec, joined(found, from_model))
        raise_or_warn([each for each in found if each not in warned], strict)
        return Deployment(
            spec, source, strict=strict, cache=cache, is_lazy=spec.lazy or is_late, warned=found
        )


def _check_spec(spec: CompileSpec) -> list[Diagnostic]:
    return [*check(spec), *check_backend(spec), *check_host(spec)]
