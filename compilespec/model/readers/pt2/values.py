"""Types, arguments and metadata, from the archive's JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

from compilespec.model.graph import Graph, Named, Opaque, Ref, TensorType, Value
from compilespec.model.readers.pt2.container import expect
from compilespec.model.shapes.symbols import Expression, Size, parse_size

Json: TypeAlias = Any

_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_LAYOUTS = {
    1: "sparse_coo",
    2: "sparse_csr",
    3: "sparse_csc",
    4: "sparse_bsr",
    5: "sparse_bsc",
    6: "_mkldnn",
    7: "strided",
}
_MEMORY_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}
# The kind of each element, for every kind of list.
_ELEMENTS = {
    "as_tensors": "as_tensor",
    "as_nested_tensors": "as_tensors",
    "as_optional_tensors": "as_optional_tensor",
    "as_ints": "as_int",
    "as_int_lists": "as_ints",
    "as_floats": "as_float",
    "as_float_lists": "as_floats",
    "as_bools": "as_bool",
    "as_strings": "as_string",
    "as_sym_ints": "as_sym_int",
    "as_sym_floats": "as_sym_float",
    "as_sym_bools": "as_sym_bool",
}


def union(data: Json) -> tuple[str, Json]:
    """Unpacks a tagged union, which the archive writes as an object with one key."""
    ((kind, payload),) = data.items()
    return kind, payload


def _decode(names: dict[int, str], code: Json) -> str:
    return names.get(expect(int, code), f"unknown_{code}")


def read_target(text: Json) -> str:
    *scope, name = expect(str, text).split(".")
    match scope:
        case ["torch", "ops", "higher_order"] | ["torch", "_higher_order_ops", *_]:
            return f"higher_order::{name}"
        case ["torch", "ops", namespace, op]:
            return f"{namespace}::{op}" if name == "default" else f"{namespace}::{op}.{name}"
    return str(text)


def _read_device(data: Json) -> str:
    kind, index = expect(str, data["type"]), data.get("index")
    return kind if index is None else f"{kind}:{expect(int, index)}"


_parse_size = lru_cache(maxsize=1024)(parse_size)  # a model repeats a few sizes thousands of times


def read_size(data: Json) -> Size:
    kind, payload = union(data)
    if kind == "as_float":
        return Expression("Float", (float(payload),))
    if kind != "as_expr":
        return int(expect(int, payload))
    example = (payload.get("hint") or {}).get("as_int")
    return _parse_size(expect(str, payload["expr_str"]), None if example is None else expect(int, example))


def read_tensor_type(data: Json) -> TensorType:
    shape = tuple(map(read_size, data["sizes"]))
    return TensorType(_decode(_DTYPES, data["dtype"]), shape, _read_device(data["device"]))


def read_value(data: Json, read_subgraph: Callable[[Json], Graph], is_known: Callable[[str], bool]) -> Value:
    """Reads an argument. For a kind from a newer torch, `is_known` says which names are graph values."""

    def read(kind: str, payload: Json) -> Value:
        if kind in _ELEMENTS:
            return tuple(read(_ELEMENTS[kind], element) for element in expect(list, payload))
        match kind:
            case "as_tensor" | "as_custom_obj":
                return Ref(expect(str, payload["name"]))
            case "as_name":
                return Ref(expect(str, payload))
            case "as_optional_tensor" | "as_sym_int" | "as_sym_float" | "as_sym_bool":
                return read(*union(payload))
            case "as_none":
                return None
            case "as_int":
                return int(expect(int, payload))
            case "as_float":
                return float(payload)  # also reads "Infinity" and "NaN"
            case "as_bool":
                return bool(payload)
            case "as_string":
                return str(expect(str, payload))
            case "as_complex":
                return complex(float(payload["real"]), float(payload["imag"]))
            case "as_scalar_type":
                return Named("dtype", _decode(_DTYPES, payload))
            case "as_layout":
                return Named("layout", _decode(_LAYOUTS, payload))
            case "as_memory_format":
                return Named("memory_format", _decode(_MEMORY_FORMATS, payload))
            case "as_device":
                return Named("device", _read_device(payload))
            case "as_operator":
                return Named("operator", read_target(payload))
            case "as_graph":
                return read_subgraph(payload)
            case "as_string_to_argument":
                return tuple((key, read(*union(value))) for key, value in payload.items())
        return Opaque(kind, tuple(Ref(name) for name in _names_in(payload) if is_known(name)))

    return read(*union(data))


def _names_in(data: Json) -> Iterator[str]:
    if isinstance(data, list):
        for item in data:
            yield from _names_in(item)
    elif isinstance(data, dict):
        for key, value in data.items():
            if key in ("name", "as_name") and isinstance(value, str):
                yield value
            else:
                yield from _names_in(value)


def read_metadata(data: Json) -> dict[str, Any]:
    """The keyword arguments of a `Node` that describe where it came from."""

    def text(key: str) -> str:
        return str(expect(str, data.get(key) or ""))

    sources = (entry.partition(",") for entry in text("source_fn_stack").split(";") if entry)
    return {
        "modules": _read_modules(text("nn_module_stack")),
        "stack_trace": text("stack_trace"),
        "source_functions": tuple((name, target) for name, _, target in sources),
        "torch_fn": tuple(filter(None, text("torch_fn").split(";"))),
        "custom": expect(dict, json.loads(text("custom"))) if text("custom") else {},
    }


@lru_cache(maxsize=1024)
def _read_modules(stack: str) -> tuple[tuple[str, str], ...]:
    entries = (_split_outside_brackets(entry) for entry in stack.split(";"))
    return tuple((fields[-2], fields[-1]) for fields in entries if len(fields) >= 3)  # key, path, class


def _split_outside_brackets(entry: str) -> list[str]:
    """Split at commas. A path may hold some too, as `layers.slice(None, 2, None).0` does."""
    fields, start, depth = [], 0, 0
    for mark in re.finditer(r"[][(),]", entry):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[(" else -1
        elif depth == 0:
            fields.append(entry[start : mark.start()])
            start = mark.end()
    return [*fields, entry[start:]]
