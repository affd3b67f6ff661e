"""Fixes some of a program's dynamic dimensions, and leaves the others dynamic."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from compilespec.model.shapes.symbols import Range
from compilespec.runtime.torch.graph import Draft, all_nodes, placeholders, value_of
from compilespec.runtime.torch.private import FakeTensor, FakeTensorMode, pytree, set_range

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ASSERTIONS = (torch.ops.aten._assert_scalar.default, torch.ops.aten.sym_constrain_range_for_size.default)
_NONE: Mapping[str, Range] = {}
_SIZE_WITHOUT_EXAMPLE = 3  # torch treats 0 and 1 specially


def specialise(
    program: ExportedProgram, sizes: Mapping[str, int], ranges: Mapping[str, Range] = _NONE
) -> ExportedProgram:
    """Makes these symbols, such as `{"s43": 2}`, constants, and gives others their `ranges`.

    It has no sample inputs. No op is run: the sizes are substituted into what tracing recorded.
    """
    if not sizes and not ranges:
        return program
    draft = Draft(program)
    renew_sizes(draft, sizes, ranges)
    draft.example_inputs = None
    return draft.finish()


def renew_sizes(draft: Draft, sizes: Mapping[str, int], ranges: Mapping[str, Range] = _NONE) -> None:
    """Substitutes `sizes`, and gives the draft a shape environment of its own.

    Do this before torch traces a draft again. Tracing writes what it assumes into the environment, which
    other programs share, and it fails on the one that `torch.export.load` builds for a size like `2*s0`.
    """
    nodes = all_nodes(draft.module)
    numbers = [number for node in nodes for number in _symbolic_numbers(node)]
    if not numbers:
        return
    inputs = [number for node in placeholders(draft.module.graph) for number in _symbolic_numbers(node)]
    renewal = _Renewal(numbers[0].node.shape_env, inputs, sizes, ranges)
    for node in nodes:
        was_symbolic = isinstance(value_of(node), SYMBOLIC)
        if "val" in node.meta:
            node.meta["val"] = pytree.tree_map(renewal.renew, node.meta["val"])
        if was_symbolic and not isinstance(value_of(node), SYMBOLIC):
            _fold(node)
        elif node.target in _ASSERTIONS and node.args[0] is not False and not node.all_input_nodes:
            node.graph.erase_node(node)
    used = {symbol for number in numbers for symbol in number.node.expr.free_symbols}
    kept = used - renewal.replacements.keys()
    draft.ranges = {
        size: renewal.narrowed(size, bounds) if ranges else bounds
        for size, bounds in draft.ranges.items()
        if size.free_symbols <= kept
    }


def _symbolic_numbers(node: fx.Node) -> list[Any]:
    values = pytree.tree_leaves(value_of(node))
    numbers = [
        size for value in values for size in (value.shape if isinstance(value, FakeTensor) else [value])
    ]
    return [number for number in numbers if isinstance(number, SYMBOLIC)]


def _fold(node: fx.Node) -> None:
    def replace(used: fx.Node) -> Any:
        return value_of(node) if used is node else used

    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), replace)
    if node.op == "call_function":
        node.graph.erase_node(node)


class _Renewal:
    """Rebuilds recorded values in a new shape environment. Symbols keep their names."""

    def __init__(
        self, old: ShapeEnv, inputs: list[Any], sizes: Mapping[str, int], ranges: Mapping[str, Range]
    ) -> None:
        self._shapes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True, export=True)
        self._shapes.unbacked_symint_counter = old.unbacked_symint_counter
        self._shapes.unbacked_symfloat_counter = old.unbacked_symfloat_counter
        self.replacements: dict[sympy.Symbol, sympy.Expr] = {}
        input_symbols = {symbol for number in inputs for symbol in number.node.expr.free_symbols}
        for symbol in {*old.var_to_range, *old.backed_var_to_val, *input_symbols}:
            if not symbol.is_Symbol:
                continue
            if symbol.name in sizes:
                self.replacements[symbol] = sympy.Integer(sizes[symbol.name])
                continue
            bounds = old.bound_sympy(symbol)
            if symbol.name in ranges:
                low, high = ranges[symbol.name]
                high = bounds.upper if high is None else min(max(high, bounds.lower), bounds.upper)
                bounds = type(bounds)(max(low or 0, bounds.lower), high)
            is_data_dependent = bool(free_unbacked_symbols(symbol))
            if is_data_dependent and symbol in input_symbols and symbol.is_integer:
                # Computed before this graph, so here it is a size like any other.
                renamed = self.replacements[symbol] = sympy.Symbol(f"s_{symbol.name}", integer=True)
                symbol, is_data_dependent = renamed, False
            set_range(self._shapes, symbol, bounds)
            if not is_data_dependent:
                example = old.backed_var_to_val.get(symbol, _SIZE_WITHOUT_EXAMPLE)
                self._shapes.add_backed_var_to_val(symbol, min(max(example, bounds.lower), bounds.upper))

    def narrowed(self, size: sympy.Expr, bounds: Any) -> Any:
        """Narrows a size's recorded bounds to those of the new environment.

        torch traces as if a size were never below 2, and may yet record that it can be.
        """
        now = self._shapes.bound_sympy(size)
        return type(bounds)(bounds.lower if now.lower <= 2 else now.lower, min(now.upper, bounds.upper))

    def renew(self, value: Any) -> Any:
        if isinstance(value, FakeTensor):
            shape, strides = pytree.tree_map(self.renew, (list(value.shape), list(value.stride())))
            empty = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
            return FakeTensor(self._mode, empty, value.device)
        if not isinstance(value, SYMBOLIC):
            return value
        expression = sympy.sympify(value.node.expr.xreplace(self.replacements))
        if not expression.free_symbols:
            return value.node.pytype(expression)
        return type(value)(type(value.node)(expression, self._shapes, value.node.pytype, None))
