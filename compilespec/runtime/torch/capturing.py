"""Runs code under Dynamo, and notes what Dynamo leaves to torch. No switch stays changed for other code."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from compilespec.runtime.torch import private

F = TypeVar("F", bound=Callable[..., Any])
RECOMPILE_LIMIT = "Dynamo reached its limit on recompiles"
_serials = itertools.count()

# False or None unless Dynamo would trace a new frame. It is no Python function, which Dynamo would trace.
tracer = private.get_eval_frame_callback


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function in one with its own code object.

    torch counts recompiles by code object, and learns sizes by its name. Other functions share one.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_serials)}")
    return call


def never_traced(function: F) -> F:
    """Has Dynamo leave this function alone, and go on tracing those that it calls."""
    private.skip_code(function.__code__)
    return function


def compiled(function: Any, backend: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function with every size dynamic from the start, as each graph is slow to compile."""
    is_new = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    more: Any = {"isolate_recompiles": True} if is_new else {}
    return torch.compile(with_own_code(function), backend=backend, dynamic=True, **more)


@contextlib.contextmanager
def watched() -> Iterator[list[str]]:
    """Sets Dynamo's switches for a call. Afterwards, the list has the cause of each new graph break."""
    events: list[str] = []
    before = private.dynamo_complaints()
    with private.dynamo_switches():
        yield events
    events += new_complaints(before)


def new_complaints(before: Any) -> list[str]:
    now = private.dynamo_complaints()
    lines = (str(each).strip().partition("\n")[0] for each in (now - before if now != before else ()))
    return [RECOMPILE_LIMIT if "recompile limit" in line else line for line in lines]
