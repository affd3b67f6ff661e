"""Calibration: the lowest and the highest value of each activation that may be rounded."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.int8 import CALIBRATION, CONVOLUTION, MATMUL, Ranges
from compilespec.graphs.int8.sites import find_sites, integer_results
from compilespec.graphs.onnx.running import Session


def measure_ranges(model: ir.Model, batches: Iterable[tuple[str, Sequence[Any]]]) -> Ranges:
    """Measures them whatever is kept, on batches with their names. A MatMul's are for each channel."""
    model = model.clone()
    graph, sites = model.graph, [each for each in find_sites(model) if not each.objection]
    axes: dict[ir.Value, int | None] = dict.fromkeys(integer_results(graph, sites).values())
    axes |= {each.operand: None for each in sites if each.kind == CONVOLUTION}
    axes |= {each.operand: -1 for each in sites if each.kind == MATMUL}
    tape, ranges = ir.tape.Tape(graph), dict[str, Any]()
    watched = {str(value.name): axis for value, axis in axes.items()}
    graph.outputs[:] = [tape.op("Identity", [value]) for value in axes]
    session = Session.of(model, rounds=False)
    for batch, values in batches:
        results = session(values)
        if not any(each.size for each in results):
            raise _unfit(batch, "this batch is empty")
        for (name, axis), seen in zip(watched.items(), results, strict=True):
            rows = seen.reshape(-1, 1 if axis is None else max(seen.shape[axis], 1))
            found = np.stack([rows.min(0, initial=0), rows.max(0, initial=0)])
            if not np.isfinite(found).all():
                raise _unfit(batch, "it gives the model values that are not finite, which have no range")
            low, high = ranges.get(name, found)
            ranges[name] = np.stack([np.minimum(low, found[0]), np.maximum(high, found[1])])
    return {name: each.tolist() for name, each in ranges.items()}


def _unfit(batch: str, why: str) -> SpecError:
    return SpecError(error("bad-calibration", f"{batch}: {why}", CALIBRATION, hint="leave that batch out"))
