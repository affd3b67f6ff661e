"""Takes the place of a method on one module, and not on its class."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch


class StandIn:
    """Replaces a method on one module. Several may be on one method, each around the next."""

    def __init__(self, module: torch.nn.Module, name: str, is_outermost: bool) -> None:
        self.module, self.name = module, name
        outer = [] if is_outermost else stand_ins(module, name)
        holder, key = (vars(outer[-1]), "own") if outer else (vars(module), name)
        self.own: Any = holder.get(key)  # such as a library's wrapper
        holder[key] = self

    def remove(self) -> None:
        if vars(self.module).get(self.name) is self:
            _set_own(self.module, self.name, self.own)
        for each in stand_ins(self.module, self.name):
            if each.own is self:
                each.own = self.own
        if (left := stand_ins(self.module)) and all(isinstance(each, _Copier) for each in left):
            left[0].remove()

    def put_on_copy(self, module: torch.nn.Module) -> None:
        """Puts its like on a shallow copy of its module, if a copy is to have one."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this, and libraries read `forward`'s."""
        return self.own or _of_class(self.module, self.name)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


def follow_copies(module: torch.nn.Module) -> None:
    """Gives each `copy.copy` of the module its own stand-ins, as inherited ones would run the original."""
    if not stand_ins(module, "__reduce_ex__"):
        _Copier(module, "__reduce_ex__", is_outermost=True)


class _Copier(StandIn):
    """Intercepts `copy.copy` of a module.

    `copy.copy` looks `__reduce_ex__` and `__setstate__` up on the instance, so the class is unchanged.
    """

    def __call__(self, protocol: int) -> Any:
        make, arguments, *rest = self.__wrapped__(protocol)
        if rest and isinstance(rest[0], dict):
            rest[0] = {name: value for name, value in rest[0].items() if value is not self}
        return _EmptyCopy(make, self.module), arguments, *rest


class _EmptyCopy:
    """Makes the object that `copy` then fills in."""

    def __init__(self, make: Callable[..., Any], source: torch.nn.Module) -> None:
        self._make, self._source = make, source
        self.__name__ = "make"  # pickle asks

    def __call__(self, *arguments: Any) -> Any:
        module = self._make(*arguments)
        vars(module)["__setstate__"] = functools.partial(self._fill, module)
        return module

    def _fill(self, module: torch.nn.Module, state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        shared = [each for each in stand_ins(self._source) if vars(module).get(each.name) is each]
        for outermost in shared:
            *_, innermost = layers = stand_ins(self._source, outermost.name)
            _set_own(module, outermost.name, innermost.own)
            for each in layers:
                each.put_on_copy(module)

    def __reduce__(self) -> Any:
        return pickled_as(self._make)


def pickled_as(value: Any) -> Any:
    """Gives the result of a `__reduce__` that puts another value in an object's place."""
    return operator.getitem, ([value], 0)


def _set_own(module: torch.nn.Module, name: str, method: Any) -> None:
    del vars(module)[name]
    vars(module).update({} if method is None else {name: method})


def stand_ins(module: torch.nn.Module, name: str | None = None) -> list[StandIn]:
    """Gives those of one method, or else of all, outermost first."""
    found = []
    for each in list(vars(module).values()) if name is None else [vars(module).get(name)]:
        while isinstance(each, StandIn):
            found.append(each)
            each = each.own
    return found


def original(module: torch.nn.Module, name: str) -> Callable[..., Any]:
    found = stand_ins(module, name)
    return found[-1].__wrapped__ if found else getattr(module, name)


def _of_class(module: torch.nn.Module, name: str) -> Callable[..., Any]:
    method: Callable[..., Any] = inspect.getattr_static(type(module), name).__get__(module)
    return method
