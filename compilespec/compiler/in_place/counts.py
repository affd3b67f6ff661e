"""Decides which calls fall back to eager torch, and counts them for the report's row `graphs`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from compilespec.compiler.in_place.calls import Call
from compilespec.core.diagnostics import raise_or_warn, warning
from compilespec.core.report import Row, Status
from compilespec.core.settings import locate
from compilespec.model.wording import count_of, list_some
from compilespec.runtime.torch import private
from compilespec.runtime.torch.capturing import RECOMPILE_LIMIT, new_complaints
from compilespec.spec.compile_spec import CompileSpec

_TRAINING = "the module is in training mode"
_PART_TRAINING = "a submodule is in training mode"
_GRADIENTS = "an input needs gradients"
_AUTOCAST = "autocast is on"
_HINTS = {
    _TRAINING: "call its eval()",
    _PART_TRAINING: "call the module's eval()",
    _GRADIENTS: "call it under torch.no_grad()",
    _AUTOCAST: "set precision.compute in place of autocast",
    RECOMPILE_LIMIT: "TORCH_LOGS=recompiles shows what differs among the calls",
}
_UNCAPTURED = "Dynamo captured no graph"


def why_by_torch(module: torch.nn.Module | None, inputs: Any) -> str | None:
    """Says what keeps a call from being compiled, if anything does."""
    if module is not None and private.is_any_training(module):
        return _TRAINING if module.training else _PART_TRAINING
    if private.has_global_hooks():  # Dynamo has no guard for them.
        return "a hook is registered for all modules"
    if private.is_transformed():
        return "it is under a torch.func transform or forward-mode AD"
    leaves = private.pytree.tree_leaves(inputs) if torch.is_grad_enabled() else ()
    if any(torch.is_tensor(each) and each.requires_grad for each in leaves):
        return _GRADIENTS
    return _AUTOCAST if private.is_autocast_on() else None


class CallCounts:
    """Counts a module's calls, and what torch ran of them."""

    def __init__(self, spec: CompileSpec, strict: bool) -> None:
        self._spec, self._strict = spec, strict
        self.calls, self.by_torch, self._breaks = 0, Counter[str](), dict[str, None]()
        self._seconds = self._seconds_in_graphs = 0.0
        self._before: Counter[str] | None = None
        self._has_finished = False

    def run_by_torch(self, why: str, is_counted: bool = False) -> None:
        """Says so the first time, or under `strict` refuses each time."""
        if self._strict or why not in self.by_torch:
            fault = warning(
                "left-to-torch", f"torch runs this call, as {why}", ("backend",), hint=_HINTS.get(why)
            )
            raise_or_warn(locate(self._spec, [fault]), self._strict)
        self.calls += not is_counted
        self.by_torch[why] += 1

    @property
    def may_break(self) -> bool:
        """Whether its calls may run Python outside their graphs."""
        return bool(self._breaks) or not self._has_finished

    def follow_dynamo(self) -> None:
        """Watches Dynamo's counters, as `torch.compile` hides the calls past its limit on recompiles."""
        self._before = private.dynamo_complaints()

    def note(self, events: Iterable[str]) -> None:
        self._breaks |= dict.fromkeys(events)

    def finish(self, call: Call, seconds: float, events: Sequence[str]) -> None:
        self.note(events)
        self.calls, self._has_finished = self.calls + 1, True
        if not call.has_compiled and not events:
            self._seconds += seconds
            self._seconds_in_graphs += call.seconds_in_graphs
        if RECOMPILE_LIMIT in events or (not call.graphs and RECOMPILE_LIMIT in self._breaks):
            self.run_by_torch(RECOMPILE_LIMIT, is_counted=True)
        elif not call.graphs and self._breaks:
            self.run_by_torch(_UNCAPTURED, is_counted=True)

    def row(self, graphs: int) -> Row:
        calls = count_of(self.calls, "call")
        notes = [f"torch ran {count:,} of {calls}, as {why}" for why, count in self.by_torch.items()]
        if is_limited := self._before is not None and RECOMPILE_LIMIT in new_complaints(self._before):
            notes.append(f"torch may have run some calls, as {RECOMPILE_LIMIT}")
        if breaks := [each for each in self._breaks if each != RECOMPILE_LIMIT]:
            notes.append(f"graph breaks: {list_some(breaks)}")
        if self._seconds:
            notes.append(
                f"{1 - self._seconds_in_graphs / self._seconds:.0%} of the time was spent outside them"
            )
        if not self.calls and not graphs:
            notes.append("no call has reached it, so its spec has had no effect so far")
        status: Status = "confirmed" if self.calls or graphs else "pending"
        status = "substituted" if self.by_torch or is_limited else status
        return Row("graphs", None, graphs, status, "; ".join(notes))
