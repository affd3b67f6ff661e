"""`select`, `plan` and `native_options`, and what they and a launch tell a tracker."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import compilespec
from compilespec import SpecError, SpecWarning, native_options, plan, select, track
from compilespec.runtime.libraries import import_onnxruntime, import_openvino
from support.faults import ROOT
from support.launching import spec

EXAMPLES = ROOT / "examples"
X = torch.randn(2, 5, 4)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down, self.activation = torch.nn.LayerNorm(4), torch.nn.Linear(4, 4), torch.nn.GELU()

    def forward(self, x):
        return (x + self.activation(self.down(self.norm(x))))[:, 1:, :4].softmax(-1)


class Net(torch.nn.Module):
    def __init__(self, attends=False):
        super().__init__()
        self.layers = torch.nn.ModuleList([Layer(), Layer()])
        self.attention = torch.nn.MultiheadAttention(4, 1) if attends else None

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = self.attention(x, x, x)[0] if self.attention else x
        return x[0, 1:].relu_()


def on_graph(kind, ask, attends=False):
    """Asks inside the backend, as a compiler's author would."""
    module, found = Net(attends).eval(), []
    if kind in ("export", "unlifted"):
        program = torch.export.export(module, (X,))
        return ask(program.graph_module if kind == "export" else program.module())

    def backend(graph, inputs):
        try:
            found.append(ask(graph))
        except SpecError as refusal:
            found.append(refusal)
        return graph.forward

    torch.compiler.reset()
    chosen = aot_autograd(fw_compiler=backend) if kind == "aot" else backend
    with torch.no_grad():
        result = torch.compile(module, backend=chosen, dynamic=kind == "dynamic", fullgraph=True)(X)
        torch.testing.assert_close(result, module(X))
    if isinstance(found[0], SpecError):
        raise found[0]
    return found[0]


KINDS = ["export", "unlifted", "dynamo", "dynamic", "aot"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_selector_means_the_same_on_every_graph(kind):
    def places(graph):
        def of(selector):
            found = [each for each in select([selector], graph) if not each.is_bookkeeping]
            assert {each.name for each in found} <= {node.name for node in graph.graph.nodes}
            return sorted({each.modules[-1][0] for each in found})

        selectors = ("aten::gelu", "aten::layer_norm", "aten::softmax", {"module": "layers.1.down"})
        return list(map(of, (*selectors, {"module_class": "Linear"}, {"op": "aten::add", "module": "*.0"})))

    assert on_graph(kind, places) == [
        ["layers.0.activation", "layers.1.activation"],
        ["layers.0.norm", "layers.1.norm"],
        ["layers.0", "layers.1"],
        ["layers.1.down"],
        ["layers.0.down", "layers.1.down"],
        ["layers.0"],
    ]


@pytest.mark.parametrize(
    ("kind", "selector", "code"),
    [
        ("dynamo", {"node": "linear"}, "selector-lost"),
        ("dynamo", {"module_class": "Net"}, "selector-lost"),
        ("dynamo", {"module": "layers.2"}, "no-match"),
        ("aot", "aten::relu_", "selector-lost"),
        ("aot", "aten::linear", "selector-lost"),  # The attention hides two.
        ("export", "aten::gleu", "misspelt-op"),
    ],
)
def test_what_a_graph_cannot_show_is_an_error(kind, selector, code):
    with pytest.raises(SpecError) as refusal:
        on_graph(kind, lambda graph: select(selector, graph), attends=True)
    assert [(each.code, each.path) for each in refusal.value.diagnostics] == [(code, "selectors[0]")]


def test_the_parts_of_a_decomposed_op_are_not_selected_by_their_own_names():
    with pytest.raises(SpecError, match="selector-lost"):
        on_graph("aot", lambda graph: select("aten::addmm", graph))


SHARED = torch.nn.Tanh()


@pytest.mark.parametrize("is_lowered", [False, True])
def test_a_global_module_a_checkpoint_and_a_reflected_operator_change_nothing(is_lowered):
    class Odd(Net):
        def forward(self, x):
            return 1 - SHARED(torch.utils.checkpoint.checkpoint(self.layers[0], x, use_reentrant=False))

    def backend(graph, inputs):
        found.extend(len(select(each, graph)) for each in ({"module": "layers.0.activation"}, "aten::rsub"))
        return graph.forward

    found = []
    with torch.no_grad():
        torch.compile(Odd(), backend=aot_autograd(fw_compiler=backend) if is_lowered else backend)(X)
    assert found == [1, 1]


def test_an_op_inside_one_of_dynamos_nodes_selects_that_node():
    found = on_graph(
        "dynamo", lambda graph: select({"op": "aten::linear", "module": "attention"}, graph), True
    )
    assert [each.name for each in found] == ["multi_head_attention_forward"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_of_any_graph_can_be_run_in_its_order(kind):
    def planned(graph):
        own = spec("mine", fusion={"blocklist": ["aten::gelu"]})
        found = plan(own, graph, supports=lambda operator: "select" not in operator.target)
        step_of = {name: index for index, step in enumerate(found.steps) for name in step.nodes}
        for node in (each for each in graph.graph.nodes if each.name in step_of):
            assert all(step_of.get(used.name, 0) <= step_of[node.name] for used in node.all_input_nodes)
        return found

    found = on_graph(kind, planned)
    assert [why.code for why in found.left_out.values()][:3] == ["blocklist", "blocklist", "unsupported"]
    assert len(found.groups) >= 3 and not {name for group in found.groups for name in group} & set(
        found.left_out
    )


@pytest.mark.parametrize("model", ["model.pt2", "model.onnx"])
def test_a_plan_is_what_the_command_gives(model, cli, write):
    import json

    file = write("{backend: onnxruntime, fusion: {blocklist: [{module: layers.*.mlp.activation}]}}")
    printed = json.loads(cli("plan", file, "--model", EXAMPLES / model, "--format", "json").stdout)
    found = plan(file, EXAMPLES / model)
    assert list(map(list, found.groups)) == printed["groups"]
    assert list(found.left_out) == [each["name"] for each in printed["left_out"]]
    assert {each.name for each in select({"module": "**.activation"}, EXAMPLES / model)} == set(
        found.left_out
    )


def test_an_unknown_backend_needs_supports():
    with pytest.raises(SpecError, match="unknown-backend"):
        plan(spec("mine"), EXAMPLES / "model.pt2")


def test_onnx_runtime_takes_the_options(tmp_path):
    options = {
        "intra_op_num_threads": 1,
        "graph_optimization_level": "ORT_ENABLE_BASIC",
        "session.intra_op.allow_spinning": False,
        "disabled_optimizers": ["GeluFusionL1"],
        "inter_op_num_threads": 2,
    }
    tracked = track(spec("onnxruntime", backend_options=options, replicas=2))
    with pytest.warns(SpecWarning, match="ORT_PARALLEL"):
        keywords = native_options(tracked.settings)
    found = import_onnxruntime().InferenceSession(EXAMPLES / "model.onnx", **keywords).get_session_options()
    assert (found.intra_op_num_threads, found.graph_optimization_level.name) == (1, "ORT_ENABLE_BASIC")
    assert found.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    tracked.confirm("backend_options.graph_optimization_level", found.graph_optimization_level)
    assert tracked.report["backend_options.graph_optimization_level"].status == "confirmed"
    idle = [row.path for row in tracked.report if row.status == "no-effect"]
    assert idle == ["backend_options.inter_op_num_threads", "replicas"]


def test_openvino_takes_the_options_of_a_profile():
    profiles = [
        {"name": "one", "backend_options": {"INFERENCE_NUM_THREADS": 1}, "input_sets": [[]]},
        {"name": "other"},
    ]
    own = spec("openvino", profiles=profiles)
    with pytest.raises(SpecError, match="pass profile="):
        native_options(own)
    core = import_openvino().Core()
    compiled = core.compile_model(EXAMPLES / "model.onnx", **native_options(own, profile="one"))
    assert compiled.get_property("INFERENCE_NUM_THREADS") == 1
    assert compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"


def test_torch_compile_takes_the_options(tmp_path, monkeypatch):
    from torch._inductor import compile_fx

    seen = []
    monkeypatch.setattr(
        compile_fx,
        "compile_fx",
        lambda graph, _, config_patches, **more: seen.append(config_patches) or graph,
    )
    keywords = native_options(spec("inductor", backend_options={"mode": "max-autotune", "cpp.threads": 1}))
    torch.compile(lambda x: x + 1, **keywords)(X)
    assert seen[0]["max_autotune"] is True and seen[0]["cpp.threads"] == 1


def test_faulty_options_are_refused_on_their_lines(write):
    with pytest.raises(SpecError, match=r"(?s)spec.yaml:2:.*intra_op_num_threads"):
        native_options(write("backend: onnxruntime\nbackend_options: {intra_op_threads: 1}"))


class Server(compilespec.Settings):
    compile: compilespec.CompileSpec
    port: int = 80


def test_a_launch_reports_into_the_tracker_of_its_launcher():
    data = {"backend": "eager", "tolerance": 1e-4, "fusion": {"blocklist": ["aten::gelu"]}}
    tracked = track(Server.from_dynamic({"compile": data, "port": 81}))
    runner = compilespec.launch(tracked.settings.compile, EXAMPLES / "model.pt2")
    assert tracked.report["compile.tolerance"].status == "pending"
    runner(np.zeros((2, 8), np.int64))
    for row in runner.report:
        if row.status != "no-effect":
            assert (
                vars(tracked.report[f"compile.{row.path}"]) | {"path": row.path} == vars(row)
                or not row.requested
            )
    assert [row.path for row in tracked.report if row.status == "no-effect"] == ["port"]


def test_plan_and_select_report_into_the_tracker():
    own = spec(
        fusion={"blocklist": ["aten::gelu"]}, precision={"compute": "float16", "keep_fp32": ["aten::add"]}
    )
    tracked = track(own)
    plan(tracked.settings, EXAMPLES / "model.pt2")
    select(tracked.settings.precision.keep_fp32, EXAMPLES / "model.pt2")
    statuses = {row.path: row.status for row in tracked.report}
    assert (statuses["fusion.blocklist"], statuses["precision.keep_fp32"]) == ("confirmed", "passed")
    assert statuses["precision.compute"] == "no-effect"


def test_the_example_launcher_is_told_of_the_setting_that_it_forgot():
    def run(*overrides):
        folder = EXAMPLES / "own_session"
        command = [sys.executable, folder / "launcher.py", folder / "spec.yaml", *overrides]
        return subprocess.run(command, capture_output=True, text=True)

    assert "spec.yaml:7:11: error: replicas: this has no effect: nothing read it" in run().stderr
    served = run("replicas=null")
    assert "intra_op_num_threads 1 1 confirmed" in " ".join(served.stdout.split())
    assert "(2, 8, 16)" in served.stdout
