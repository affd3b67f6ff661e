"""The `tune` command, and the file that it writes."""

import dataclasses
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import compilespec  # noqa: E402
from compilespec import Selector  # noqa: E402
from compilespec.core.save.rewriting import write_edited  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = EXAMPLES / "overflow.pt2"
INPUTS = [part for number in (1, 2, 3) for part in ("--inputs", EXAMPLES / f"overflow-{number}.npz")]
HALF = "backend: eager\nprecision:\n  compute: float16\n"
NORM = Selector(module_class="RMSNorm")


def with_entry(spec):
    precision = dataclasses.replace(
        spec.precision, compute="float16", keep_fp32=(*spec.precision.keep_fp32, NORM)
    )
    return dataclasses.replace(spec, precision=precision)


def saved(given, path):
    tuned = with_entry(given)
    write_edited(tuned, given, {("precision", "keep_fp32", len(given.precision.keep_fp32)): ["why"]}, path)
    assert compilespec.load(path) == tuned
    return path.read_bytes().decode()


def test_the_tuned_file_runs_within_the_tolerance_and_the_input_is_untouched(cli, write, tmp_path):
    spec, output = write(HALF + "tolerance: 0.005\n"), tmp_path / "tuned.yaml"
    run = ["--model", MODEL, *INPUTS[-2:], "--no-cache"]
    assert "[tolerance-exceeded]" in cli("run", spec, *run).stderr
    result = cli("tune", spec, "--model", MODEL, *INPUTS, "-o", output)
    assert result.exit_code == 0
    assert "overflow-1.npz" in result.stderr
    assert "100% of the weights" in result.stdout
    assert spec.read_text() == HALF + "tolerance: 0.005\n"
    assert compilespec.load(output) == with_entry(compilespec.load(spec))
    assert "reaches 8e+06\n  # overflow.py:15: variance = " in output.read_text()
    assert cli("run", output, *run).exit_code == 0


def test_a_missed_tolerance_exits_1_with_the_best_spec(cli, write, tmp_path):
    output = tmp_path / "best.json"
    result = cli("tune", write(HALF), "--model", MODEL, *INPUTS[:2], "--tolerance", "1e-8", "-o", output)
    assert result.exit_code == 1
    assert "[tolerance-exceeded]" in result.stderr
    assert "[nothing-held-out]" in result.stderr
    assert NORM in compilespec.load(output).precision.keep_fp32


def test_the_spec_is_edited_in_place_when_it_is_named_as_the_output(cli, write):
    spec = write("# Mine.\nbackend: eager  # for now\n")
    assert cli("tune", spec, "--model", MODEL, *INPUTS, "-o", spec, "--set", "replicas=2").exit_code == 0
    assert spec.read_text().startswith("# Mine.\nbackend: eager  # for now\n")
    assert compilespec.load(spec) == with_entry(compilespec.CompileSpec(backend="eager", replicas=2))


def test_no_other_input_is_written_over(cli, write, tmp_path):
    base, spec = write(HALF, "base.yaml"), write("extends: base.yaml\n")
    model = shutil.copy(MODEL, tmp_path)
    for output in (base, model):
        assert cli("tune", spec, "--model", model, *INPUTS, "-o", output).exit_code == 2
    assert (
        "[cannot-write]" in cli("tune", spec, "--model", model, *INPUTS, "-o", tmp_path / "no/x.yaml").stderr
    )
    assert (base.read_text(), Path(model).read_bytes()) == (HALF, MODEL.read_bytes())


def test_odd_names_stay_text_in_the_spec_and_the_plot(cli, write, tmp_path):
    pytest.importorskip("matplotlib")
    name = "a #b\nlazy: true $x^{$ [0]"
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0)) * 1e3
    program = torch.export.export(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)), (x,))
    program.state_dict["0.weight"].data *= 1e4
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        *outer, (key, (_, class_name)) = node.meta["nn_module_stack"].items()
        node.meta["nn_module_stack"] = dict([*outer, (key, (name, class_name))])
        node.meta["stack_trace"] = (
            'File "/home/me/net.py", line 3, in forward\n    y = f(x)  # \u2028lazy: true'
        )
    torch.export.save(program, tmp_path / "odd.pt2")
    np.savez(tmp_path / "x.npz", x.numpy())
    output, plot = tmp_path / "tuned.yaml", tmp_path / "peaks.svg"
    files = ["--model", tmp_path / "odd.pt2", "--inputs", tmp_path / "x.npz", "-o", output, "--plot", plot]
    assert cli("tune", write(HALF), *files).exit_code == 0
    assert not compilespec.load(output).lazy
    found = compilespec.validate(output, model=tmp_path / "odd.pt2")
    assert [each.path for each in found] == ["precision.compute"]  # Both operators had to stay in float32.
    assert "# net.py:3: y = f(x)" in output.read_text()
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    assert "float16 limit" in plot.read_text()


@pytest.mark.parametrize(
    "text",
    [
        "# one\nbackend: eager  # two",
        "# one\nbackend: eager\nprecision:  # two\n",
        "# one\nprecision: {compute: half, clip: yes}  # two\nbackend: eager\n",
        "backend: eager\nprecision:\n    compute: fp16  # one\n\n# two\nreplicas: 2\n",
        "backend: eager\nprecision:\n  keep_fp32: [aten::mul]  # one\n  compute: fp16\n# two\n",
        "backend: eager\nprecision:\n  compute: fp16\n  keep_fp32:\n    - aten::mul  # one\n"
        "    - op: aten::add\n      module: blocks  # two\nlazy: true\n",
        "backend: eager\nprecision:\n  compute: float32  # one\n  keep_fp32:  # two\n",
        "# one, caf\xe9 \U0001f600\r\nbackend: eager  # two\r\nprecision:\r\n  compute: fp16\r\n",
        "---\n# one\nbackend: eager\nbackend_options:\n  note: |\n    # two\n...\n",
    ],
)
def test_comments_survive_however_the_spec_is_laid_out(write, tmp_path, text):
    written = saved(compilespec.load(write(text.encode())), tmp_path / "tuned.yaml")
    assert all(comment in written for comment in ("# one", "# two", "# why"))


def test_a_base_is_still_extended_from_another_folder(write, tmp_path):
    base = write(HALF + "  keep_fp32: [aten::mul]\n", "specs/base.yaml")
    given = compilespec.load(write("extends: base.yaml\nlazy: true\n", "specs/app.yaml"))
    (tmp_path / "out").mkdir()
    assert "extends: ../specs/base.yaml" in saved(given, tmp_path / "out" / "tuned.yaml")
    base.write_text(HALF.replace("eager", "inductor"))
    assert compilespec.load(tmp_path / "out" / "tuned.yaml").backend == "inductor"


def test_a_profiles_own_list_is_extended_where_it_is_written(write, tmp_path):
    text = HALF + "profiles:\n- name: a  # one\n  precision: {keep_fp32: [aten::mul]}\n"
    given = compilespec.load(write(text))
    tuned = compilespec.load(
        write(text), overrides=["profiles[0].precision.keep_fp32+={module_class: RMSNorm}"]
    )
    write_edited(
        tuned, given, {("profiles", 0, "precision", "keep_fp32", 1): ["why"]}, tmp_path / "tuned.yaml"
    )
    assert compilespec.load(tmp_path / "tuned.yaml") == tuned
    assert "- name: a  # one\n" in (tmp_path / "tuned.yaml").read_text()


def test_a_list_that_an_alias_shares_is_not_changed_for_both(write, tmp_path):
    given = compilespec.load(write(HALF + "  keep_fp32: &ops\n  - aten::mul\nfusion: {blocklist: *ops}\n"))
    assert "# why" in saved(given, tmp_path / "tuned.yaml")
    assert compilespec.load(tmp_path / "tuned.yaml").fusion == given.fusion


def test_a_spec_from_json_or_from_code_is_written_whole(write, tmp_path):
    for given in (
        compilespec.load(write('{"backend": "eager"}', "a.json")),
        compilespec.CompileSpec(backend="eager"),
    ):
        assert "# why" in saved(given, tmp_path / "tuned.yaml")


def test_the_errors_before_and_after_are_equal_if_nothing_was_added(cli, write, tmp_path):
    spec = write(HALF + "  keep_fp32: [{module_class: RMSNorm}]\n")
    printed = cli("tune", spec, "--model", MODEL, *INPUTS, "-o", tmp_path / "tuned.yaml").stdout
    rows = [line.split()[-3:] for line in printed.splitlines() if line.startswith(("searched", "held out"))]
    assert "Nothing was added" in printed
    assert [(count, before == after) for count, before, after in rows] == [("2", True), ("1", True)]
