import dataclasses

import numpy as np
import pytest
import yaml

from compilespec.model.checks import check_model
from compilespec.model.graph import Graph, Model, Port, TensorType
from compilespec.model.readers.opening import read_model
from compilespec.model.shapes.symbols import parse_size
from compilespec.spec.compile_spec import CompileSpec
from support.models import CUDA, EXAMPLE, Builder, model

ENCODER = read_model(EXAMPLE)
HALF = {"compute": "float16"}


def check(traced, **settings):
    return check_model(CompileSpec.from_dynamic({"backend": "eager", **settings}), traced)


def faults(traced, **settings):
    return [(found.severity, found.code, found.path) for found in check(traced, **settings)]


def suggested(diagnostic):
    """The selectors in a hint such as "write X" or "add X, Y to keep_fp32"."""
    return yaml.safe_load("[" + diagnostic.hint.split(" ", 1)[1].removesuffix(" to keep_fp32") + "]")


@pytest.mark.parametrize(
    "selector",
    [
        "aten::gelu",
        "aten::add.Tensor",
        {"module": "layers.*.mlp"},
        {"module_class": "GELU"},
        {"node": "linear_*"},
    ],
)
def test_a_selector_that_matches_is_fine(selector):
    assert faults(ENCODER, fusion={"blocklist": [selector]}) == []


def test_selectors_match_inside_subgraphs():
    assert faults(model("cond"), fusion={"blocklist": ["aten::cos"]}) == []


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"module": "FeedForward"}, {"module": "layers.*.mlp"}),
        ({"module_class": "FeedForward"}, {"module": "layers.*.mlp"}),
        ({"module": "LayerNorm"}, {"module_class": "LayerNorm"}),
        ({"module_class": "layers.0.mlp"}, {"module": "layers.0.mlp"}),
        ({"module_class": "LayerNrom"}, {"module_class": "LayerNorm"}),
        ({"module": "layers.0.atention"}, {"module": "layers.0.attention"}),
        ({"module": "mlp.up"}, {"module": "**.mlp.up"}),
        ({"module": "model.layers.1.norm"}, {"module": "layers.1.norm"}),
        ({"module": "layers.*.nrom"}, {"module": "layers.*.norm"}),
        ({"module": "layers.0.mlp.up.weight"}, {"module": "layers.0.mlp.up"}),
        ({"module": "linear_2"}, {"node": "linear_2"}),
        ({"node": "/layers.0/mlp/up/Gemm"}, {"module": "layers.0.mlp.up"}),
        ({"node": "getitem_1"}, {"node": "chunk"}),
        ({"node": "gelu_7"}, {"op": "aten::gelu", "module": "layers.*.mlp.activation"}),
        ("softmax", "aten::softmax"),
        ("LayerNorm", {"module_class": "LayerNorm"}),
        ("layers.1.norm", {"module": "layers.1.norm"}),
        ({"node": "aten::softmax"}, "aten::softmax"),
        ({"op": "aten::linear", "module": "layers.0.mpl"}, {"op": "aten::linear", "module": "layers.0.mlp"}),
    ],
)
def test_a_selector_that_matches_nothing_is_an_error_with_the_one_to_write(written, meant):
    (found,) = check(ENCODER, fusion={"blocklist": ["aten::gelu", written]})
    assert (found.severity, found.code, found.path) == ("error", "no-match", "fusion.blocklist[1]")
    assert suggested(found) == [meant]
    assert faults(ENCODER, fusion={"blocklist": [meant]}) == []


def test_conditions_that_never_hold_together_are_an_error():
    selector = {"op": "aten::gelu", "module": "layers.*.attention"}
    assert faults(ENCODER, fusion={"blocklist": [selector]}) == [("error", "no-match", "fusion.blocklist[0]")]


def test_a_misspelt_custom_op_is_an_error():
    (found,) = check(model("customop"), fusion={"blocklist": ["demo::tagg"]})
    assert (found.severity, suggested(found)) == ("error", ["demo::tag"])


def test_a_real_op_that_the_model_lacks_is_a_warning():
    assert faults(ENCODER, fusion={"blocklist": ["aten::conv2d"]}) == [
        ("warning", "absent-op", "fusion.blocklist[0]")
    ]


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("mutation", "aten::mul", "aten::mul_"),
        ("mutation_core", "aten::mul_", "aten::mul"),
        ("block_core", "aten::layer_norm", "aten::native_layer_norm"),
        ("cnn_core", "aten::conv2d", "aten::convolution"),
        ("cnn_core", "aten::linear", "aten::addmm"),
        ("cnn", "aten::convolution", "aten::conv2d"),
        ("block", "aten::add.Scalar", "aten::add.Tensor"),
    ],
)
def test_another_form_of_an_absent_op_is_pointed_out(name, written, meant):
    (found,) = check(model(name), fusion={"blocklist": [written]})
    assert (found.severity, found.code) == ("warning", "absent-op")
    assert meant in suggested(found)


def test_a_kept_selector_is_reported_once_where_it_is_written():
    inputs = [[{"dtype": "int64", "shape": [1, 8]}]]
    wrong = {"compute": "float16", "keep_fp32": [{"module": "nowhere"}]}
    profiles = [{"input_sets": inputs}, {"input_sets": inputs, "precision": wrong}, {"input_sets": inputs}]
    paths = [path for _, _, path in faults(ENCODER, precision=wrong, profiles=profiles)]
    assert paths == ["precision.keep_fp32[0]", "profiles[1].precision.keep_fp32[0]"]


def input_faults(traced, *entries):
    found = faults(traced, profiles=[{"input_sets": [list(entries)]}])
    return [(code, path.removeprefix("profiles[0].input_sets[0]")) for _, code, path in found]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"shape": [64, 8]}, []),
        ({"name": "input_id"}, [("input-name", "[0].name")]),
        ({"dtype": "int32"}, [("input-dtype", "[0].dtype")]),
        ({"shape": [8]}, [("input-rank", "[0].shape")]),
        ({"shape": [65, 9]}, [("input-shape", "[0].shape[0]"), ("input-shape", "[0].shape[1]")]),
        ({"shape": ["batch", "length"]}, [("input-shape", "[0].shape[1]")]),
    ],
)
def test_an_input_is_compared_with_the_signature(change, expected):
    assert (
        input_faults(ENCODER, {"name": "input_ids", "dtype": "int64", "shape": ["batch", 8], **change})
        == expected
    )


def test_a_wrong_count_hides_only_the_faults_that_may_follow_from_it():
    entries = [{"dtype": "bool", "shape": []}, {"name": "b", "dtype": "int64", "shape": [5, 4]}]
    assert input_faults(model("dynamic"), *entries) == [("input-count", ""), ("input-dtype", "[1].dtype")]


@pytest.mark.parametrize("version", ["2.4", "2.7", "2.13"])
@pytest.mark.parametrize(
    ("sizes", "wrong"),
    [
        ((10, 11, 8), []),
        (("n", "next", "even"), []),
        ((10, 12, 8), [1]),
        ((10, 11, 7), [2]),
        ((2, 11, 1002), [0, 2]),
        (("n", "n", 8), [1]),
        (("n", 11, 8), [1]),
    ],
)
def test_derived_dimensions_must_agree(version, sizes, wrong):
    shapes = [[sizes[0], 4], [sizes[1], 4], [sizes[2]]]
    found = input_faults(
        model("dynamic", version), *({"dtype": "float32", "shape": shape} for shape in shapes)
    )
    assert found == [("input-shape", f"[{index}].shape[0]") for index in wrong]


@pytest.mark.parametrize(
    ("sizes", "severities"),
    [((3, 3), []), (("n", "n"), []), ((3, 4), ["error"]), (("n", "m"), ["error"]), ((1, 1), ["warning"] * 2)],
)
def test_a_shared_dimension_must_be_written_the_same(sizes, severities):
    tensor = TensorType("int64", (parse_size("s0"),))
    pair = Model(Graph(()), (Port("ids", tensor), Port("mask", tensor)), ranges={"s0": (2, None)})
    entries = [{"dtype": "int64", "shape": [size]} for size in sizes]
    assert [found.severity for found in check(pair, profiles=[{"input_sets": [entries]}])] == severities


def weighted(values, target="aten::mul.Tensor"):
    net = Builder("x")
    turned = net.call("aten::t", net.weight("head.weight", values))
    return net.model(net.call(target, "x", turned, module="head"))


@pytest.mark.parametrize(
    ("values", "target", "expected"),
    [
        ([1, 65519], "aten::mul", []),
        ([1, 65520], "aten::mul", [("error", "fp16-overflow")]),
        ([1, -7e4], "aten::add", [("error", "fp16-overflow")]),
        ([1, -1e9], "aten::linear", [("error", "fp16-overflow")]),
        ([1e10, 1e10], "aten::mul", [("error", "fp16-overflow")]),
        ([np.nan, 7e4], "aten::mul", [("error", "fp16-overflow")]),
        ([0, -np.inf], "aten::add", []),
        ([0, -1e5], "aten::add", []),
        ([0, -2, -1e9], "aten::add", []),
        ([-1e9], "aten::mul", []),
        ([0.5, np.finfo(np.float32).min], "aten::mul", []),
        ([0, 1e-9, 1e-10], "aten::mul", [("warning", "fp16-underflow")]),
        ([1e-9, 1, 2, 3], "aten::mul", []),
        ([0, 0], "aten::mul", []),
    ],
)
def test_weights_beyond_float16_are_told_from_masks(values, target, expected):
    assert faults(weighted(values, target), precision=HALF) == [
        (*fault, "precision.compute") for fault in expected
    ]


def test_the_suggested_selector_covers_the_weight_which_is_then_not_read():
    traced = weighted([7e4])
    (found,) = check(traced, precision=HALF)
    assert "head.weight" in found.message
    unreadable = dataclasses.replace(traced.weights[0], load=pytest.fail)
    traced = dataclasses.replace(traced, weights=(unreadable,))
    assert faults(traced, precision={**HALF, "keep_fp32": suggested(found)}) == []
    assert faults(traced, precision={"compute": "bfloat16"}) == []


def test_clipping_makes_an_overflow_a_warning():
    assert faults(weighted([7e4]), precision={**HALF, "clip": True})[0][:2] == ("warning", "fp16-overflow")


def test_a_weight_is_followed_into_subgraphs():
    cond = model("cond")
    (huge,) = weighted([7e4]).weights
    cond = dataclasses.replace(cond, weights=(dataclasses.replace(huge, input="x"),))
    assert faults(cond, precision={**HALF, "keep_fp32": ["aten::sum", "aten::sin"]}) != []
    for inner in (["aten::sin", "aten::cos"], ["higher_order::cond"]):
        assert faults(cond, precision={**HALF, "keep_fp32": ["aten::sum", "aten::gt", *inner]}) == []


def test_an_archive_s_weights_are_scanned_for_the_profile_that_asks_for_float16():
    profile = {"input_sets": [[{"dtype": "float16", "shape": [3]}]]}
    found = check(model("dtypes"), profiles=[profile, {**profile, "precision": HALF}])
    assert {each.path for each in found} == {"profiles[1].precision.compute"}
    named = [(each.severity, each.message.partition(",")[0]) for each in found]
    assert named == [("error", "big"), ("error", "brain"), ("warning", "wide")]


def test_one_fault_in_every_layer_is_reported_once():
    net = Builder("x")
    for layer in range(40):
        net.call("aten::mul", "x", net.weight(f"layers.{layer}.scale", [7e4]), module=f"layers.{layer}")
    (found,) = check(net.model(), precision=HALF)
    assert suggested(found) == [{"op": "aten::mul", "module": "layers.*"}]


@pytest.mark.parametrize(
    ("target", "arguments", "expected"),
    [
        ("aten::add.Tensor", {"other": 100_000}, [("error", "fp16-overflow")]),
        ("aten::mul.Tensor", {"other": 1e5}, [("warning", "fp16-overflow")]),
        ("aten::add.Tensor", {"other": 1e-12}, [("warning", "fp16-underflow")]),
        ("aten::add.Tensor", {"other": 1e-6}, []),
        ("aten::layer_norm", {"eps": 1e-12}, []),
        ("aten::masked_fill.Scalar", {"value": -1e5}, []),
        ("aten::mul.Tensor", {"other": -3.4e38}, []),
        ("aten::slice.Tensor", {"end": 2**63 - 1}, []),
    ],
)
def test_constants_beyond_float16_are_told_from_masks_and_sizes(target, arguments, expected):
    net = Builder("x")
    assert [
        fault[:2] for fault in faults(net.model(net.call(target, "x", **arguments)), precision=HALF)
    ] == expected


@pytest.mark.parametrize(("axes", "count"), [((2, 3), 1), (None, 1), ((-1,), 0)])
def test_a_long_reduction_is_a_warning(axes, count):
    net = Builder("x", shape=(1, 3, 512, 512))
    traced = net.model(net.call("aten::mean.dim", "x", dim=axes))
    assert faults(traced, precision=HALF) == [("warning", "fp16-long-reduction", "precision.compute")] * count
    assert faults(traced, precision={**HALF, "keep_fp32": ["aten::mean"]}) == []


def test_a_dynamic_reduction_is_as_long_as_the_input_set_allows():
    net = Builder("x", shape=(parse_size("s0", example=8),))
    traced = Model(net.graph(net.call("aten::sum", "x")), (Port("x", net.type),), ranges={"s0": (0, 10**6)})
    for size, count in [(100, 0), (100_000, 1), ("length", 1)]:
        profiles = [{"input_sets": [[{"dtype": "float32", "shape": [size]}]]}]
        assert len(faults(traced, precision=HALF, profiles=profiles)) == count


@pytest.mark.parametrize(
    ("target", "arguments", "count"),
    [
        ("aten::dropout", {"p": 0.1, "train": True}, 1),
        ("aten::dropout", {"p": 0.0, "train": True}, 0),
        ("aten::dropout", {"p": 0.1, "train": False}, 0),
        ("aten::batch_norm", {"running_mean": "x", "training": True}, 1),
        ("aten::batch_norm", {"running_mean": None, "training": True}, 0),
        ("aten::scaled_dot_product_attention", {"dropout_p": 0.1}, 1),
    ],
)
def test_training_mode_is_a_warning(target, arguments, count):
    net = Builder("x")
    found = faults(net.model(net.call(target, "x", **arguments)))
    assert [fault[:2] for fault in found] == [("warning", "training-mode")] * count


@pytest.mark.parametrize(("device", "count"), [("cpu", 1), ("cuda:1", 1), ("cuda:0", 0), ("any", 0)])
def test_a_device_fixed_in_the_graph_is_a_warning_on_another(device, count):
    assert faults(read_model(CUDA), devices=[device]) == [("warning", "fixed-device", "devices")] * count


@pytest.mark.parametrize(
    ("fusion", "expected"),
    [
        ({"start_index": 3, "end_index": 4}, []),
        ({"start_index": 4}, [("error", "index-past-end", "fusion.start_index")]),
        ({"end_index": 5}, [("warning", "index-past-end", "fusion.end_index")]),
        ({"min_group_size": 5}, [("warning", "nothing-compiled", "fusion.min_group_size")]),
    ],
)
def test_fusion_limits_are_compared_with_the_number_of_operators(fusion, expected):
    assert faults(model("cond"), fusion=fusion) == expected
