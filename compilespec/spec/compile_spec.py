"""The spec itself."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, model_validator

from compilespec.core.declare.classes import untracked
from compilespec.core.declare.dynamic import changed_settings, secrets_in
from compilespec.core.declare.fields import setting
from compilespec.core.declare.types import RelativePath
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, under
from compilespec.core.keypath import GONE, KeyPath, edited, entries, value_at
from compilespec.core.load.migrating.document import Document
from compilespec.core.load.provenance import rearranged
from compilespec.core.settings import Settings, locate
from compilespec.core.suggest import did_you_mean
from compilespec.spec.backend_names import canonical_backend
from compilespec.spec.glow_section import GlowSettings
from compilespec.spec.glow_table import GLOW_SPELLINGS
from compilespec.spec.plug_ins import options_class, plug_ins, typed_options
from compilespec.spec.sections import (
    OVERRIDABLE,
    Axis,
    Devices,
    Fusion,
    Options,
    Padding,
    Precision,
    Profile,
    Quantization,
    Replicas,
    Verify,
)

Metric = Literal["relative_l2", "max_abs", "cosine", "top1"]


def _from_glow(document: Document) -> Document:
    from compilespec.spec.from_glow import migrate  # Most specs never need Glow's classes.

    return migrate(document)


class CompileSpec(Settings):
    """How a model is to be compiled."""

    bc_version = 1
    migrations: ClassVar = {0: _from_glow}
    known_as: ClassVar = {**GLOW_SPELLINGS, "dynamic_axes": "axes", "dynamic_shapes": "axes"}

    backend: Annotated[str, AfterValidator(canonical_backend)] = setting(
        doc="eager, inductor, onnxruntime, openvino, executorch, or one that a package registers.",
        min_length=1,
    )
    backend_options: Options = setting({}, doc="The backend's own options.")
    model: RelativePath | None = setting(
        None,
        doc="A .pt2 file, an ONNX file or a build, relative to this file. `--model` wins.",
        fingerprint=False,
    )
    devices: Devices = setting(
        ("cpu",),
        doc="The devices to use, all of them: cpu, cuda:1, xpu:0, mps, npu:0. [any] takes the best present.",
    )
    replicas: Replicas = setting(1, doc="Copies on each device.")
    lazy: bool = setting(False, doc="Compile at the first call.")
    tolerance: float | None = setting(
        None,
        doc="The error allowed against the model's own result, checked on each input set's first call.",
        gt=0,
    )
    metric: Metric = setting(
        "relative_l2",
        doc="What `tolerance` bounds. For cosine, 1 minus the worst row's; for top1, the share that differs.",
    )
    verify: Verify = setting(Verify(), doc="What is compared with the reference, and how often.")
    padding: Padding = setting(Padding(), doc="Which positions of a batch are only padding.")
    precision: Precision = setting(Precision(), doc="The floating-point type that the model computes in.")
    quantization: Quantization = setting(Quantization(), doc="int8, on ONNX Runtime and OpenVINO.")
    fusion: Fusion = setting(Fusion(), doc="Which operators the backend compiles.")
    axes: Mapping[str, Axis] = setting({}, doc="The sizes of the dynamic dimensions, by their names.")
    profiles: tuple[Profile, ...] = setting(
        (), doc="Shapes to compile for. With none, the model's own signature."
    )
    glow: GlowSettings = setting(GlowSettings(), doc="Glow's settings that mean nothing to other backends.")

    @classmethod
    def version_of(cls, data: Mapping[str, Any]) -> Any:
        is_enveloped = "_object" in data or ("_bc_version" in data and "backend" not in data)
        return 0 if is_enveloped else super().version_of(data)

    @classmethod
    def typed_maps(cls, data: Mapping[str, Any] | None) -> dict[KeyPath, type]:
        if data is None:
            return {(name,): found for name in plug_ins() if (found := options_class(name))}
        if (found := options_class(data.get("backend"))) is None:
            return {}
        holders = [(), *(("profiles", index) for index, _ in entries(data.get("profiles")))]
        return {(*each, "backend_options"): found for each in holders}

    @model_validator(mode="after")
    def _hold_typed_options(self) -> Self:
        """Hides a plug-in's secrets and completes its paths, however the spec was made."""
        if cls := options_class(self.backend):
            from compilespec.core.load.typed_maps import as_held

            def held(options: Any) -> Any:
                return options and as_held(cls, options)

            profiles = (
                dataclasses.replace(each, backend_options=held(each.backend_options))
                for each in self.profiles
            )
            vars(self).update(backend_options=held(self.backend_options), profiles=tuple(profiles))
        return self

    def check(self) -> Iterator[Diagnostic]:
        from compilespec.spec.rules import GUESSES, RULES

        for rule in (*GUESSES, *RULES):
            yield from rule(self)

    def inherited(self) -> dict[KeyPath, KeyPath]:
        return {
            ("profiles", index, *path): path
            for index, profile in enumerate(self.profiles)
            for path in (*OVERRIDABLE, *(() if profile.axes else [("axes",)]))
            if path not in profile._overrides
        }

    def for_profile(self, index: int | str | None) -> "CompileSpec":
        """The spec with one profile's overrides applied, and with that profile alone.

        The profile goes by its name or its position. Each value still knows where it was written.
        """
        if (position := profile_index(self, index)) is None:
            return self
        spec: CompileSpec = untracked(self)
        profile, moves = spec.profiles[position], dict[KeyPath, KeyPath]()
        changes: dict[str, Any] = {"profiles": (profile,), "axes": spec.value_in_force(position, "axes")}
        for path, value in profile._overrides.items():
            moves[path] = ("profiles", position, *path)
            if len(path) == 1:
                changes[path[0]] = value
            elif path[0] != "axes":
                section = changes.get(path[0], getattr(spec, path[0]))
                changes[path[0]] = dataclasses.replace(section, **{path[1]: value})
        moves["profiles", 0] = ("profiles", position)
        if isinstance(index, str):
            _ = self.profiles[position].name  # for a tracker, which would take the name to be unread
        return rearranged(self, dataclasses.replace(spec, **changes), moves)

    def typed_options(self) -> Any:
        """`backend_options` as an object of the plug-in's `options` class, or as they are if it has none."""
        if (cls := options_class(self.backend)) is None:
            return self.backend_options
        typed, faults = typed_options(cls, untracked(self).backend_options)
        if typed is None:
            raise SpecError(locate(untracked(self), (under(("backend_options",), each) for each in faults)))
        return typed

    def path_in_force(self, index: int | None, *path: str) -> KeyPath:
        """Where the value of a setting is written for this profile: in the profile, or at the top."""
        overrides = {} if index is None else untracked(self).profiles[index]._overrides
        return ("profiles", index or 0, *path) if path[:1] in overrides or path[:2] in overrides else path

    def value_in_force(self, index: int | None, *path: str) -> Any:
        """The value that a setting has for this profile."""
        if path == ("axes",) and index is not None:
            own = self.profiles[index].axes
            return {name: (own if name in own else self.axes)[name] for name in (*self.axes, *own)}
        value: Any = self
        for step in self.path_in_force(index, *path):
            is_section = isinstance(value, Settings)
            value = getattr(value, str(step)) if is_section else value_at(value, (step,))
        return value


def profile_index(spec: CompileSpec, profile: int | str | None) -> int | None:
    """Finds a profile by its name or its position. A name wins."""
    if profile is None:
        return None
    profiles = untracked(spec).profiles
    if isinstance(profile, int) and -len(profiles) <= profile < len(profiles):
        return profile % len(profiles)
    names = [each.name for each in profiles]
    for spellings in (names, list(map(str, range(len(names))))):
        if isinstance(profile, str) and profile in spellings:
            return spellings.index(profile)
    choices = [name or str(index) for index, name in enumerate(names)]
    listing = f"its profiles are {', '.join(choices)}" if choices else "it has none; leave the profile out"
    hint = did_you_mean(str(profile), filter(None, names)) or listing
    fault = error("no-such-input-set", f"the spec has no profile {quoted(profile)}", ("profiles",), hint=hint)
    raise SpecError(locate(untracked(spec), [fault]))


def carried_settings(spec: CompileSpec) -> dict[str, Any]:
    """Gives the settings that a dump or a build stores: all but the model and the calibration files.

    Secrets are left out.
    """
    data = changed_settings(spec)
    holders: list[KeyPath] = [(), *(("profiles", index) for index in range(len(spec.profiles)))]
    paths = [("model",), *((*each, "quantization", "calibration") for each in holders)]
    paths += (path for path, _ in secrets_in(data))
    carried: dict[str, Any] = edited(data, {path: GONE for path in paths if value_at(data, path) is not None})
    return carried
