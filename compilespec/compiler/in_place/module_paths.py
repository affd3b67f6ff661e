"""Where each submodule and weight is in a module, as an export of that module would name it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from compilespec.core.diagnostics import Diagnostic, error
from compilespec.graphs.torch.captured import Modules, module_paths
from compilespec.model.checks.selectors import selector_faults
from compilespec.model.graph import Graph, Model, Node
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.selectors import selector_lists
from compilespec.spec.selectors import Selector

_IN_EACH_GRAPH = "a module is compiled as several graphs, in each of which"


def has_forward(module: torch.nn.Module) -> bool:
    return type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)


class ModulePaths:
    """The paths of a module's submodules and weights.

    It holds no module, as Dynamo's cache may hold this for good. With no root, Dynamo's paths stand.
    """

    def __init__(self, root: torch.nn.Module | None) -> None:
        modules = list(root.named_modules()) if root is not None else []
        self._modules = {
            id(each): (path, f"{type(each).__module__}.{type(each).__qualname__}") for path, each in modules
        }
        self._never_called = {path for path, each in modules if not has_forward(each)}
        weights = [*root.named_parameters(), *root.named_buffers()] if root is not None else []
        self._weights = {id(each): name for name, each in weights}

    def path_of(self, module: torch.nn.Module | None) -> Modules:
        """Gives the root, and each module from there down to this one."""
        own, _ = self._modules.get(id(module), ("", ""))
        return tuple(
            (path, cls)
            for path, cls in self._modules.values()
            if not path or (f"{own}.".startswith(f"{path}.") and path not in self._never_called)
        )

    def name_of(self, weight: Any) -> str | None:
        return self._weights.get(id(weight))

    def modules_of(self, caller: Modules, node: fx.Node) -> Modules:
        """Gives the modules around a node. Dynamo keys each by its `id`, with `@1` for a second call."""
        if not self._modules:
            return module_paths(list(node.graph.nodes))(node)
        ids = (key.partition("@")[0] for key in node.meta.get("nn_module_stack") or {})
        found = (self._modules.get(int(key)) for key in ids if key.isdecimal())
        return tuple(dict.fromkeys([*caller, *filter(None, found)]))

    def faults(self, spec: CompileSpec) -> Iterator[Diagnostic]:
        """Finds the settings that can name nothing in the module, whichever graphs it comes to have."""
        nodes = (Node(path, "", modules=(("", ""), (path, cls))) for path, cls in self._modules.values())
        tree = Model(Graph(tuple(nodes)))
        for path, selectors in selector_lists(spec):
            for index, each in enumerate(selectors):
                if each.node:
                    message = f"{_IN_EACH_GRAPH} the nodes have other names than in an export"
                    yield error("selector-lost", message, (*path, index), hint="select by module and op")
            whole = Selector(module="**")
            own = [
                Selector(module=each.module, module_class=each.module_class)
                if each.module or each.module_class
                else whole
                for each in selectors
            ]
            yield from selector_faults(own, tree, path) if self._modules else ()
        for key in ("start_index", "end_index"):
            if getattr(spec.fusion, key) is not None:
                message = f"{_IN_EACH_GRAPH} the operators are numbered from 0"
                yield error("selector-lost", message, ("fusion", key), hint="use fusion.blocklist")
