"""Tiny models and short ways to launch them."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

import compilespec
from compilespec.runtime.tensors import to_torch

ONNX_BACKENDS = ("onnxruntime", "openvino")
QUICK_BACKENDS = ("eager", *ONNX_BACKENDS)


def spec(backend="eager", **settings):
    return compilespec.CompileSpec.from_dynamic({"backend": backend, **settings})


def launch(model, backend="eager", *, strict=False, cache=True, **settings):
    return compilespec.launch(spec(backend, **settings), model, strict=strict, cache=cache)


class Function(torch.nn.Module):
    """`function(self, *inputs)` as a module, with these parameters and buffers."""

    def __init__(self, function, buffers=(), **parameters):
        super().__init__()
        self.function = function
        for name, value in parameters.items():
            self.register_parameter(name, torch.nn.Parameter(value))
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def export(function, *inputs, dynamic=None, **weights):
    shapes = None if dynamic is None else (dynamic,)
    return torch.export.export(Function(function, **weights), inputs, dynamic_shapes=shapes)


def inputs(*shapes, dtype="float32"):
    """An input set."""
    return [{"dtype": dtype, "shape": list(shape)} for shape in shapes]


def cloned(values):
    return pytree.tree_map_only(torch.Tensor, torch.clone, values)


def as_numpy(values):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().numpy().copy(), values)


def assert_close(found, expected, tolerance=1e-5):
    assert pytree.tree_structure(found) == pytree.tree_structure(expected)
    for value, wanted in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True):
        if isinstance(value, np.ndarray):
            value, wanted = to_torch(value), to_torch(wanted)
        torch.testing.assert_close(value, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
