"""Sends a module's calls to a build, with no tracing."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from compilespec.accuracy.evaluator import Evaluator, rounding_error
from compilespec.accuracy.samples import NoSamplesError, Results
from compilespec.compiler.in_place.calls import Call, by_name
from compilespec.compiler.in_place.reporting import Tally
from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.report import Report
from compilespec.core.settings import located
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.stored import StoredBuild
from compilespec.runtime.libraries import failing_as, running_as_written
from compilespec.runtime.runner import Runner
from compilespec.runtime.tensors import to_torch
from compilespec.runtime.torch.private import pytree
from compilespec.runtime.torch.watching import Watch
from compilespec.runtime.verifier import Verifier
from compilespec.spec.compile_spec import CompileSpec


class Served:
    """A copy of it opens the build again."""

    def __init__(self, spec: CompileSpec, strict: bool, module: torch.nn.Module, method: Any) -> None:
        self.__setstate__((spec, strict))
        self._open(module, method)

    def __getstate__(self) -> Any:
        return self._spec, self._strict

    def __setstate__(self, state: Any) -> None:
        self._spec, self._strict = state
        self.tally = Tally(*state)
        self._runner: Runner | None = None
        self._harmless: set[tuple[str, Any]] = set()

    def _open(self, module: torch.nn.Module, method: Any) -> Runner:
        with located(self._spec):
            build = StoredBuild(self._spec, Folder(self._spec.model), self._strict, True)
            self._interface = build.interface_of(build.jobs[0])
            self._require_same_model(build, module, method)
            self._slots: list[tuple[Any, str]] = [
                (holder, name)
                for each in module.modules()
                for holder in (each._parameters, each._buffers)  # noqa: SLF001
                for name, weight in holder.items()
                if weight is not None
            ]
            self._watch = Watch(holder[name] for holder, name in self._slots)
            self._runner = Runner(Verifier(self._spec, build, self._strict))
        return self._runner

    def _require_same_model(self, build: StoredBuild, module: torch.nn.Module, method: Any) -> None:
        """Runs the module on a batch that the build stores. One that holds no weights cannot disagree."""
        job, weights = build.jobs[0], list(module.parameters())
        if build.state():
            message = "this build keeps its own copy of the buffers that the module writes to"
            raise SpecError(
                error("unsupported", message, ("model",), hint="give the spec, and not the build")
            )
        try:
            sample = next(build.reference(job).samples())
        except NoSamplesError:
            return
        if module.training or any(each.is_meta for each in weights):
            return
        leaves = (to_torch(each, weights[0].device if weights else "cpu") for each in sample.values)
        arguments = {name: tree.harmless().build(leaves) for name, tree in self._interface.parameters.items()}
        is_named = self._are_named(method)
        with (
            failing_as("not-a-model", "the module fails on the build's inputs", ("model",)),
            running_as_written(),
            torch.no_grad(),
        ):
            outputs = pytree.tree_leaves(method(**arguments) if is_named else method(*arguments.values()))
        plain = CompileSpec(backend=self._spec.backend, padding=self._spec.padding)
        is_alike = len(outputs) == len(sample.expected.outputs)
        if not is_alike or not Evaluator(plain, job.input_set.model).compare(
            sample, [Results(outputs, sample.expected.written)]
        ).relative <= rounding_error("float32"):
            message = "this build is of another model, or of other weights, than the module has"
            raise SpecError(
                error("not-a-model", message, ("model",), hint="build it again, from this module")
            )

    def _are_named(self, method: Any) -> bool:
        parameters = inspect.signature(method).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return all(
            name in parameters or (takes_any and not name.startswith("args"))
            for name in self._interface.parameters
        )

    def run_by_torch(self, why: str) -> None:
        self.tally.run_by_torch(why)

    def call(self, call: Call) -> Any:
        runner = self._runner or self._open(call.module, call.function)
        if self._watch.changed([holder[name] for holder, name in self._slots]):
            message = "the module's weights have changed, and its build has the old ones"
            raise SpecError(
                error("needs-new-build", message, hint="build it again, or give `compile` the spec")
            )
        self.tally.calls += 1
        known = self._interface.parameters
        args, kwargs = call.args, call.kwargs
        if args and self._are_named(call.function):
            args, kwargs = (), by_name(call.function, args, kwargs)
        for name in (each for each in kwargs if each not in known):
            self._require_harmless(call.function, args, kwargs, name)
        return runner(*args, **{name: value for name, value in kwargs.items() if name in known})

    def _require_harmless(self, method: Any, args: Any, kwargs: Mapping[str, Any], name: str) -> None:
        """The build was traced without this argument. A flag may still say what tracing took it to be."""
        value = kwargs[name]
        is_plain = isinstance(value, bool | int | float | str | None)
        if is_plain and (name, repr(value)) in self._harmless:
            return
        parameter = inspect.signature(method).parameters.get(name)
        is_same = is_plain and parameter is not None and repr(parameter.default) == repr(value)
        if not is_same and isinstance(value, bool | None):
            with running_as_written():
                fewer = {key: each for key, each in kwargs.items() if key != name}
                is_same = _are_same(method(*args, **kwargs), method(*args, **fewer))
        if not is_same:
            message = f"the build was traced without {name}, and cannot take {quoted(value)} for it"
            raise SpecError(error("call-mismatch", message, hint="build it from batches that `record` saved"))
        self._harmless.add((name, repr(value)))

    def report(self) -> Report:
        rows = self._runner.report if self._runner else ()
        return Report([*rows, self.tally.row(int(bool(rows)))])


def _are_same(one: Any, other: Any) -> bool:
    (leaves, structure), (others, theirs) = pytree.tree_flatten(one), pytree.tree_flatten(other)
    pairs = zip(leaves, others, strict=False)
    return structure == theirs and all(
        torch.equal(a, b) if torch.is_tensor(a) and torch.is_tensor(b) else a is b for a, b in pairs
    )
