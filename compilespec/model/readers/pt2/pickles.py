"""Find the tensors in a pickled state dict by following its opcodes. Nothing is imported or called."""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any

from compilespec.model.readers.pt2.container import expect


@dataclass(frozen=True)
class View:
    """Where a tensor lies in a storage, in elements."""

    storage: str
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Reduce:
    function: Any  # a dotted name, as text
    arguments: Any


def find_tensors(pickle: bytes) -> dict[str, View]:
    """The plain tensors, by name. A subclass needs its own code to give its values, so it is left out."""
    views = {name: _as_view(value) for name, value in expect(dict, _trace(pickle)).items()}
    return {name: view for name, view in views.items() if view is not None}


def _as_view(value: Any) -> View | None:
    match value:
        case _Reduce(
            "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (inner, *_)
        ):
            return _as_view(inner)
        case _Reduce(
            "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3",
            (("storage", _, str(key), *_), offset, sizes, strides, *_),
        ):
            return View(key, expect(int, offset), _integers(sizes), _integers(strides))
        case _Reduce("torch._tensor._rebuild_from_type_v2", (rebuild, "torch.Tensor", arguments, *_)):
            return _as_view(_Reduce(rebuild, arguments))  # a plain tensor that was given attributes
    return None


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(expect(int, value) for value in values)


def _trace(pickle: bytes) -> Any:
    """The object that the pickle describes, with each call left as a record of what would be called."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickle):
        name, needs = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else expect(int, argument)] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[expect(int, argument)])
        else:
            if pickletools.markobject in needs:
                start = marks.pop() - needs.index(pickletools.markobject)
            else:
                start = len(stack) - len(needs)
            operands = stack[start:]
            del stack[start:]
            if name == "STOP":
                return operands[0]
            if opcode.stack_after:
                stack.append(_apply(name, argument, operands))
    return None


def _apply(opcode: str, argument: Any, operands: list[Any]) -> Any:
    match opcode:
        case "GLOBAL":
            return argument.replace(" ", ".")
        case "STACK_GLOBAL":
            return ".".join(operands)
        case "REDUCE":
            return {} if operands[0] == "collections.OrderedDict" else _Reduce(*operands)
        case "EMPTY_DICT":
            return {}
        case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
            return tuple(operands)
        case "SETITEM" | "SETITEMS" if isinstance(operands[0], dict):
            pairs = zip(operands[1::2], operands[2::2], strict=True)
            operands[0].update((key, value) for key, value in pairs if isinstance(key, str))
            return operands[0]
        case "BUILD" | "BINPERSID":
            return operands[0]
    return argument  # a literal; anything else is of no interest, and None stands in for it
