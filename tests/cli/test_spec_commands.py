import json
import os
import re
import subprocess
import sys

import pytest
import yaml

import compilespec
from compilespec.cli.main import main
from support.faults import ROOT

GLOW = ROOT / "tests/data/released/v0"
EXAMPLES = ROOT / "examples"
WARNS = "backend: eager\nprecision: {clip: true}\n"


def process(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "compilespec", *map(str, arguments)], check=False, **options)


def test_validate_takes_yaml_and_both_glow_documents(cli):
    result = cli(
        "validate", EXAMPLES / "spec.yaml", GLOW / "loader_settings.json", GLOW / "compilation_spec.json"
    )
    assert (result.exit_code, result.stdout.count(": ok")) == (0, 3)


def test_validate_goes_on_after_a_bad_file(cli, write):
    result = cli("validate", "absent.yaml", write("backend: eager\nlazy: 2"), "--format", "json")
    assert result.exit_code == 1
    absent, bad = json.loads(result.stdout)
    assert list(bad) == ["severity", "code", "message", "path", "file", "line", "column", "hint"]
    assert (absent["code"], bad["line"], bad["column"]) == ("cannot-read", 2, 7)


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 0), (["--strict"], 1), (["--strict", "--ignore", "no-effect"], 0), (["--nonsense"], 2)],
)
def test_the_exit_status_follows_the_flags(cli, flags, status):
    assert cli("validate", "-", *flags, input=WARNS).exit_code == status


@pytest.mark.parametrize(("text", "code"), [("lazy: 2", "wrong-type"), ("devices: [gpu]", "bad-device")])
def test_a_fault_that_stops_the_checks_cannot_be_ignored(cli, text, code):
    assert cli("validate", "-", "--ignore", code, input=f"backend: eager\n{text}").exit_code == 1


@pytest.mark.parametrize(
    ("command", "flag"), [("validate", "--model"), ("plan", "--model"), ("run", "--model")]
)
def test_a_second_file_is_refused_and_not_silently_preferred(cli, command, flag):
    assert cli(command, "spec.yaml", "--model", "a.pt2", flag, "b", flag, "c").exit_code == 2


def test_standard_input_takes_json_that_yaml_refuses(cli):
    result = cli("convert", "-", "--to", "json", input='{"backend": "\\ud83d\\ude00"}')
    assert json.loads(result.stdout)["backend"] == "😀"


def test_github_annotations_keep_users_text_as_text(cli, write):
    path = write('backend: eager\n"a%0A\\n::error::b": 1', "x,y:z.yaml")
    [line] = cli("validate", path, "--format", "github").stdout.splitlines()
    assert line.startswith(f"::error file={path.parent}/x%2Cy%3Az.yaml,line=2,col=1,title=unknown-key::")
    assert "a%250A" in line


def test_a_model_names_what_a_stray_entry_is_and_a_typo_is_reported_once(cli, write):
    path = write("backend: eager\nfusion: {blocklist: [FeedForward, aten::gleu, {module: 'a[0]'}]}")
    found = json.loads(cli("validate", path, "--model", EXAMPLES / "model.pt2", "--format", "json").stdout)
    assert [each["code"] for each in found] == ["no-match", "misspelt-op", "bad-selector"]


@pytest.mark.parametrize(
    ("name", "target"), [("loader_settings", "glow-loader"), ("compilation_spec", "glow-spec")]
)
def test_glows_documents_convert_to_yaml_and_back(cli, tmp_path, name, target):
    original, native = GLOW / f"{name}.json", tmp_path / "spec.yaml"
    assert cli("convert", original, "--to", "yaml", "-o", native).exit_code == 0
    assert cli("diff", original, native, "--exit-code").exit_code == 0
    expected = json.loads(original.read_text())
    expected["_object"].get("opBlocklistStrVec", []).sort()
    assert json.loads(cli("convert", native, "--to", target).stdout) == expected


def test_a_refused_conversion_writes_nothing(cli, write):
    output = write("old", "out.json")
    result = cli("convert", EXAMPLES / "spec.yaml", "--to", "glow-loader", "-o", output)
    assert (result.exit_code, result.stdout, output.read_text()) == (1, "", "old")
    assert "tolerance" in result.stderr


def test_a_spec_is_never_written_over_a_model(cli, write):
    model = write("weights", "model.PT2")
    assert cli("convert", EXAMPLES / "spec.yaml", "--to", "yaml", "-o", model).exit_code == 1
    assert model.read_text() == "weights"


def test_warnings_stay_out_of_the_results(cli):
    result = cli("convert", "-", "--to", "yaml", "--set", "replicas=2", input=WARNS)
    assert yaml.safe_load(result.stdout)["replicas"] == 2
    assert "[no-effect]" in result.stderr


def test_show_keeps_markup_and_control_codes_as_text(cli):
    result = cli("show", "-", input='backend: "[red]x[/red] :smile: \\e[2J"')
    assert '"[red]x[/red] :smile: \\e[2J"' in result.stdout


def test_diff_lists_what_differs(cli):
    result = cli("diff", EXAMPLES / "spec.yaml", EXAMPLES / "half.yaml", "--format", "json", "--exit-code")
    assert result.exit_code == 1
    assert {"path": "precision.compute", "old": "float32", "new": "float16"} in json.loads(result.stdout)


@pytest.mark.parametrize("name", ["spec", "glow-loader", "glow-spec"])
def test_schema_prints_the_committed_schema(cli, name):
    assert cli("schema", name).stdout == (ROOT / "schemas" / f"{name}.schema.json").read_text("utf-8")


def test_compat_exits_1_only_on_a_breaking_change(cli, write):
    schema = compilespec.CompileSpec.json_schema()
    del schema["properties"]["lazy"]
    smaller, current = write(json.dumps(schema), "smaller.json"), ROOT / "schemas/spec.schema.json"
    assert [cli("compat", *pair).exit_code for pair in ((smaller, current), (current, smaller))] == [0, 1]
    assert "lazy" in cli("compat", current, smaller).stdout


def test_the_pre_commit_hook_runs_validate(cli, write):
    hook, _ = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert cli(*hook["entry"].split()[1:], write("backend: eager\nlazy: 2")).exit_code == 1


def test_the_help_lists_each_command_once_under_a_job(cli):
    text = cli("--help").stdout
    listed = re.findall(r"(?m)^  ([a-z]+)  ", text)
    assert sorted(listed) == sorted(main.list_commands(None))
    assert "Run and ship:\n  run " in text and "Other:" not in text


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    result = process("schema", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""


def test_closed_streams_give_no_traceback():
    result = process(
        "show", EXAMPLES / "spec.yaml", stderr=subprocess.PIPE, preexec_fn=lambda: os.closerange(0, 2)
    )
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_gives_one_line():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = process("schema", stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


def test_a_narrow_terminal_encoding_loses_no_diagnostic(write):
    path = write("backend: eager\n日本語: 1")
    result = process("validate", path, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert (result.returncode, result.stderr, b"unknown-key" in result.stdout) == (1, b"", True)


def test_an_unknown_code_to_ignore_gets_the_nearest_and_leaves_the_status_alone(cli):
    for flags, status in (([], 0), (["--strict"], 1)):
        result = cli("validate", "-", "--ignore", "no-efect", "--format", "json", *flags, input=WARNS)
        assert (result.exit_code, len(json.loads(result.stdout))) == (status, 1)
        assert "no-effect" in result.stderr
    assert cli("validate", "-", "--ignore", "no-effect", input=WARNS).stderr == ""
