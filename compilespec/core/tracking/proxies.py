"""Stand-ins for sections, maps and lists, which note each value that is fetched from them.

None is a subclass of the user's class, which may keep a register of those. `__class__` names it instead.
"""

import copy
import dataclasses
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from compilespec.core.declare.classes import Tracked, is_root_model, untracked
from compilespec.core.declare.dynamic import key_text, parts_of, section_for
from compilespec.core.declare.forms import FREE, Form
from compilespec.core.keypath import GONE, KeyPath, value_at
from compilespec.core.tracking.reads import TrackedPath

# These methods check or save the settings, so they are run on the real object.
_NO_READ = {"check", "to_dynamic", "fingerprint", "inherited", "model_dump_json", "json"}
_GIVE_COPIES = {"model_copy", "model_dump", "copy", "dict"}  # pydantic's, whose results are tracked in turn
_PROTOCOLS = ("call", "getitem", "setitem", "contains", "iter", "len", "bool", "enter", "exit", "fspath")


@dataclasses.dataclass(frozen=True)
class Recorder(TrackedPath):
    """Records the reads and writes of one section or container, and wraps the values taken from it."""

    form: Form = FREE
    is_copy: bool = False  # so that a change to it replaces nothing that the user set
    dumped: Any = None  # the object that this is the `model_dump` of

    def moved(self, moves: Mapping[KeyPath, KeyPath]) -> Self:
        return dataclasses.replace(self, moves=(*self.moves, (self.path, moves)))

    def read(self, key: Any, value: Any) -> Any:
        """Notes that the program has fetched this entry or attribute, and gives it tracked."""
        if compute := _computed_field(self.dumped, key):  # Running it again shows what it is made from.
            compute(dataclasses.replace(self, dumped=None).wrap(self.dumped))
        if (below := self._below(key)) is None:
            return value
        below.fetch()
        return below.wrap(value)

    def write(self, key: Any, old: Any, new: Any) -> None:
        if (
            not self.is_copy
            and (below := self._below(key))
            and below.written() not in self.usage.fetched
            and old is not GONE
        ):
            self.usage.overwritten.setdefault(below.written(), untracked(new))

    def wrap(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value
        form = self.form.of(value := untracked(value))
        if form.variants and form.variants.tag:  # The object's class tells the program as much.
            self.fetch(form.variants.tag)
        if "object" in form.marks:
            return value
        proxy: Any
        if section := section_for(value, form):
            form, proxy = section.form, object.__new__(_proxy_class(section.cls))
        elif is_root_model(type(value)) or (proxy := _container_for(value)) is None:
            self.fetch_all(value)
            return value
        object.__setattr__(proxy, "__wrapped__", value)
        object.__setattr__(proxy, "__tracked_at__", dataclasses.replace(self, form=form))
        return proxy

    def wrap_copy(self, original: Any, copied: Any) -> Any:
        """Tracks a copy of this object. A value that was replaced in it no longer stands for the user's."""
        before, after = (
            parts_of(original, self.form),
            parts_of(copied, self.form) if type(copied) is type(original) else {},
        )
        changed = (
            key
            for key in after.keys() & before.keys()
            if after[key][0] is not before[key][0] and after[key][0] != before[key][0]
        )
        moves: Any = {(key,): (f"<{key}>",) for key in changed}
        dumped = None if type(copied) is type(original) else original
        return dataclasses.replace(self.moved(moves), is_copy=True, dumped=dumped).wrap(copied)

    def fetch_all(self, value: Any) -> None:
        """Marks everything in a value as read, where its further use cannot be seen."""
        for step, (entry, form) in parts_of(value, self.form).items():
            self.fetch(step)
            Recorder(self.usage, (*self.path, step), self.moves, form).fetch_all(entry)

    def _below(self, key: Any) -> "Recorder | None":
        step: Any = key if self.form.kind != "map" and isinstance(key, int) else key_text(key)
        if section := self.form.section:
            named = (
                each for each, field in section.all_fields.items() if key in (field.attribute, *field.keys)
            )
            step = next(named, key if section.is_open and not str(key).startswith("_") else None)
        if step is None:
            return None
        form, dumped = self.form.child(step) or FREE, None
        if self.dumped is not None:
            is_section = section_for(self.dumped, self.form)
            dumped = (
                value_at(parts_of(self.dumped, self.form), (step, 0))
                if is_section
                else value_at(self.dumped, (key,))
            )
        return Recorder(self.usage, (*self.path, step), self.moves, form, self.is_copy, dumped)


def _computed_field(model: Any, key: Any) -> Callable[[Any], Any] | None:
    """Finds the function of the `computed_field` that a pydantic object dumps under this key."""
    decorators = getattr(type(model), "__pydantic_decorators__", None)
    for name, field in decorators.computed_fields.items() if decorators else ():
        if key in (name, field.info.alias):
            wrapped = field.info.wrapped_property
            return getattr(wrapped, "fget", None) or getattr(wrapped, "func", None)
    return None


class _Proxy(Tracked):
    __slots__ = ()
    __tracked_at__: Recorder

    def __new__(cls, *entries: Any) -> Any:
        """Makes a plain container, since `dataclasses.asdict` rebuilds one by calling its type."""
        return next(base for base in (list, tuple, dict) if base is dict or issubclass(cls, base))(*entries)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        real = self.__wrapped__
        if _is_replacing(sys._getframe(1)):  # It calls the class, and the copy is tracked too.
            return lambda **values: self.__tracked_at__.wrap_copy(real, type(real)(**values))
        return type(real)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == untracked(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __copy__(self) -> Any:
        return dataclasses.replace(self.__tracked_at__, is_copy=True).wrap(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return dataclasses.replace(self.__tracked_at__, is_copy=True).wrap(
            copy.deepcopy(self.__wrapped__, memo)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.__wrapped__,), 0)


class _SectionProxy(_Proxy):
    __slots__ = ("__tracked_at__", "__weakref__", "__wrapped__")

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return self.__tracked_at__.wrap(vars(self.__wrapped__))

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        real, recorder = self.__wrapped__, self.__tracked_at__
        if name == "__pydantic_extra__":
            return recorder.wrap(getattr(real, name))
        # A dataclass that stands on the left of `==` fetches each field of the object on the right.
        caller = sys._getframe(1)
        if name.startswith("__") or caller.f_code.co_name == "__eq__" or _is_replacing(caller):
            return getattr(real, name)
        member = _member(type(real), name)
        is_stored = name in getattr(real, "__dict__", ()) or isinstance(member, types.MemberDescriptorType)
        if is_stored or not hasattr(member, "__get__"):
            return recorder.read(name, getattr(real, name))
        if name in _NO_READ:
            return getattr(real, name)
        if name in _GIVE_COPIES and member.__module__.startswith("pydantic."):
            return lambda *arguments, **options: recorder.wrap_copy(
                real, getattr(real, name)(*arguments, **options)
            )
        return member.__get__(self, type(real))  # so that what a method or a property reads is noted

    def __setattr__(self, name: str, value: Any) -> None:
        old = getattr(self.__wrapped__, name, GONE)
        setattr(self.__wrapped__, name, untracked(value))
        self.__tracked_at__.write(name, old, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)


def _is_replacing(frame: types.FrameType) -> bool:
    return frame.f_globals is vars(dataclasses) and frame.f_code.co_name in ("replace", "_replace")


def _member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


@functools.cache
def _proxy_class(cls: type) -> type:
    """Makes a proxy class with the special members of `cls`, which Python looks up on the real type."""
    names = ("__dataclass_fields__", "__match_args__", "__doc__", *(f"__{each}__" for each in _PROTOCOLS))
    members = {name: member for name in names if (member := _member(cls, name)) is not None}
    return type(cls.__name__, (_SectionProxy,), {"__slots__": (), "__module__": cls.__module__, **members})


class _Map(_Proxy):
    """A tracked mapping. Listing or counting its keys reads no value."""

    keys, items, values = Mapping.keys, Mapping.items, Mapping.values

    def __getitem__(self, key: Any) -> Any:
        return self.__tracked_at__.read(key, self.__wrapped__[key])

    def __contains__(self, key: object) -> bool:
        return key in self.__wrapped__

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self.__wrapped__))

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self.__wrapped__ else default


class _Dict(_Map, dict[Any, Any]):  # type: ignore[misc]
    """A tracked dict. It also holds the entries itself, for C code that bypasses its methods."""

    update, setdefault = MutableMapping.update, MutableMapping.setdefault
    popitem, clear = MutableMapping.popitem, MutableMapping.clear

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__tracked_at__.write(key, self.__wrapped__.get(key, GONE), value)
        self.__wrapped__[key] = untracked(value)
        dict.__setitem__(self, key, untracked(value))

    def __delitem__(self, key: Any) -> None:
        del self.__wrapped__[key]
        dict.pop(self, key, None)

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return self.__wrapped__.pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def __reversed__(self) -> Any:
        return reversed(list(self.__wrapped__))

    def copy(self) -> Any:
        return copy.copy(self)


class _Sequence(_Proxy):
    """A tracked list or tuple. If no single entry is taken, as with `len` or `in`, all count as read."""

    def __getitem__(self, index: Any) -> Any:
        real = self.__wrapped__
        if isinstance(index, slice):
            return type(real)(map(self.__getitem__, range(len(real))[index]))
        value = real[index]
        return self.__tracked_at__.read(range(len(real))[index], value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self.__wrapped__)))

    def __reversed__(self) -> Iterator[Any]:
        return map(self.__getitem__, reversed(range(len(self.__wrapped__))))

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __contains__(self, value: object) -> bool:
        return value in self.__wrapped__

    def __add__(self, other: Any) -> Any:
        return self[:] + other[:]

    def __radd__(self, other: Any) -> Any:
        return other + self[:]


class _Tuple(_Sequence, tuple[Any, ...]):
    pass


def _changing(name: str) -> Callable[..., Any]:
    """Wraps a method that changes the list. Entries may move, so it marks them all as read."""

    def change(self: Any, *arguments: Any, **options: Any) -> Any:
        real = self.__wrapped__
        self.__tracked_at__.fetch_all(real)
        result = getattr(real, name)(*arguments, **options)
        list.__setitem__(self, slice(None), real)
        return self if result is real else result

    return change


class _List(_Sequence, list[Any]):  # type: ignore[misc]
    append, extend, insert, remove, pop = map(_changing, ("append", "extend", "insert", "remove", "pop"))
    clear, sort, reverse, __iadd__, __imul__ = map(
        _changing, ("clear", "sort", "reverse", "__iadd__", "__imul__")
    )
    __setitem__, __delitem__ = map(_changing, ("__setitem__", "__delitem__"))

    def copy(self) -> Any:
        return copy.copy(self)


def _container_for(value: Any) -> Any:
    proxy: Any = None
    if type(value) is tuple:
        proxy = tuple.__new__(_Tuple, value)
    elif isinstance(value, list):
        list.extend(proxy := list.__new__(_List), value)
    elif isinstance(value, dict):
        dict.update(proxy := dict.__new__(_Dict), value)
    elif isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        proxy = object.__new__(_Map)
    return proxy
