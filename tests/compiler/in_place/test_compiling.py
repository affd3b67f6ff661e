"""A module that is compiled in place: its results, its report, and the traps."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import compilespec
from compilespec import SpecError, SpecWarning, report_of
from compilespec.runtime.torch.page_writes import can_track_writes
from support.faults import ROOT, brief
from support.launching import spec
from support.pipelines import Net, Scaled, Translator

pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")
HALF = {"compute": "bfloat16"}


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


def x(rows=3):
    return torch.randn(rows, 8)


def close(found, expected):
    torch.testing.assert_close(found, expected.detach(), atol=1e-5, rtol=1e-5)


def is_rounded(result):
    return torch.equal(result, result.bfloat16().float())


def test_the_module_stays_itself_and_runs_on_the_backend(net):
    eager, keys = copy.deepcopy(net), list(net.state_dict())
    assert compilespec.compile(net, spec("onnxruntime", tolerance=1e-5), strict=True) is net
    assert type(net) is Net and list(net.state_dict()) == keys
    assert inspect.signature(net.forward) == inspect.signature(eager.forward)
    assert report_of(net)["backend"].status == "pending"
    for rows in (3, 5, 9, 1):
        close(net(given := x(rows)), eager(given))
    with torch.profiler.profile() as profile:
        net(x())
    assert "aten::linear" not in {each.key for each in profile.key_averages()}
    report = report_of(net)
    assert {row.status for row in report} <= {"confirmed", "passed"} and report["graphs"].actual == 2
    assert "of the time was spent outside" in report["graphs"].note


def test_selectors_mean_what_they_do_on_an_export(net):
    settings = {
        "fusion": {"blocklist": [{"module": "layers.1.activation"}]},
        "precision": {
            **HALF,
            "keep_fp32": [{"module_class": "LayerNorm"}, {"op": "aten::add", "module": "*.0"}],
        },
    }
    exported = compilespec.launch(spec(**settings), torch.export.export(net, (given := x(),)))
    assert torch.equal(compilespec.compile(net, spec(**settings), strict=True)(given), exported(given))
    for path in ("fusion.blocklist", "precision.keep_fp32"):
        assert report_of(net)[path] == exported.report[path]


def test_selectors_hold_across_graph_breaks_and_the_report_says_why(net):
    for layer in net.layers:
        layer.breaks = True
    settings = {
        "precision": {**HALF, "keep_fp32": [{"module": "layers.1"}]},
        "fusion": {"blocklist": ["aten::gelu"]},
    }
    exported = compilespec.launch(spec(**settings), torch.export.export(copy.deepcopy(net), (given := x(),)))
    compilespec.compile(net, spec(**settings), strict=True)
    seen = []
    for layer in net.layers:
        layer.activation.register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    torch.testing.assert_close(net(given), exported(given), atol=0.02, rtol=0.02)
    assert list(map(is_rounded, seen)) == [True, False]
    report = report_of(net)
    assert report["graphs"].actual > 2 and "graph breaks: " in report["graphs"].note
    assert report["precision.keep_fp32"].status == report["fusion.blocklist"].status == "confirmed"


def test_a_selector_that_matches_nothing(net, write):
    file = write("backend: eager\nfusion:\n  blocklist: [{module: layer.0}, {node: linear}]")
    with pytest.raises(SpecError) as refusal:
        compilespec.compile(net, file)
    assert sorted((each.code, each.line) for each in refusal.value.diagnostics) == [
        ("no-match", 3),
        ("selector-lost", 3),
    ]
    assert "forward" not in vars(net)
    compilespec.compile(net, spec(fusion={"blocklist": ["aten::gelu", "aten::tanh"]}))
    with pytest.warns(SpecWarning, match=r"blocklist\[1\]"):
        net(x())
    assert report_of(net)["fusion.blocklist[1]"].status == "no-effect"
    net(x())


class Draws(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


def test_a_hint_names_a_selector_that_holds_in_place():
    with pytest.warns(SpecWarning, match="add aten::rand_like to fusion.blocklist"):
        compilespec.compile(Draws().eval(), spec("onnxruntime"))(x())
    accepted = spec("onnxruntime", fusion={"blocklist": ["aten::rand_like"]})
    assert compilespec.compile(Draws().eval(), accepted, strict=True)(torch.zeros(3, 8)).any()


def test_submodules_that_a_method_calls_are_compiled_too():
    model = compilespec.compile(Translator().eval(), spec(precision=HALF), strict=True)
    encoded, decoded = model.generate(x())
    assert is_rounded(encoded) and is_rounded(decoded)


def test_a_mapping_gives_submodules_and_methods_their_own_specs():
    model = Translator().eval()
    int8 = spec("onnxruntime", quantization={"weights": "int8"})
    compilespec.compile(
        model, {"encoder": spec(precision=HALF), "decoder": int8, "score": spec(precision=HALF)}, strict=True
    )
    encoded, decoded = model.generate(x())
    assert is_rounded(encoded) and not is_rounded(decoded) and is_rounded(model.score(x()))
    assert not model(x()).requires_grad
    report = report_of(model)
    assert report["decoder.quantization.weights"].status == report["score.backend"].status == "confirmed"
    assert report_of(model.decoder)["backend"].actual == "onnxruntime"


def test_a_submodules_spec_wins_over_that_of_the_whole():
    model = compilespec.compile(Translator().eval(), {"": spec(precision=HALF), "decoder": spec()})
    assert not is_rounded(model(x())) and is_rounded(model.generate(x())[0])


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("decodr", "decoder"),
        ("scor", "score"),
        ("layers.0", "encoder.layers.0"),
        ("encoder.layers", "encoder.layers.0"),
    ],
)
def test_a_name_that_matches_nothing_has_a_hint(name, hint):
    with pytest.raises(SpecError) as refusal:
        compilespec.compile(Translator().eval(), {name: spec()})
    assert repr(hint) in refusal.value.diagnostics[0].hint


CHANGES = {
    "load_state_dict": lambda net: net.load_state_dict(Net().state_dict()),
    "assign": lambda net: net.load_state_dict(Net().state_dict(), assign=True),
    "in place": lambda net: net.layers[0].down.weight.detach()[1, 2].add_(1),
    "data": lambda net: net.layers[1].down.weight.data.mul_(2),
    "one value": lambda net: net.layers[1].down.weight.data[1, 2].add_(1),
    "new data": lambda net: setattr(net.layers[1].norm.bias, "data", torch.randn(8)),
    "buffer": lambda net: net.scale.mul_(3),
    "submodule": lambda net: net.layers.__setitem__(0, Net().eval().layers[0]),
    "to": lambda net: net.to(torch.float64),
    "attribute": lambda net: setattr(net.layers[0].norm, "eps", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_afterwards_is_compiled_again(net, change):
    eager = copy.deepcopy(net)
    compilespec.compile(
        net,
        spec(precision={"compute": "float32"}, backend="onnxruntime") if change != "to" else spec(),
        strict=True,
    )(x())
    for each in (net, eager):
        torch.manual_seed(1)
        CHANGES[change](each)
    given = x().to(net.scale.dtype)
    close(net(given), eager(given))


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.zeros(8))
        self.register_buffer("replaced", torch.zeros(8))

    def forward(self, x, step):
        self.written += x.sum(0)
        self.replaced = self.replaced + 1
        return x[:, :step] * self.written[:step] + self.replaced[:step] * step


def test_buffers_that_a_call_changes_and_integers_stay_live():
    module, eager = compilespec.compile(Counts().eval(), spec("onnxruntime")), Counts()
    for step in (1, 2, 3, 4, 5, 1, 6):
        close(module(given := x(), step), eager(given, step))
    close(module.written, eager.written), close(module.replaced, eager.replaced)
    assert report_of(module)["graphs"].actual <= 3


def test_training_and_gradients_are_left_to_torch_or_refused(net):
    compilespec.compile(net, spec(precision=HALF))
    assert is_rounded(net(x()))
    with pytest.warns(SpecWarning, match="needs gradients"):
        net(given := x().requires_grad_()).sum().backward()
    assert given.grad is not None
    with pytest.warns(SpecWarning, match="training mode"):
        assert net.train()(x()).requires_grad
    assert "torch ran 1 of 3 calls, as the module is in training mode" in report_of(net)["graphs"].note
    with pytest.raises(SpecError, match="training mode"):
        compilespec.compile(net, spec(), strict=True)(x())
    with pytest.raises(SpecError, match="autocast"), torch.autocast("cpu"):
        net.eval()(x())


def test_inference_mode(net):
    expected = net(given := x())
    compilespec.compile(net, spec("onnxruntime"), strict=True)
    with torch.inference_mode():
        close(net(given.clone()), expected)


def test_hooks_fire_whenever_they_were_added(net):
    seen = []
    net.register_forward_hook(lambda *_: seen.append("root"))
    compilespec.compile(net, spec())(x())
    handle = net.layers[0].down.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    net(x(4))
    handle.remove()
    net(x(5))
    assert seen == ["root", 4, "root", "root"]


def test_dynamos_switches_are_as_they_were(net):
    before = torch._dynamo.config.get_config_copy(), torch.fx.experimental._config.get_config_copy()
    compilespec.compile(net, spec())(x())
    assert (torch._dynamo.config.get_config_copy(), torch.fx.experimental._config.get_config_copy()) == before


class Named(torch.nn.Module):
    def forward(self, x, name):
        return x * len(name) / 3


def test_the_limit_on_recompiles_is_reported():
    module = compilespec.compile(Named().eval(), spec())
    with (
        torch._dynamo.config.patch(recompile_limit=2),
        pytest.warns(SpecWarning, match="limit on recompiles"),
    ):
        for name in ("a", "bb", "ccc", "dddd", "a"):
            close(module(given := x(), name), given * len(name) / 3)
    row = report_of(module)["graphs"]
    assert (row.actual, row.status) == (2, "substituted") and "torch ran 2 of 5 calls" in row.note


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_compiled_with_its_own_weights(duplicate):
    model = compilespec.compile(Translator().eval(), spec(precision=HALF), strict=True)
    before = model(given := x())
    twin = duplicate(model)
    assert is_rounded(twin.generate(given)[0]) and torch.equal(twin(given), before)
    torch.nn.init.zeros_(twin.decoder.scale)
    assert not twin(given).any() and torch.equal(model(given), before)


def test_a_shallow_copy_runs_with_its_own_attributes():
    module = Scaled().eval()
    compilespec.compile(module, spec("onnxruntime"), strict=True)(given := torch.randn(3, 4))
    twin = copy.copy(copy.copy(module))
    twin.factor = 5.0
    expected = module(given)
    close(twin(given), (expected - 1) * 2.5 + 1), close(module(given), expected)
    assert report_of(twin)["graphs"].actual == report_of(module)["graphs"].actual == 1
    assert vars(twin).keys() == vars(module).keys()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_of_one_value_of_a_large_weight_is_seen(mode):
    if not can_track_writes():
        pytest.skip("this kernel does not track writes")
    with mode():
        module, given = torch.nn.Linear(200, 200).eval(), torch.ones(2, 200)
        array = module.weight.detach().numpy()
        compilespec.compile(module, spec("onnxruntime"), strict=True)(given)
        array[100, 7] += 1
        close(module(given), torch.nn.functional.linear(given, module.weight, module.bias))


def test_threads(net):
    eager, batches = copy.deepcopy(net), [x(1 + n % 4) for n in range(60)]
    compilespec.compile(net, spec("onnxruntime", replicas=2), strict=True)
    with ThreadPoolExecutor(4) as pool:
        for found, given in zip(pool.map(net, batches), batches, strict=True):
            close(found, eager(given))
    assert report_of(net)["graphs"].actual == 2


def test_a_module_that_is_dropped_is_freed():
    net = compilespec.compile(Net().eval(), spec())
    net(x())
    references = [weakref.ref(each) for each in (net, net.layers[0].down.weight)]
    del net
    gc.collect(), gc.collect()
    assert [each() for each in references] == [None, None]


def test_profiles_and_axes_describe_the_modules_own_arguments(net):
    rows = [[{"name": "x", "dtype": "float32", "shape": ["rows", 8]}]]
    profiles = [{"input_sets": rows, "axes": {"rows": {"max": 4}}, "precision": HALF}, {"input_sets": rows}]
    compilespec.compile(net, spec(axes={"rows": {"max": 16}}, profiles=profiles), strict=True)
    assert [is_rounded(net(x(rows))) for rows in (3, 9, 4)] == [True, False, True]
    with pytest.raises(SpecError, match="rows is 17"):
        net(x(17))
    assert {row.status for row in report_of(net)} <= {"confirmed", "passed"}


def test_the_module_is_its_own_reference_and_can_be_exported(net):
    expected = net(given := x())
    compilespec.compile(net, spec(precision=HALF))(given)
    close(torch.export.export(net, (given,)).module()(given), expected)
    assert compilespec.evaluate(spec(), net, [given]).worst < 1e-6


def test_a_tracked_spec_hears_of_the_graphs(net):
    tracked = compilespec.track(spec(precision=HALF))
    compilespec.compile(net, tracked.settings)(x())
    assert tracked.report["precision.compute"].status == "confirmed"


def test_what_is_no_module_is_refused():
    with pytest.raises(SpecError) as refusal:
        compilespec.compile(lambda x: x, spec())
    assert brief(refusal.value.diagnostics) == [("not-a-model", "")]
    with pytest.raises(SpecError, match="no spec"):
        report_of(Net())


@pytest.mark.parametrize("dynamic", [None, True])
def test_torch_compile_takes_it_as_a_backend(net, dynamic):
    settings = {"precision": {**HALF, "keep_fp32": [{"module": "layers.1.norm"}]}}
    exported = compilespec.launch(spec(**settings), torch.export.export(net, (given := x(),)))
    compiled = torch.compile(net, backend="compilespec", dynamic=dynamic, options={"spec": spec(**settings)})
    assert torch.equal(compiled(given), exported(given)) and is_rounded(compiled(x(5)))
    assert report_of(compiled)["precision.keep_fp32"] == report_of(net)["precision.keep_fp32"]
    assert report_of(net)["precision.keep_fp32"].status == "confirmed"
    with pytest.warns(SpecWarning, match="training mode"):
        assert compiled.train()(given).requires_grad


SCRIPT = """
import logging, sys, torch
sys.path.insert(0, {tests!r})
logging.basicConfig(format="%(message)s"); logging.getLogger("compilespec").setLevel("INFO")
torch.manual_seed(0)
class Net(torch.nn.Sequential):
    def forward(self, x):
        return self[0](x).relu() + torch.tensor([1.0, 2.0])
net = Net(torch.nn.Linear(8, 2)).eval()
assert "compilespec" not in sys.modules
compiled = torch.compile(net, backend="compilespec", options={{"spec": {spec!r}}})
torch.testing.assert_close(compiled(given := torch.rand(3, 8) + int(sys.argv[1])), net(given))
"""


@pytest.mark.slow
def test_a_second_process_exports_and_compiles_nothing(write):
    script = SCRIPT.format(tests=str(ROOT / "tests"), spec=str(write("backend: onnxruntime")))
    first, second = (
        subprocess.run([sys.executable, "-c", script, n], capture_output=True, text=True) for n in "12"
    )
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert "Tracing" in first.stderr and "Exporting" in first.stderr
    assert "Tracing" not in second.stderr and "Exporting" not in second.stderr


class Forces(Net):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.layers[0](x).pow(2).sum(), x)[0]


def test_torch_runs_what_takes_gradients_inside_forward():
    module = Forces().eval()
    expected = module(given := x())
    with pytest.warns(SpecWarning, match="turns gradients on"):
        close(compilespec.compile(module, spec())(given), expected)


def torch_runs_a_linear(module, given):
    with torch.profiler.profile() as profile:
        module(given)
    return "aten::linear" in {each.key for each in profile.key_averages()}


def test_the_siblings_of_a_submodule_with_its_own_spec_are_compiled():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(11))).eval()
    compilespec.compile(model, {"": spec(precision=HALF), "1": spec()}, strict=True)
    assert is_rounded(model(x())) and report_of(model)["graphs"].actual == 10


def test_a_break_in_a_loop_leaves_no_submodule_to_torch(net):
    net.layers = torch.nn.ModuleList([net.layers[0], torch.nn.Linear(8, 8).eval()]).eval()
    net.layers[0].breaks = True
    expected = net(given := x())
    close(compilespec.compile(net, spec("onnxruntime"), strict=True)(given), expected)
    assert not torch_runs_a_linear(net, given)


def test_two_names_for_one_module_must_have_one_spec():
    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8)] * 2).eval()
    with pytest.raises(SpecError, match="'0' and '1' are the same module"):
        compilespec.compile(model, {"0": spec(precision=HALF), "1": spec()})
    assert is_rounded(compilespec.compile(model, dict.fromkeys("01", spec(precision=HALF)))(x()))


def test_the_report_says_which_spec_no_call_has_reached():
    model = compilespec.compile(Translator().eval(), {"": spec(), "score": spec()})
    model(x())
    assert ["no call has reached it" in report_of(model)[row].note for row in ("graphs", "score.graphs")] == [
        False,
        True,
    ]


def test_a_second_compile_replaces_every_earlier_spec():
    model = compilespec.compile(
        Translator().eval(), dict.fromkeys(("", "decoder", "score"), spec(precision=HALF))
    )
    compilespec.compile(model, {"encoder": spec()})
    assert not any(map(is_rounded, (model(x()), *model.generate(x()), model.score(x()))))
    assert {row.path.partition(".")[0] for row in report_of(model)} == {"encoder"}


def test_transforms_and_tangents_are_left_to_torch_and_later_calls_are_not(net):
    eager, given, forward_ad = copy.deepcopy(net), x(), torch.autograd.forward_ad
    compilespec.compile(net, spec(precision=HALF))
    with pytest.warns(SpecWarning, match="torch.func transform"):
        close(torch.vmap(net)(given), eager(given))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(given, x())
        close(*(forward_ad.unpack_dual(each(dual)).tangent for each in (net, eager)))
    assert is_rounded(net(given))


def test_a_submodule_in_training_mode_is_left_to_torch(net):
    compilespec.compile(net, spec()).layers[0].dropout.train()
    with pytest.warns(SpecWarning, match="a submodule is in training mode"):
        assert not torch.equal(net(given := x(50)), net(given))


class HandsOut(Translator):
    def forward(self, x, pool):
        future = self.submit(pool, x)
        return self.decoder(x) + future.result(timeout=60)

    @torch.compiler.disable
    def submit(self, pool, x):
        future = pool.submit(self.encoder, x)
        if self.waits_at_once:
            future.result(timeout=60)
        return future


@pytest.mark.parametrize("waits_at_once", [False, True])
def test_forward_can_wait_for_a_submodule_in_a_worker_thread(waits_at_once):
    model, given = HandsOut().eval(), x()
    model.waits_at_once = waits_at_once
    with ThreadPoolExecutor(1) as pool:
        expected = model(given, pool)
        compilespec.compile(model, spec())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*another thread waits")  # as the threads happen to run
            for _ in range(10):
                close(model(given, pool), expected)
    assert not waits_at_once or "another thread waits" in report_of(model)["graphs"].note


@pytest.mark.parametrize("given", [{"mode": "max-autotune"}, {"options": {"spec": spec(), "strict": "no"}}])
def test_torch_compile_refuses_what_the_backend_does_not_take(net, given):
    with pytest.raises(Exception, match="bad-option"):
        torch.compile(net, backend="compilespec", **given)(x())


def test_a_hook_for_all_modules_is_left_to_torch(net):
    eager = copy.deepcopy(net)
    compilespec.compile(net, spec())(given := x())
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2),
        pytest.warns(SpecWarning, match="for all modules"),
    ):
        close(net(given), eager(given))
