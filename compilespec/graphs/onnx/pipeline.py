"""The passes over an ONNX graph, in their one order. A graph's traits say which of them it gets."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from compilespec.graphs.int8 import KIND_OF_OP
from compilespec.graphs.onnx.graph import (
    ADDRESS,
    MAP_TYPE,
    fix_names,
    forget_shapes,
    is_stored_apart,
    values_in,
)
from compilespec.graphs.onnx.passes import mending, optimising
from compilespec.graphs.onnx.passes.attention import simplify_attention
from compilespec.graphs.onnx.passes.tokens import compute_one_token
from compilespec.runtime.steps import WEIGHTS_FILE

# It is from torch's exporter or from a user's file, and it goes to a backend or into a dump.
Trait = Literal["exported", "file", "backend", "dump"]
Rewrite = Callable[[ir.Model], ir.Model]


def apply_passes(
    model: ir.Model, *traits: Trait, skip: Rewrite | None = None, quantize: Rewrite | None = None
) -> ir.Model:
    """Uses the model up. A launch skips and quantises apart, with no trait, so trials share one export."""
    passes: list[tuple[set[str], Callable[[ir.Model], ir.Model | None] | None]] = [
        ({"exported", "backend"}, optimising.simplify_for_backend),
        ({"exported", "dump"}, optimising.simplify_for_dump),
        ({"backend"}, simplify_attention),
        ({"file"}, forget_shapes),
        ({"backend"}, compute_one_token),
        ({"backend"}, mending.compare_for_non_finite),
        ({"exported", "backend"}, optimising.remove_repeats),
        ({"exported", "dump"}, optimising.fold_transposes),
        ({"backend"}, _name_ports_by_position),
        ({"backend"}, mending.generate_empty_weights),
        ({"backend"}, mending.skip_idle_dropout),
        (set(), skip),
        ({"int8"}, optimising.fold_batch_norms),
        ({"int8"}, quantize),
        ({"file", "dump"}, mending.infer_shapes_for_checker),
    ]
    for needs, apply in passes:
        if apply and needs <= {*traits, "int8" if quantize else ""}:
            model = apply(model) or model
    return model


def write_group(model: ir.Model, path: Path, source: Trait) -> None:
    """Writes the file that a backend is given."""
    graph = apply_passes(model, source, "backend").graph
    fix_names(model)
    # `keep_float` finds its operators by these.
    addresses = {node: node.metadata_props.get(ADDRESS, "") for node in graph if node.op_type in KIND_OF_OP}
    ClearMetadataAndDocStringPass()(model)  # It is slow to read, and has this machine's paths.
    for node, address in addresses.items():
        node.metadata_props[ADDRESS] = address
    _save(model, path)


def rewrite_group(source: Path, target: Path, **passes: Rewrite) -> None:
    _save(apply_passes(ir.load(source), **passes), target)


def _save(model: ir.Model, path: Path) -> None:
    stored = {
        each: each.const_value
        for graph in model.graphs()
        for each in graph.initializers.values()
        if each.const_value
    }
    apart = [value for value, tensor in stored.items() if is_stored_apart(tensor)]
    tensors = ir.external_data.convert_tensors_to_external(
        [stored[each] for each in apart], path.parent, WEIGHTS_FILE
    )
    for value, tensor in stored.items():
        if isinstance(tensor, ir.ExternalTensor) and not is_stored_apart(tensor):
            [value.const_value] = ir.external_data.convert_tensors_from_external([tensor])
    for value, external in zip(apart, tensors, strict=True):
        value.const_value = external
    ir.save(model, path)


def _name_ports_by_position(model: ir.Model) -> None:
    graph = model.graph
    for value in list(values_in(graph)):
        if str(value.name).startswith(("input:", "output:")):  # as TensorFlow names them
            value.name = f"_{value.name}"
    for index, value in enumerate(graph.inputs):
        value.name = f"input:{index}"
    for index, value in enumerate(graph.outputs):
        if MAP_TYPE in value.meta:  # Identity takes no maps.
            value.name = f"output:{index}"
            continue
        # An output may be an input, a weight or another output, and one value has only one name.
        copy = ir.val(f"output:{index}", type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[copy], name=f"output:{index}"))
        graph.outputs[index] = copy
