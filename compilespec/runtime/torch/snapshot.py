"""Notices a change to a module whose calls go to a build: to a weight, a submodule or an attribute."""

import contextlib
import copy
import logging
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from compilespec.runtime.torch.private import forward_hooks_of, members_of
from compilespec.runtime.torch.watching import Watch

_OF_EVERY_MODULE = frozenset([*vars(torch.nn.Module()), "_compiled_call_impl"])
_ABSENT = object()
_CONTAINERS = dict, list, tuple, set, deque
_NOT_SETTINGS = torch.Tensor, type, ModuleType, logging.Logger


@contextlib.contextmanager
def names_in_use() -> Iterator[set[str]]:
    """Afterwards, the set has every name and string in the code that ran. Under a profiler, it has none."""
    names, ran, is_free = set[str](), set[CodeType](), sys.getprofile() is None
    if is_free:
        sys.setprofile(lambda frame, *_: ran.add(frame.f_code))
    try:
        yield names
    finally:
        if is_free:
            sys.setprofile(None)
    names.update(each for code in ran for each in (*code.co_names, *code.co_consts) if isinstance(each, str))


class Snapshot:
    """A module's members and attributes as they are now, to any depth."""

    def __init__(self, root: torch.nn.Module, ignored: type, names: Collection[str]) -> None:
        """An attribute may gain or lose a value of the type `ignored`.

        Given the `names` that the module's code uses, it looks only one level into any other attribute. A
        tokenizer, say, is large and changes by itself.
        """
        self._ignored, self._names = ignored, names
        self._hooks: list[tuple[str, dict[int, Any]]] = []
        self._seen = set(map(id, root.modules()))
        found: list[tuple[str, Any]] = []
        for path, module in root.named_modules():
            found += ((path, each) for each in (vars(module), *members_of(module)))
            self._hooks += ((path, each) for each in forward_hooks_of(module) if path)
        attributes = [
            (f"{path}.{name}", name, value)
            for path, module in root.named_modules()
            for name, value in vars(module).items()
            if name not in _OF_EVERY_MODULE
        ]
        found += self._holders_below(
            [(path, value) for path, name, value in attributes if self._is_used(name)]
        )
        for path, _, value in attributes:
            found += ((path, each) for each in self._holders_of(value))
        self._paths, self._holders = [path for path, _ in found], [each for _, each in found]
        self._copies = list(map(copy.copy, self._holders))
        items = [(holder, key, value) for holder in self._holders for key, value in _items(holder)]
        self._places = [
            (holder, key)
            for holder, key, value in items
            if torch.is_tensor(value) and value.layout is torch.strided
        ]
        self._arrays = [each for *_, value in items for each in _as_tensor(value)]
        self._watch = Watch(self._tensors())

    def change(self) -> str | None:
        """Says what has changed, if anything has."""
        if not _are_equal(self._holders, self._copies):
            for path, now, before in zip(self._paths, self._holders, self._copies, strict=True):
                if (key := self._changed_key(now, before)) is not None:
                    return f"the module's {f'{path}.{key}'.strip('.')} has changed"
            self._copies = list(map(copy.copy, self._holders))
        if self._watch.changed(self._tensors()):
            return "the module's weights have changed"
        return None

    def hooked(self) -> str | None:
        """Names a submodule that has a hook. Those of torch's own, as for pruning, only compute a weight."""
        for path, hooks in self._hooks:
            if hooks and any(
                not type(each).__module__.startswith("torch.nn.utils") for each in hooks.values()
            ):
                return path
        return None

    def _tensors(self) -> list[torch.Tensor]:
        return [*(holder[key] for holder, key in self._places), *self._arrays]

    def _is_used(self, name: str) -> bool:
        return not self._names or name in self._names

    def _holders_below(self, values: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Follows every item of a container, and the attributes that are used."""
        for path, value in values:  # The list grows on the way.
            for holder in self._holders_of(value):
                yield path, holder
                values += (
                    (f"{path}.{key}", each)
                    for key, each in _items(holder)
                    if holder is value or self._is_used(key)
                )

    def _holders_of(self, value: Any) -> list[Any]:
        """Gives the containers that hold a value's items and attributes, the first time that it is met."""
        if id(value) in self._seen or isinstance(value, (*_NOT_SETTINGS, self._ignored)):
            return []
        holders: list[Any] = [value] if isinstance(value, _CONTAINERS) else []
        holders += [vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else []
        holders += [_Slots(value)] if any("__slots__" in vars(each) for each in type(value).__mro__) else []
        self._seen.update([id(value)] if holders else ())
        return holders

    def _changed_key(self, now: Any, before: Any) -> str | None:
        if not isinstance(now, Mapping):
            return None if _are_equal(now, before) else ""
        for key in {**before, **now}:
            pair = now.get(key, _ABSENT), before.get(key, _ABSENT)
            is_ignored = key in _OF_EVERY_MODULE or any(isinstance(each, self._ignored) for each in pair)
            if not is_ignored and not _are_equal(pair[:1], pair[1:]):
                return str(key)
        return None


class _Slots(Mapping[str, Any]):
    """What `vars` would give of an object with `__slots__`."""

    def __init__(self, owner: Any) -> None:
        members = (
            each for cls in type(owner).__mro__ if "__slots__" in vars(cls) for each in vars(cls).items()
        )
        self._owner = owner
        self._names = [name for name, each in members if isinstance(each, MemberDescriptorType)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, _ABSENT)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)


def _items(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, Mapping):
        return list(holder.items())
    return [] if isinstance(holder, set) else list(enumerate(holder))


def _as_tensor(value: Any) -> list[torch.Tensor]:
    """Gives a tensor that shares a NumPy array's memory, if there can be one."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        with contextlib.suppress(TypeError, ValueError):
            return [torch.from_numpy(value)]
    return []


def _are_equal(one: Any, other: Any) -> bool:
    """Containers compare their items by identity first. Two arrays that are not one have no truth value."""
    try:
        return bool(one == other)
    except (RuntimeError, TypeError, ValueError):
        return False
