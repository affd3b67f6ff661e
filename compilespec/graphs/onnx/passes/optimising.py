"""Passes that simplify an ONNX graph. onnxscript is slow to import, and most ONNX files need none of it.

The exporter's own optimiser is not used, since some of its rules take the epsilon of `x + 1e-9` for zero.
"""

import contextlib
from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from compilespec.graphs.int8 import KIND_OF_OP
from compilespec.graphs.onnx.graph import ADDRESS, cast, parameter_at, retype

_SIXTEEN_BIT = {ir.DataType.FLOAT16: "tensor(float16)", ir.DataType.BFLOAT16: "tensor(bfloat16)"}
_REWRITES = """
    two_reshapes_matmul_reshape one_reshape_matmul_reshape cast_constant_of_shape
    cast_constant_of_shape_without_value collapse_slice collapse_slice2 materialize_reshape_shape min_min
    max_max min_max max_min successive_clip_relu successive_relu_clip successive_relu successive_clip
    cast_cast no_op_cast no_op_expand flatten_to_reshape reshape_reshape slice_split no_op_transpose
    transpose_transpose unsqueeze_unsqueeze squeeze_reshape_1d no_op_dynamic_scatter_nd
    no_op_static_scatter_nd normalize_pad_format_conv fuse_pad_into_conv fuse_batchnorm_into_conv
    fuse_batchnorm_into_conv_transpose fuse_batchnorm_into_gemm remove_optional_bias_from_conv
    remove_optional_bias_from_conv_transpose remove_optional_bias_from_gemm
""".split()  # noqa: SIM905


def simplify_for_backend(model: ir.Model) -> None:
    from onnxscript import optimizer

    passes.InlinePass()(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        _rewrite(model, _REWRITES)
        passes.RemoveUnusedNodesPass()(model)


def simplify_for_dump(model: ir.Model) -> None:
    """Folds constants but no weights, so a dump stays near the traced graph, and valid anywhere."""
    from onnxscript import optimizer

    with _as_inputs(model.graph, list(model.graph.initializers.values())):
        passes.InlinePass()(model)
        optimizer.fold_constants(model, onnx_shape_inference=True)
        _widen_undefined_operators(model)
        passes.RemoveUnusedNodesPass()(model)
        remove_repeats(model, of_nodes=False)


def remove_repeats(model: ir.Model, of_nodes: bool = True) -> None:
    ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        *([passes.CommonSubexpressionEliminationPass()] if of_nodes else []),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


@contextlib.contextmanager
def _as_inputs(graph: ir.Graph, weights: list[ir.Value]) -> Iterator[None]:
    """Hide the weights' values. Folding them would lose their names, and store tied ones twice."""
    tensors = [weight.const_value for weight in weights]
    input_count = len(graph.inputs)
    for weight in weights:
        del graph.initializers[str(weight.name)]
        weight.const_value = None
        graph.inputs.append(weight)
    yield
    while len(graph.inputs) > input_count:
        graph.inputs.pop()
    for weight, tensor in zip(weights, tensors, strict=True):
        if weight.uses() or weight.is_graph_output():
            weight.const_value = tensor
            graph.register_initializer(weight)


def fold_batch_norms(model: ir.Model) -> None:
    """Folds each into its convolution, which can then stay in integers from one to the next."""
    norms = [each for each in model.graph if each.op_type == "BatchNormalization"]
    if norms and not any(each.attributes.get_int("training_mode") or each.outputs[1:] for each in norms):
        _rewrite(model, ["fuse_batchnorm_into_conv"])


def _rewrite(model: ir.Model, names: Iterable[str]) -> None:
    """A fused node takes the first address among its parts. It must be that of the one with the weight."""
    from onnxscript import rewriter
    from onnxscript.rewriter.rules import common as rules

    for node in (each for each in model.graph.all_nodes() if each.op_type not in KIND_OF_OP):
        node.metadata_props.pop(ADDRESS, None)
    rewriter.RewritePass([getattr(rules, f"{name}_rule") for name in names])(model)


def fold_transposes(model: ir.Model) -> None:
    """Stores a weight transposed, if it is only used so. Quantisers pass over any other."""
    for weight in model.graph.initializers.values():
        users = list(weight.consumers())
        orders = {each.attributes.get_ints("perm") if each.op_type == "Transpose" else None for each in users}
        is_returned = any(each.is_graph_output() for each in (weight, *(user.outputs[0] for user in users)))
        if len(orders) != 1 or (order := orders.pop()) is None or is_returned or weight.const_value is None:
            continue
        weight.const_value = ir.Tensor(weight.const_value.numpy().transpose(order), name=weight.name)
        weight.shape = ir.Shape(weight.const_value.shape.numpy())
        for user in users:
            user.outputs[0].replace_all_uses_with(weight)
            assert user.graph is not None
            user.graph.remove(user, safe=True)


def _widen_undefined_operators(model: ir.Model) -> None:
    """One that ONNX does not define for its 16-bit type computes in float32, and its result is rounded."""
    for node in list(model.graph.all_nodes()):
        low = [value.dtype for value in node.inputs if value is not None and value.dtype in _SIXTEEN_BIT]
        if low and not node.domain:
            _widen(node, onnx.defs.get_schema(node.op_type, model.opset_imports[""]))


def _widen(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    widened: dict[str, ir.DataType] = {}  # by the schema's type variable
    for index, value in enumerate(node.inputs):
        if value is None or value.dtype not in _SIXTEEN_BIT:
            continue
        variable, types = parameter_at(schema.inputs, index)
        if _SIXTEEN_BIT[value.dtype] not in types and "tensor(float)" in types:
            widened[variable] = value.dtype
            node.prepend(up := cast(value, ir.DataType.FLOAT))
            node.replace_input_with(index, up.outputs[0])
    for index, value in enumerate(node.outputs):
        if dtype := widened.get(parameter_at(schema.outputs, index)[0]):
            node.append(down := cast(value, dtype))
            value.replace_all_uses_with(down.outputs[0], replace_graph_outputs=True)
            down.replace_input_with(0, value)
            retype(value, ir.DataType.FLOAT)
