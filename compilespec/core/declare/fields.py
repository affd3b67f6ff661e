"""Declaring a setting: its default, its range and its documentation."""

import copy
import dataclasses
import enum
import functools
import inspect
import os
import types
from collections.abc import Hashable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack, overload

from compilespec.core.declare.forms import REQUIRED

T = TypeVar("T")
_CONSTANT_CALLS = (dict, list, set, frozenset, tuple, range, sorted, copy.copy, copy.deepcopy)
_CONSTANT_MODULES = ("builtins", "collections", "copy", "datetime", "decimal", "math", "pathlib")
_CONSTANT_ATTRIBUTES = {
    *(name for kind in (str, list, dict, set) for name in dir(kind) if not name.startswith("_")),
    *(
        "deepcopy",
        "timedelta",
        "date",
        "Path",
        "Decimal",
        "Counter",
        "OrderedDict",
        "defaultdict",
        "deque",
        "inf",
        "pi",
    ),
}


class _Constraints(TypedDict, total=False):
    ge: Any
    gt: Any
    le: Any
    lt: Any
    multiple_of: float
    min_length: int
    max_length: int
    pattern: Any


CONSTRAINTS = _Constraints.__optional_keys__


@overload
def setting(
    default: T,
    *,
    doc: str | None = None,
    fingerprint: bool = True,
    ordered: bool = True,
    **constraints: Unpack[_Constraints],
) -> T: ...
@overload
def setting(
    *,
    doc: str | None = None,
    fingerprint: bool = True,
    ordered: bool = True,
    **constraints: Unpack[_Constraints],
) -> Any: ...
def setting(
    default: Any = REQUIRED,
    *,
    doc: str | None = None,
    fingerprint: bool = True,
    ordered: bool = True,
    **constraints: Unpack[_Constraints],
) -> Any:
    """Declare a field of a `Settings` class. Leave `default` out for a required one.

    `doc` becomes the description in the schema. `fingerprint=False` keeps the field out of the fingerprint,
    and `ordered=False` marks a list whose order and repeats carry no meaning. `constraints` are pydantic's:
    `ge`, `gt`, `le`, `lt`, `multiple_of`, `min_length`, `max_length` and `pattern`.
    """
    if unknown := constraints.keys() - CONSTRAINTS:
        raise TypeError(f"setting() does not take {', '.join(sorted(unknown))}")
    metadata = {"description": doc, "fingerprint": fingerprint, "ordered": ordered, **constraints}
    if isinstance(default, Mapping) or not isinstance(default, Hashable):
        return dataclasses.field(default_factory=_Copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class _Copy:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return copy.deepcopy(self._value)


def is_constant(factory: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Whether a default's factory gives the same in every process. In doubt it does not, which is safe."""
    if isinstance(factory, types.FunctionType) and factory.__module__ != "copy":
        used = inspect.getclosurevars(factory)
        values = [*used.globals.values(), *used.nonlocals.values(), *used.builtins.values()]
        values += factory.__defaults__ or ()
        members = {name for value in values if isinstance(value, enum.EnumType) for name in value.__members__}
        inner_code = (each for each in factory.__code__.co_consts if isinstance(each, types.CodeType))
        return (
            factory not in callers
            and used.unbound <= members | _CONSTANT_ATTRIBUTES
            and not any(code.co_names for code in inner_code)
            and all(is_constant(value, (*callers, factory)) for value in values)
        )
    if isinstance(factory, functools.partial):
        return all(
            is_constant(each, callers) for each in (factory.func, *factory.args, *factory.keywords.values())
        )
    if isinstance(factory, types.ModuleType):
        return factory.__name__ in _CONSTANT_MODULES
    if isinstance(factory, types.BuiltinMethodType) and factory.__name__ in _CONSTANT_ATTRIBUTES:
        return is_constant(factory.__self__, callers)
    if isinstance(factory, type):
        is_plain = issubclass(factory, enum.Enum) or factory.__module__.partition(".")[0] in _CONSTANT_MODULES
        return is_plain or has_fields(factory)  # A section's own varying defaults are marked on it.
    data = (str, bytes, int, float, tuple, list, dict, set, frozenset, enum.Enum, os.PathLike, _Copy)
    is_data = factory is None or isinstance(factory, data) or has_fields(type(factory))
    return is_data or any(factory is each for each in _CONSTANT_CALLS)


def has_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__pydantic_fields__")


def attribute_docstrings(cls: type) -> dict[str, str]:
    """Reads the docstring under each field from the source. That is slow, so only the schema asks."""
    import ast
    import itertools
    import textwrap
    import tokenize

    found = {}
    for base in (each for each in reversed(cls.__mro__) if has_fields(each)):
        try:
            source = textwrap.indent(inspect.getsource(base), " ")
            first = ast.parse(f"if True:\n{source}").body[0].body[0]  # type: ignore[attr-defined]
        except (OSError, TypeError, SyntaxError, IndexError, tokenize.TokenError):  # It was made at run time.
            continue
        # From Python 3.13, such a class may bear its base's line number, and get another's source.
        body = first.body if isinstance(first, ast.ClassDef) and first.name == base.__name__ else []
        for statement in itertools.pairwise(body):
            match statement:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = inspect.cleandoc(text)
    return found
