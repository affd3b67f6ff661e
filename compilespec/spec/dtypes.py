"""Element types, and the other names that people give them."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, WithJsonSchema

# In the order of c10's ScalarType, so that a name's index is its code in Glow's documents.
# fmt: off
_DtypeName = Literal[
    "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64",
    "complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16",
    "quint4x2", "quint2x4", "bits1x8", "bits2x4", "bits4x2", "bits8", "bits16",
    "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz", "uint16", "uint32", "uint64",
    "uint1", "uint2", "uint3", "uint4", "uint5", "uint6", "uint7",
    "int1", "int2", "int3", "int4", "int5", "int6", "int7", "float8_e8m0fnu", "float4_e2m1fn_x2",
]
_ALIASES = {
    "fp32": "float32", "f32": "float32", "float": "float32", "single": "float32",
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16",
    "fp64": "float64", "f64": "float64", "double": "float64",
    "long": "int64", "i64": "int64", "i32": "int32", "short": "int16", "boolean": "bool",
}
# fmt: on
_ComputeName = Literal["float32", "float16", "bfloat16"]
_PREFIXES = ("torch.", "numpy.", "np.")

DTYPES: tuple[str, ...] = get_args(_DtypeName)
_KNOWN = frozenset(DTYPES)
OFFSET_RANGES = {
    "qint8": range(-128, 128),
    "quint8": range(256),
    "qint32": range(-(2**31), 2**31),
    "quint4x2": range(16),
    "quint2x4": range(4),
}


def _canonical(value: Any) -> Any:
    if not isinstance(value, str) or value in _KNOWN:
        return value
    name = value.strip().lower()
    if name == "int":
        raise ValueError("'int' is int32 to torch and int64 to NumPy: write one of those")
    name = name.partition(".")[2] if name.startswith(_PREFIXES) else name
    return _ALIASES.get(name, name if name in DTYPES else value)


def _schema(names: tuple[str, ...]) -> WithJsonSchema:
    short = [alias for alias, name in _ALIASES.items() if name in names]
    others = [*short, *(alias.upper() for alias in short), *(f"torch.{name}" for name in names)]
    return WithJsonSchema({"anyOf": [{"enum": list(names)}, {"enum": others, "doNotSuggest": True}]})


Dtype = Annotated[_DtypeName, BeforeValidator(_canonical), _schema(DTYPES)]
Compute = Annotated[_ComputeName, BeforeValidator(_canonical), _schema(get_args(_ComputeName))]
