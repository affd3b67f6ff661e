"""The sections of a spec. To add a setting, declare it here or on `CompileSpec`."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, WrapValidator

from compilespec.core import limits
from compilespec.core.declare.fields import setting
from compilespec.core.declare.types import RelativePath
from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.frozen_map import FrozenMap
from compilespec.core.settings import Settings
from compilespec.spec.devices import canonical_device
from compilespec.spec.dtypes import Compute, Dtype
from compilespec.spec.glow_section import INT64_MAX, GlowSettings
from compilespec.spec.selectors import Selector

_DIMENSION_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")

Devices = Annotated[tuple[Annotated[str, BeforeValidator(canonical_device)], ...], Field(min_length=1)]
Replicas = Annotated[int, Field(ge=1, le=INT64_MAX)]
# One that is frozen is taken as it is, as a plug-in's typed options may hold None.
Options = Annotated[
    Mapping[str, Any], WrapValidator(lambda given, check: given if type(given) is FrozenMap else check(given))
]
_Natural = Annotated[int, Field(ge=0, le=INT64_MAX)]


def _check_shape(shape: Any) -> Any:
    if not isinstance(shape, (list, tuple)):
        hint = "write a list, as in [batch, 32], or [] for a scalar"
        raise SpecError(error("wrong-type", f"expected a list, got {quoted(shape)}", hint=hint))
    if all(map(_is_size, shape)):
        return shape
    hint = "a name, such as batch, keeps a dimension dynamic"
    raise SpecError(
        error("bad-shape", f"expected a size or a name, got {quoted(size)}", (axis,), hint=hint)
        for axis, size in itertools.islice(
            (each for each in enumerate(shape) if not _is_size(each[1])), limits.MAX_DIAGNOSTICS
        )
    )


def _is_size(size: Any) -> bool:
    if type(size) is int:
        return 0 <= size <= INT64_MAX
    return type(size) is str and _DIMENSION_NAME.fullmatch(size) is not None


_SIZE_SCHEMAS = [
    {"type": "integer", "minimum": 0},
    {"type": "string", "pattern": f"^{_DIMENSION_NAME.pattern}$"},
]
_Shape = Annotated[
    tuple[int | str, ...],
    BeforeValidator(_check_shape),
    WithJsonSchema({"type": "array", "items": {"anyOf": _SIZE_SCHEMAS}}),
]


class Precision(Settings):
    """The floating-point type that the model computes in."""

    compute: Compute = setting("float32", doc="The type that float32 operators compute in.")
    keep_io_types: bool = setting(True, doc="Keep the model's input and output types, casting at its edges.")
    clip: bool = setting(False, doc="Saturate to the float16 range instead of overflowing.")
    keep_fp32: tuple[Selector, ...] = setting(
        (), doc="Operators that stay in float32, with their weights.", ordered=False
    )


class Quantization(Settings):
    """Integer weights, and integer arithmetic with them."""

    weights: Literal["int8"] | None = setting(
        None, doc="The type of the weights of MatMuls, convolutions and embeddings."
    )
    activations: Literal["float", "dynamic", "static"] = setting(
        "float", doc="What meets those weights: floats, or integers scaled row by row or by `calibration`."
    )
    reduce_range: bool = setting(False, doc="7-bit weights. No processor needs them, as no sum can saturate.")
    calibration: tuple[RelativePath, ...] = setting(
        (),
        doc="For static activations: .npz files of real inputs, or folders of them, relative to this file.",
        ordered=False,
    )
    keep_float: tuple[Selector, ...] = setting((), doc="Operators that are not quantised.", ordered=False)


class Fusion(Settings):
    """Which operators the backend compiles. The rest run eagerly, or on unoptimised ONNX Runtime."""

    blocklist: tuple[Selector, ...] = setting((), doc="Operators kept away from the backend.", ordered=False)
    min_group_size: _Natural = setting(1, doc="Groups with fewer operators are left out.")
    max_group_size: int | None = setting(None, doc="The most operators in one group.", ge=1, le=INT64_MAX)
    start_index: _Natural | None = setting(
        None, doc="The first operator that may be compiled, counted from 0."
    )
    end_index: _Natural | None = setting(None, doc="The operator after the last that may be compiled.")


class Verify(Settings):
    """What is compared with the reference, and how often."""

    outputs: tuple[Annotated[str, Field(min_length=1)], ...] = setting(
        (), doc="The outputs that `tolerance` bounds, by name or glob. With none, all.", ordered=False
    )
    every: int | None = setting(
        None, doc="Compare one call in so many, for as long as the model is served.", ge=1, le=INT64_MAX
    )


class Padding(Settings):
    """Which positions of a batch are only padding."""

    mask: str | None = setting(
        None, doc="The name of an input. Where it is 0, the outputs are not compared.", min_length=1
    )
    skip: bool = setting(False, doc="Compute only the real tokens. Outputs are zeros where the mask is 0.")


class Axis(Settings):
    """The sizes that a named dimension takes."""

    known_as: ClassVar = {"opt": "typical"}  # TensorRT's

    min: _Natural | None = setting(None, doc="The least. A call with a smaller one is refused.")
    typical: _Natural | None = setting(
        None, doc="The usual one, which made-up inputs have and backends tune for."
    )
    max: _Natural | None = setting(None, doc="The largest. A call with a larger one is refused.")


class Input(Settings):
    """One input tensor."""

    name: str | None = setting(
        None,
        doc="The model's name for it, or a glob with `*` for several. Without one, it goes by position.",
        min_length=1,
    )
    dtype: Dtype = setting(doc="The element type.")
    shape: _Shape = setting(doc="A size for each dimension, or a name to keep it dynamic. [] is a scalar.")
    scale: float | None = setting(None, doc="The step of a quantised dtype.", gt=0)
    offset: int | None = setting(None, doc="The zero point of a quantised dtype.")


def _overrides_of(section: type[Settings], name: str) -> type[Settings]:
    """The section with every setting optional, so that an override that equals a default is still one."""
    namespace: dict[str, Any] = {
        "__module__": __name__,
        "__doc__": "Overrides, key by key.",
        "__annotations__": {},
    }
    for field in dataclasses.fields(section):  # type: ignore[arg-type]
        namespace["__annotations__"][field.name] = section.__annotations__[field.name] | None
        namespace[field.name] = dataclasses.field(default=None, metadata=field.metadata)
    return type(name, (Settings,), namespace)


if TYPE_CHECKING:

    class PrecisionOverrides(Settings):
        def __init__(self, **overrides: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...

    class QuantizationOverrides(PrecisionOverrides): ...

    class GlowOverrides(PrecisionOverrides): ...

else:
    PrecisionOverrides = _overrides_of(Precision, "PrecisionOverrides")
    QuantizationOverrides = _overrides_of(Quantization, "QuantizationOverrides")
    GlowOverrides = _overrides_of(GlowSettings, "GlowOverrides")


class Profile(Settings):
    """Shapes to compile for, and the settings that differ for them."""

    name: str | None = setting(None, doc="What reports and `dump --profile` call it.", min_length=1)
    input_sets: tuple[tuple[Input, ...], ...] = setting(
        (), doc="A list of inputs for each call signature. With none, the model's own signature."
    )
    axes: Mapping[str, Axis] = setting({}, doc="Overrides `axes`, each axis whole.")
    precision: PrecisionOverrides = setting(PrecisionOverrides(), doc="Overrides `precision`, key by key.")
    quantization: QuantizationOverrides = setting(
        QuantizationOverrides(), doc="Overrides `quantization`, key by key."
    )
    devices: Devices | None = setting(None, doc="Replaces `devices`.")
    replicas: Replicas | None = setting(None, doc="Replaces `replicas`.")
    backend_options: Options | None = setting(None, doc="Replaces `backend_options`, whole.")
    glow: GlowOverrides = setting(GlowOverrides(), doc="Overrides `glow`, key by key.")

    @functools.cached_property
    def _overrides(self) -> Mapping[tuple[str, ...], Any]:
        values: dict[tuple[str, ...], Any] = {
            path: functools.reduce(getattr, path, self) for path in OVERRIDABLE
        }
        values |= {("axes", name): axis for name, axis in self.axes.items()}
        return {path: value for path, value in values.items() if value is not None}


OVERRIDABLE: tuple[tuple[str, ...], ...] = (
    ("devices",),
    ("replicas",),
    ("backend_options",),
    *(("precision", field.name) for field in dataclasses.fields(Precision)),
    *(("quantization", field.name) for field in dataclasses.fields(Quantization)),
    *(("glow", field.name) for field in dataclasses.fields(GlowSettings)),
)
