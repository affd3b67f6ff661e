"""A spec as one of Glow's two root documents, unless something would be lost."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from compilespec.core.declare.dynamic import changed_settings
from compilespec.core.diagnostics import Diagnostic, error, raise_or_warn, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.settings import locate
from compilespec.glow import (
    CompilationGroup,
    CompilationGroupSettings,
    CompilationSpec,
    CompilationSpecSettings,
    FuserSettings,
    InputSpec,
    LoaderSettings,
)
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.dtypes import DTYPES
from compilespec.spec.folding import InputFault, folded, label_of
from compilespec.spec.globs import is_glob
from compilespec.spec.glow_table import HOMES, Home
from compilespec.spec.ops import split_op
from compilespec.spec.sections import Input
from compilespec.spec.selectors import Selector

_GROUP_HOMES = [home for home in HOMES if home.part == "group"]


def to_loader_settings(spec: CompileSpec) -> LoaderSettings:
    homes = [home for home in HOMES if home.loader_key]
    raise_or_warn(locate(spec, _losses(spec, homes, "loader settings", also_kept=set())))
    return LoaderSettings(**{str(home.loader_key): _glow_value(spec, None, home) for home in homes})


def to_compilation_spec(spec: CompileSpec) -> CompilationSpec:
    homes = [home for home in HOMES if home.part]
    also_kept = {("profiles",), ("glow", "saturate_host")}
    losses = [*_losses(spec, homes, "a compilation spec", also_kept), *_saturation(spec)]
    for index in range(len(spec.profiles)):
        losses += _profile_losses(spec, index)
    raise_or_warn(locate(spec, losses))

    def part(name: str, index: int | None = None) -> dict[str, Any]:
        values = {str(home.spec_key): _glow_value(spec, index, home) for home in homes if home.part == name}
        for key, inherit in (
            ("num_devices_to_use", 0),
            ("min_fusion_group_size", 1),
            ("max_fusion_merge_size", 0),
        ):
            if values.get(key) == inherit:
                values[key] = -1
        return values

    groups = [
        CompilationGroup(
            settings=CompilationGroupSettings(**part("group", index)),
            input_sets=tuple(tuple(map(_input_spec, inputs)) for inputs in profile.input_sets),
        )
        for index, profile in enumerate(spec.profiles)
    ]
    return CompilationSpec(
        compilation_groups=tuple(groups),
        settings=CompilationSpecSettings(**part("settings")),
        fuser_settings=FuserSettings(**part("fuser_settings")),
        default_compilation_group_settings=CompilationGroupSettings(**part("group")),
    )


def _glow_value(spec: CompileSpec, index: int | None, home: Home) -> Any:
    value = spec.value_in_force(index, *home.steps)
    match home.path:
        case "precision.compute":
            return value == "float16"
        case "fusion.blocklist":
            return tuple(selector.op for selector in value)
        case "fusion.max_group_size":
            return value or 0
        case "fusion.start_index" | "fusion.end_index":
            return -1 if value is None else value
        case "backend_options":
            return {
                key: option if isinstance(option, str) else json.dumps(option)
                for key, option in value.items()
            }
    return value


def _input_spec(tensor: Input) -> InputSpec:
    dims = tuple(map(int, tensor.shape))
    return InputSpec(
        elem_type=DTYPES.index(tensor.dtype), dims=dims, scale=tensor.scale, offset=tensor.offset
    )


def _lost(path: KeyPath, reason: str, hint: str | None = None) -> Diagnostic:
    return error("lost-in-glow", f"this would be lost: {reason}", path, hint=hint)


def _losses(spec: CompileSpec, homes: list[Home], document: str, also_kept: set[Any]) -> Iterator[Diagnostic]:
    kept = {("bc_version",), *also_kept, *(home.steps for home in homes)}
    for key, value in changed_settings(spec).items():
        is_section = key in ("precision", "fusion", "glow")
        for path in [(key, inner) for inner in value] if is_section else [(key,)]:
            if path not in kept:
                yield _lost(path, f"Glow has no place for it in {document}")
    for index, selector in enumerate(spec.fusion.blocklist):
        op, overload = split_op(selector.op or "")
        if overload or "::" not in op or selector != Selector(op=op):
            yield _lost(("fusion", "blocklist", index), "Glow blocks only whole ops, by name")
    yield from _value_losses(spec.precision.compute, spec.backend_options, ())


def _value_losses(
    compute: str | None, options: Mapping[str, Any] | None, prefix: KeyPath
) -> Iterator[Diagnostic]:
    if compute == "bfloat16":
        yield _lost((*prefix, "precision", "compute"), "Glow has no bfloat16")
    for key, option in (options or {}).items():
        if not isinstance(option, str | int):  # An integer or a boolean has only one spelling.
            yield _lost(
                (*prefix, "backend_options", key), "Glow's options are text", "put the value in quotes"
            )


def _saturation(spec: CompileSpec) -> Iterator[Diagnostic]:
    path, reason = ("glow", "saturate_host"), "Glow saturates the host for every compilation spec"
    if spec.glow.saturate_host:
        return
    if spec.origin_of(path) is not None:
        yield _lost(path, reason)
    else:
        yield warning("lost-in-glow", f"this will be true: {reason}", path, hint="set it to true")


def _profile_losses(spec: CompileSpec, index: int) -> Iterator[Diagnostic]:
    profile, here = spec.profiles[index], ("profiles", index)
    if profile.name is not None:
        yield _lost((*here, "name"), "Glow's groups have no names", "remove it")
    for path in profile._overrides:
        differs = spec.value_in_force(index, *path) != spec.value_in_force(None, *path)
        if differs and not any(home.steps == path for home in _GROUP_HOMES):
            yield _lost((*here, *path), "a compilation group cannot set it")
    if profile.glow.saturate_k_devices == 0 and spec.glow.saturate_k_devices > 0:
        yield _lost(
            (*here, "glow", "saturate_k_devices"), "a compilation group would inherit the count above"
        )
    yield from _value_losses(profile.precision.compute, profile.backend_options, here)
    for row, inputs in enumerate(profile.input_sets):
        yield from folded(_input_losses(inputs, (*here, "input_sets", row)))


def _input_losses(inputs: tuple[Input, ...], path: KeyPath) -> Iterator[InputFault]:
    for column, tensor in enumerate(inputs):
        label = label_of(tensor, column)
        if is_glob(tensor.name):  # Without its name, it would stand for one input.
            hint = "write an entry with no name for each input that it matches"
            yield label, _lost((*path, column, "name"), "Glow has no globs", hint)
        elif tensor.name is not None:
            yield label, _lost((*path, column, "name"), "Glow's inputs go by position", "remove it")
        if any(isinstance(size, str) for size in tensor.shape):
            yield label, _lost((*path, column, "shape"), "Glow has no dynamic dimensions")
