"""Makes a graph's outputs share memory as they do in torch. A backend gives each one its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compilespec.model.shapes.symbols import Size, evaluate, is_computable, parse_size, symbols_in
from compilespec.runtime.torch.graph import placeholders, results
from compilespec.runtime.torch.private import pytree


class _View(NamedTuple):
    output: int
    strides: list[Size]
    offset: Size  # from that of the argument that it is a view of, or else in its storage


class Views:
    """Records which outputs of a graph are views. It needs Dynamo's example values, as in a backend."""

    def __init__(self, module: fx.GraphModule, ends_in_a_break: bool) -> None:
        arguments, outputs = placeholders(module.graph), results(module.graph)
        by_base: dict[tuple[fx.Node, Any], dict[int, torch.Tensor]] = {}
        # Where to find each symbol: a position among the arguments and then the outputs, and an axis.
        self._symbols: dict[str, tuple[int, int | None]] = {}
        for position, node in enumerate([*arguments, *outputs]):
            example: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
            for axis, size in enumerate(example.shape) if _storage_of(example) else [(None, example)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._symbols.setdefault(str(size), (position, axis))
            if position >= len(arguments) and (storage := _storage_of(example)):
                by_base.setdefault((_base_of(node, storage), storage), {})[position - len(arguments)] = (
                    example
                )
        self._groups: list[tuple[int | None, list[_View]]] = []  # with the argument that they are views of
        self.are_known = True
        for (base, _), alike in by_base.items():
            given = base.meta["example_value"] if base.op == "placeholder" else None
            first = next(iter(alike.values()))
            # After a break, the strides decide whether `reshape` or `contiguous` makes a copy.
            if base.op.startswith("call") and len(alike) == 1 and (not ends_in_a_break or _is_plain(first)):
                continue
            start = 0 if given is None else given.storage_offset()
            views = [
                _View(output, list(map(_size, each.stride())), _size(each.storage_offset() - start))
                for output, each in alike.items()
            ]
            self._groups.append((None if given is None else arguments.index(base), views))
            kinds = {
                (each.dtype, each.is_conj(), each.is_neg())
                for each in (*alike.values(), given)
                if each is not None
            }
            self.are_known &= base.op != "get_attr" and len(kinds) == 1
        sizes = [size for _, views in self._groups for each in views for size in (each.offset, *each.strides)]
        needed = frozenset[str]().union(*map(symbols_in, sizes))
        self.are_known &= needed <= self._symbols.keys() and all(map(is_computable, sizes))
        self._symbols = {name: place for name, place in self._symbols.items() if name in needed}

    def restore(self, values: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        if not self._groups:
            return outputs
        both, restored = [*values, *outputs], list(outputs)
        symbols = {
            name: both[position] if axis is None else both[position].shape[axis]
            for name, (position, axis) in self._symbols.items()
        }
        for argument, views in self._groups:
            layouts: dict[int, Any] = {
                output: ([evaluate(each, symbols) for each in strides], evaluate(offset, symbols))
                for output, strides, offset in views
            }
            base = _joined(outputs, layouts) if argument is None else values[argument].detach()
            for output, (strides, offset) in layouts.items():
                restored[output] = base.as_strided(
                    outputs[output].shape, strides, base.storage_offset() + offset
                )
        return restored


def _joined(outputs: Sequence[Any], layouts: Mapping[int, tuple[list[int], int]]) -> Any:
    """Gives one tensor that holds each of these outputs at its strides and its offset."""
    parts = [(outputs[output], *layout) for output, layout in layouts.items()]
    length = max(
        offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(part.shape, strides, strict=True))
        for part, strides, offset in parts
    )
    for part, strides, _ in parts:
        if part.numel() == length and part.is_contiguous() and list(part.stride()) == strides:
            return part
    joined = parts[0][0].new_empty(length)
    for part, strides, offset in parts:
        once = part[tuple(slice(None if step else 1) for step in strides)]  # An expanded axis takes no copy_.
        joined.as_strided(once.shape, strides, offset).copy_(once)
    return joined


def _storage_of(example: Any) -> int | None:
    has_one = torch.is_tensor(example) and example.layout is torch.strided and not example.is_nested
    return id(example.untyped_storage()) if has_one else None


def _base_of(node: fx.Node, storage: int) -> fx.Node:
    """Follows the graph, as arguments that share memory in this call need not do so in the next."""
    while True:
        for source in node.all_input_nodes:
            if storage in map(_storage_of, pytree.tree_leaves(source.meta.get("example_value"))):
                node = source
                break
        else:
            return node


def _size(size: Any) -> Size:
    return parse_size(str(size))


def _is_plain(example: torch.Tensor) -> bool:
    """Whether it is contiguous. `is_contiguous` would add to Dynamo's guards."""
    step: Any = 1
    for size, stride in zip(example.shape[::-1], example.stride()[::-1], strict=True):
        if str(size) != "1" and str(stride) != str(step):
            return False
        step = step * size
    return True
