"""The tolerance that a command works to, and the one that it leaves in a spec."""

import dataclasses
import decimal
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import rounding_error
from compilespec.accuracy.own_metric import MetricFunction, name_of
from compilespec.core.diagnostics import Diagnostic, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.spec.compile_spec import CompileSpec

_MARGIN = 1.25  # for a backend that rounds a little differently, and for batches a little unlike these
_TWO_DIGITS_UP = decimal.Context(prec=2, rounding=decimal.ROUND_UP)


def positive(name: str, value: Any, command: str) -> Iterator[Diagnostic]:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        yield error(
            "bad-value", f"the {name} must be a finite number above 0, not {quoted(value)}", file=command
        )


def with_built_in_tolerance(
    spec: CompileSpec, function: MetricFunction, tolerance: float, found: Iterable[Comparison]
) -> tuple[CompileSpec, dict[KeyPath, list[str]]]:
    """Sets `tolerance` to what the batches met by the spec's own metric, as a spec cannot name a function."""
    worst = max(each.built_in for each in found)
    if not math.isfinite(worst):
        return spec, {}
    bound = _TWO_DIGITS_UP.create_decimal(f"{max(worst * _MARGIN, rounding_error('float32')):.6g}")
    why = (
        f"tuned with the metric {name_of(function)}, to {tolerance:g}; a launch checks {spec.metric} "
        f"instead, whose worst value on these batches was {worst:.2g}"
    )
    return dataclasses.replace(spec, tolerance=float(bound)), {("tolerance",): [why]}
