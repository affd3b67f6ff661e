"""Every name that torch marks as its own, and may change in any release. No other module imports one."""

import contextlib
import copy
import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error

_OLDEST, _NEWEST = "2.11", "2.16"  # that the backend tests have run on


@contextlib.contextmanager
def _as_tried() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as gone:
        message = f"torch {torch.__version__} lacks something that compilespec uses: {gone}"
        hint = f"upgrade compilespec, or install a tested torch: pip install 'torch>={_OLDEST},<={_NEWEST}'"
        raise SpecError(error("missing-package", message, hint=hint)) from None


with _as_tried():
    from torch import _dynamo as dynamo, _inductor as inductor
    from torch._C import (
        DispatchKey,
        _dispatch_has_kernel,
        _dispatch_has_kernel_for_dispatch_key,
        _set_grad_enabled as set_grad_enabled,
    )
    from torch._C._dynamo.eval_frame import get_eval_frame_callback
    from torch._decomp import decomposition_table
    from torch._dynamo.eval_frame import skip_code
    from torch._export.serde.serialize import SerializedArtifact, deserialize, serialize
    from torch._guards import detect_fake_mode, tracing
    from torch._inductor import config as inductor_config
    from torch._ops import HigherOrderOperator, OpOverload
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.export.pt2_archive._package import (
        PT2ArchiveWriter,
        _package_exported_programs as package_programs,
        load_pt2,
    )
    from torch.fx.experimental import _config as shapes_config
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils import _pytree as pytree

# fmt: off
__all__ = [
    "FakeTensor", "FakeTensorMode", "HigherOrderOperator", "OpOverload", "PT2ArchiveWriter",
    "SerializedArtifact", "decomposition_table", "deserialize", "detect_fake_mode", "dynamo",
    "get_eval_frame_callback", "inductor_config", "load_pt2", "package_programs", "pytree",
    "set_grad_enabled", "skip_code",
]
# fmt: on


@_as_tried()
def inductor_options() -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives the type of each option, and the options that each mode stands for."""
    types = {name: inductor_config.get_type(name) for name in inductor.list_options()}  # type: ignore[attr-defined]
    return types, inductor.list_mode_options()


def outside_dynamo() -> Any:
    """Hides Dynamo's tracing context.

    While Dynamo calls a backend, any other trace would take its fake tensors and add to its guards.
    """
    return tracing(None)


@_as_tried()
def dynamic_integer(value: int, shapes: Any) -> Any:
    """Marks an integer as dynamic in a `ShapesCollection`, which knows it by what this returns."""
    wrapped = torch.export.dynamic_shapes._IntWrapper(value)
    shapes[wrapped] = torch.export.Dim.AUTO
    return wrapped


def version_of(tensor: torch.Tensor) -> int:
    """Counts a tensor's updates in place. One that was made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_transformed() -> bool:
    """Whether tensors may carry a batch or a tangent, as under `vmap`, `jvp` or a dual level."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_any_training(root: torch.nn.Module) -> bool:
    """Whether any module is in training mode. It runs at each call, and `modules()` is much slower."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        if module.training:
            return True
        for each in module._modules.values():
            if id(each) not in seen:
                seen.add(id(each))
                found.append(each)  # type: ignore[arg-type]
    return False


def is_being_traced() -> bool:
    """Whether this thread runs under a tracer, or anything else that wants to see each op."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def compiled_call_of(module: torch.nn.Module) -> Any:
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Any) -> None:
    """Replaces a module's call, as `Module.compile` does. Dynamo ignores that when it inlines the module."""
    vars(module)["_compiled_call_impl"] = call


def plain_call_of(module: Any) -> Any:
    """Gives a module's `forward`, with its hooks."""
    return module._call_impl


def members_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Gives the dicts of a module's own parameters, buffers and submodules."""
    return [module._parameters, module._buffers, module._modules]


def has_global_hooks() -> bool:
    return bool(
        torch.nn.modules.module._global_forward_pre_hooks or torch.nn.modules.module._global_forward_hooks
    )


def forward_hooks_of(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def unwrapped(compiled: Any) -> Any:
    """Gives what `torch.compile` was given."""
    if isinstance(compiled, dynamo.OptimizedModule):
        return compiled._orig_mod
    return dynamo.eval_frame.innermost_fn(compiled)


@_as_tried()
def being_compiled() -> Any:
    """Gives a backend the module, or else the function, that the innermost `torch.compile` was given."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name, frame.f_globals) != ("compile_wrapper", vars(dynamo.eval_frame)):
        frame = frame.f_back
    function = frame.f_locals["fn"] if frame else None
    is_inlined = (
        getattr(getattr(function, "__code__", None), "co_filename", "") == dynamo.external_utils.__file__
    )
    function = function.__wrapped__ if is_inlined else function  # type: ignore[union-attr]
    return getattr(function, "__self__", function)


@_as_tried()
def pin_modules() -> torch.nn.Module | None:
    """Guards the graph being compiled on the identity of its frame's modules, and gives the first of those.

    Dynamo would reuse it for any others of their classes, which have other weights and other paths.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import LocalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx()
    modules = {name: each for name, each in frame.f_locals.items() if isinstance(each, torch.nn.Module)}
    for name in modules:
        install_guard(LocalSource(name).make_guard(GuardBuilder.ID_MATCH))
    return next(iter(modules.values()), None)


def dynamo_complaints() -> Counter[str]:
    """Counts how often each cause has made Dynamo break a graph, or give a function up, in this process."""
    counters = dynamo.utils.counters
    return Counter({**counters["graph_break"], **counters["unimplemented"]})


@contextlib.contextmanager
def dynamo_switches() -> Iterator[None]:
    """Has Dynamo guard on hooks, fix floats, and not tie sizes that are equal by chance."""
    with (
        dynamo.config.patch(skip_nnmodule_hook_guards=False, specialize_float=True),
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def schema_of(op: Any) -> Any:
    return op._schema


@_as_tried()
def composite_of(op: Any) -> Any:
    """Gives what a composite op runs in eager torch, or None. Tracing may use another decomposition."""
    key = DispatchKey.CompositeImplicitAutograd
    return (
        functools.partial(op._op_dk, key)
        if _dispatch_has_kernel(op.name()) and _dispatch_has_kernel_for_dispatch_key(op.name(), key)
        else None
    )


@_as_tried()
def graph_json(program: ExportedProgram) -> bytes:
    """Serialises a program's graph. torch is given empty weights, as it would pickle them."""

    def emptied(value: Any) -> Any:
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(torch.empty(0))
        return torch.empty(0) if isinstance(value, torch.Tensor) else value

    hollow = copy.copy(program)
    hollow._state_dict = {name: emptied(each) for name, each in program.state_dict.items()}
    hollow._constants = {name: emptied(each) for name, each in program.constants.items()}
    hollow._example_inputs = None
    return serialize(hollow).exported_program


def guards_of(program: ExportedProgram) -> list[str]:
    """Lists the conditions on its inputs that a program holds as Python source."""
    return list(program._guards_code)


def set_guards(program: ExportedProgram, guards: list[str]) -> None:
    program._guards_code = guards


@_as_tried()
def set_range(shapes: ShapeEnv, symbol: Any, bounds: Any) -> None:
    shapes._update_var_to_range(symbol, bounds)


def export_to_onnx(program: ExportedProgram, opset: int) -> Any:
    """Works as `torch.onnx.export`, which spends half a second on its registry at each call."""
    with _as_tried():
        from torch.onnx._internal.exporter._core import export

    registry = _translations(opset)
    return export(program, registry=registry, opset_version=opset, optimize=False, verbose=False).model


@functools.cache
@_as_tried()
def _translations(opset: int) -> Any:
    from torch.onnx._internal.exporter import _registration

    return _registration.ONNXRegistry.from_torchlib(opset_version=opset)
