"""Sizes as sums of multiples of symbols, which shows what a guard says whatever their values are."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from compilespec.model.shapes.symbols import Expression, symbols_in

# The factor of each variable, none of which is ever negative. The constant is under "". No value is 0.
Sum: TypeAlias = dict[str, int]


def always_holds(condition: Expression, values: Mapping[str, Sum]) -> bool:
    """Whether it is an equation that is true with these in place of its symbols. False if in doubt."""
    return _imbalance(condition, values) == {}


def equated(condition: Expression) -> tuple[str, ...] | None:
    """The two symbols that it makes equal, as `a + c == c + b` does."""
    rest = _imbalance(condition, {symbol: {symbol: 1} for symbol in symbols_in(condition)})
    return tuple(rest) if rest and len(rest) == 2 and "" not in rest and not sum(rest.values()) else None


def _imbalance(condition: Expression, values: Mapping[str, Sum]) -> Sum | None:
    sides = _sums(condition.operands, values) if condition.head in ("Equality", "Eq") else None
    return _total((1, sides[0]), (-1, sides[1])) if sides and len(sides) == 2 else None


def _sums(terms: Iterable[object], values: Mapping[str, Sum]) -> list[Sum] | None:
    found = [_sum(term, values) for term in terms]
    return None if None in found else [each for each in found if each is not None]


def _sum(term: object, values: Mapping[str, Sum]) -> Sum | None:
    if not isinstance(term, Expression):
        return _total((term, {"": 1})) if isinstance(term, int) else None
    if term.head == "Symbol":
        return _total((1, values[str(term)])) if str(term) in values else None
    match term.head.lower(), _sums(term.operands, values):
        case "add", [*parts]:
            return _total(*((1, part) for part in parts))
        case "mul", [one, other] if one.keys() <= {""} or other.keys() <= {""}:
            return _total((one.get("", 0), other) if one.keys() <= {""} else (other.get("", 0), one))
        case (("min" | "max") as head, [one, other]):
            signs = {factor > 0 for factor in _total((1, one), (-1, other)).values()}
            return None if len(signs) > 1 else one if (True in signs) == (head == "max") else other
    return None


def _total(*multiples: tuple[int, Sum]) -> Sum:
    total: Sum = {}
    for times, part in multiples:
        for variable, factor in part.items():
            total[variable] = total.get(variable, 0) + times * factor
    return {variable: factor for variable, factor in total.items() if factor}
