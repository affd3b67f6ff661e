"""A user's own function as the metric."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted
from compilespec.model.wording import list_some

# Of `got`, `expected` and `inputs`, which are NumPy arrays by name. It returns a distance.
MetricFunction = Callable[[dict[str, Any], dict[str, Any], dict[str, Any]], Any]
_CONTRACT = "it is called as function(got, expected, inputs), with dicts of arrays, and returns one number"


def name_of(function: object) -> str:
    wrapped = getattr(function, "func", function)  # of a partial
    return str(getattr(wrapped, "__name__", type(wrapped).__name__))


def metric_faults(function: object) -> Iterator[Diagnostic]:
    if function is not None and not callable(function):
        hint = "a built-in one is chosen by `metric` in the spec"
        yield error("bad-metric", f"the metric must be a function, not {quoted(function)}", hint=hint)


def call_metric(function: MetricFunction, *arguments: dict[str, Any]) -> float:
    """Calls a user's metric. A NaN becomes infinity, as it would otherwise pass any tolerance."""
    name, (got, _, inputs) = name_of(function), arguments
    try:
        value = function(*arguments)
    except SpecError:
        raise
    except Exception as fault:  # The user's function may raise anything.
        hint = f"{_CONTRACT}; the outputs are {list_some(got)}, and the inputs {list_some(inputs)}"
        message = f"the metric {name} raised {type(fault).__name__}: {fault}"
        raise SpecError(error("bad-metric", message, hint=hint)) from fault
    number = value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value
    if not hasattr(number, "__float__") or hasattr(number, "shape"):
        what = f"an array of shape {list(number.shape)}" if hasattr(number, "shape") else quoted(value)
        raise SpecError(error("bad-metric", f"the metric {name} returned {what}", hint=_CONTRACT))
    return math.inf if math.isnan(number) else float(number)
