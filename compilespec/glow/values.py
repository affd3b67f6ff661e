"""The kinds of value in Glow's documents. Where Glow would wrap a number, these refuse it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from compilespec.core.diagnostics import quoted

INT32_MAX = 2**31 - 1
UINT32_MAX = 2**32 - 1
INT64_MAX = 2**63 - 1
_OP_NAME = r"^[^:\s]+::[^:\s]+$"


def _check_op_name(name: str) -> str:
    if not re.fullmatch(_OP_NAME, name):
        raise ValueError(f"expected an operator with its namespace, such as aten::add, got {quoted(name)}")
    return name


def _paired(flat: Any) -> Any:
    if isinstance(flat, Mapping):  # From Python. In a document, the envelope's reader has refused it.
        return flat
    if not isinstance(flat, list | tuple) or len(flat) % 2 or not all(isinstance(each, str) for each in flat):
        raise ValueError("expected a flat list of text: key, value, key, value")
    entries: dict[str, str] = {}
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        if key in entries:
            raise ValueError(f"the key {quoted(key)} is given twice")
        entries[key] = value
    return entries


Int32 = Annotated[int, Field(ge=-INT32_MAX - 1, le=INT32_MAX)]
UInt32 = Annotated[int, Field(ge=0, le=UINT32_MAX)]
Int64 = Annotated[int, Field(ge=-INT64_MAX - 1, le=INT64_MAX)]
Size = Annotated[int, Field(ge=0, le=INT64_MAX)]
Count = Annotated[int, Field(ge=1, le=INT64_MAX)]
OpName = Annotated[
    str, AfterValidator(_check_op_name), WithJsonSchema({"type": "string", "pattern": _OP_NAME})
]
OpSet = Annotated[tuple[OpName, ...], AfterValidator(lambda names: tuple(sorted(set(names))))]
Options = Annotated[
    Mapping[str, str],
    BeforeValidator(_paired),
    WithJsonSchema({"type": "array", "items": {"type": "string"}}),
]
