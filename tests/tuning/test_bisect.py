"""The comparison at each cold compile, and `bisect`, on a backend with planted faults."""

import math

import pytest
import torch

import compilespec
from compilespec import SpecWarning
from support.faults import ROOT, brief, refusal
from support.launching import Function, assert_close, export, inputs, launch, spec

MODEL = ROOT / "examples/model.pt2"
PLUGIN = """
import torch
from compilespec import Compiled
from compilespec.runtime.backends.eager import Adapter

planted = []  # Each is the names of nodes. The last comes out wrong when a group has them all.
calls = []


class Faulty(Adapter):
    def compile(self, group, target):
        module = group.program().module()
        names = {node.name for node in module.graph.nodes if node.op == "call_function"}
        wrong = {fault[-1] for fault in planted if names.issuperset(fault)}

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node):
                value = super().run_node(node)
                return value * 1.5 + 0.1 if node.name in wrong else value

        def run(values):
            calls.append(1)
            return Interpreter(module).run(*values)

        return Compiled(run=torch.no_grad()(run), device="cpu", precision=target.precision)
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch, register_backends):
    (tmp_path / "faulty_backend.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    register_backends(faulty="faulty_backend:Faulty")
    module = __import__("faulty_backend")
    yield module
    module.planted.clear()
    module.calls.clear()


@pytest.mark.parametrize("fault", [["gelu"], ["linear", "gelu"]])
@pytest.mark.parametrize(
    "shapes", [[], [{"input_sets": [inputs((5, 8), dtype="int64")]}]], ids=["own", "made-up"]
)
def test_what_the_backend_gets_wrong_falls_back_and_a_warm_launch_knows_that(faulty, fault, shapes):
    faulty.planted.append(fault)
    for _ in ("cold", "warm"):
        faulty.calls.clear()
        with pytest.warns(SpecWarning, match=r"torch will run gelu .* faulty gets it wrong"):
            runner = launch(MODEL, "faulty", replicas=2, profiles=shapes)
    assert not faulty.calls
    ids = torch.arange(40).reshape(5, 8)
    assert_close(runner(ids), torch.export.load(MODEL).module()(ids))
    assert brief(refusal(launch, MODEL, "faulty", strict=True, profiles=shapes)) == [
        ("left-to-torch", "backend")
    ]


def test_the_comparison_leaves_buffers_and_random_state_alone_and_says_when_there_was_none():
    program = export(
        lambda self, x: x + self.count.add_(1), torch.zeros(1), buffers={"count": torch.zeros(1)}
    )
    before = torch.get_rng_state()
    runner = launch(program, strict=True)
    assert runner.report["tolerance"].note.startswith("0 from the reference")
    assert torch.equal(before, torch.get_rng_state()) and runner(torch.zeros(1)) == 1
    picky = Function(lambda self, x: torch.linalg.cholesky(x))
    runner = launch(picky, strict=True, profiles=[{"input_sets": [inputs((2, 2))]}])
    assert runner.report["tolerance"].note.startswith("not compared")


@pytest.mark.parametrize(
    ("planted", "selectors"),
    [
        ([], []),
        ([["gelu_1"]], ["{op: aten::gelu, module: layers.1.mlp.activation}"]),
        ([["gelu"], ["gelu_1"], ["embedding"]], ["aten::embedding", "aten::gelu"]),
    ],
)
def test_every_guilty_operator_is_found_in_few_launches(faulty, planted, selectors):
    faulty.planted += planted
    result = compilespec.bisect(spec("faulty"), MODEL)
    assert sorted(each.node for each in result.culprits) == sorted(name for (name,) in planted)
    assert [str(each).replace("'", "") for each in result.selectors] == selectors
    assert result.launches <= 2 + len(planted) * (math.log2(27) + 3)
    ids = torch.arange(16).reshape(2, 8)
    assert_close(
        compilespec.launch(result.spec, MODEL, strict=True)(ids),
        torch.export.load(MODEL).module()(ids).detach(),
    )


def test_a_pair_is_found_and_the_file_keeps_its_comments(faulty, cli, write, tmp_path):
    faulty.planted.append(["linear", "gelu"])
    given, output = write("# Mine.\nbackend: faulty  # for now\n"), tmp_path / "fixed.yaml"
    result = cli("bisect", given, "--model", MODEL, "--inputs", ROOT / "examples/inputs.npz", "-o", output)
    assert result.exit_code == 0
    assert (
        "gelu (aten::gelu in layers.0.mlp.activation)" in result.stdout
        and "export_model.py:" in result.stdout
    )
    assert "but only together with linear (aten::linear" in result.stdout
    assert output.read_text().startswith("# Mine.\nbackend: faulty  # for now\n")
    assert cli("run", output, "--model", MODEL, "--strict", "--set", "tolerance=1e-5").exit_code == 0


def test_a_loss_of_precision_is_sent_to_tune(faulty):
    half, examples = spec("faulty", precision={"compute": "float16"}), ROOT / "examples"
    [fault] = refusal(compilespec.bisect, half, examples / "overflow.pt2", [examples / "overflow-1.npz"])
    assert (fault.path, "compilespec tune" in fault.hint) == ("precision.compute", True)


def test_no_backend_is_blamed_where_the_model_magnifies_any_rounding(faulty):
    faulty.planted.append(["sin"])
    fractions, whole = torch.linspace(0.1, 0.9, 8), torch.arange(8.0)
    program, held = export(lambda self, x: torch.sin(x * 1e7), fractions), spec("faulty", tolerance=1e-3)
    [fault] = refusal(compilespec.bisect, held, program, [(fractions,)])
    assert "magnifies any rounding" in fault.message
    with pytest.warns(SpecWarning, match="(?s)wrong-result.*magnifies any rounding"):
        launch(program, "faulty")
    assert [each.node for each in compilespec.bisect(held, program, [(whole,)]).culprits] == ["sin"]
