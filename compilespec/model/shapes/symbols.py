"""Symbolic sizes. Their text is parsed into a tree and never given to `eval`."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

MAX_TEXT_LENGTH = 20_000
MAX_DEPTH = 64
_MAX_BITS = 256  # far beyond any size; stops `9**9**9` from taking all memory


@dataclass(frozen=True, slots=True)
class Expression:
    """`Expression("Symbol", ("s0",))`, or a function such as `Add` or `FloorDiv` and its operands."""

    head: str
    operands: tuple[Expression | int | float | str, ...]
    example: int | None = field(default=None, compare=False)  # its value during tracing

    def __str__(self) -> str:
        return show(self)


Size: TypeAlias = int | Expression
Range: TypeAlias = tuple[int | None, int | None]  # inclusive; None is unbounded
_Term: TypeAlias = Expression | int | float | str


def symbols_in(size: _Term) -> frozenset[str]:
    if not isinstance(size, Expression):
        return frozenset()
    if size.head == "Symbol":
        return frozenset({str(size.operands[0])})
    return frozenset().union(*map(symbols_in, size.operands))


def parse_size(text: str, example: int | None = None) -> Size:
    """Read `2*s0 + 1`, or sympy's `Add(Mul(Integer(2), Symbol('s0')), Integer(1))`.

    Text that is neither becomes an expression whose value is never known.
    """
    term: _Term = Expression("Unknown", (text,))
    if len(text) <= MAX_TEXT_LENGTH:
        try:
            term = _convert(ast.parse(text.strip(), mode="eval").body, MAX_DEPTH)
        except (
            SyntaxError,
            ValueError,
            RecursionError,
            MemoryError,
        ):  # each is raised by ast.parse
            term = Expression("Unknown", (text,))
    if isinstance(term, Expression):
        return replace(term, example=example)
    return term if isinstance(term, int) else Expression("Float", (term,))


_BINARY = {
    ast.Add: "Add",
    ast.Mult: "Mul",
    ast.Pow: "Pow",
    ast.FloorDiv: "FloorDiv",
    ast.Mod: "Mod",
    ast.Div: "TrueDiv",
}
_COMPARISONS = {
    ast.Lt: "StrictLessThan",
    ast.LtE: "LessThan",
    ast.Gt: "StrictGreaterThan",
    ast.GtE: "GreaterThan",
    ast.Eq: "Equality",
    ast.NotEq: "Unequality",
}


def _convert(tree: ast.expr, depth: int) -> _Term:
    if depth == 0:
        raise ValueError("nested too deeply")

    def inner(*trees: ast.expr) -> tuple[_Term, ...]:
        return tuple(_convert(child, depth - 1) for child in trees)

    match tree:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) | ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]):
            return Expression("Symbol", (name,))
        case ast.Call(func=ast.Name(id="Integer"), args=[number_tree]):
            return inner(number_tree)[0]
        case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str(digits))]):
            return float(digits)
        case ast.Call(func=ast.Name(id=head), args=[_, *_] as operands) if head not in (
            "Symbol",
            "Unknown",
        ):
            return _simplify(Expression(head, inner(*operands)))
        case ast.Call(func=ast.Attribute(attr=head), args=[_, *_] as operands):  # math.ceil, torch.sym_max
            return Expression(head.lstrip("_").removeprefix("sym_"), inner(*operands))
        case ast.BoolOp(op=junction, values=operands):
            return Expression(type(junction).__name__, inner(*operands))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return Expression("Not", inner(operand))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return Expression("ite", inner(test, body, otherwise))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _negate(*inner(operand))
        case ast.BinOp(left=left, op=ast.Sub(), right=right):
            return Expression("Add", (*inner(left), _negate(*inner(right))))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _BINARY:
            return _simplify(Expression(_BINARY[type(sign)], inner(left, right)))
        case ast.Compare(left=left, ops=[relation], comparators=[right]) if type(relation) in _COMPARISONS:
            return Expression(_COMPARISONS[type(relation)], inner(left, right))
    raise ValueError("not a size")


def _simplify(size: Expression) -> Expression:
    """`(2*s0 + 1)//2` is `s0`. Older versions of torch work that out only when they load it."""
    match size.head, size.operands:
        case "FloorDiv", (dividend, int(divisor)) if linear := as_linear(dividend):
            symbol, factor, offset = linear
            if factor == divisor and 0 <= offset < divisor:
                return Expression("Symbol", (symbol,))
    return size


def _negate(term: _Term) -> _Term:
    return -term if isinstance(term, int | float) else Expression("Mul", (-1, term))


def _power(base: float, exponent: float) -> float:
    if abs(exponent) * int(base).bit_length() > _MAX_BITS or base < 0 < exponent % 1:
        raise ArithmeticError
    return base**exponent  # type: ignore[no-any-return]


# By sympy's names and by Python's, as an archive has both.
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max max": lambda *terms: max(terms),
    "Min min": lambda *terms: min(terms),
    "Pow PowByNatural FloatPow pow": _power,
    "FloorDiv CleanDiv": operator.floordiv,
    "CeilDiv": lambda dividend, divisor: -(-dividend // divisor),
    "Mod PythonMod": operator.mod,
    "TrueDiv IntTrueDiv FloatTrueDiv": operator.truediv,
    "FloorToInt floor": math.floor,
    "CeilToInt ceil": math.ceil,
    "TruncToInt trunc int": math.trunc,
    "RoundToInt round": round,
    "ToFloat float": float,
    "Abs abs": abs,
    "OpaqueUnaryFn_sqrt sqrt": math.sqrt,
    "Equality Eq": operator.eq,
    "Unequality Ne": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not not": operator.not_,
    "ite": lambda test, chosen, otherwise: chosen if test else otherwise,
}
_FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}


def evaluate(size: _Term, values: Mapping[str, int]) -> int | None:
    """The size, or the truth, for these values of its symbols. None if a symbol or a function is unknown."""
    value = _number(size, values)
    return value if isinstance(value, int) else None


def is_computable(term: _Term) -> bool:
    if not isinstance(term, Expression) or term.head == "Symbol":
        return True
    return term.head in _FUNCTIONS and all(map(is_computable, term.operands))


def _number(term: _Term, values: Mapping[str, int]) -> Any:
    if not isinstance(term, Expression):
        return None if isinstance(term, str) else term
    if term.head == "Symbol":
        return values.get(str(term.operands[0]))
    operands = [_number(operand, values) for operand in term.operands]
    if term.head not in _FUNCTIONS or None in operands:
        return None
    try:
        return _FUNCTIONS[term.head](*operands)
    except (ArithmeticError, TypeError, ValueError):  # a zero divisor, or the wrong number of operands
        return None


def as_linear(size: _Term) -> tuple[str, int, int] | None:
    """`(symbol, factor, offset)` for a size such as `2*s0 + 1`, the only derived form an input may have."""
    if len(symbols_in(size)) != 1 or _degree(size) != 1:
        return None
    (symbol,) = symbols_in(size)
    offset, at_one = evaluate(size, {symbol: 0}), evaluate(size, {symbol: 1})
    if offset is None or at_one is None or at_one == offset:
        return None
    return symbol, at_one - offset, offset


def _degree(term: _Term) -> float:
    if not isinstance(term, Expression):
        return 0
    if term.head == "Symbol":
        return 1
    degrees = [_degree(operand) for operand in term.operands]
    return {"Add": max(degrees), "Mul": sum(degrees)}.get(term.head, math.inf)


_RELATIONS = {
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "Equality": "==",
    "Unequality": "!=",
}


def show(term: _Term, names: Mapping[str, str] | None = None) -> str:
    """Infix text, as torch prints sizes. `names` renames symbols."""
    if not isinstance(term, Expression):
        return str(term)

    def operand(inner: _Term, *bracketed: str) -> str:
        text = show(inner, names)
        return f"({text})" if isinstance(inner, Expression) and inner.head in bracketed else text

    match term.head, term.operands:
        case "Symbol", (str(name),):
            return (names or {}).get(name, name)
        case (("Unknown" | "Float"), (text,)):
            return str(text)
        case "Add", terms:
            return " + ".join(operand(inner, "Mod") for inner in terms).replace("+ -", "- ")
        case "Mul", factors:
            product = "*".join(operand(inner, "Add", "Mod", "FloorDiv") for inner in factors)
            return "-" + product.removeprefix("-1*") if product.startswith("-1*") else product
        case "Pow", (base, exponent):
            return "**".join(operand(inner, "Add", "Mul", "Pow") for inner in (base, exponent))
        case "FloorDiv", (dividend, divisor):
            return "(" + "//".join(operand(inner, "Add", "Mul") for inner in (dividend, divisor)) + ")"
        case head, (left, right) if head in _RELATIONS:
            return f"{operand(left)} {_RELATIONS[head]} {operand(right)}"
    return f"{term.head}({', '.join(operand(inner) for inner in term.operands)})"
