"""Says why each entry is there, in the author's own names."""

import math
from collections.abc import Mapping

from compilespec.graphs.statistics import Operator, OperatorStats, Symptom
from compilespec.model.wording import describe_node
from compilespec.tuning.float16.places import Place
from compilespec.tuning.result import Finding
from compilespec.tuning.source import origin_of

_LONG_CHAIN = 128  # of additions, each to the one before


def explain(
    place: Place,
    path: str,
    statistics: Mapping[Operator, OperatorStats],
    error_without: float,
    failure: str | None,
    is_refused_without: bool,
) -> Finding:
    """Says why a place is kept. `error_without` and `failure` are from the trial that lacked it alone."""
    symptoms = {
        operator: symptom
        for operator in place.operators
        if (symptom := statistics[operator].symptom or statistics[operator].running_sum)
    }
    if symptoms:
        cause = max(symptoms, key=symptoms.__getitem__)
        in_each_layer = (
            each
            for each in symptoms
            if (each.node.op, symptoms[each].kind) == (cause.node.op, symptoms[cause].kind)
        )
        operator = max(in_each_layer, key=lambda each: symptoms[each].severity)
        symptom = symptoms[operator]
    else:
        operator = max(place.operators, key=lambda each: statistics[each].gives)
        symptom = _unsuspected(place, statistics[operator], failure, is_refused_without)
    node, stats = operator.node, statistics[operator]
    reason = f"{describe_node(node)} {symptom.text}"
    if not symptoms and math.isfinite(error_without) and not is_refused_without:
        reason += f"; without this entry the error is {error_without:.2g}"
    peak = max(stats.gives, stats.reads)
    return Finding(
        selector=place.selector, path=path, kind=symptom.kind, reason=reason, peak=peak, **origin_of(node)
    )


def _unsuspected(place: Place, stats: OperatorStats, failure: str | None, is_refused: bool) -> Symptom:
    """Gives a symptom for a place that the statistics did not point to."""
    if is_refused:
        return Symptom(True, 0.0, "overflow", "has a weight or a constant beyond the range")
    if failure:
        return Symptom(True, 0.0, "unsupported", f"cannot run in 16 bits: {failure}")
    members = set(place.operators)
    chained = sum(not members.isdisjoint(operator.producers) for operator in place.operators)
    length = max(stats.length, chained)
    if stats.is_long_reduction or chained >= _LONG_CHAIN:
        return Symptom(True, 0.0, "reduction", f"adds up {length:,} values to {stats.gives:.2g}")
    return Symptom(True, 0.0, "rounding", f"needs more digits, at values up to {stats.gives:.2g}")
