"""A build is served as its model would be launched, with nothing but its folder."""

import functools
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement

import compilespec
from compilespec.runtime.backends import onnxruntime, openvino
from support.building import INPUTS, MODEL, build, contents, serve
from support.faults import ROOT, brief, refusal
from support.launching import (
    ONNX_BACKENDS,
    QUICK_BACKENDS,
    Function,
    as_numpy,
    assert_close,
    export,
    inputs,
    spec,
)
from support.models import archive

IDS = torch.arange(24).reshape(3, 8)
THREADS = {"onnxruntime": "intra_op_num_threads", "openvino": "INFERENCE_NUM_THREADS"}
ADAPTERS = {"onnxruntime": onnxruntime.Adapter, "openvino": openvino.Adapter}
X = torch.linspace(-1, 2, 6).view(2, 3)


@functools.cache
def expected():
    return torch.export.load(MODEL).module()(IDS).detach()


@pytest.fixture(scope="module", params=ONNX_BACKENDS)
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / request.param
    given = spec(request.param, tolerance=1e-4)
    compilespec.build(given, MODEL, folder, batches=[INPUTS], strict=True, cache=False)
    return folder


def environment_with(folder, *names):
    """A new environment that has these distributions and what they require, linked from this one."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    pending, seen = list(names), set()
    while pending:
        found = metadata.distribution(pending.pop())
        if found.name in seen:
            continue
        seen.add(found.name)
        needs = map(Requirement, found.requires or ())
        pending += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
        tops = {path.parts[0] for path in found.files} - {"..", "__pycache__"}
        for top in (each for each in tops if found.name != "compilespec" and not (site / each).exists()):
            (site / top).symlink_to(found.locate_file(top))
    (site / "compilespec").symlink_to(ROOT / "compilespec")
    return folder / "bin/python"


@pytest.mark.skipif(os.name != "posix", reason="it makes symbolic links")
def test_it_is_served_where_there_is_no_torch_and_no_onnx(built, tmp_path):
    python = environment_with(tmp_path / "slim", "compilespec", built.name)
    shipped = shutil.copytree(built, tmp_path / "elsewhere")
    np.savez(tmp_path / "in.npz", input_ids=IDS)

    def run(*arguments):
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.run(
            [python, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
        )

    assert all("ModuleNotFoundError" in run("-c", f"import {name}").stderr for name in ("torch", "onnx"))
    command = ["-m", "compilespec", "run", "elsewhere", "--strict", "--inputs", "in.npz", "-o", "out.npz"]
    for more in ([], ["--set", f"backend_options.{THREADS[built.name]}=1", "--set", "replicas=2"]):
        result = run(*command, *more)
        assert result.returncode == 0, result.stderr
        assert_close(np.load(tmp_path / "out.npz")["output_0"], expected().numpy())
    assert contents(shipped) == contents(built)

    program = export(lambda self, x: torch.nn.functional.gelu(x).sin(), X)
    build(tmp_path / "blocked", program, built.name, fusion={"blocklist": ["aten::gelu"]})
    refused = run("-m", "compilespec", "run", "blocked")
    assert refused.returncode == 1 and "for lack of torch" in refused.stderr and "gelu" in refused.stderr


def test_it_holds_no_path_of_this_machine(tmp_path):
    torch.export.save(
        export(lambda self, x: (x * self.w).sin().cos(), X, w=X), model := tmp_path / "model.pt2"
    )
    given = {"model": str(model), "fusion": {"blocklist": ["aten::cos"]}}
    for backend in QUICK_BACKENDS:
        stored = b"".join(contents(build(tmp_path / backend, None, backend, **given)).values())
        assert not any(os.fsencode(each) in stored for each in (tmp_path, ROOT, sys.prefix))


@pytest.mark.parametrize("blocked", [[], ["aten::gelu"]])
@pytest.mark.parametrize("backend", ONNX_BACKENDS)
@pytest.mark.usefixtures("shared_cache")
def test_serving_unpickles_nothing(tmp_path, monkeypatch, backend, blocked):
    wanted, folder = expected(), build(tmp_path / "b", backend=backend, fusion={"blocklist": blocked})
    for holder, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(holder, name, None)
    assert_close(compilespec.launch(folder, strict=True)(IDS), wanted)


def test_the_tolerance_is_held_at_launch_against_the_stored_outputs(built):
    row = compilespec.launch(built).report["tolerance"]
    assert row.status == "confirmed" and 0 < row.actual < 1e-4
    [fault] = refusal(serve, built, "tolerance=1e-12")
    assert (fault.code, fault.file) == ("tolerance-exceeded", "--set tolerance=1e-12")
    lazy = serve(built, "tolerance=1e-12", "lazy=true")
    assert lazy.report["tolerance"].status == "pending"
    assert [brief(refusal(lazy, IDS)) for _ in range(2)] == [[("tolerance-exceeded", "tolerance")]] * 2


def test_a_host_that_computes_something_else_is_caught_with_or_without_a_tolerance(built, monkeypatch):
    adapter = ADAPTERS[built.name]
    real = adapter.compile

    def doubling(self, group, target):
        run = real(self, group, target).run
        return compilespec.Compiled(run=lambda values: [each * 2 for each in run(values)])

    monkeypatch.setattr(adapter, "compile", doubling)
    assert brief(refusal(compilespec.launch, built)) == [("tolerance-exceeded", "tolerance")]
    assert brief(refusal(serve, built, "tolerance=null", strict=True)) == [("wrong-result", "backend")]


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("compilespec.runtime.backends.openvino.Adapter.version", lambda self: "2099.1"),
        ("platform.machine", lambda: "riscv64"),
    ],
)
def test_another_runtime_or_processor_compiles_the_blob_again(
    tmp_path, monkeypatch, cache_folder, target, value
):
    folder = build(tmp_path / "b", backend="openvino", tolerance=1e-4)
    shutil.rmtree(cache_folder)
    before = contents(folder)
    monkeypatch.setattr(target, value)
    runner = compilespec.launch(folder, strict=True)
    assert "compiled again" in runner.report["backend"].note and list(cache_folder.glob("*/*.blob"))
    assert runner.report["tolerance"].status == "confirmed" and contents(folder) == before
    assert_close(runner(IDS), expected())


def test_what_only_matters_at_run_time_can_be_overridden(built, write):
    threads = f"backend_options.{THREADS[built.name]}"
    report = serve(built, f"{threads}=1", "replicas=2", "metric=max_abs", "devices=any", strict=True).report
    assert [report[each].actual for each in (threads, "replicas", "metric", "devices")] == [
        1,
        2,
        "max_abs",
        ["cpu"],
    ]
    own = write(f"{{extends: {built / 'spec.yaml'}, replicas: 3}}")
    assert compilespec.launch(own, strict=True).report["replicas"].actual == 3


@pytest.mark.parametrize(
    ("override", "code", "path"),
    [
        ("precision.compute=float16", "needs-new-build", "precision.compute"),
        ("fusion.blocklist+=aten::gelu", "needs-new-build", "fusion.blocklist"),
        ("backend=eager", "needs-new-build", "backend"),
        ("profiles=[{name: a}]", "needs-new-build", "profiles"),
        ("backend_options.thraeds=1", "unknown-option", "backend_options.thraeds"),
    ],
)
def test_any_other_change_is_an_error(built, override, code, path):
    found = refusal(serve, built, override)
    assert (found[0].code, found[0].path.partition("[")[0], found[0].file) == (
        code,
        path,
        f"--set {override}",
    )
    assert brief(compilespec.validate(built, overrides=[override])) == brief(found)


def test_a_devices_number_may_change_but_not_its_kind(recorder, tmp_path):
    folder = build(tmp_path / "b", backend="recorder", devices=["npu:0"])
    assert_close(serve(folder, "devices=npu:1")(IDS), expected())
    assert recorder.groups[-1][1].device == "npu:1"
    assert brief(refusal(serve, folder, "devices=cpu")) == [("needs-new-build", "devices[0]")]
    assert brief(refusal(serve, folder, "devices=npu:2")) == [("device-absent", "devices[0]")]


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_profiles_keep_their_settings_and_checks_and_store_their_weights_once(tmp_path, backend):
    weight = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)) / 20
    module = Function(lambda self, x: (x @ self.w).tanh(), w=weight)
    profiles = [{"input_sets": [inputs((size, 512))], "replicas": size} for size in (1, 2, 3)]
    folder = build(tmp_path / "b", module, backend, profiles=profiles, tolerance=1e-4, strict=True)
    assert sum(map(len, contents(folder).values())) < 1.2 * weight.nbytes
    runner = compilespec.launch(folder, strict=True)
    assert [runner.report[f"profiles[{n}].replicas"].actual for n in (1, 2)] == [2, 3]
    for size in (1, 2, 3):
        assert_close(runner(weight[:size]), module(weight[:size]).detach(), 1e-4)
    assert brief(refusal(runner, weight[:4])) == [("call-mismatch", "profiles")]


def test_guards_and_branches_are_stored(tmp_path):
    def function(self, x):
        return x + 1 if x.shape[0] > 4 else x - 1

    program = export(function, torch.ones(6), dynamic=({0: torch.export.Dim.AUTO},))
    runner = compilespec.launch(build(tmp_path / "one", program))
    assert_close(runner(torch.ones(9)), torch.full([9], 2.0))
    assert [each.code for each in refusal(runner, torch.ones(3))] == ["call-mismatch"]
    profiles = [{"input_sets": [inputs([2]), inputs([6])]}]
    runner = compilespec.launch(build(tmp_path / "both", Function(function), profiles=profiles))
    assert [runner(torch.ones(size))[0] for size in (2, 6)] == [0, 2]


def test_a_model_that_writes_starts_from_its_first_state_and_needs_no_torch(tmp_path):
    def function(self, x):
        self.total.add_(x.sum())
        return {"scaled": x.mul_(2) + self.total}

    build(
        tmp_path / "b", export(function, torch.ones(2), buffers={"total": torch.tensor(5.0)}), tolerance=1e-5
    )
    script = (
        "import sys, numpy, compilespec; runner = compilespec.launch(sys.argv[1]);"
        "x = numpy.ones(2, 'float32');"
        "print([runner(x)['scaled'][0].item() for _ in range(2)], x[0], 'torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "b"], text=True)
        == "[9.0, 15.0] 4.0 False\n"
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backend": "eager", "precision": {"compute": "bfloat16"}}, "the backend is eager"),
        ({"backend": "inductor"}, "the backend is inductor"),
        ({"fusion": {"blocklist": ["aten::sin"]}}, "sin (aten::sin): fusion.blocklist"),
        ({}, "logcumsumexp (aten::logcumsumexp): torch's ONNX exporter overflows"),
    ],
)
@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
def test_a_build_that_needs_torch_works_and_says_why(tmp_path, settings, cause):
    dynamic = ({0: torch.export.Dim("n")},)
    program = export(lambda self, x: (x * self.w).sin().logcumsumexp(1), X, dynamic=dynamic, w=X[0] * 3)
    report = compilespec.build(spec(**{"backend": "onnxruntime"} | settings), program, tmp_path / "b")
    assert cause in report["backend"].note
    wider = X.repeat(3, 1)
    assert_close(compilespec.launch(tmp_path / "b")(wider), program.module()(wider).detach(), 3e-2)


@pytest.mark.parametrize("name", ["cnn", "views", "map", "meta"])
@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
def test_an_archive_is_served_as_torch_runs_it(tmp_path, name, backend):
    program = torch.export.load(archive(name))
    args, kwargs = program.example_inputs
    found = compilespec.launch(build(tmp_path / "b", archive(name), backend))(
        *as_numpy(args), **as_numpy(kwargs)
    )
    assert_close(found, as_numpy(program.module()(*args, **kwargs)), 1e-4)


def test_a_warning_is_given_once_by_build_and_again_by_each_launch(tmp_path):
    with pytest.warns(compilespec.SpecWarning) as caught:
        folder = build(tmp_path / "b", precision={"clip": True})
    assert [each.category for each in caught].count(compilespec.SpecWarning) == 1
    [fault] = refusal(compilespec.launch, folder, strict=True)
    assert (fault.code, fault.path, Path(fault.file)) == ("no-effect", "precision.clip", folder / "spec.yaml")


def test_a_result_beyond_the_tolerance_is_never_built(tmp_path):
    settings = {"precision": {"compute": "float16"}, "tolerance": 0.01}
    found = refusal(build, tmp_path / "b", ROOT / "examples/overflow.pt2", "eager", **settings)
    assert brief(found) == [("tolerance-exceeded", "tolerance")] and "tune" in found[0].hint
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_a_tolerance_that_cannot_be_checked_is_refused(tmp_path):
    program = export(lambda self, x: x + torch.rand_like(x), X)
    found = refusal(build, tmp_path / "b", program, "eager", tolerance=0.1)
    assert brief(found) == [("bad-reference", "tolerance")]
    assert "random" in compilespec.launch(build(tmp_path / "b", program, "eager")).report["tolerance"].note


def test_inspect_show_and_diff_take_a_build(built, cli, write):
    assert (
        "input_ids" in cli("inspect", built).stdout
        and f'"{built.name}"' in cli("inspect", built, "--format", "json").stdout
    )
    assert "0.0001" in cli("show", built).stdout
    other = write(f"{{backend: {built.name}, tolerance: 1e-4, replicas: 2, model: {built}}}")
    assert [line.split()[0] for line in cli("diff", built, other).stdout.splitlines()[1:]] == ["replicas"]
    assert "only be served" in cli("plan", built).stderr


def test_each_group_is_compiled_once_to_record_it_and_once_as_it_is_served(recorder, tmp_path):
    build(tmp_path / "built", backend="recorder", batches=[INPUTS], tolerance=1e-4)
    assert len(recorder.groups) == 2
