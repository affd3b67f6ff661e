"""Checks of a spec against a model. Each module here holds one family of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic
from compilespec.model.checks.fp16 import Fp16Checker
from compilespec.model.checks.fusion import check_fusion
from compilespec.model.checks.inputs import check_input_set, largest_symbols
from compilespec.model.checks.selectors import check_selectors
from compilespec.model.checks.tracing import check_devices, check_training_mode
from compilespec.model.graph import Model
from compilespec.spec.rules.scopes import launched_scopes

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

_GUESSES = ("bad-op-name", "unfamiliar-op")


def check_model(spec: CompileSpec, model: Model) -> list[Diagnostic]:
    """Every fault, once, though several profiles may inherit the setting that has it."""
    found = [*check_training_mode(model.graph), *check_fusion(spec.fusion, model)]
    found += check_selectors(spec.precision.keep_fp32, model, ("precision", "keep_fp32"))
    fp16 = Fp16Checker(model)
    for index in launched_scopes(spec):
        found += _check_profile(spec, index, model, fp16)
    return list(dict.fromkeys(found))


def joined(earlier: Sequence[Diagnostic], from_model: Sequence[Diagnostic]) -> list[Diagnostic]:
    """One fault for each value. The model knows best what a stray name is, and earlier checks all else."""

    def value(diagnostic: Diagnostic) -> str:
        return re.sub(r"\]\.(op|module|module_class|node)$", "]", diagnostic.path)

    explained = {value(each) for each in from_model}
    kept = [each for each in earlier if each.code not in _GUESSES or value(each) not in explained]
    faulty = {value(each) for each in kept if each.severity == "error" and each.path}
    return kept + [each for each in from_model if value(each) not in faulty]


def _check_profile(
    spec: CompileSpec, index: int | None, model: Model, fp16: Fp16Checker
) -> Iterator[Diagnostic]:
    in_force = spec.for_profile(index)
    input_sets = () if index is None else spec.profiles[index].input_sets
    if index is not None:
        for number, entries in enumerate(input_sets):
            yield from check_input_set(entries, model, ("profiles", index, "input_sets", number))
    yield from check_devices(model.graph, in_force.devices, spec.path_in_force(index, "devices"))

    precision = in_force.precision
    kept_path = spec.path_in_force(index, "precision", "keep_fp32")
    if kept_path[0] == "profiles":
        yield from check_selectors(precision.keep_fp32, model, kept_path)
    if precision.compute == "float16":
        sizes = [largest_symbols(entries, model) for entries in input_sets or [()]]
        yield from fp16.check(precision, sizes, spec.path_in_force(index, "precision", "compute"))
