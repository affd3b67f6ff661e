"""The spec itself."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator

from compilespec.core.declare.dynamic import changed_settings
from compilespec.core.declare.fields import setting
from compilespec.core.declare.types import RelativePath
from compilespec.core.diagnostics import Diagnostic
from compilespec.core.keypath import GONE, KeyPath, edited, value_at
from compilespec.core.load.migrating.document import Document
from compilespec.core.settings import Settings
from compilespec.spec.backend_names import canonical_backend
from compilespec.spec.glow_section import GlowSettings
from compilespec.spec.glow_table import GLOW_SPELLINGS
from compilespec.spec.sections import (
    OVERRIDABLE,
    Devices,
    Fusion,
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
    known_as = GLOW_SPELLINGS

    backend: Annotated[str, AfterValidator(canonical_backend)] = setting(
        doc="eager, inductor, onnxruntime, openvino, executorch, or one that a package registers.",
        min_length=1,
    )
    backend_options: Mapping[str, Any] = setting({}, doc="The backend's own options.")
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
    profiles: tuple[Profile, ...] = setting(
        (), doc="Shapes to compile for. With none, the model's own signature."
    )
    glow: GlowSettings = setting(GlowSettings(), doc="Glow's settings that mean nothing to other backends.")

    @classmethod
    def version_of(cls, data: Mapping[str, Any]) -> Any:
        is_enveloped = "_object" in data or ("_bc_version" in data and "backend" not in data)
        return 0 if is_enveloped else super().version_of(data)

    def check(self) -> Iterator[Diagnostic]:
        from compilespec.spec.rules import GUESSES, RULES

        for rule in (*GUESSES, *RULES):
            yield from rule(self)

    def inherited(self) -> dict[KeyPath, KeyPath]:
        return {
            ("profiles", index, *path): path
            for index, profile in enumerate(self.profiles)
            for path in OVERRIDABLE
            if path not in profile._overrides
        }

    def for_profile(self, index: int | None) -> "CompileSpec":
        """The spec with one profile's overrides applied, and with that profile alone."""
        if index is None:
            return self
        profile = self.profiles[index]
        changes: dict[str, Any] = {}
        for path, value in profile._overrides.items():
            if len(path) == 2:
                value = dataclasses.replace(changes.get(path[0], getattr(self, path[0])), **{path[1]: value})
            changes[path[0]] = value
        return dataclasses.replace(self, profiles=(profile,), **changes)

    def path_in_force(self, index: int | None, *path: str) -> KeyPath:
        """Where the value of a setting is written for this profile: in the profile, or at the top."""
        overrides = {} if index is None else self.profiles[index]._overrides
        return ("profiles", index or 0, *path) if path[:1] in overrides or path[:2] in overrides else path

    def value_in_force(self, index: int | None, *path: str) -> Any:
        if index is not None and path in self.profiles[index]._overrides:
            return self.profiles[index]._overrides[path]
        return functools.reduce(getattr, path, self)


def carried_settings(spec: CompileSpec) -> dict[str, Any]:
    """What a dump or a build holds of a spec. It is its own model, and its calibration has been applied."""
    data = changed_settings(spec)
    holders: list[KeyPath] = [(), *(("profiles", index) for index in range(len(spec.profiles)))]
    paths = [("model",), *((*each, "quantization", "calibration") for each in holders)]
    carried: dict[str, Any] = edited(data, {path: GONE for path in paths if value_at(data, path) is not None})
    return carried
