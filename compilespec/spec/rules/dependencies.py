"""Settings that do nothing without another, and settings that work against each other."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from compilespec.core.diagnostics import Diagnostic, error, warning
from compilespec.core.keypath import KeyPath
from compilespec.spec.backend_names import GLOW_BACKENDS
from compilespec.spec.glow_section import GlowSettings
from compilespec.spec.rules.purposes import except_for
from compilespec.spec.scopes import Spec, launched_scopes, scopes, scopes_that_set, written
from compilespec.spec.sections import Precision, Quantization
from compilespec.spec.selectors import Selector

_DEFAULTS = {
    "precision": Precision(),
    "quantization": Quantization(),
    "glow": GlowSettings(),
    "backend_options": {},
}
_COMPUTE = ("precision", "compute")
_WEIGHTS, _ACTIVATIONS = ("quantization", "weights"), ("quantization", "activations")
_FUSED_TO_FP16 = ("glow", "convert_fused_to_fp16")
_OPTIONS_FILE = ("glow", "backend_options_file")
_FUSED_TO_FP32 = ("glow", "enable_convert_8bit_fused_to_fp32")

# What a setting needs, given a reader of the values in force, and what to say when that is absent.
_Need = tuple[Callable[[Callable[..., Any]], bool], str]
_REDUCED: _Need = (lambda get: get(*_COMPUTE) != "float32", "while precision.compute is float32")
_FLOAT16: _Need = (lambda get: get(*_COMPUTE) == "float16", "unless precision.compute is float16")
_INT8: _Need = (lambda get: get(*_WEIGHTS), "without quantization.weights")
_FORCED_ON: _Need = (lambda get: False, "as Glow's own flag keeps it on")
_NEVER_READ: _Need = (lambda get: False, "as Glow never applies it")
_DUMPING: _Need = (lambda get: get("glow", "write_to_onnx"), "without glow.write_to_onnx")
_DAG_OPTIMISER: _Need = (lambda get: get("glow", "use_dag_optimizer"), "without glow.use_dag_optimizer")


def _is_on_demand(get: Callable[..., Any]) -> bool:
    """Whether Glow compiles at the first call. Only then does it read a file of options."""
    return bool(get("lazy") or get("glow", "enable_debug_fuser") or not get("profiles"))


def _file_replaces_options(get: Callable[..., Any]) -> bool:
    return get("backend") in GLOW_BACKENDS and get(*_OPTIONS_FILE) and _is_on_demand(get)


_NEEDS: dict[tuple[str, ...], _Need] = {
    ("backend_options",): (
        lambda get: not _file_replaces_options(get),
        "beside glow.backend_options_file, which replaces it",
    ),
    _OPTIONS_FILE: (_is_on_demand, "on profiles that Glow compiles in advance, without lazy"),
    ("glow", "apl_parallelization_alg"): _DAG_OPTIMISER,
    ("glow", "apl_num_parallel_chunks"): _DAG_OPTIMISER,
    ("precision", "keep_fp32"): _REDUCED,
    ("precision", "keep_io_types"): _REDUCED,
    ("precision", "clip"): _FLOAT16,
    _ACTIVATIONS: _INT8,
    ("quantization", "reduce_range"): _INT8,
    ("quantization", "keep_float"): _INT8,
    ("quantization", "calibration"): (
        lambda get: get(*_WEIGHTS) and get(*_ACTIVATIONS) == "static",
        "without both quantization.weights and static activations",
    ),
    _FUSED_TO_FP16: _FLOAT16,
    ("glow", "convert_placeholders_to_fp16"): (
        lambda get: get(*_COMPUTE) == "float16" and get(*_FUSED_TO_FP16),
        "without both float16 and glow.convert_fused_to_fp16",
    ),
    ("glow", "convert_constants_to_fp16"): _FORCED_ON,
    ("glow", "clip_fp16_skip_inputs"): _FORCED_ON,
    ("glow", "force_fp16_accum_sls"): _FORCED_ON,
    ("glow", "skip_bias_fp32tofp16_convert"): _NEVER_READ,
    ("glow", "ignore_div_rounding_args"): _NEVER_READ,
    ("glow", "enable_deserialize"): _NEVER_READ,
    ("glow", "write_without_randomize"): _DUMPING,
    ("glow", "onnx_zip_mode"): _DUMPING,
    ("glow", "saturate_k_devices"): (lambda get: get("glow", "saturate_host"), "without glow.saturate_host"),
    ("glow", "num_devices"): (lambda get: not get("glow", "scan_devices"), "beside glow.scan_devices"),
}


def without_effect(spec: Spec) -> Iterator[Diagnostic]:
    """Warns of each setting that lacks what it needs. A top-level one is fine if any profile can use it."""

    def is_met(need: _Need, scope: int | None) -> bool:
        return need[0](lambda *path: spec.value_in_force(scope, *path))

    for path, need in _NEEDS.items():
        default = functools.reduce(getattr, path[1:], _DEFAULTS[path[0]])
        for place, value in written(spec, *path):
            if value == default or _is_glows_default(spec, place, value):
                continue
            users = (
                [int(place[1])]
                if place != path
                else (s for s in scopes(spec) if spec.path_in_force(s, *path) == path)
            )
            if not any(is_met(need, scope) for scope in users):
                yield warning("no-effect", f"this has no effect {need[1]}", place)
    if spec.profiles and spec.glow.enable_debug_fuser and spec.backend in GLOW_BACKENDS:
        yield warning(
            "no-effect", "Glow compiles no profile while glow.enable_debug_fuser is on", ("profiles",)
        )


@except_for(tune="skip")  # It has a tolerance of its own.
def unbounded_metric(spec: Spec) -> Iterator[Diagnostic]:
    if spec.metric != "relative_l2" and spec.tolerance is None:
        yield warning("no-effect", "this has no effect without a tolerance", ("metric",))


def unbounded_checks(spec: Spec) -> Iterator[Diagnostic]:
    if spec.verify.every and spec.tolerance is None:
        hint = "set tolerance, which says when a call is wrong"
        yield warning("no-effect", "this has no effect without a tolerance", ("verify", "every"), hint=hint)


def skipping_without_mask(spec: Spec) -> Iterator[Diagnostic]:
    if spec.padding.skip and spec.padding.mask is None:
        hint = "set padding.mask to the input that is 0 for padding"
        yield error(
            "missing-key", "this needs padding.mask, to say what is padding", ("padding", "skip"), hint=hint
        )


def _is_glows_default(spec: Spec, path: KeyPath, value: Any) -> bool:
    """Whether this is only a default of Glow's CompilationSpec, which Glow always writes out."""
    layer = spec._source.giver(path)
    if layer is None or layer.bc_version != 0:
        return False
    from compilespec.glow import CompilationSpecSettings

    field = CompilationSpecSettings._section.fields.get(str(path[-1]))
    return field is not None and bool(value == field.default)


def contradictions(spec: Spec) -> Iterator[Diagnostic]:
    for scope in scopes_that_set(spec, _FUSED_TO_FP16, _FUSED_TO_FP32):
        if all(spec.value_in_force(scope, *path) for path in (_FUSED_TO_FP16, _FUSED_TO_FP32)):
            message = "this undoes glow.convert_fused_to_fp16"
            yield warning("contradiction", message, spec.path_in_force(scope, *_FUSED_TO_FP32))
    for path, overruled in (
        (("precision", "keep_fp32"), _COMPUTE),
        (("quantization", "keep_float"), _WEIGHTS),
    ):
        for place, selectors in written(spec, *path):
            for index, selector in enumerate(selectors):
                if (selector.module, selector.node) != (None, None) and _takes_everything(selector):
                    message = f"this keeps every operator in float32, whatever {'.'.join(overruled)} says"
                    yield warning("contradiction", message, (*place, index))


def int8_in_16_bits(spec: Spec) -> Iterator[Diagnostic]:
    clashes = {
        spec.path_in_force(scope, *_COMPUTE): compute
        for scope in launched_scopes(spec)
        if spec.value_in_force(scope, *_WEIGHTS)
        and (compute := spec.value_in_force(scope, *_COMPUTE)) != "float32"
    }
    for path, compute in clashes.items():
        message = f"{compute} cannot be combined with int8: operators that are not quantised use float32"
        yield error("contradiction", message, path, hint="write float32, or leave quantization out")


def overridden_everywhere(spec: Spec) -> Iterator[Diagnostic]:
    """Warns of a value from a higher layer that every profile overrides, which its author cannot see."""
    indices = range(len(spec.profiles))
    for path in spec.profiles[0]._overrides if spec.profiles else ():
        if all(spec.path_in_force(index, *path) != path for index in indices) and (
            top := spec.origin_of(path)
        ):
            first = spec.origin_of(("profiles", 0, *path)) or spec.origin_of(("profiles", 0))
            value = spec.value_in_force(None, *path)
            if (
                first
                and first.level < top.level
                and all(spec.value_in_force(i, *path) != value for i in indices)
            ):
                message = f"this has no effect, as every profile overrides it ({first})"
                yield warning("no-effect", message, path, hint=f"set profiles[0].{'.'.join(path)}")


def _takes_everything(selector: Selector) -> bool:
    is_open = selector.module in (None, "**") and selector.node in (None, "*")
    return is_open and selector.op is None and selector.module_class is None
