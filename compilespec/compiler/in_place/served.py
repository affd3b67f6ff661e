"""Sends a module's calls to a build, with no tracing."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from compilespec.accuracy.arrays import is_array
from compilespec.accuracy.batches import Batch
from compilespec.accuracy.evaluator import Evaluator, rounding_error
from compilespec.accuracy.samples import CALL, NoSamplesError, Results
from compilespec.compiler.in_place.calls import Call, by_name
from compilespec.compiler.in_place.counts import CallCounts
from compilespec.compiler.in_place.stand_ins import StandIn
from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.report import Report, with_rows
from compilespec.core.settings import located
from compilespec.graphs.torch.tracing import export
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.stored import StoredBuild
from compilespec.runtime.libraries import failing_as, running_as_written
from compilespec.runtime.runner import Runner
from compilespec.runtime.tensors import to_torch
from compilespec.runtime.torch.graph import as_bytes, graph_modules, is_dense
from compilespec.runtime.torch.private import guards_of, is_any_training, pytree
from compilespec.runtime.torch.snapshot import Snapshot, names_in_use
from compilespec.runtime.verifier import Verifier
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Axis


class Served:
    """A copy of it opens the build again."""

    def __init__(self, spec: CompileSpec, strict: bool, module: torch.nn.Module, method: Any) -> None:
        self.__setstate__((spec, strict))
        self._open(module, method)

    def __getstate__(self) -> Any:
        return self._spec, self._strict

    def __setstate__(self, state: Any) -> None:
        self._spec, self._strict = state
        self.counts = CallCounts(*state)
        self._runner: Runner | None = None
        self._snapshot: Snapshot | None = None  # of the module, once it is known to be the build's
        self._names: set[str] = set()  # in the code that the module runs
        self._harmless: set[Any] = set()  # the forms of call whose further arguments change nothing

    def copy_for(self, module: torch.nn.Module) -> "Served":
        return copy.copy(self)

    def _open(self, module: torch.nn.Module, method: Any) -> Runner:
        with located(self._spec):
            self._build = build = StoredBuild(self._spec, Folder(self._spec.model), self._strict, True)
            self._interface = build.interface_of(build.jobs[0])
            self._parameters = inspect.signature(method).parameters
            if build.state():
                message = "this build keeps its own copy of the buffers that the module writes to"
                raise SpecError(
                    error("unsupported", message, ("model",), hint="give the spec, and not the build")
                )
            if not is_any_training(module):  # Else its results say nothing, and the first call checks it.
                self._require_unchanged(module, method)
            self._verifier = Verifier(self._spec, build, self._strict)
            self._runner = Runner(self._verifier)
        return self._runner

    def _require_unchanged(self, module: torch.nn.Module, method: Any) -> None:
        if self._snapshot is None:
            with located(self._spec):
                self._require_same_model(module, method)
            self._snapshot = Snapshot(module, StandIn, self._names)
        if path := self._snapshot.hooked():
            message = f"a hook on {path} would never fire, as the build runs in place of the submodules"
            raise SpecError(error("unsupported", message, hint="remove it, or give `compile` the spec"))
        if change := self._snapshot.change():
            hint = "build it again, or call `compile` again if no result depends on that"
            raise SpecError(error("needs-new-build", f"{change} since the build was made", hint=hint))

    def _require_same_model(self, module: torch.nn.Module, method: Any) -> None:
        """Runs the module on a batch that the build stores. One that holds no weights cannot disagree."""
        build = self._build
        job, weights = build.jobs[0], list(module.parameters())
        try:
            sample = next(build.reference(job).samples())
        except NoSamplesError:
            return
        if any(each.is_meta for each in weights):
            return
        leaves = (to_torch(each, weights[0].device if weights else "cpu") for each in sample.values)
        arguments = {name: tree.harmless().build(leaves) for name, tree in self._interface.parameters.items()}
        is_named = self._are_named()
        with (
            failing_as("not-a-model", "the module fails on the build's inputs", ("model",)),
            running_as_written(),
            torch.no_grad(),
            names_in_use() as self._names,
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

    def _are_named(self) -> bool:
        parameters = self._parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return all(
            name in parameters or (takes_any and not name.startswith("args"))
            for name in self._interface.parameters
        )

    def call(self, call: Call) -> Any:
        runner = self._runner or self._open(call.module, call.function)
        self._require_unchanged(call.module, call.function)
        self.counts.calls += 1
        known = self._interface.parameters
        args, kwargs = call.args, call.kwargs
        if args and self._are_named():
            args, kwargs = (), by_name(call.function, args, kwargs)
        taken = {name: value for name, value in kwargs.items() if name in known}
        others = {name: value for name, value in kwargs.items() if name not in known}
        if flags := {name: value for name, value in others.items() if not self._is_default(name, value)}:
            self._require_harmless(call, Batch(CALL, tuple(args), taken), flags)
        return runner(*args, **taken)

    def _is_default(self, name: str, value: Any) -> bool:
        is_plain = isinstance(value, bool | int | float | str | None)
        return is_plain and name in self._parameters and repr(self._parameters[name].default) == repr(value)

    def _require_harmless(self, call: Call, batch: Batch, flags: Mapping[str, Any]) -> None:
        """The build was traced without these. They may still say what tracing took them to be.

        Equal results would show that for one input only, so the traces with and without them must be equal.
        """
        refused = {name: value for name, value in flags.items() if not isinstance(value, bool | None)}
        if not refused:
            with located(self._spec):
                job, values = self._verifier.dispatcher.bind(batch)
            # A trace holds for one job's inputs, and fixes each number and each size of 0 or 1.
            fixed = [[min(size, 2) for size in each.shape] if is_array(each) else each for each in values]
            if (form := (job, repr(flags), repr(fixed))) in self._harmless:
                return
            traces = [_trace_of(call, batch.args, {**batch.kwargs, **each}) for each in ({}, flags)]
            self._snapshot = Snapshot(call.module, StandIn, self._names)  # The module's own code has run.
            if traces[0] is not None and traces[0] == traces[1]:
                self._harmless.add(form)
                return
        names = ", ".join(given := refused or flags)
        shown = ", ".join(map(quoted, given.values()))
        message = f"the build was traced without {names}, and cannot take {shown} for it"
        raise SpecError(error("call-mismatch", message, hint="build it from batches that `record` saved"))

    def report(self) -> Report:
        rows = self._runner.report if self._runner else Report()
        return with_rows(rows, [*rows, self.counts.row(int(bool(rows)))])


class _Method(torch.nn.Module):
    """A module that holds another's weights, and calls one of its methods."""

    def __init__(self, module: torch.nn.Module, run: Callable[[Any], Any]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, tensors: Any) -> Any:
        return self._run(tensors)


def _trace_of(call: Call, args: Any, kwargs: Mapping[str, Any]) -> object | None:
    """Gives what the method computes, and for which sizes, or None if it cannot be exported."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = {index: each for index, each in enumerate(leaves) if torch.is_tensor(each)}

    def run(traced: Mapping[int, Any]) -> Any:
        args, kwargs = structure.unflatten([traced.get(index, each) for index, each in enumerate(leaves)])
        return call.function(*args, **kwargs)

    axes = [dict.fromkeys(range(each.dim()), Axis()) for each in tensors.values()]
    try:
        with running_as_written(), torch.inference_mode(False), torch.no_grad():
            program = export(_Method(call.module, run), (tensors,), {}, axes)
    except SpecError:
        return None
    return (
        [each.code for each in graph_modules(program.graph_module)],
        program.call_spec.out_spec,
        str(program.range_constraints),
        guards_of(program),
        {
            name: as_bytes(each).tobytes() if is_dense(each) else id(each)
            for name, each in program.constants.items()
        },
    )
