"""Takes the place of a method on one module, and not on its class."""

import inspect
from collections.abc import Callable
from typing import Any

import torch


class StandIn:
    """Several may be on one method, each around the next."""

    def __init__(self, module: torch.nn.Module, name: str, is_outermost: bool) -> None:
        self.module, self.name = module, name
        outer = [] if is_outermost else stand_ins(module, name)
        holder, key = (vars(outer[-1]), "own") if outer else (vars(module), name)
        self.own: Any = holder.get(key)  # such as a library's wrapper
        holder[key] = self

    def remove(self) -> None:
        if vars(self.module).get(self.name) is self:
            del vars(self.module)[self.name]
            vars(self.module).update({} if self.own is None else {self.name: self.own})
        for each in stand_ins(self.module, self.name):
            if each.own is self:
                each.own = self.own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this, and libraries read `forward`'s."""
        return self.own or _of_class(self.module, self.name)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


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
