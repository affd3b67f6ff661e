"""Intercepts the calls of a module and its submodules, and sends them through Dynamo."""

import contextlib
import functools
import inspect
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from compilespec.accuracy.batches import positional_name, read_batches
from compilespec.compiler.in_place.calls import Call, by_name, running
from compilespec.compiler.in_place.counts import why_by_torch
from compilespec.compiler.in_place.scope import Scope
from compilespec.compiler.in_place.served import Served
from compilespec.compiler.in_place.sites import Captured
from compilespec.compiler.in_place.stand_ins import StandIn, follow_copies, stand_ins
from compilespec.compiler.in_place.turns import AWAITED, turns
from compilespec.runtime.libraries import as_written
from compilespec.runtime.tensors import to_torch
from compilespec.runtime.torch import capturing, private
from compilespec.runtime.torch.private import pytree


def has_entry(module: torch.nn.Module) -> bool:
    return any(isinstance(each, Entry) for each in stand_ins(module, "forward"))


def remove_specs(root: torch.nn.Module) -> None:
    for module in root.modules():
        if isinstance(private.compiled_call_of(module), _Submodule):
            private.set_compiled_call(module, None)
        for each in stand_ins(module):
            if isinstance(each, Entry):
                each.remove()


class Entry(StandIn):
    """Stands in for one method of one module. With no scope, it only spares its submodules the gradients."""

    def __init__(
        self, module: torch.nn.Module, name: str, scope: Scope | Served | None, with_submodules: bool = True
    ) -> None:
        super().__init__(module, name, is_outermost=False)
        self.scope = scope
        self._submodules = list(module.modules())[1:] if with_submodules and isinstance(scope, Scope) else []
        self._install()

    def _install(self) -> None:
        follow_copies(self.module)
        for each in self._submodules:
            if self.name == "forward" or not isinstance(private.compiled_call_of(each), _Submodule):
                private.set_compiled_call(
                    each, _Submodule(each, self.scope if self.name == "forward" else None)
                )

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return capturing.compiled(self.__wrapped__, _backend)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.scope, self.module, self.__wrapped__, args, kwargs)
        return _run(call, call.function, self)

    def put_on_copy(self, module: torch.nn.Module) -> None:
        """Compiles a shallow copy too. Direct calls of the shared submodules keep the original's scope."""
        Entry(module, self.name, self.scope and self.scope.copy_for(module), with_submodules=False)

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
        if torch.compiler.is_dynamo_compiling():  # It inlines this for a module with hooks.
            return private.plain_call_of(module)(*args, **kwargs)
        call = running.call
        if call is None:
            return self._from_outside(module, args, kwargs)
        outer, call.module = call.module, module  # after a graph break, or while torch runs the call
        try:
            # Dynamo gives up a frame that breaks in a loop, and starts no graph in torch's own modules.
            if outer is not module and call.scope is not None and capturing.tracer():
                return self._function_for(module)(*args, **kwargs)
            return private.plain_call_of(module)(*args, **kwargs)
        finally:
            call.module = outer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _function_for(self, module: Any) -> Any:
        return private.plain_call_of(module) if has_entry(module) else self._compiled

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _from_outside(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._scope is None or has_entry(module):
            return private.plain_call_of(module)(*args, **kwargs)
        return _run(
            Call(self._scope, module, module.forward, args, kwargs), private.plain_call_of(module), self
        )


def _run(call: Call, eager: Callable[..., Any], entry: "Entry | _Submodule") -> Any:
    scope, outer, is_entry = call.scope, running.call, isinstance(entry, Entry)
    call.wants_gradients = torch.is_grad_enabled()
    is_left_to_torch = (
        as_written.get() or private.is_being_traced() or (outer is not None and outer.scope is None)
    )
    if not is_left_to_torch and (why := why_by_torch(call.module, (call.args, call.kwargs))):
        is_left_to_torch = True
        if scope is None:  # Each of its submodules answers for itself.
            return eager(*call.args, **call.kwargs)
        scope.counts.run_by_torch(why)
    if is_left_to_torch:
        return _in_torch(call, eager)
    with torch.no_grad():
        if scope is None:
            return eager(*call.args, **call.kwargs)
        if isinstance(scope, Served) and not turns.may_be_awaited(call):
            return scope.call(call)
        with turns.taken(call) as has_turn:
            if not has_turn:
                scope.counts.run_by_torch(AWAITED)
                return _in_torch(call, eager)
            if isinstance(scope, Served):
                return scope.call(call)
            if is_entry:
                _calibrate(scope, call, entry._compiled)  # noqa: SLF001
                scope.choose_profile(call)
            started = time.perf_counter()
            with _running(call), capturing.watched() as events:
                result = entry._compiled(*call.args, **call.kwargs)  # noqa: SLF001
            scope.finish(call, result, time.perf_counter() - started, events, is_entry)
            return result


def _in_torch(call: Call, eager: Callable[..., Any]) -> Any:
    with _running(Call(None, call.module, eager, (), {})):
        return eager(*call.args, **call.kwargs)


def _calibrate(scope: Scope, call: Call, compiled: Callable[..., Any]) -> None:
    """The batches are calls of the module, so torch runs them, and each graph keeps what reaches it.

    Dynamo has other graphs for arguments that are passed another way, so they are passed as in `call`.
    """
    if not scope.calibration:
        return
    absent = tuple(name for name, value in call.kwargs.items() if value is None)
    if (form := (len(call.args), tuple(call.kwargs), absent)) in scope.calibrated:
        return
    device = next((each.device for each in call.tensors.values()), "cpu")
    parameters = inspect.signature(call.function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    for batch in read_batches(scope.calibration):
        named = pytree.tree_map(lambda each: to_torch(each, device), dict(batch.kwargs))
        names = enumerate(by_name(call.function, call.args, {}))
        args = [
            named.pop(name, named.pop(positional_name(index), defaults.get(name))) for index, name in names
        ]
        kwargs = {name: None for name in call.kwargs if name in named or name in absent} | named
        replay = Call(scope, call.module, call.function, args, kwargs, is_calibrating=True)
        with scope.calibrating_on(batch.name), _running(replay), capturing.watched() as events:
            scope.choose_profile(replay)
            compiled(*args, **kwargs)
        scope.counts.note(events)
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
    private.pin_modules()
    graph = Captured(module)

    def run(*values: Any) -> Any:
        assert running.call is not None
        return running.call.scope.run(graph, values, running.call)

    return run
