"""What is put on a module and its submodules, so that their calls go through Dynamo."""

import contextlib
import functools
import inspect
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from compilespec.accuracy.batches import read_batches
from compilespec.compiler.in_place.calls import Call, by_name, running
from compilespec.compiler.in_place.scope import Scope
from compilespec.compiler.in_place.served import Served
from compilespec.compiler.in_place.sites import Captured
from compilespec.runtime.libraries import as_written, tracing_lock
from compilespec.runtime.tensors import to_torch
from compilespec.runtime.torch import capturing
from compilespec.runtime.torch.private import pytree


def original(module: torch.nn.Module, name: str) -> Callable[..., Any]:
    method = getattr(module, name)
    return method.__wrapped__ if isinstance(method, Entry) else method


class Entry:
    """Stands in for one method of one module. With no scope, it only spares its submodules the gradients."""

    def __init__(self, module: torch.nn.Module, name: str, scope: Scope | Served | None) -> None:
        earlier = vars(module).get(name)
        self.module, self.name, self.scope = module, name, scope
        self.own: Any = earlier.own if isinstance(earlier, Entry) else earlier  # such as a library's wrapper
        self._submodules = list(module.modules())[1:] if isinstance(scope, Scope) else []
        self._install()
        vars(module)[name] = self

    def _install(self) -> None:
        for each in self._submodules:
            if self.name == "forward" or not isinstance(capturing.call_of(each), _Submodule):
                capturing.set_call(each, _Submodule(each, self.scope if self.name == "forward" else None))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this, and libraries read `forward`'s."""
        method: Callable[..., Any] = self.own or inspect.getattr_static(type(self.module), self.name).__get__(
            self.module
        )
        return method

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return capturing.compiled(self.__wrapped__, _backend)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.scope, self.module, self.__wrapped__, args, kwargs)
        return _run(call, call.function, self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """torch leaves a submodule's `_Submodule` out of a copy."""
        vars(self).update(state)
        self._install()


class _Submodule:
    """Takes the calls that come from outside any graph, as when `generate` calls an encoder."""

    def __init__(self, module: torch.nn.Module, scope: Any) -> None:
        self._module, self._scope = weakref.ref(module), scope

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return capturing.compiled(self._module(), _backend)

    @capturing.never_traced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        call = running.call
        if call is None:
            return self._from_outside(module, args, kwargs)
        outer, call.module = call.module, module  # after a graph break, or while torch runs the call
        try:
            return capturing.plain_call(module)(*args, **kwargs)
        finally:
            call.module = outer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _from_outside(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._scope is None or isinstance(vars(module).get("forward"), Entry):
            return capturing.plain_call(module)(*args, **kwargs)
        return _run(
            Call(self._scope, module, module.forward, args, kwargs), capturing.plain_call(module), self
        )


def _run(call: Call, eager: Callable[..., Any], entry: "Entry | _Submodule") -> Any:
    scope, outer, is_entry = call.scope, running.call, isinstance(entry, Entry)
    call.wants_gradients = torch.is_grad_enabled()
    is_left_to_torch = (
        as_written.get() or capturing.is_being_traced() or (outer is not None and outer.scope is None)
    )
    if not is_left_to_torch and (why := _why_by_torch(call)):
        is_left_to_torch = True
        if scope is None:  # Each of its submodules answers for itself.
            return eager(*call.args, **call.kwargs)
        scope.run_by_torch(why)
    if is_left_to_torch:
        with _running(Call(None, call.module, eager, (), {})):
            return eager(*call.args, **call.kwargs)
    with torch.no_grad():
        if not isinstance(scope, Scope):
            return scope.call(call) if scope else eager(*call.args, **call.kwargs)
        with tracing_lock:
            if is_entry:
                _calibrate(scope, call, entry._compiled)  # noqa: SLF001
                scope.choose_profile(call)
            started = time.perf_counter()
            with _running(call), capturing.watched() as events:
                result = entry._compiled(*call.args, **call.kwargs)  # noqa: SLF001
            scope.finish(call, result, time.perf_counter() - started, events, is_entry)
            return result


def _why_by_torch(call: Call) -> str | None:
    if call.module.training:
        return "the module is in training mode"
    leaves = pytree.tree_leaves((call.args, call.kwargs)) if call.wants_gradients else ()
    if any(torch.is_tensor(each) and each.requires_grad for each in leaves):
        return "an input needs gradients"
    return "autocast is on" if capturing.is_autocast_on() else None


def _calibrate(scope: Scope, call: Call, compiled: Callable[..., Any]) -> None:
    """The batches are calls of the module, so torch runs them, and each graph keeps what reaches it.

    Dynamo has other graphs for arguments that are passed another way, so they are passed as in `call`.
    """
    absent = tuple(name for name, value in call.kwargs.items() if value is None)
    if not scope.calibration or (form := (len(call.args), tuple(call.kwargs), absent)) in scope.calibrated:
        return
    device = next((each.device for each in call.tensors.values()), "cpu")
    for batch in read_batches(scope.calibration):
        named = pytree.tree_map(lambda each: to_torch(each, device), dict(batch.kwargs))
        names = enumerate(by_name(call.function, call.args, {}))
        args = [named.pop(name, named.pop(f"arr_{index}", None)) for index, name in names]
        kwargs = {name: None for name in call.kwargs if name in named or name in absent} | named
        replay = Call(scope, call.module, call.function, args, kwargs, is_calibrating=True)
        with scope.calibrating_on(batch.name), _running(replay), capturing.watched() as events:
            scope.choose_profile(replay)
            compiled(*args, **kwargs)
        scope.note(events)
    scope.calibrated.add(form)


@contextlib.contextmanager
def _running(call: Call) -> Iterator[None]:
    outer, running.call = running.call, call
    try:
        yield
    finally:
        running.call = outer


def _backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo's cache outlives the module, so what this returns must not hold the scope."""
    capturing.pin_modules()
    graph = Captured(module)

    def run(*values: Any) -> Any:
        assert running.call is not None
        return running.call.scope.run(graph, values, running.call)

    return run
