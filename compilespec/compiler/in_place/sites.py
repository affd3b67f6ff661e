"""The launches of one captured graph, at one place in a module."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from compilespec.accuracy.arrays import numeric, write_arrays
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.cut import tool_versions
from compilespec.compiler.in_place.calls import Call, flat_name
from compilespec.compiler.in_place.module_paths import ModulePaths
from compilespec.compiler.in_place.views import Views
from compilespec.core.diagnostics import Diagnostic, SpecError, ignoring_warnings
from compilespec.core.keypath import KeyPath
from compilespec.core.load.provenance import rearranged
from compilespec.core.settings import located
from compilespec.graphs.names import as_identifier, make_unique
from compilespec.graphs.torch.dynamo import DynamoGraph
from compilespec.graphs.torch.program import TorchProgram
from compilespec.model.graph import Model, Share
from compilespec.model.shapes.input_sets import InputSet
from compilespec.runtime import calls
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.runner import Runner
from compilespec.runtime.tensors import share_memory, to_torch
from compilespec.runtime.torch.graph import is_dense
from compilespec.runtime.torch.private import pytree
from compilespec.runtime.torch.watching import Watch
from compilespec.runtime.verifier import Verifier
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.globs import name_covers
from compilespec.spec.selectors import matcher

SELECTOR_LISTS = (("fusion", "blocklist"), ("precision", "keep_fp32"), ("quantization", "keep_float"))
# Of one graph, whose export may take fewer sizes or numbers than Dynamo's guards let through.
_MOST_LAUNCHES = 8
# One graph cannot show these. The joined report does.
_OF_ALL_GRAPHS = ("no-effect", "substituted", "nothing-compiled")


class Captured(DynamoGraph):
    """A graph of Dynamo's, and the memory that its outputs share."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.views = Views(module, self.ends_in_a_break)


class Launch(NamedTuple):
    runner: Runner
    spec: CompileSpec  # with only the settings that bear on its graph
    share: Share
    input_set: InputSet
    positions: dict[str, int]  # of its inputs, among Dynamo's arguments
    frozen: list[int]
    written: list[int]
    watch: Watch
    floats: list[float]


class Site:
    def __init__(
        self, graph: Captured, spec: CompileSpec, paths: ModulePaths, call: Call, values: Sequence[Any]
    ) -> None:
        """`spec` has the call's profile applied."""
        self.graph, self.profile, self.launches = graph, call.profile, list[Launch]()
        self._spec, self._modules_of = spec, functools.partial(paths.modules_of, paths.path_of(call.module))
        given = {id(tensor): name for name, tensor in call.tensors.items()}
        inputs = (given.get(id(values[index])) or graph.default_name(index) for index in graph.inputs)
        unique = make_unique(list(map(as_identifier, inputs)), suffix="_{}")
        self._names = dict(zip(graph.inputs, unique, strict=True))
        self._names |= {index: paths.name_of(values[index]) or f"weight{index}" for index in graph.weights}
        self._axes = {index: call.axes.get(self._names[index], {}) for index in graph.inputs}
        self._live: set[int] = set()  # the weights that are passed with each call
        self._calibration: list[Path] = []
        # With `verify.outputs`: the positions of the graph's outputs that each pattern names, once known.
        self.outputs: dict[str, list[int]] | None = None if spec.verify.outputs else {}

    def keep_for_calibration(self, values: Sequence[Any], folder: Path) -> None:
        self._calibration.append(path := folder / f"{id(self)}-{len(self._calibration)}.npz")
        write_arrays(str(path), numeric({self._names[index]: values[index] for index in self.graph.inputs}))

    def name_outputs(self, outputs: Sequence[Any], result: Any) -> None:
        """Finds the graph's outputs that `verify.outputs` names, by looking for them in the call's result."""
        found = {}
        for position, (path, leaf) in enumerate(pytree.tree_leaves_with_path(result)):
            found[id(leaf)] = f"output_{position}", flat_name(path[:1])
        self.outputs = {
            pattern: [
                index
                for index, output in enumerate(outputs)
                if any(name_covers(pattern, name) for name in found.get(id(output), ()))
            ]
            for pattern in self._spec.verify.outputs
        }

    def run(
        self, values: Sequence[Any], launch: Callable[[Callable[..., Launch]], Launch]
    ) -> Sequence[Any] | str:
        """Gives the outputs, or why torch must run the graph. `launch` adds the scope's arguments to ours."""
        if not self.graph.views.are_known:
            return "an output is a view that cannot be rebuilt"
        floats, tried = [values[index].item() for index in self.graph.floats], set[int]()
        while True:
            each = next(
                (each for each in self.launches if id(each) not in tried and each.floats == floats), None
            )
            if each is None and len(self.launches) >= _MOST_LAUNCHES:
                return f"one graph needed more than {_MOST_LAUNCHES} exports"
            each = each or launch(functools.partial(self._launch, values, floats, tried))
            if each.written and _overlap(values, each.written):
                return "a graph writes to a tensor that shares memory with another that it takes"
            if changed := each.watch.changed([values[index] for index in each.frozen]):
                self._forget(each, [each.frozen[position] for position in changed], values)
                continue
            inputs = {name: values[index] for name, index in each.positions.items()}
            try:
                outputs = each.runner(**inputs)
            except SpecError:
                if _fits(each.input_set, list(inputs.values())):
                    raise
                tried.add(id(each))
                continue
            return self.graph.views.restore(
                values, outputs if each.positions else list(map(to_torch, outputs))
            )

    def _forget(self, stale: Launch, changed: Sequence[int], values: Sequence[Any]) -> None:
        """A buffer that changes by itself is state, which would otherwise be compiled again at every call."""
        if not any(isinstance(values[index], torch.nn.Parameter) for index in changed):
            self._live.update(changed)
        self.launches = [each for each in self.launches if each is not stale]

    def _launch(
        self,
        values: Sequence[Any],
        floats: list[float],
        tried: set[int],
        strict: bool,
        told: list[Diagnostic],
    ) -> Launch:
        alike = [each for each in self.launches if each.floats == floats]
        if untried := [each for each in alike if id(each) not in tried]:  # Another thread has made it.
            return untried[0]
        graph, key = self.graph, self.graph.key(values)
        labels = graph.label(self._modules_of)
        axes = {index: repr(each) for index, each in self._axes.items()}
        parts = key, labels, self._names, sorted(self._live), axes, len(alike), tool_versions("torch")
        cache = Cache(is_enabled=True, is_shared=key is not None)
        write = functools.partial(
            graph.write, values=values, names=self._names, live=self._live, axes=self._axes
        )
        exported, positions = graph.read(
            cache.file(make_key(*parts), "graph.json", write), values, self._names
        )
        frozen = [index for index in graph.weights if index not in positions.values()]
        watch, program = Watch(values[index] for index in frozen), TorchProgram.of(exported, False, None)
        spec = self._spec_for(program.model, has_state=len(frozen) < len(graph.weights))
        with located(spec), ignoring_warnings(_OF_ALL_GRAPHS):
            build = CachedBuild(spec, program, strict, True, told)
            runner = Runner(Verifier(spec, build, strict))
        told += build.told
        cache.finish()
        interface = build.interface_of(job := build.jobs[0])
        pairs = zip(interface.inputs, positions.values(), strict=True)
        written = [index for name, index in pairs if name in interface.writes]
        self.launches = [
            *self.launches,
            Launch(runner, spec, job.share, job.input_set, positions, frozen, written, watch, floats),
        ]
        return self.launches[-1]

    def _spec_for(self, model: Model, has_state: bool) -> CompileSpec:
        """Leaves out what names nothing in this graph, as that may be meant for another."""
        spec, moves = self._spec, dict[KeyPath, KeyPath]()
        sections: dict[str, dict[str, Any]] = {"verify": {}, "padding": {}}
        for section, key in SELECTOR_LISTS:
            selectors = spec.value_in_force(None, section, key)
            matching = matcher(selectors)
            kept = sorted({position for _, node in model.graph.walk() for position in matching(node)})
            sections[section] = {key: tuple(selectors[position] for position in kept)}
            moves |= {(section, key, new): (section, key, old) for new, old in enumerate(kept)}
        if spec.quantization.activations == "static":
            files = () if has_state else tuple(self._calibration)
            sections["quantization"] |= {
                "calibration": files,
                "activations": "static" if files else "dynamic",
            }
        if spec.padding.mask not in self._names.values():
            sections["padding"] = {"mask": None, "skip": False}
        elif self.graph.ends_in_a_break:  # Nothing would show whether the code after it reads the padding.
            sections["padding"] = {"skip": False}
        named = sorted({index for each in (self.outputs or {}).values() for index in each})
        sections["verify"]["outputs"] = tuple(f"output_{index}" for index in named)
        changes = {name: dataclasses.replace(getattr(spec, name), **each) for name, each in sections.items()}
        own = dataclasses.replace(spec, **changes, model=None, lazy=False, profiles=(), axes={})
        return rearranged(spec, own, moves)


def _overlap(values: Sequence[Any], written: Sequence[int]) -> bool:
    """An export takes its inputs and weights to be apart, and Dynamo has no guard for that."""
    by_storage: dict[int, list[int]] = {}
    for index, value in enumerate(values):
        if is_dense(value):
            by_storage.setdefault(value.untyped_storage().data_ptr(), []).append(index)
    return any(
        one in written and one != other and share_memory(values[one], values[other])
        for alike in by_storage.values()
        if len(alike) > 1
        for one in alike
        for other in alike
    )


def _fits(input_set: InputSet, inputs: Sequence[Any]) -> bool:
    """Whether an export takes inputs of these types and sizes."""
    try:
        calls.choose([input_set], inputs)
    except SpecError:
        return False
    return True
