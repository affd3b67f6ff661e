"""ONNX files: from text, and from each of torch's exporters."""

import warnings

import numpy as np
import onnx

from support.faults import ROOT

MODEL, OVERFLOW = ROOT / "examples/model.onnx", ROOT / "examples/overflow.onnx"


def parsed(text, opset=21, **weights):
    """`text` is a graph in ONNX's own syntax, and perhaps functions of the domain `local`."""
    imports = f'"" : {opset}, "local" : 1, "com.microsoft" : 1, "ai.onnx.ml" : 3'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()
    )
    return model


def saved(path, model, *, external=False):
    onnx.save(model, path, save_as_external_data=external, location="weights.data", size_threshold=64)
    return path


def exported(path, module, *inputs, **options):
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), inputs, path, verbose=False, **options)
    return path


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def two_layers():
    return parsed(
        """net (float[batch, 16] x) => (float[batch, 4] y) {
            ["/up/MatMul"] h = MatMul(x, up)
            ["/act/Relu"] r = Relu(h)
            ["/down/MatMul"] y = MatMul(r, down)
        }""",
        up=floats(16, 32),
        down=floats(32, 4),
    )


def branching():
    """A function, a branch and a loop, each of which reads values from outside."""
    return parsed(
        """net (float[n, 8] x, bool flag) => (float[n, 8] y) {
            [scale] s = local.Scaled <by = 3.0> (x)
            [choose] c = If(flag) <
                then_branch = yes () => (float[n, 8] a) { [product] a = MatMul(s, w) },
                else_branch = no () => (float[n, 8] b) { [sine] b = Sin(s) }>
            three = Constant <value = int64 {3}> ()
            [repeat] y = Loop(three, "", c) <
                body = step (int64 i, bool go, float[n, 8] v) => (bool again, float[n, 8] next) {
                again = Identity(go)
                [squash] t = Tanh(v)
                [more] next = Add(t, s) }>
        }
        <domain: "local", opset_import: ["" : 21]>
        Scaled <by> (v) => (out) { k = Constant <value_float: float = @by> () [times] out = Mul(v, k) }""",
        w=floats(8, 8),
    )
