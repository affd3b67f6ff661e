"""Operator names, and the catalogues of aten's and ONNX's."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

NAMESPACES = ("aten", "prim", "prims", "quantized", "quantized_decomposed", "higher_order", "torchvision")

_QUALIFIED = re.compile(r"\w+(?:\.\w+)*::\w+(?:\.\w+)?")  # An ONNX domain has dots.
# Size arithmetic is exported as calls of plain Python functions.
_PYTHON_FUNCTION = re.compile(r"_operator\.\w+|math\.\w+|torch\._?sym_\w+")


def canonical_op(name: str) -> str:
    """Spells `aten.add` and `torch.ops.aten.add` as `aten::add`. Other text stays, for a rule to explain."""
    name = re.sub(r"^(?i:(ai\.)?onnx)(\.(?=[A-Z])|::)", "onnx::", name.strip())
    match = re.fullmatch(r"(torch\.ops\.)?(\w+)(\.|::)(\w+(?:\.\w+)?)", name)
    if match is None:
        return name
    prefix, namespace, separator, rest = match.groups()
    if namespace.lower() in NAMESPACES:
        return f"{namespace.lower()}::{rest}"
    return f"{namespace}::{rest}" if prefix or separator == "::" else name


def is_op_name(name: str) -> bool:
    return bool(_QUALIFIED.fullmatch(name) or _PYTHON_FUNCTION.fullmatch(name))


def joined_ops_hint(name: str) -> str | None:
    """Gives a hint if the name is really several ops that were written as one entry."""
    parts = [canonical_op(each) for each in re.findall(r"[^\s;,|+]+", name)]
    return (
        f"give each its own entry: {', '.join(parts)}" if parts[1:] and all(map(is_op_name, parts)) else None
    )


def split_op(name: str) -> tuple[str, str | None]:
    """The op and its overload, if one is named."""
    dot = name.find(".", name.index("::")) if "::" in name else -1
    return (name, None) if dot < 0 else (name[:dot], name[dot + 1 :] or None)


@functools.cache
def catalogue() -> Mapping[str, tuple[str, ...]]:
    """Each aten op and its overloads."""
    return {f"aten::{row[0]}": tuple(row[1:]) for row in _rows("aten_ops.txt")}


@functools.cache
def onnx_catalogue() -> Mapping[str, tuple[tuple[str, ...], tuple[str, ...]]]:
    """The types of each op's inputs and outputs: each a dtype, a kind of container or a variable."""
    return {
        op: (tuple(takes.split(",")), tuple(gives.split(","))) for op, takes, gives in _rows("onnx_ops.txt")
    }


def _rows(file: str) -> list[list[str]]:
    lines = Path(__file__).with_name(file).read_text("utf-8").splitlines()
    return [line.split() for line in lines if not line.startswith("#")]


def is_catalogued(name: str) -> bool:
    op, overload = split_op(name)
    if op.startswith("aten::"):
        return op in catalogue() and overload in (None, *catalogue()[op])
    return op in onnx_catalogue()
