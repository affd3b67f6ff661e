"""ExecuTorch, with XNNPACK. It uses nothing but the protocol, as a backend from another package would."""

import atexit
import contextlib
import functools
import json
import logging
import os
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from compilespec.runtime.backends.protocol import Compiled, Demand, Group, Target, quietly, reopener

_PLACEMENT = "placement.json"
_DELEGATE, _PORTABLE = "XNNPACK", "the portable kernels"
_UNBOUNDED = "it plans its memory ahead, so a dynamic size needs a largest value"
# Of the core ops that others are lowered to.
_WRONG_ON_INTEGERS = (
    "sum",
    "pow",
    "floor",
    "ceil",
    "trunc",
    "remainder",
    "bitwise_left_shift",
    "bitwise_right_shift",
)
_WRONG = ("nonzero", "max_pool2d_with_indices_backward", "narrow_copy")
_TAKE_EMPTY_TENSORS = ("cat", "sym_size", "_clone_dim_order", "_to_dim_order_copy")
_loaded: weakref.WeakSet[Any] = weakref.WeakSet()


class Adapter:
    requires = ("torch", "executorch")
    extra = "executorch"
    arrays: Literal["torch"] = "torch"
    devices = ("cpu",)
    precisions = ("float32", "float16")
    dumps_as = ".pte"
    fails_by_operator = True
    options_schema: Mapping[str, Any] = {
        "type": "object",
        "properties": {
            "threads": {
                "type": "integer",
                "minimum": 1,
                "maximum": 4096,
                "description": "The size of the process's one thread pool. The file does not hold it.",
            },
            "per_op_mode": {"type": "boolean", "description": "Delegate each operator by itself."},
        },
        "additionalProperties": False,
    }

    def version(self) -> str:
        from importlib.metadata import version

        return version("executorch")

    def find_devices(self) -> list[str]:
        _runtime()  # It fails beside a torch that it was not built for.
        return ["cpu"]

    def objections(self, demand: Demand) -> dict[str, str]:
        if not (unbounded := [name for name, most in demand.dynamic_axes.items() if most is None]):
            return {}
        cure = "give it a max in `axes`, or fix the size in an input set"
        return {"backend": f"{_UNBOUNDED}, and {unbounded[0]} has none: {cure}"}

    def compile(self, group: Group, target: Target) -> Compiled:
        file = group.cached_file(f"model{self.dumps_as}", lambda path: _write(group, target, path))
        threads = _threads(target.options.get("threads"))

        def load() -> Callable[[Sequence[Any]], Any]:
            _threads(None)  # In a forked process, this makes a new pool.
            method = _load(file)
            return lambda inputs: method.execute(list(map(_laid_out, inputs)))

        shared = "the process has one thread pool, which cannot change while a model is loaded"
        return Compiled(
            run=load(),
            after_fork=reopener(file, load),
            device="cpu",
            precision="float32" if target.precision == "float32" else None,
            options={"threads": threads},
            notes={} if target.options.get("threads") == threads else {"threads": shared},
            placement=json.loads(file.with_name(_PLACEMENT).read_text()),
        )


def _write(group: Group, target: Target, path: Path) -> None:
    program = group.program()
    with _hushed(), _with_contiguous_inputs(program) as traced:
        from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

        largest = _largest_sizes(traced)
        if not all(size.is_Integer for size in largest):
            raise ValueError(_UNBOUNDED)  # or it would take the example's size for the largest
        partitioner = _partitioner(program, target)
        config = EdgeCompileConfig(_check_ir_validity=False)  # That check fixes dynamic sizes as it goes.
        edge = to_edge_transform_and_lower(
            program, [_refuse_what_goes_wrong], [partitioner], compile_config=config
        )
        placement = _placement(edge.exported_program().graph_module)
        lowered = edge.to_executorch()
        if _largest_sizes(traced) != largest:
            raise ValueError("lowering has narrowed a dynamic size: fix the sizes in an input set")
    kernels = lowered.executorch_program.execution_plan[0].operators
    needed = {".".join(filter(None, (each.name, each.overload))) for each in kernels}
    if missing := needed - _runtime().operator_registry.operator_names:
        raise NotImplementedError(f"its runtime has no kernel for {', '.join(sorted(missing))}")
    with path.open("wb") as stream:
        lowered.write_to_file(stream)
    path.with_name(_PLACEMENT).write_text(json.dumps(placement))

    # A kernel looks at its types only when it is run.
    examples = list(map(_laid_out, group.example_inputs()))
    with _hushed():
        _load(path).execute(examples)


def _refuse_what_goes_wrong(module: Any) -> Any:
    """Refuses the kernels that give wrong results or crash, which `benchmarks/operators.py` finds."""
    from torch.fx.passes.infra.pass_base import PassResult

    for node in (node for each in module.modules() if hasattr(each, "graph") for node in each.graph.nodes):
        values = [each.meta.get("val") for each in node.all_input_nodes]
        if not (op := _op_of(node)) or not (tensors := [each for each in values if hasattr(each, "shape")]):
            continue
        first, result = tensors[0], node.meta.get("val")
        has_axis = any(each.name in ("dim", "dimension") for each in node.target._schema.arguments)
        if op in _WRONG:
            raise NotImplementedError(f"its {op} may be wrong, or crash the process")
        if op in _WRONG_ON_INTEGERS and "int" in str(first.dtype) and "int" in str(result.dtype):
            raise NotImplementedError(f"its {op} is not exact on integers")
        if op not in _TAKE_EMPTY_TENSORS and any(str(size) == "0" for each in tensors for size in each.shape):
            raise NotImplementedError("it may mishandle an empty tensor")
        if has_axis and not first.shape and op != "unsqueeze_copy":
            raise NotImplementedError(f"its {op} may abort on a scalar")
    return PassResult(module, False)


def _op_of(node: Any) -> str | None:
    """Shortens `aten.add.Tensor` to `add`. Size arithmetic and the like give None."""
    found = re.fullmatch(r"\w+\.(\w+)\.\w+", getattr(node.target, "__name__", ""))
    return found and found[1]


def _partitioner(program: Any, target: Target) -> Any:
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    # XNNPACK would compute the exact gelu in place of the one with tanh.
    approximates = any(node.kwargs.get("approximate") == "tanh" for node in program.graph.nodes)
    left_out = "GeluConfig" if approximates else None
    configs = [each for each in ALL_PARTITIONER_CONFIGS if each.__name__ != left_out]
    return XnnpackPartitioner(configs, per_op_mode=target.options.get("per_op_mode", False))


def _laid_out(value: Any) -> Any:
    """Makes a tensor contiguous, even an empty one, whose odd strides would abort the runtime."""
    if not hasattr(value, "contiguous"):
        return value
    return value.contiguous() if value.numel() else value.new_empty(value.shape)


@contextlib.contextmanager
def _with_contiguous_inputs(program: Any) -> Iterator[list[Any]]:
    """Marks the traced inputs as contiguous, since a method reads its inputs in their traced layout."""
    import torch

    names = program.graph_signature.user_inputs
    inputs = (node for node in program.graph.find_nodes(op="placeholder") if node.name in names)
    traced = {node: node.meta["val"] for node in inputs if torch.is_tensor(node.meta.get("val"))}
    for node, value in traced.items():
        node.meta["val"] = value.new_empty(value.shape)
    try:
        yield list(traced.values())
    finally:
        for node, value in traced.items():
            node.meta["val"] = value


def _largest_sizes(tensors: Sequence[Any]) -> list[Any]:
    dynamic = (size.node for each in tensors for size in each.shape if not isinstance(size, int))
    return [size.shape_env.bound_sympy(size.expr).upper for size in dynamic]


def _placement(module: Any) -> dict[str, Counter[str]]:
    def operators(graph: Any) -> Counter[str]:
        return Counter(filter(None, map(_op_of, graph.nodes)))

    delegates = (each.original_module for each in module.modules() if hasattr(each, "backend_id"))
    return {
        _DELEGATE: sum((operators(each.graph) for each in delegates), Counter()),
        _PORTABLE: operators(module.graph),
    }


def _load(file: Path) -> Any:
    method = _runtime().load_program(file).load_method("forward")
    _loaded.add(method)
    return method


def _threads(wanted: int | None) -> int:
    from executorch.extension.pybindings import portable_lib

    with _hushed():
        if wanted and not _loaded:  # A loaded method goes on using the pool that this frees.
            portable_lib._unsafe_reset_threadpool(wanted)
        return int(portable_lib._threadpool_get_thread_count())


@functools.cache
def _runtime() -> Any:
    with _hushed():
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        portable_lib._threadpool_get_thread_count()  # The pool logs what it finds out about the processor.
        # A forked process that still has its parent's pool when it exits would wait for that pool's threads.
        atexit.register(portable_lib._threadpool_get_thread_count)
        return Runtime.get()


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """Silences ExecuTorch, whose C++ prints every fault that it also raises."""
    with quietly(), contextlib.ExitStack() as restore:
        sys.stderr.flush()
        restore.callback(os.close, kept := os.dup(2))
        restore.callback(os.dup2, kept, 2)
        restore.callback(logging.disable, logging.root.manager.disable)
        os.dup2(restore.enter_context(Path(os.devnull).open("wb")).fileno(), 2)
        logging.disable()
        yield
