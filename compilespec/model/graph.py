"""A small typed graph. It knows nothing of any file format, and needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

from compilespec.model.magnitudes import Fp16Fit, fit_to_fp16
from compilespec.model.shapes.symbols import Expression, Range, Size
from compilespec.spec.ops import split_op

if TYPE_CHECKING:
    from numpy.typing import NDArray

CAPTURED = "compilespec_captured"  # a key of `Node.custom`
GETITEM = "getitem"
PART = "\0"  # follows the name of a node of Dynamo's, in those of the ops that it calls
_Subject = TypeVar("_Subject", "Graph", "Model")
_Fact = TypeVar("_Fact")
Format: TypeAlias = Literal["torch", "onnx"]
# An ONNX file need not record a size, or even a rank.
UNKNOWN_SIZE, ANY_SHAPE = Expression("Unknown", ("?",)), (Expression("Unknown", ("...",)),)
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"  # what torch records for a node that it adds itself
_BOOKKEEPING = (
    *("_operator.", "math.", "builtins.", "torch.sym_"),
    *("aten::sym_", "aten::_assert", "aten::item", "aten::_local_scalar_dense"),
)


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: str  # as torch prints it, without the prefix: "float32"
    shape: tuple[Size, ...]
    device: str = "cpu"


@dataclass(frozen=True, slots=True)
class Ref:
    """The value of a graph input or of an earlier node."""

    name: str


@dataclass(frozen=True, slots=True)
class Named:
    """One of torch's own objects, such as `Named("dtype", "float16")` or `Named("device", "cuda:0")`."""

    kind: Literal["dtype", "layout", "memory_format", "device", "operator"]
    name: str


@dataclass(frozen=True, slots=True)
class Opaque:
    """A value of a kind that this version does not know, and the graph values it seems to use."""

    kind: str
    uses: tuple[Ref, ...] = ()


Value: TypeAlias = (
    "bool | int | float | complex | str | Ref | Named | Opaque | Graph | tuple[Value, ...] | None"
)


@dataclass(frozen=True, slots=True)
class Argument:
    name: str  # from the op's schema ("self", "dim", "training"); "" where it has none
    value: Value


@dataclass(frozen=True, slots=True)
class Node:
    """One call. A call with several results is followed by a `getitem` node for each."""

    name: str
    target: str  # "aten::add.Tensor", "higher_order::cond", "onnx::MatMul", "_operator.mul" or "getitem"
    arguments: tuple[Argument, ...] = ()
    modules: tuple[tuple[str, str], ...] = ()  # (path, qualified class), outermost first
    stack_trace: str = ""
    source_functions: tuple[tuple[str, str], ...] = ()  # (name, target), outermost first
    torch_fn: tuple[str, ...] = ()
    custom: Mapping[str, Any] = field(default_factory=dict)
    selected_as: str = ""  # the op that AOTAutograd decomposed into this one, and others
    # Only an ONNX node has these four.
    place: int | None = None  # among the file's nodes
    tensors: tuple[str, ...] = ()  # the names of its results
    origin: str = ""  # the op that it was translated from, where that is recorded
    on_sizes: bool = False  # it computes with nothing but sizes and small constants
    # These follow from the arguments. `inputs` names each value used once, in order of first use.
    inputs: tuple[str, ...] = field(init=False, compare=False, repr=False)
    subgraphs: tuple[Graph, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        leaves = self.leaves
        used = dict.fromkeys(leaf.name for leaf in leaves if isinstance(leaf, Ref))
        object.__setattr__(self, "inputs", tuple(used))
        object.__setattr__(self, "subgraphs", tuple(leaf for leaf in leaves if isinstance(leaf, Graph)))
        if self.modules and self.modules[0][0] == _NO_MODULE:
            object.__setattr__(self, "modules", ())

    @property
    def op(self) -> str:
        """The target without its overload."""
        return split_op(self.target)[0]

    @property
    def is_selectable_by_name(self) -> bool:
        """False in a graph that `torch.compile` captured, whose nodes have other names than in an export."""
        return CAPTURED not in self.custom

    @property
    def is_onnx(self) -> bool:
        return self.place is not None

    @property
    def wrapped_target(self) -> str | None:
        """The op that a wrapper such as `auto_functionalized` runs, or that an ONNX node is a part of."""
        first = self.arguments[0].value if self.arguments else None
        return first.name if isinstance(first, Named) and first.kind == "operator" else self.origin or None

    @property
    def module(self) -> str:
        """The path of the module whose own `forward` makes this call; "" for the root."""
        return self.modules[-1][0] if self.modules else ""

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it computes no tensor: it works on sizes and other numbers, or is an assertion."""
        return self.on_sizes or self.target.startswith(_BOOKKEEPING)

    @property
    def leaves(self) -> tuple[Value, ...]:
        """Every argument value, with lists flattened."""
        return tuple(leaf for argument in self.arguments for leaf in flatten(argument.value))

    def argument(self, name: str, default: Value = None) -> Value:
        return next(
            (argument.value for argument in self.arguments if argument.name == name),
            default,
        )


@dataclass(frozen=True)
class Graph:
    """Calls in execution order. Names are unique in one graph, but a subgraph may reuse its parent's."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...] = ()  # weights included
    outputs: tuple[Value, ...] = ()
    types: Mapping[str, TensorType | Expression] = field(default_factory=dict)  # by input or node name
    name: str = ""  # of a subgraph

    @cached_property
    def operators(self) -> tuple[Node, ...]:
        """What fusion sizes and indices count: every node of this graph but the getitems."""
        return tuple(node for node in self.nodes if node.target != GETITEM)

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def walk(self) -> Iterator[tuple[Graph, Node]]:
        """Every operator with the graph that holds it, inside subgraphs too."""
        for node in self.operators:
            yield self, node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()


@dataclass(frozen=True)
class Port:
    """One of the user's inputs or outputs: a tensor, a symbolic number, or a constant frozen in tracing."""

    name: str | None  # only a constant output has none
    type: TensorType | Expression | None = None
    value: Value = None  # of a constant
    default: tuple[Any, ...] | None = None  # the flat values of an ONNX input that a call may leave out


@dataclass(frozen=True)
class Weight:
    """A parameter, a buffer or a constant tensor."""

    name: str  # as in the source model: "encoder.layer.0.dense.weight"
    input: str  # the graph input that carries it
    type: TensorType
    # Reads the values anew on each call. A float type that NumPy lacks is widened to float32.
    # None where they cannot be had without running code.
    load: Callable[[], NDArray[Any] | None] = field(compare=False, repr=False)

    @cached_property
    def fp16_fit(self) -> Fp16Fit | None:
        """Kept, so that many profiles or specs cost one reading."""
        values = self.load()
        return None if values is None else fit_to_fp16(values)


@dataclass(frozen=True)
class Guard:
    """Something that tracing assumed of the inputs' sizes, beyond their ranges."""

    text: str  # in the user's names: "x.shape[1] % 4 == 0"
    condition: Expression | None  # of the model's symbols; None if it cannot be understood


@dataclass(frozen=True)
class Model:
    graph: Graph
    inputs: tuple[Port, ...] = ()  # flattened, in call order, without the weights
    outputs: tuple[Port, ...] = ()
    weights: tuple[Weight, ...] = ()
    ranges: Mapping[str, Range] = field(default_factory=dict)  # keyed by infix text: "s0", "2*s3"
    extra_files: Mapping[str, str] = field(default_factory=dict)  # the user's own, by name
    producer: str = ""  # what wrote it: "torch 2.13.0"
    guards: tuple[Guard, ...] = ()
    format: Format = "torch"
    opset: int = 0  # of ONNX's own domain
    data_files: Mapping[str, Path] = field(default_factory=dict)  # of external weights, by the name recorded
    output_names: tuple[str, ...] = ()  # what `run` and `inspect` call them
    output_keys: tuple[str, ...] = ()  # for each, the key of the result that holds it, if the result has keys
    # Of a graph that is not export's. From a selector's key and value, and whether it matched, to the reason
    # why that may not mean what it means on an export.
    why_lost: Callable[[str, str, bool], str | None] | None = field(default=None, compare=False, repr=False)


class Share(NamedTuple):
    """How much of a model its backend has."""

    operators: int
    compiled: int
    groups: int


def callers_of(operators: Iterable[Node]) -> list[Node]:
    """Gives one operator for each node of the user's graph, which in one of Dynamo's may call several."""
    found: dict[object, Node] = {}
    for node in operators:
        name, is_part, _ = node.name.partition(PART)
        found[name if is_part else id(node)] = replace(node, name=name) if is_part else node
    return [node for node in found.values() if node.name]


def name_outputs(keys: Sequence[str], is_flat: bool, count: int) -> dict[str, Any]:
    """Gives a model's `output_keys`, and its `output_names`: the keys of a flat result, else positions."""
    keys = tuple(keys) if len(keys) == count else ()
    positions = tuple(f"output_{index}" for index in range(count))
    return {"output_names": keys if keys and is_flat else positions, "output_keys": keys}


def remembered(find: Callable[[_Subject], _Fact]) -> Callable[[_Subject], _Fact]:
    """Keeps a fact on its graph or model, as many specs may ask for it. Callers must not change it."""

    name = f"{find.__module__}.{find.__name__}"

    @wraps(find)
    def fact_of(subject: _Subject) -> _Fact:
        facts: dict[str, _Fact] = vars(subject).setdefault("_facts", {})
        if name not in facts:
            facts[name] = find(subject)
        return facts[name]

    return fact_of


def flatten(value: Value) -> Iterator[Value]:
    if isinstance(value, tuple):
        for item in value:
            yield from flatten(item)
    else:
        yield value
        if isinstance(value, Opaque):
            yield from value.uses
