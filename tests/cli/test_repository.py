"""`validate` on a folder, and as the pre-commit hook."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import compilespec
from compilespec import graphs
from compilespec.api import walking
from support.faults import ROOT, brief

MODEL, BUILD = ROOT / "examples/model.pt2", ROOT / "tests/data/released/builds/v1/onnxruntime"
GOOD, BAD = "backend: eager\n", "backend: eager\nlazy: 2\n"
needs_posix = pytest.mark.skipif(os.name != "posix", reason="it needs links and pipes")


@pytest.fixture
def tree(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda files: [write(text, name) for name, text in files.items()]


@pytest.fixture
def found(cli):
    def validate(*arguments):
        result = cli("validate", *arguments, "--format", "json")
        return [(each["file"], each["code"]) for each in json.loads(result.stdout)]

    return validate


def verdicts(result):
    return dict(re.findall(r"(?m)^([^\s:]+): (.*)$", result.stdout))


def skipped(result):
    return dict(re.findall(r"(?m)^skipped (\S+): (.*)$", result.stderr))


def test_each_spec_is_checked_against_its_own_model_which_is_read_once(tree, found, monkeypatch):
    reads, read = [], graphs.read_model
    monkeypatch.setattr(graphs, "read_model", lambda path: reads.append(Path(path).name) or read(path))
    blocks = "backend: eager\nfusion: {blocklist: [{module: layers.0}]}\nmodel: "
    other = ROOT / "examples/overflow.pt2"
    tree(
        {
            f"specs/{n}/{name}": f"{blocks}{model}"
            for n in "12"
            for name, model in (("a.YML", MODEL), ("b.yaml", other))
        }
    )
    assert found("specs") == [("specs/1/b.yaml", "no-match"), ("specs/2/b.yaml", "no-match")]
    assert reads == ["model.pt2", "overflow.pt2"]
    assert found("specs", "--model", MODEL) == []
    assert brief(compilespec.validate("specs", overrides=iter(["fusion=null"]))) == []


def test_specs_that_share_a_model_get_what_each_gets_alone(tree):
    settings = [
        "backend: eager",
        "backend: eager\nfusion: {start_index: 99}",
        "backend: eager\nfusion: {blocklist: [aten::gelu, aten::conv2d]}",
        "backend: eager\nfusion: {blocklist: [aten::conv2d, aten::gelu]}",
        "backend: openvino\nprecision: {compute: float16}",
        "backend: onnxruntime\nprecision: {compute: float16, keep_fp32: [{module: '**'}]}",
    ]
    models = [
        MODEL,
        ROOT / "examples/overflow.pt2",
        ROOT / "tests/data/pt2/torch2.13_complex.pt2",
        ROOT / "README.md",
    ]
    paths = tree(
        {
            f"{m}{s}.yaml": f"{text}\nmodel: {model}"
            for m, model in enumerate(models)
            for s, text in enumerate(settings)
        }
    )
    alone = dict.fromkeys(each for path in paths for each in compilespec.validate(path.name))
    assert compilespec.validate(".") == list(alone) and len(alone) > 10


def test_a_fragment_is_judged_through_its_extenders_and_its_fault_is_told_once(tree, cli, found):
    extender = "extends: ../parts/half.yaml\nbackend: eager\nprecision: {compute: float16}"
    tree({"parts/half.yaml": "precision: {clip: true}", "a/one.yaml": extender, "b/two.yaml": extender})
    result = cli("validate", ".", "--strict")
    assert (result.exit_code, verdicts(result)["parts/half.yaml"]) == (0, "checked through 2 specs")
    assert found(".", "parts/half.yaml") == found("parts") == [("parts/half.yaml", "missing-key")]
    for fault, code in (
        ("lazy: 2", "wrong-type"),
        ("extends: gone.yaml", "cannot-read"),
        ("lazy: [", "syntax"),
    ):
        tree({"parts/half.yaml": fault})
        assert found(".") == [("parts/half.yaml", code)]
    assert cli("validate", ".").stdout.count("[syntax]") == 1
    [annotation] = cli("validate", ".", "--format", "github").stdout.splitlines()
    assert annotation.startswith("::error file=parts/half.yaml,line=")


@pytest.mark.parametrize(
    ("base", "extender", "codes"),
    [
        ("replicas: 0", "backend: eager\nreplicas: 2", ["bad-value"]),
        ("backend: eagre", "backend: eager", ["unknown-backend"]),
        ("backend: eager\nfusion: {min_group_size: 3, max_group_size: 2}", "fusion: {max_group_size: 9}", []),
        (
            f"backend: eager\nmodel: {MODEL}\nfusion: {{min_group_size: 3, max_group_size: 2}}",
            "fusion: {max_group_size: 9}",
            ["min-above-max"],
        ),
    ],
)
def test_an_extender_hides_no_value_and_no_spec_that_can_be_launched(tree, found, base, extender, codes):
    tree({"base.yaml": base, "top.yaml": f"extends: base.yaml\n{extender}"})
    assert found(".") == [("base.yaml", code) for code in codes]


def test_a_broken_extender_or_a_cycle_is_reported_and_its_fragment_is_not_blamed(tree, found):
    tree({"base.yaml": "lazy: true", "a.yaml": "extends: base.yaml\nbackend: [eager"})
    assert found(".") == [("a.yaml", "syntax")]
    tree({"a.yaml": "extends: [base.yaml, b.yaml]", "b.yaml": "extends: a.yaml"})
    assert {code for _, code in found(".")} == {"extends-cycle"}


def test_what_is_plainly_no_spec_is_named_and_what_is_in_doubt_is_checked(tree, cli):
    others = {
        "tokenizer.json": '{"version": "1.0", "model": {}, "added_tokens": []}',
        "vocab.json": json.dumps({"backend": 0} | {f"w{n}": n for n in range(300)}),
        "tsconfig.json": '{"extends": "@tsconfig/node18", /* no JSON */ "compilerOptions": {}}',
        "values.yaml": "backend: {image: a}\nfrontend: {image: b}",
        "deploy.yaml": "kind: Service\n---\nkind: Pod",
        "compose.yaml": "services: {web: {image: a}}",
        "labels.json": '["backend"]',
        "tasks.yml": "---\n# a play\n- name: x",
        "app.yaml": "bc_version: 3\nrequests: {count: 2}",
        "store.yaml": "backend: s3\nbucket: logs",
        "cache.yaml": "backend: redis",
        "train.yaml": "backend: nccl\ndevices: 2\nprecision: 16\nmodel: gpt2",
        "keras.json": '{"backend": "torch", "floatx": "float32"}',
        "triton.yaml": "name: a\nbackend: onnxruntime\nmax_batch_size: 8\ninput: []\noutput: []",
        "api-spec.yaml": "openapi: 3.1.0\ninfo: {title: a}\npaths: {}",
        "lint.yaml": "extends: default\nrules: {}",
        "template.yaml": '{{ include "labels" . }}\nbackend: {{ .Values.name }}',
        "unset.yaml": "# Nothing is overridden.",
        "latin.yaml": "name: é".encode("latin-1"),
    }
    doubtful = {
        "typo.yaml": "backnd: eager",
        "stray.yaml": "backend: eager\nfoo: 1\nbar: 2",
        "comma.json": '{"backend": "eager",}',
        "emptied.spec.yaml": "",
        "misspelt.yaml": "backend: onxruntime\nprecision: float16",
        "plug-in.yaml": "backend: absent\nmodel: a.onnx",
        "versioned.yaml": "bc_version: 1\nbackend: absent",
        "old.yaml": "backend: eager  # é".encode("latin-1"),
        "lost.yaml": "extends: gone.yaml\nfoo: 1",
        "odd.spec.yaml": "foo: 1",
    }
    tree({**others, **doubtful, ".old/a.yaml": BAD, ".b.yaml": BAD, "env/pyvenv.cfg": "", "env/c.yaml": BAD})
    result = cli("validate", ".")
    assert skipped(result) == dict.fromkeys(others, "not a spec") | {
        ".old": "hidden",
        ".b.yaml": "hidden",
        "env": "installed packages",
    }
    assert {name for name, verdict in verdicts(result).items() if "error" in verdict} == set(doubtful)
    assert cli("validate", ".old").exit_code == 1


@needs_posix
def test_links_are_followed_once_and_a_pipe_is_not_opened(tree, cli, tmp_path):
    tree({"specs/real/a.yaml": GOOD, "shared/b.yaml": GOOD})
    for link, target in {
        "alias": "real",
        "real/up": "../..",
        "more": "../shared",
        "c.yaml": "c.yaml",
    }.items():
        (tmp_path / "specs" / link).symlink_to(target)
    os.mkfifo("specs/pipe.yaml")
    result = cli("validate", "specs", "specs/real")
    assert verdicts(result) == {
        "specs/c.yaml": "1 error",
        "specs/more/b.yaml": "ok",
        "specs/real/a.yaml": "ok",
    }
    assert set(skipped(result)) == {"specs/alias", "specs/real/up", "specs/pipe.yaml"}


def test_a_build_is_checked_as_one_even_when_damaged(tree, cli, found, tmp_path):
    tree({"specs/manifest.json": '{"name": "x"}', "specs/spec.yaml": GOOD, "specs/parts/a.yaml": GOOD})
    shutil.copytree(BUILD, "specs/built")
    assert set(verdicts(cli("validate", "specs"))) == {"specs/built", "specs/parts/a.yaml", "specs/spec.yaml"}
    assert cli("validate", "specs/built").output == "specs/built: ok\n"
    (tmp_path / "specs/built/manifest.json").unlink()
    assert found("specs") == found("specs/built") == [("specs/built", "damaged-build")]


def test_a_folder_with_no_spec_or_too_many_files_is_refused(tree, found, monkeypatch):
    tree({"none/package.json": '{"name": "x"}', "many/a.yaml": BAD, "many/b.yaml": BAD})
    assert found("none") == [("none", "cannot-read")]
    for limit in ("MAX_FILES", "MAX_ENTRIES"):
        with monkeypatch.context() as patch:
            patch.setattr(walking, limit, 1)
            assert found("many") == [("many", "over-limit")]


def test_a_class_takes_its_own_files_of_every_version(tree, cli):
    class App(compilespec.Settings):
        bc_version = 2
        migrations = {1: lambda old: old.move("threads", "workers")}  # noqa: RUF012
        workers: int = 1

    tree({"old.yaml": "threads: many", "new.yaml": "bc_version: 2\nworkers: 0.5", "spec.yaml": GOOD})
    assert [each.file for each in compilespec.validate(".", cls=App)] == ["new.yaml", "old.yaml"]


@pytest.mark.parametrize("has_git", [False, True])
def test_the_hook_checks_the_specs_that_a_changed_file_reaches(tree, cli, has_git):
    hook = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[0]
    tree(
        {
            "shared/common.yaml": "lazy: true",
            "specs/a.yaml": f"extends: ../shared/common.yaml\n{GOOD}",
            "specs/b.yaml": f"{GOOD}model: ../model.pt2",
            "specs/static.yaml": "backend: onnxruntime\n"
            "quantization: {weights: int8, activations: static, calibration: [../data]}",
            "data/0.npz": "no longer arrays",
            "specs/untouched.yaml": BAD,
            "model.pt2": "no longer a model",
            "package.json": '{"name": "x"}',
        }
    )
    shutil.copytree(BUILD, "built")
    if has_git:
        tree({".gitignore": "scratch", "scratch/c.yaml": "extends: ../shared/common.yaml"})
        subprocess.run(["git", "init", "-q"], check=True)

    def commit(name):
        assert re.search(hook["files"], name)
        result = cli(*hook["entry"].split()[1:], name)
        return result.exit_code, set(verdicts(result)) - {os.path.realpath(name)}

    assert commit("shared/common.yaml") == (0, {"shared/common.yaml", "specs/a.yaml"})
    assert commit("specs/a.yaml") == (0, {"specs/a.yaml"})
    assert commit("model.pt2") == (1, {"specs/b.yaml"})
    assert commit("data/0.npz") == (1, {"specs/static.yaml"})
    assert commit("built/spec.yaml") == (0, {"built"})
    assert commit("package.json") == (0, set())
    tree({"specs/b.yaml": GOOD, "specs/a.yaml": f"extends: gone.yaml\n{GOOD}"})
    assert commit("specs/gone.yaml") == (1, {"specs/a.yaml"})


def test_the_hook_checks_the_specs_that_a_commit_takes_a_file_from(tree, cli, monkeypatch):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], check=True)

    def checked():
        result = cli(*hook["entry"].split()[1:])
        return result.exit_code, set(verdicts(result))

    hook = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[0]
    assert hook["always_run"]
    specs = {"a.yaml": "extends: base.yaml", "b.yaml": f"{GOOD}model: m.pt2", "c.yaml": BAD, "d.yaml": GOOD}
    tree({**specs, "base.yaml": GOOD, "m.pt2": MODEL.read_bytes()})
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    git("rm", "-q", "d.yaml")
    assert checked() == (0, set())
    git("mv", "base.yaml", "renamed.yaml")
    git("rm", "-q", "m.pt2")
    assert checked() == (1, {"a.yaml", "b.yaml"})
    git("commit", "-qm", "second")
    monkeypatch.setenv("PRE_COMMIT_FROM_REF", "HEAD~")
    monkeypatch.setenv("PRE_COMMIT_TO_REF", "HEAD")
    assert checked() == (1, {"a.yaml", "b.yaml"})


def test_the_hooks_pass_what_they_cannot_judge(tree, cli, monkeypatch):
    validate, upgrade = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    monkeypatch.setitem(sys.modules, "compilespec.runtime.torch.private", None)  # as without torch
    tree({"a.yaml": "backend: inductor\nbackend_options: {max_autotune: true}"})
    assert "[options-unchecked]" in cli("validate", "a.yaml").stdout
    assert cli(*validate["entry"].split()[1:], "--strict", "a.yaml").stdout == "a.yaml: ok\n"
    tree({"api.spec.yaml": "openapi: 3.1.0\ninfo: {title: a}\npaths: {}"})
    assert cli(*upgrade["entry"].split()[1:], "api.spec.yaml").stdout == "nothing to upgrade\n"
