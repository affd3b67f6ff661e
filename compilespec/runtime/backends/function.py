"""A backend made of a function that `torch.compile` takes. It gets each group from `torch.compile` itself."""

import inspect
from collections.abc import Mapping
from typing import Any

from compilespec.runtime.backends import eager
from compilespec.runtime.backends.inductor import through_dynamo
from compilespec.runtime.backends.protocol import Compiled, Group, NativeOptions, Target


class FunctionBackend(eager.Adapter):
    def __init__(self, function: Any, version: str) -> None:
        """`function` may also be the name of one of torch's backends, such as "aot_eager"."""
        self._function, self._version = function, version

    @property
    def options_schema(self) -> Mapping[str, Any]:
        """torch passes `options` and `mode` on to a function, which must then have such parameters."""
        parameters = inspect.signature(self._function).parameters if callable(self._function) else {}
        is_torchs = type(self._function).__module__.startswith("torch.")  # `aot_autograd` drops them.
        takes_any = not is_torchs and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        mode = {"mode": {"type": "string"}} if takes_any or "mode" in parameters else {}
        return {"properties": mode, "additionalProperties": takes_any or "options" in parameters}

    def version(self) -> str:
        return self._version

    def native_options(self, target: Target) -> NativeOptions:
        options = dict(target.options)
        mode = (
            {"mode": options.pop("mode")} if options.keys() == {"mode"} else {}
        )  # torch takes one or the other.
        return NativeOptions({"backend": self._function, **mode, **({"options": options} if options else {})})

    def compile(self, group: Group, target: Target) -> Compiled:
        return Compiled(run=through_dynamo(group, target.device, self.native_options(target).keywords))
