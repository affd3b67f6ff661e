"""Rewrites an ONNX graph for int8, in the forms that runtimes fuse into integer kernels."""

from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from compilespec.graphs.int8 import CONVOLUTION, EMBEDDING, MATMUL, RECURRENT, Left, Ranges, Tally, weights
from compilespec.graphs.int8.convolutions import dynamic_convolution, keep_as_integers, static_convolution
from compilespec.graphs.int8.matmuls import rewrite_matmuls
from compilespec.graphs.int8.rewriter import Rewriter
from compilespec.graphs.int8.sites import Site, find_sites, in_int8, sources
from compilespec.graphs.onnx.editing import Editor, constant_of, with_opset
from compilespec.graphs.onnx.graph import ADDRESS, FLOAT, float_weights, remove_unused
from compilespec.spec.sections import Quantization

_OPSET = 14  # the first with a scale for each channel, in which Reshape takes an empty axis too


def quantize(
    model: ir.Model, quantization: Quantization, kept: Collection[str], ranges: Callable[[ir.Model], Ranges]
) -> tuple[ir.Model, Tally]:
    """Uses the model up. `kept` has operators' addresses. `ranges` is called only if it is needed."""
    mode, tally = quantization.activations, Tally()
    if mode != "float":
        _spell_out_transposes(model := with_opset(model, _OPSET))
    LiftConstantsToInitializersPass()(model)
    stored = {value: tensor.size for value, tensor in float_weights(model.graph).items()}
    sites, reasons = [], dict[ir.Value, str]()
    for site in find_sites(model):
        if why := site.objection or (site.address in kept and "it is kept in float"):
            reasons |= dict.fromkeys(sources(site.node.inputs[site.index]), why)
        else:
            sites.append(site)
        if not site.objection:
            sizes = tally.kept if why else tally.changed
            sizes[site.address] = sizes.get(site.address, 0) + site.weight.size
    tally.summing = sum(site.kind != EMBEDDING for site in sites)
    taken = {each for site in sites for each in sources(site.node.inputs[site.index])}
    is_calibrated = mode == "static" and any(site.kind in (MATMUL, CONVOLUTION) for site in sites)
    rewriter = Rewriter(model, quantization, ranges(model) if is_calibrated else {})
    tally.only_zero = _rewrite(rewriter, sites, mode)
    remove_unused(model.graph)
    model.graph.sort()  # What is shared may have been made for a later reader.
    tally.int8, tally.calibrated = list(in_int8(model.graph)), len(rewriter.steps)
    tally.left = [_left(each, size, reasons) for each, size in stored.items() if each.is_initializer()]
    tally.size = sum(size for each, size in stored.items() if each in taken and not each.is_initializer())
    return model, tally


def _spell_out_transposes(model: ir.Model) -> None:
    """Has every MatMul's channels in its operand's last axis."""
    for node in [
        each for each in model.graph if each.op_type == "Gemm" and each.attributes.get_int("transA")
    ]:
        node.replace_input_with(0, Editor(model, "int8").before(node).op("Transpose", node.inputs[0]))
        del node.attributes["transA"]


def _left(weight: ir.Value, size: int, reasons: Mapping[ir.Value, str]) -> Left:
    reader = next(iter(weight.consumers()), None)
    if reader is None or reader.graph is not weight.graph:
        why = "a branch or a loop reads it" if reader else "it is an output"
    else:
        why = f"{reader.op_type} has no int8 form for it"
    address = reader.metadata_props.get(ADDRESS, "") if reader else ""
    is_matrix = weight.const_value is not None and len(weight.const_value.shape) > 1
    return Left(size, address, str(weight.name), reasons.get(weight, why) if is_matrix else "")


def _rewrite(rewriter: Rewriter, sites: Sequence[Site], mode: str) -> int:
    """Counts the operands that were only ever zero. That range would drop them for good, so they get none."""
    summing = [each for each in sites if each.kind in (MATMUL, CONVOLUTION) and mode != "float"]
    only_zero = {
        each.operand for each in summing if mode == "static" and not rewriter.ranges[each.operand].any()
    }
    integer = {
        each
        for each in summing
        if each.operand not in only_zero
        and (each.kind == MATMUL or each.bias is None or constant_of(each.bias) is not None)
    }
    if mode == "static":
        keep_as_integers(rewriter, integer)
    for site in sites:
        if site.kind == EMBEDDING:
            _lookup(rewriter, site)
        elif site not in integer:
            _store(rewriter, site)
        elif site.kind == CONVOLUTION:
            (static_convolution if mode == "static" else dynamic_convolution)(rewriter, site)
    rewrite_matmuls(
        rewriter, [each for each in summing if each in integer and each.kind == MATMUL], mode == "static"
    )
    return len(only_zero)


def _store(rewriter: Rewriter, site: Site) -> None:
    """Only the file has integers. ONNX Runtime makes them floats once, and OpenVINO as it reads them."""
    if (key := (site.node.inputs[site.index], site.summed_axes)) not in rewriter.stored:
        integers, scales = weights.for_floats(site.weight, site.summed_axes, rewriter.largest)
        op = rewriter.edit.before(site.node).op
        stored = rewriter.named(site, integers)
        if site.kind == RECURRENT:  # OpenVINO needs floats there, and folds wider integers to those.
            stored = op("Cast", stored, to=ir.DataType.INT32)
        rewriter.stored[key] = op("Mul", op("Cast", stored, to=FLOAT), scales)
    site.node.replace_input_with(site.index, rewriter.stored[key])


def _lookup(rewriter: Rewriter, site: Site) -> None:
    """Only the rows that are read are made float."""
    if (key := (site.node.inputs[0], EMBEDDING)) not in rewriter.stored:
        integers, scales = weights.for_floats(site.weight, site.summed_axes)
        rewriter.stored[key] = rewriter.named(site, integers), rewriter.edit.constant(scales)
    op, (table, scales) = rewriter.edit.before(site.node).op, rewriter.stored[key]
    rows = op("Gather", table, site.operand)
    rewriter.replace(site, rows, op("Mul", op("Cast", rows, to=FLOAT), op("Gather", scales, site.operand)))
