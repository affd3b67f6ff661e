"""Every command goes through the same checks, once."""

import collections
import sys

import pytest
import torch

import compilespec
from compilespec.compiler.check import Checked
from compilespec.graphs.lowering import LOWER
from compilespec.model.plan import make_plan
from compilespec.spec.rules import fusion
from support.faults import ROOT, brief
from support.launching import assert_close, inputs, launch, spec
from support.models import EXAMPLE

COMMANDS = {
    "validate": [],
    "plan": [],
    "run": [],
    "dump": ["-o", "out.pt2"],
    "tune": ["-o", "out.yaml", "--inputs", ROOT / "examples/inputs.npz"],
}


@pytest.fixture
def run(cli, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda command, text: cli(command, write(text), "--model", EXAMPLE, *COMMANDS[command])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_misspelt_backend_is_found_by_every_command(run, command):
    result = run(command, "backend: onxruntime\nprecision: {compute: float16}")
    assert "spec.yaml:1:10" in result.output
    assert "[unknown-backend]" in result.output
    assert result.exit_code == (command != "dump")  # whose file may be meant for another machine


def times_called(functions, action):
    counts = collections.Counter()
    frames = set()  # a generator's is entered again for each item

    def note(frame, event, _):
        if event == "call" and frame.f_code in codes and frame not in frames:
            frames.add(frame)
            counts[frame.f_code] += 1

    codes = [function.__code__ for function in functions]
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return [counts[code] for code in codes]


@pytest.mark.parametrize("command", ["validate", "plan", "run", "dump"])
def test_the_rules_run_and_the_plan_is_made_once(run, command):
    assert times_called([fusion.ranges, make_plan], lambda: run(command, "backend: eager")) == [1, 1]


@pytest.mark.parametrize("profiles", [[], [{"input_sets": [inputs((2,))]}]])
def test_that_holds_for_a_module_too(profiles):
    def call():
        launch(torch.nn.ReLU(), lazy=True, profiles=profiles)(torch.ones(2))

    assert times_called([fusion.ranges, make_plan], call) == [1, 1]


def test_a_subclasss_own_rules_run_beside_the_others():
    class Team(compilespec.CompileSpec):
        def check(self):
            yield from super().check()
            yield compilespec.error("too-lazy", "we compile ahead", "lazy")

    found = compilespec.validate(Team(backend="eager", lazy=True, precision={"clip": True}))
    assert brief(found) == [("no-effect", "precision.clip"), ("too-lazy", "lazy")]


def test_a_stage_cannot_read_a_setting_that_is_not_in_its_key():
    given = LOWER.of(spec(replicas=2, precision={"clip": True}))
    assert given.precision.clip
    assert not hasattr(given, "replicas")


def test_what_a_backend_does_not_support_is_left_to_torch(recorder, run, monkeypatch):
    monkeypatch.setattr(
        recorder.Recorder, "supports", lambda self, op: op.target != "aten::gelu", raising=False
    )
    assert "gelu x2  not supported by the backend" in run("plan", "backend: recorder").stdout
    ids = torch.randint(64, (3, 8))
    assert_close(launch(EXAMPLE, "recorder")(ids), torch.export.load(EXAMPLE).module()(ids))
    assert len(recorder.groups) == 3
    assert not any(
        node.target is torch.ops.aten.gelu.default
        for program, _ in recorder.groups
        for node in program.graph.nodes
    )


def test_a_supports_that_fails_is_the_backends_fault(recorder, monkeypatch):
    monkeypatch.setattr(recorder.Recorder, "supports", lambda self, op: 1 / 0, raising=False)
    assert brief(compilespec.validate(spec("recorder"), EXAMPLE)) == [("backend-unavailable", "backend")]


def test_an_option_that_a_backend_requires_is_missed_when_there_are_none(recorder, monkeypatch):
    monkeypatch.setattr(recorder.Recorder, "options_schema", {"required": ["level"]})
    [fault] = compilespec.validate(compilespec.CompileSpec(backend="recorder"))
    assert (fault.code, fault.path) == ("bad-option", "backend_options") and "level" in fault.message
    in_profile = compilespec.Profile(backend_options={"level": 1})
    assert compilespec.validate(compilespec.CompileSpec(backend="recorder", profiles=[in_profile])) == []


def test_a_backend_that_returns_a_bare_array_is_named(recorder, monkeypatch):
    compile_group = recorder.Recorder.compile

    def forgetful(self, group, target):
        run = compile_group(self, group, target).run
        return compilespec.Compiled(run=lambda inputs: run(inputs)[0])

    monkeypatch.setattr(recorder.Recorder, "compile", forgetful)
    with pytest.raises(compilespec.SpecError, match=r"recorder failed.*sequence of outputs"):
        compilespec.launch(compilespec.CompileSpec(backend="recorder"), ROOT / "examples/model.pt2")


def test_a_refusal_is_warned_of_even_in_the_words_of_one_by_design():
    checked = Checked(
        compilespec.CompileSpec(backend="mine"), "plan", supports=lambda node: node.name != "gelu"
    )
    checked.add_model(EXAMPLE)
    assert checked.faults == []
    [job] = checked.jobs
    checked.leave_out(job, {"gelu_1": job.plan.left_out["gelu"].message})
    assert [each.code for each in checked.faults] == ["left-to-torch"]
