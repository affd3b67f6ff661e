"""One launch and its calls, from arrays by name to arrays by name: what the `run` command does."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from compilespec.model.graph import Model, TensorType
from compilespec.runtime.arrays import as_type, is_array, to_numpy
from compilespec.runtime.deployment import Deployment
from compilespec.runtime.launcher import deploy
from compilespec.runtime.report import Report
from compilespec.runtime.runner import located
from compilespec.spec.compile_spec import CompileSpec


@dataclass(frozen=True)
class Trial:
    report: Report
    outputs: dict[str, np.ndarray[Any, Any]]  # of the first call
    made_up: list[str]  # for each call on inputs that the user did not give, where they came from


def run_trial(
    spec: CompileSpec, model: Any, arrays: Mapping[str, Any] | None, *, strict: bool, cache: bool
) -> Trial:
    """Without `arrays`, every input set is called once, so that each is compiled and checked."""
    deployment = deploy(spec, model, strict=strict, cache=cache)
    with located(spec):
        if arrays is not None:
            described = deployment.source.model
            values = deployment.interface.flatten(described.inputs, (), by_input(arrays, described))
            outputs, made_up = deployment.call_flat(values), list[str]()
        else:
            outputs, made_up = _call_on_samples(deployment)
    result = deployment.interface.result
    names = [f"output_{index}" for index in range(len(outputs))]
    if len(result.keys) == len(outputs) and all(child.kind == "leaf" for child in result.children):
        names = [str(key) for key in result.keys]
    numeric = {
        name: np.asarray(to_numpy(value))
        for name, value in zip(names, outputs, strict=True)
        if is_array(value) or isinstance(value, int | float)
    }
    return Trial(deployment.report, numeric, made_up)


def _call_on_samples(deployment: Deployment) -> tuple[list[Any], list[str]]:
    source = deployment.source
    program = source.program
    from compilespec.runtime.samples import sample_inputs

    results, made_up = [], []
    for variant in deployment.variants:
        samples = sample_inputs(source.model, program, variant.input_set.example_shapes)
        results.append(deployment.call_flat(samples.values, variant))
        origin = "seeded random inputs" if samples.are_seeded else "the archive's sample inputs"
        made_up.append(origin if len(deployment.variants) == 1 else f"{origin} for {variant.input_set}")
    return results[0], made_up


def by_input(arrays: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """`numpy.savez` calls what it is given by position `arr_0`, `arr_1` and so on."""
    ports = {str(port.name): port for port in model.inputs}
    free = [name for name, port in ports.items() if port.type is not None and name not in arrays]
    named = {}
    for key, array in arrays.items():
        position = re.fullmatch(r"arr_([0-9]{1,9})", key)
        name = (
            free[int(position[1])] if position and key not in ports and int(position[1]) < len(free) else key
        )
        kind = ports[name].type if name in ports else None
        if not isinstance(kind, TensorType):
            named[name] = array.item() if array.ndim == 0 else array
        elif kind.dtype == "bfloat16" and array.dtype == np.float32:  # an .npz file cannot hold bfloat16
            named[name] = as_type(array, "bfloat16")
        else:
            named[name] = array
    return named
