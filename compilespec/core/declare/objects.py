"""Values that only Python can give, such as a function or a tensor."""

import contextlib
import functools
import os
import types
from typing import Annotated, Any

from pydantic import PlainValidator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from compilespec.core.declare.forms import Form

_PIECE = 2**16  # elements of a tensor


def object_form(kind: Any, name: str) -> Form:
    """Describes a type that only Python can give. `kind` is its class, or None if that is not known."""
    check = PlainValidator(functools.partial(_from_python, kind, name))
    return Form("scalar", Annotated[Any, check, SkipJsonSchema()], marks=frozenset({"object", "objects"}))  # type: ignore[type-arg]


def _from_python(kind: Any, name: str, value: Any) -> Any:
    is_data = value is None or type(value) in (str, int, float, bool, list, dict)
    if is_data or (kind is not None and not isinstance(value, kind)):
        raise PydanticCustomError("python_object", "expected {name}", {"name": name})
    return value


class PythonObject:
    """Wraps a function, a tensor or another Python object among plain data."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PythonObject) and (
            self.value is other.value or self.digest() == other.digest()
        )

    def __str__(self) -> str:
        is_named = isinstance(self.value, type | types.FunctionType | types.BuiltinFunctionType)
        return f"<{self.value.__name__ if is_named else type(self.value).__name__}>"

    def digest(self) -> str:
        """Hashes the object's content. One that cannot be pickled is equal only to itself."""
        import hashlib
        import pickle

        digest = hashlib.sha256()
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(_content)})
        with contextlib.suppress(Exception):  # Pickling may raise anything.
            pickler(types.SimpleNamespace(write=digest.update), protocol=5).dump(self.value)
            return digest.hexdigest()
        return f"{self} {os.getpid()} {id(self.value)}"


def _content(value: Any) -> Any:
    """What to pickle in place of a value that pickle refuses, or writes differently in each process."""
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__module__, value.__code__, value.__defaults__, value.__kwdefaults__, captured
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.ModuleType):
        return "module", value.__name__
    if isinstance(value, set | frozenset):
        return "set", sorted(PythonObject(each).digest() for each in value)
    if all(hasattr(type(value), name) for name in ("dtype", "shape", "flatten", "tolist")):
        flat = value.flatten()
        pieces = (flat[start : start + _PIECE].tolist() for start in range(0, len(flat), _PIECE))
        return str(value.dtype), tuple(value.shape), [PythonObject(repr(each)).digest() for each in pieces]
    return None
