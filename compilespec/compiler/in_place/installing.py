"""Puts specs on a module, by `compile` or through `torch.compile`, and finds them again for a report."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from compilespec.compiler.in_place.calls import Call
from compilespec.compiler.in_place.counts import why_by_torch
from compilespec.compiler.in_place.entries import Entry, remove_specs
from compilespec.compiler.in_place.module_paths import has_forward
from compilespec.compiler.in_place.scope import Scope
from compilespec.compiler.in_place.served import Served
from compilespec.compiler.in_place.sites import Captured
from compilespec.compiler.in_place.stand_ins import original, stand_ins
from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.core.report import Report, joined_reports
from compilespec.core.suggest import did_you_mean
from compilespec.runtime.torch import private
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build

# Those that `torch.compile` made: by the module, or else the function, that it was given.
_scopes: weakref.WeakKeyDictionary[Any, Scope] = weakref.WeakKeyDictionary()


def install(
    module: torch.nn.Module, specs: Mapping[str, CompileSpec], strict: bool
) -> dict[str, Scope | Served]:
    """Changes nothing unless every name and every spec is sound."""
    found, faults, names = {}, [], dict[tuple[int, str], str]()
    for name, spec in specs.items():
        try:
            owner, method = _method_named(module, name)
            if (first := names.setdefault((id(owner), method), name)) != name:
                if specs[first] != spec:
                    message = (
                        f"{quoted(first)} and {quoted(name)} are the same module, but have different specs"
                    )
                    faults.append(error("duplicate-key", message, hint="keep one of them", file="compile"))
            elif is_build(spec.model):
                found[name] = owner, method, Served(spec, strict, owner, original(owner, method))
            else:
                found[name] = owner, method, Scope(spec, strict, owner)  # type: ignore[assignment]
        except SpecError as refusal:
            faults += refusal.diagnostics
    if faults:
        raise SpecError(faults)
    remove_specs(module)
    if (id(module), "forward") not in names:
        Entry(module, "forward", None)
    # A submodule's own spec replaces that of a module above it.
    for each in sorted(found.values(), key=lambda each: -len(list(each[0].modules()))):
        Entry(*each)
    return {name: each[2] for name, each in found.items()}


def _method_named(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    modules = dict(module.named_modules(remove_duplicate=False))
    path, _, method = name.rpartition(".")
    if name in modules and not has_forward(modules[name]):
        inner = [each for each in modules if each.rpartition(".")[0] == name and each]
        message = f"{quoted(name)} has no forward, and is never called"
        raise SpecError(
            error(
                "no-match",
                message,
                hint=f"name its methods or its submodules, such as {inner[0]!r}" if inner else None,
                file="compile",
            )
        )
    if name in modules:
        return modules[name], "forward"
    if path in modules and method in _methods_of(modules[path]):
        return modules[path], method
    methods = [f"{path}.{each}".lstrip(".") for each in _methods_of(modules.get(path, module))]
    ending = [each for each in (*modules, *methods) if each.endswith(f".{name}")]
    hint = (
        f"did you mean {ending[0]!r}?" if ending else did_you_mean(name, [*filter(None, modules), *methods])
    )
    message = f"{type(module).__name__} has no submodule or method {quoted(name)}"
    raise SpecError(
        error("no-match", message, hint=hint or "the names are those of named_modules()", file="compile")
    )


def _methods_of(module: torch.nn.Module) -> list[str]:
    own = (name for name in dir(type(module)) if name == "forward" or not hasattr(torch.nn.Module, name))
    return [name for name in own if callable(getattr(type(module), name, None))]


def backend(module: fx.GraphModule, spec: CompileSpec, strict: bool) -> Callable[..., Any]:
    """Takes a graph from a `torch.compile` of the user's own, which sees no call as a whole."""
    if is_build(spec.model):
        raise SpecError(
            error("unsupported", "torch.compile cannot serve a build", hint="use compilespec.compile")
        )
    given, owner = private.being_compiled(), private.pin_modules()
    root = given if isinstance(given, torch.nn.Module) else None
    if (scope := _scopes.get(given)) is None or scope.spec != spec:
        scope = _scopes[given] = Scope(spec, strict, root)
        scope.counts.follow_dynamo()
    if is_broken := (graph := Captured(module)).ends_in_a_break:
        scope.counts.note([graph.why_it_ends])
    modules = [weakref.ref(each) for each in (root, owner) if each is not None]
    runs = 0

    def run(*values: Any) -> Any:
        nonlocal runs
        runs, alive = runs + 1, [each for each in (one() for one in modules) if each is not None]
        if why := why_by_torch(alive[0] if alive else None, [values[each] for each in graph.inputs]):
            scope.counts.run_by_torch(why)
            return module(*values)
        call = Call(scope, alive[-1] if alive else None, lambda: None, (), {})  # type: ignore[arg-type]
        with torch.no_grad():
            outputs = scope.run(graph, values, call)
        scope.finish(call, outputs, 0.0, (), is_whole=runs > 1 or (not is_broken and owner is root))
        return outputs

    return run


def report_of(module: Any) -> Report:
    """Reports on a module. The rows of a submodule's or a method's own spec start with its name."""
    module = private.unwrapped(module)
    scopes: dict[str, Scope | Served] = {"": _scopes[module]} if module in _scopes else {}
    for path, each in module.named_modules() if isinstance(module, torch.nn.Module) else ():
        for entry in (one for one in stand_ins(each) if isinstance(one, Entry) and one.scope):
            scopes[".".join(filter(None, (path, entry.name != "forward" and entry.name)))] = entry.scope  # type: ignore[arg-type,assignment]
    if not scopes:
        message = "no spec has been applied to this module"
        raise SpecError(
            error("not-a-model", message, hint="give it to `compile`; after torch.compile, call it first")
        )
    return joined_reports((name, scope.report()) for name, scope in scopes.items())
