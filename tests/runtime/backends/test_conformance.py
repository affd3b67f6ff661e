"""`register_backend`, and the conformance suite."""

import importlib
import time

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import compilespec
from compilespec import Compiled, SpecError, register_backend, validate
from compilespec.spec.backend_names import BUILT_IN_BACKENDS
from compilespec.testing import check_backend
from support.faults import ROOT, brief
from support.launching import assert_close, launch, spec

MODEL, TOKENS = ROOT / "examples/model.pt2", np.arange(24).reshape(3, 8)


@pytest.mark.parametrize("name", BUILT_IN_BACKENDS)
def test_our_backends_conform(name):
    assert check_backend(name) == []


class Sound:
    requires, arrays, devices, precisions = ("torch",), "numpy", ("cpu",), ("float32",)

    def version(self):
        return "1"

    def find_devices(self):
        return ["cpu"]

    def compile(self, group, target):
        module = group.program().module(check_guards=False)

        def run(inputs):
            return [each.detach().numpy().copy() for each in module(*map(torch.tensor, inputs))]

        return Compiled(run=self.spoilt(run, group), device="cpu", precision=target.precision)

    def spoilt(self, run, group):
        return run


class FixesSizes(Sound):
    def spoilt(self, run, group):
        return lambda inputs: [each[:8] if each.ndim else each for each in run(inputs)]


class NarrowsIntegers(Sound):
    def spoilt(self, run, group):
        return lambda inputs: [
            each.astype("int32") if each.dtype == "int64" else each for each in run(inputs)
        ]


class SwapsOutputs(Sound):
    def spoilt(self, run, group):
        def swapped(inputs):
            outputs = run(inputs)
            return [*outputs[1::-1], *outputs[2:]] if len(outputs) == 4 else outputs

        return swapped


class ReusesItsBuffer(Sound):
    def spoilt(self, run, group):
        buffers = {}

        def reusing(inputs):
            for index, each in enumerate(outputs := run(inputs)):
                outputs[index] = buffers.setdefault((index, each.shape), each)
                outputs[index][...] = each
            return outputs

        return reusing


class SharesItsInputs(Sound):
    def spoilt(self, run, group):
        def through_the_class(inputs):
            SharesItsInputs.inputs = inputs
            time.sleep(1e-4)
            return run(SharesItsInputs.inputs)

        return through_the_class


class MisreadsItsPrecision(Sound):
    def compile(self, group, target):
        return Compiled(run=super().compile(group, target).run, precision="f32")


class KeepsAnAbsolutePath(Sound):
    def spoilt(self, run, group):
        def write(path):
            path.with_name("kernel").write_text("kernel")
            path.write_text(str(path.with_name("kernel")))

        open(group.cached_file("index", write).read_text()).close()  # noqa: PTH123
        return run


@pytest.mark.parametrize(
    ("backend", "check"),
    [
        (Sound, None),
        (FixesSizes, "dynamic-sizes"),
        (NarrowsIntegers, "dtypes"),
        (SwapsOutputs, "several-outputs"),
        (ReusesItsBuffer, "overwriting"),
        (SharesItsInputs, "threads"),
        (MisreadsItsPrecision, "read-back"),
        (KeepsAnAbsolutePath, "build"),
    ],
)
def test_the_suite_catches_a_planted_fault(backend, check):
    register_backend("planted", backend)
    found = {each.path for each in check_backend("planted")}
    if backend is ReusesItsBuffer:
        found -= {"threads"}  # It may show there too.
    assert found == {check} - {None}


def test_the_command_runs_the_suite(cli):
    register_backend("planted", MisreadsItsPrecision)
    result = cli("backends", "planted", "--test")
    assert result.exit_code == 1 and "read-back: precision.compute is read back as 'f32'" in result.output
    assert cli("backends", "--test").exit_code == 2
    assert "unknown-backend" in cli("backends", "nothing", "--test").output


def test_a_function_gets_the_blocklist_the_precision_and_its_options():
    seen, types = [], set()

    def compiler(graph, example_inputs, options=None):
        seen.append((graph, options))
        types.update(getattr(each, "dtype", None) for each in example_inputs)
        return graph.forward

    register_backend("mine", compiler)
    settings = {"fusion": {"blocklist": ["aten::gelu"]}, "precision": {"compute": "bfloat16"}}
    runner = launch(MODEL, "mine", strict=True, backend_options={"level": 2}, **settings)
    assert_close(runner(TOKENS), launch(MODEL, **settings)(TOKENS))
    code = "".join(graph.code for graph, _ in seen)
    assert "aten.linear" in code and "aten.gelu" not in code and torch.bfloat16 in types
    assert seen[0][1] == {"level": 2} and runner.report["backend_options.level"].status == "passed"


def test_a_function_that_is_wrong_is_found_by_the_cold_check_each_time_that_it_is_registered():
    def sound(graph, example_inputs):
        return graph.forward

    def wrong(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.softmax.int):
            node.update_arg(1, 0)
        graph.recompile()
        return graph.forward

    program = torch.export.export(
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(1)), (torch.randn(3, 4),)
    )
    register_backend("mine", sound)
    launch(program, "mine", strict=True)
    assert brief(validate(spec("mine", backend_options={"level": 2}))) == [
        ("unknown-option", "backend_options.level")
    ]
    register_backend("mine", wrong)
    with pytest.raises(SpecError, match=r"softmax.*gets it wrong"):
        launch(program, "mine", strict=True)


def test_a_function_that_goes_through_aot_autograd_conforms():
    register_backend("mine", aot_autograd(fw_compiler=lambda graph, inputs: graph.forward))
    assert check_backend("mine") == []


@pytest.mark.slow
def test_a_registered_backend_reaches_the_processes_of_bench(forked_candidates):
    register_backend("mine", importlib.import_module("support.faulty").Faulty)
    [measured] = compilespec.bench(spec("mine"), MODEL, rounds=5)
    assert measured.failure is None and measured.error < 1e-6


def test_a_built_in_name_is_refused():
    with pytest.raises(SpecError, match="name-taken"):
        register_backend("OpenVINO", Sound)


def test_the_example_plug_in_conforms_and_reads_its_first_version(register_backends, monkeypatch, write):
    pytest.importorskip("iree.compiler")
    monkeypatch.syspath_prepend(ROOT / "examples/iree_backend")
    register_backends(iree="compilespec_iree:Iree")
    assert check_backend("iree", overrides=["backend_options.target_cpu=generic"]) == []
    old = compilespec.load(write("backend: iree\nbackend_options: {optimize: false}"))
    assert old.backend_options == {"bc_version": 2, "opt_level": "O0", "target_cpu": "generic"}
    runner = compilespec.launch(
        spec("iree", devices=["local-task"]), ROOT / "examples/model.onnx", strict=True
    )
    assert_close(runner(TOKENS)[0], launch(MODEL)(TOKENS), 1e-4)
    crowded = spec("iree", devices=["local-task"], replicas=2)
    assert brief(validate(crowded)) == [("iree-oversubscribed", "replicas")]
