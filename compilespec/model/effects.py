"""What operators do to memory. A saved graph carries no op schemas, so this goes by name."""

from __future__ import annotations

from dataclasses import dataclass, field

from compilespec.model.graph import GETITEM, Graph, Model, Node, Ref, TensorType, flatten, remembered

# Ops whose schema says that the result shares memory with the first argument.
_DECLARED_VIEWS = frozenset(
    """
    _autocast_to_full_precision _autocast_to_reduced_precision _conj _fw_primal _indices _make_dual _neg_view
    _nested_get_values _nested_view_from_buffer _nested_view_from_jagged _reshape_alias _sparse_broadcast_to
    _unpack_dual _values adjoint alias as_strided broadcast_in_dim broadcast_to ccol_indices chunk coalesce
    col_indices collapse_view conj contiguous crow_indices detach diagonal dsplit expand expand_as flatten
    hsplit imag indices lift_fresh linalg_diagonal mH mT matrix_H moveaxis movedim narrow numpy_T permute
    pin_memory positive ravel real reshape reshape_as resolve_conj resolve_neg row_indices select slice
    slice_inverse split split_dim split_with_sizes squeeze swapaxes swapdims t tensor_split to transpose
    unbind unflatten unfold unsqueeze values view view_as view_as_complex view_as_real view_of view_of_dtype
    vsplit
    """.split()  # noqa: SIM905
)
DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
# These can return their argument, or a view of it, although their schemas do not say so.
UNDECLARED_VIEWS = DROPOUTS | {
    *("_unsafe_view", "type_as", "sum_to_size", "meshgrid", "broadcast_tensors", "cartesian_prod"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "conj_physical"),
    *("unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"),
}
COPIES = frozenset({"clone", "_to_copy", "_unsafe_view", "lift_fresh_copy", "detach_"})
ONNX_COPIES = frozenset({"onnx::Cast", "onnx::CastLike", "onnx::Identity"})
# What the views become in ONNX, where no two values share memory.
ONNX_VIEWS = frozenset(
    f"onnx::{name}"
    for name in "Dropout Expand Flatten Reshape Slice Split Squeeze Transpose Unsqueeze".split()  # noqa: SIM905
)
_ONNX_RANDOM = ("onnx::Random", "onnx::Bernoulli", "onnx::Multinomial")
RANDOM = frozenset(
    """
    _sample_dirichlet _standard_gamma bernoulli binomial cauchy exponential geometric log_normal multinomial
    normal poisson rand rand_like randint randint_like randn randn_like random randperm uniform
    """.split()  # noqa: SIM905
)
_IN_PLACE_DUNDERS = ("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__")
# Arguments that an op writes to, though its name does not say so.
_WRITTEN_ARGUMENTS = ("out", "grad_input", "running_min", "running_max")
_STATISTICS = ("running_mean", "running_var")
_NO_ARRAYS = ("sequence", "optional", "map", "opaque", "string", "unknown")
_KNOWN_NAMESPACES = ("aten", "prims", "higher_order")


@dataclass
class Effects:
    # The nodes that must run before each node, beyond those whose values it uses.
    after: dict[str, list[str]] = field(default_factory=dict)
    writers: set[str] = field(default_factory=set)
    # Sets of views and writes through which a change is seen under another name. A backend copies what
    # enters and leaves it, so each set works only inside one group, or wholly outside all of them.
    entangled: list[list[str]] = field(default_factory=list)
    writes_inputs: bool = False
    returns_views: bool = False  # of its inputs


@remembered
def find_effects(graph: Graph) -> Effects:
    last_use = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
    returned = [leaf.name for leaf in flatten(graph.outputs) if isinstance(leaf, Ref)]
    last_use.update(dict.fromkeys([*graph.inputs, *returned], len(graph.nodes)))  # the caller sees these

    storages = _Storages()
    accesses = [_access(node, is_used=node.name in last_use) for node in graph.nodes]
    for node, access in zip(graph.nodes, accesses, strict=True):
        for name in access.shared:
            storages.join(node.name, name)

    effects = Effects()
    # Most memory is never written to, and needs no history.
    histories = {storages.find(name): _History() for access in accesses for name in access.changed}
    for name in graph.inputs:
        if history := histories.get(storages.find(name)):
            history.needed_until = len(graph.nodes)
    for index, (node, access) in enumerate(zip(graph.nodes, accesses, strict=True)):
        changed = set(map(storages.find, access.changed))
        for storage in dict.fromkeys(map(storages.find, node.inputs)):
            if history := histories.get(storage):
                changes = storage in changed
                if earlier := history.record(node.name, changes):
                    effects.after.setdefault(node.name, []).extend(earlier)
                if changes and access.is_certain:
                    effects.writers.add(node.name)
                    history.members.append(node.name)
                    history.is_entangled |= history.needed_until > index
        if own := histories.get(storages.find(node.name)):
            own.needed_until = max(own.needed_until, last_use.get(node.name, index))
            if access.shared and node.target != GETITEM:
                own.members.append(node.name)

    input_storages = set(map(storages.find, graph.inputs))
    effects.entangled = [history.members for history in histories.values() if history.is_entangled]
    effects.writes_inputs = any(
        histories[storage].is_entangled for storage in input_storages & histories.keys()
    )
    effects.returns_views = any(storages.find(name) in input_storages for name in returned)
    return effects


def held_together(graph: Graph) -> list[list[str]]:
    """Sets of ONNX nodes that pass each other what no backend takes or gives, such as sequences or text."""
    sets = _Storages()
    members: dict[str, None] = {}
    for node in graph.nodes:
        for name in (each for each in node.inputs if each in graph.by_name):
            if not is_numeric(graph.types.get(name)):
                sets.join(node.name, name)
                members |= dict.fromkeys((name, node.name))
    found: dict[str, list[str]] = {}
    for name in members:
        found.setdefault(sets.find(name), []).append(name)
    return list(found.values())


def is_numeric(value: object) -> bool:
    return not isinstance(value, TensorType) or not value.dtype.startswith(_NO_ARRAYS)


class _Storages:
    """Which names stand for the same memory: a union-find."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def find(self, name: str) -> str:
        root = name
        while root in self._parents:
            root = self._parents[root]
        while name != root:
            self._parents[name], name = root, self._parents[name]
        return root

    def join(self, first: str, second: str) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parents[first] = second


@dataclass(slots=True)
class _History:
    """What has happened so far to one block of memory."""

    writer: str | None = None
    readers: list[str] = field(default_factory=list)  # since that write
    members: list[str] = field(default_factory=list)  # the views of it and the writes to it
    needed_until: int = -1  # the last use of any name it has had so far
    is_entangled: bool = False

    def record(self, node: str, writes: bool) -> list[str]:
        """Note an access, and return the earlier ones that it must follow."""
        earlier = [] if self.writer is None else [self.writer]
        if writes:
            earlier += self.readers
            self.writer, self.readers = node, []
        else:
            self.readers.append(node)
        return earlier


@dataclass(frozen=True, slots=True)
class _Access:
    changed: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()  # the values whose memory the result may share
    is_certain: bool = True  # a change that is only suspected keeps its order, and no more


_ONLY_READS = _Access()


def _access(node: Node, *, is_used: bool) -> _Access:
    if node.target == GETITEM:
        return _Access(shared=node.inputs)
    if node.is_onnx:
        return _ONLY_READS
    namespace, _, name = node.op.rpartition("::")
    if node.subgraphs:
        inner = [find_effects(subgraph) for subgraph in node.subgraphs]
        written = node.inputs if any(effects.writes_inputs for effects in inner) else ()
        return _Access(written, node.inputs if any(effects.returns_views for effects in inner) else ())
    if not namespace or not node.arguments:
        return _ONLY_READS
    in_place = name in _IN_PLACE_DUNDERS or (name.endswith("_") and not name.endswith("__"))
    if namespace not in _KNOWN_NAMESPACES:
        # A custom op whose result nobody uses can only be there for its writes.
        if in_place or not is_used:
            return _Access(changed=node.inputs, shared=node.inputs if is_used else ())
        return _Access(changed=node.inputs, is_certain=False)

    first = tuple(leaf.name for leaf in flatten(node.arguments[0].value) if isinstance(leaf, Ref))
    if in_place:
        return _Access(changed=first, shared=first)
    if is_view(node):
        return _Access(shared=first)
    if updates_statistics(node):
        return _Access(changed=_used_by(node, _STATISTICS))
    written = _used_by(node, _WRITTEN_ARGUMENTS)
    if node.target.endswith((".values", "_values", ".values_stable", ".dim_max", ".dim_min")):
        written += _used_by(node, ("values", "indices", "max", "max_values", "min", "min_indices"))
    return _Access(changed=written, shared=written) if written else _ONLY_READS


def is_view(node: Node) -> bool:
    namespace, _, name = node.op.rpartition("::")
    is_torchs = namespace in _KNOWN_NAMESPACES and (name in _DECLARED_VIEWS or name in UNDECLARED_VIEWS)
    return is_torchs or node.op in ONNX_VIEWS


def is_copy(node: Node) -> bool:
    return node.op.removeprefix("aten::") in COPIES or node.op in ONNX_COPIES


def only_moves_data(node: Node) -> bool:
    """Whether the result holds values of the first argument and nothing else, if in another type."""
    namespace, _, name = node.op.rpartition("::")
    if name.lower() in DROPOUTS:
        return not node.argument("train")
    if node.is_onnx:
        return is_view(node) or is_copy(node)
    return namespace in _KNOWN_NAMESPACES and (name in _DECLARED_VIEWS or name in COPIES)


def is_random(node: Node) -> bool:
    if node.is_onnx:
        return node.op.startswith(_ONNX_RANDOM) or bool(node.argument("train") and node.argument("p") != 0)
    if "dropout" in node.op or node.op == "aten::rrelu":
        return bool((node.argument("train") and node.argument("p")) or node.argument("training"))
    in_a_layer = node.argument("dropout_p") or (node.argument("train") and node.argument("dropout"))
    return bool(in_a_layer) or node.op.removeprefix("aten::").removesuffix("_") in RANDOM


def draws_random_numbers(model: Model) -> bool:
    return any(is_random(node) for _, node in model.graph.walk())


def updates_statistics(node: Node) -> bool:
    """Whether this is a batch or instance norm that learns running statistics, as in training mode."""
    if node.is_onnx:
        return bool(node.argument("training"))
    learns = node.argument("training") or node.argument("use_input_stats") or "_with_update" in node.op
    return bool(learns) and node.argument("running_mean") is not None


def _used_by(node: Node, argument_names: tuple[str, ...]) -> tuple[str, ...]:
    values = tuple(argument.value for argument in node.arguments if argument.name in argument_names)
    return tuple(leaf.name for leaf in flatten(values) if isinstance(leaf, Ref))
