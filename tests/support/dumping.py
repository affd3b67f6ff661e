"""Makes dumps, and runs them as someone without compilespec would."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch.utils._pytree import tree_leaves, tree_unflatten

from compilespec import CompileSpec, SpecWarning, dump
from support.faults import brief, refusal

both_formats = pytest.mark.parametrize("extension", ["onnx", "pt2"])


def make_spec(*input_sets, **settings):
    profiles = {"profiles": [{"input_sets": list(input_sets)}]} if input_sets else {}
    return CompileSpec.from_dynamic({"backend": "eager", **profiles, **settings})


def tensor(shape, name=None, dtype="float32"):
    return {"name": name, "dtype": dtype, "shape": shape}


def export(forward, *inputs, dynamic_shapes=None, **members):
    """`forward` is a function whose first parameter is the module. Tensors among `members` become buffers."""
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if type(member) is torch.Tensor:
            module.register_buffer(name, member)
        else:
            setattr(module, name, member)
    return torch.export.export(module.eval(), inputs, dynamic_shapes=dynamic_shapes)


def dump_warning(*arguments, **options):
    """The report, and the code and path of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = dump(*arguments, **options)
    found = [each.message.diagnostic for each in caught if isinstance(each.message, SpecWarning)]
    return report, brief(found)


def dump_errors(*arguments, **options):
    return brief(each for each in refusal(dump, *arguments, **options) if each.severity == "error")


def run_file(path, *inputs):
    """From flat tensors to flat arrays."""
    if path.suffix == ".pt2":
        program = torch.export.load(path)
        args, kwargs = tree_unflatten(inputs, program.call_spec.in_spec)
        with torch.no_grad():
            return [np.asarray(output) for output in tree_leaves(program.module()(*args, **kwargs))]
    onnx.checker.check_model(path, full_check=True)
    feed = {name: value.numpy() for name, value in zip(ports(path)[0], inputs, strict=True)}
    return onnxruntime.InferenceSession(path).run(None, feed)


def ports(path):
    """The names of the inputs, and of the outputs."""
    if path.suffix == ".pt2":
        signature = torch.export.load(path).graph_signature
        return list(signature.user_inputs), list(signature.user_outputs)
    graph = onnx.load(path).graph
    return [value.name for value in graph.input], [value.name for value in graph.output]


def weights(path):
    if path.suffix == ".pt2":
        program = torch.export.load(path)
        return {
            name: each.detach().numpy() for name, each in (program.state_dict | program.constants).items()
        }
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


def assert_same(outputs, expected, tolerance=1e-5):
    for found, wanted in zip(outputs, tree_leaves(expected), strict=True):
        wanted = wanted.detach().numpy() if torch.is_tensor(wanted) else wanted
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
