"""Notices a change to a weight, or to a module, that has been frozen into a compiled graph."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from compilespec.runtime.torch.graph import as_bytes, is_dense
from compilespec.runtime.torch.private import forward_hooks_of, members_of, version_of

_SAMPLED = 16
_OF_EVERY_MODULE = frozenset([*vars(torch.nn.Module()), "_compiled_call_impl"])
_ABSENT = object()


class Watch:
    """torch counts updates in place, but none through `.data` or NumPy. So some values are compared too."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = list(weights)  # Holding them keeps any other from getting their addresses.
        self._views = list(map(_sample_of, self._weights))
        self._states = self._states_of(self._weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Gives the positions of those that are not as they were."""
        if (states := self._states_of(weights)) == self._states:
            return []
        return [
            index for index, (was, now) in enumerate(zip(self._states, states, strict=True)) if was != now
        ]

    def _states_of(self, weights: Sequence[torch.Tensor]) -> list[tuple[int, int, bytes]]:
        pairs = zip(weights, self._views, strict=True)
        return [(weight.data_ptr(), version_of(weight), view.tobytes()) for weight, view in pairs]


class Snapshot:
    """A module's members and attributes, and what is directly in those, as they are now."""

    def __init__(self, root: torch.nn.Module, ignored: type) -> None:
        """An attribute may gain or lose a value of the type `ignored`."""
        self._ignored, self._hooks = ignored, list[tuple[str, dict[int, Any]]]()
        holders: list[tuple[str, Any]] = []
        for path, module in root.named_modules():
            holders += ((path, each) for each in (vars(module), *members_of(module)))
            self._hooks += ((path, each) for each in forward_hooks_of(module) if path)
            for name, value in vars(module).items():
                is_object = hasattr(value, "__dict__") and not callable(value) and not torch.is_tensor(value)
                if name not in _OF_EVERY_MODULE and (isinstance(value, dict | list | set) or is_object):
                    holder = value if isinstance(value, dict | list | set) else vars(value)
                    holders.append((f"{path}.{name}", holder))
        self._paths, self._holders = [path for path, _ in holders], [each for _, each in holders]
        self._copies = list(map(copy.copy, self._holders))
        self._slots = [
            (holder, key)
            for holder in self._holders
            for key, value in _items(holder).items()
            if torch.is_tensor(value) and value.layout is torch.strided
        ]
        self._watch = Watch(holder[key] for holder, key in self._slots)

    def change(self) -> str | None:
        """Says what has changed, if anything has."""
        if not _are_equal(self._holders, self._copies):
            for path, now, before in zip(self._paths, self._holders, self._copies, strict=True):
                if (key := self._changed_key(now, before)) is not None:
                    return f"the module's {f'{path}.{key}'.strip('.')} has changed"
            self._copies = list(map(copy.copy, self._holders))
        if self._watch.changed([holder[key] for holder, key in self._slots]):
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

    def _changed_key(self, now: Any, before: Any) -> str | None:
        if not isinstance(now, dict):
            return None if _are_equal(now, before) else ""
        for key in {**before, **now}:
            pair = now.get(key, _ABSENT), before.get(key, _ABSENT)
            is_ignored = key in _OF_EVERY_MODULE or any(isinstance(each, self._ignored) for each in pair)
            if not is_ignored and not _are_equal(pair[:1], pair[1:]):
                return str(key)
        return None


def _items(holder: Any) -> dict[Any, Any]:
    return holder if isinstance(holder, dict) else dict(enumerate(holder)) if isinstance(holder, list) else {}


def _are_equal(one: Any, other: Any) -> bool:
    """Containers compare their items by identity first. Two arrays that are not one have no truth value."""
    try:
        return bool(one == other)
    except (RuntimeError, TypeError, ValueError):
        return False


def _sample_of(weight: torch.Tensor) -> Any:
    """Gives a view of the lowest bytes of values that are spread over the weight's rows and columns."""
    if not is_dense(weight) or not weight.is_cpu or not weight.numel():
        return memoryview(b"")
    order = sorted(range(weight.dim()), key=lambda axis: -weight.stride()[axis])
    values = as_bytes(weight.permute(order)).view(f"V{weight.element_size()}")
    step = max(len(values) // _SAMPLED, 1)
    while math.gcd(step, len(values)) > 1:
        step += 1
    return values[::step]
