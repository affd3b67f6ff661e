"""The specs that `--vary` makes of one, and those that `search` tries."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from compilespec.compiler.check import Checked
from compilespec.core.declare.dynamic import every_setting, revealed, secrets_in
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, raise_or_warn
from compilespec.core.keypath import overlaps, parse_path
from compilespec.core.load.layers import read_settings
from compilespec.core.report import show
from compilespec.core.text.text_file import TextFile
from compilespec.core.text.writing import flow_yaml, to_json
from compilespec.model.graph import Format
from compilespec.runtime.backends import backends_for
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Precision, Quantization

Vary = Mapping[str, Sequence[Any]]
MOST_VARIANTS = 256
THREAD_OPTIONS = {
    "onnxruntime": "intra_op_num_threads",
    "openvino": "INFERENCE_NUM_THREADS",
    "executorch": "threads",
}
_COMPUTE, _WEIGHTS, _ACTIVATIONS = "precision.compute", "quantization.weights", "quantization.activations"


def combinations(vary: Vary) -> list[dict[str, Any]]:
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise SpecError(
                error("bad-value", f"{key} needs a list of values, not {quoted(values)}", file="--vary")
            )
    if (count := math.prod(map(len, vary.values()))) > MOST_VARIANTS:
        message = f"these lists make {count:,} specs, and the limit is {MOST_VARIANTS}"
        raise SpecError(error("bad-value", message, file="--vary"))
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def varied(spec: CompileSpec, changes: Mapping[str, Any]) -> CompileSpec:
    """Changes a spec as `--set` would. A new backend gets the number of threads, and no other option."""
    if not changes:
        return spec
    if (backend := changes.get("backend", spec.backend)) != spec.backend:
        threads = threads_of(spec)
        options = {THREAD_OPTIONS[backend]: threads} if threads and backend in THREAD_OPTIONS else {}
        spec = dataclasses.replace(spec, backend_options=options)
    overrides = [f"{key}={flow_yaml(value)}" for key, value in changes.items()]
    file = TextFile("the spec.json", to_json(revealed(every_setting(spec))))
    changed, faults = read_settings(type(spec), file, overrides=overrides, defer_rules=True)
    if changed is None:
        raise SpecError(
            dataclasses.replace(each, file=str(each.file).replace("--set", "--vary", 1)) for each in faults
        )
    return changed


def label(changes: Mapping[str, Any], changed: CompileSpec, vary: Vary) -> str:
    """Names a variant by its changes. A secret goes by its position in its list."""
    secrets = dict(secrets_in(every_setting(changed)))

    def shown(key: str, value: Any) -> str:
        is_secret = overlaps(parse_path(key.replace("-", "_")), secrets) or value in revealed(
            [*secrets.values()]
        )
        return f"(secret {vary[key].index(value) + 1})" if is_secret else show(value)

    return " ".join(f"{key}={shown(key, value)}" for key, value in changes.items())


def threads_of(spec: CompileSpec) -> Any:
    return spec.backend_options.get(THREAD_OPTIONS.get(spec.backend, ""))


def describe(spec: CompileSpec) -> str:
    quantization, threads = spec.quantization, threads_of(spec)
    numbers = f"int8 {quantization.activations}" if quantization.weights else spec.precision.compute
    parts = spec.backend, numbers.replace("int8 float", "int8 weights"), "padding skipped" * spec.padding.skip
    return ", ".join(filter(None, (*parts, threads and f"threads={threads}")))


def with_fewer_threads(spec: CompileSpec) -> list[CompileSpec]:
    """Gives variants with other numbers of threads, unless the spec sets a number itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if spec.backend not in THREAD_OPTIONS or threads_of(spec) is not None:
        return []
    key = f"backend_options.{THREAD_OPTIONS[spec.backend]}"
    return [
        varied(spec, {key: count}) for count in sorted({1, cores // 4, cores // 2, cores} - {0}) if cores > 1
    ]


def search_space(
    spec: CompileSpec, model_format: Format, calibration: Sequence[str], vary: Vary, has_padding: bool
) -> Iterator[tuple[str, CompileSpec]]:
    """Gives each spec that this host can run, with its name. A list in `vary` replaces or adds to ours."""
    backends = [
        each for each in backends_for(model_format) if each in THREAD_OPTIONS or threads_of(spec) is None
    ]
    ours: Vary = {_COMPUTE: ["float32", "float16", "bfloat16"], _WEIGHTS: [None, "int8"]}
    ours = {"backend": backends, **ours, _ACTIVATIONS: ["static", "dynamic", "float"]}
    ours = {"padding.skip": [True, False], **ours} if has_padding else ours
    faults: dict[CompileSpec, list[Diagnostic]] = {}
    untried: dict[str, list[Diagnostic]] = {}  # by each of the caller's values, why
    for own in combinations(vary):
        for changes in combinations({key: values for key, values in ours.items() if key not in own}):
            candidate = _tidied(varied(spec, changes | own), calibration)
            if is_new := candidate not in faults:
                found = Checked(candidate, "launch", model_format).faults
                faults[candidate] = [each for each in found if each.severity == "error"]
            for value in (label({key: own[key]}, candidate, vary) for key in own):
                untried[value] = faults[candidate] and untried.get(value, faults[candidate])
            if is_new and not faults[candidate]:
                extras = label({key: value for key, value in own.items() if key not in ours}, candidate, vary)
                yield ", ".join(filter(None, (describe(candidate), extras))), candidate
    raise_or_warn(
        [dataclasses.replace(why[0], file=f"--vary {value}") for value, why in untried.items() if why]
    )


def _tidied(spec: CompileSpec, calibration: Sequence[str]) -> CompileSpec:
    """Drops the settings that have lost their effect."""
    quantization = spec.quantization if spec.quantization.weights else Quantization()
    files: Any = (quantization.calibration or calibration) if quantization.activations == "static" else ()
    precision = Precision() if spec.precision.compute == "float32" else spec.precision
    if precision.compute == "bfloat16":
        precision = dataclasses.replace(precision, clip=False)
    return dataclasses.replace(
        spec, precision=precision, quantization=dataclasses.replace(quantization, calibration=tuple(files))
    )
