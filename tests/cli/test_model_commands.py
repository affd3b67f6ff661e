import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import compilespec
from compilespec.cli.plan_drawing import draw_dot
from compilespec.model.plan import make_plan
from compilespec.spec.sections import Fusion
from support.models import ARCHIVES, CUDA, EXAMPLE, Builder, archive, edit_program

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture
def spec(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text("backend: eager\nfusion:\n  blocklist:\n    - aten::gelu\n")
    return path


def test_inspect_lists_the_signature_ops_modules_and_weights(cli):
    result = cli("inspect", EXAMPLE)
    assert result.exit_code == 0
    for text in ("input_ids", "1 to 64", "aten::gelu", "layers.*.mlp", "FeedForward", "embedding.weight"):
        assert text in result.stdout


@pytest.mark.parametrize("name", ["kwargs", "intinput", "subclass", "views", "cond"])
def test_inspect_shows_any_kind_of_input_and_weight(cli, name):
    expected = json.loads(archive(name).with_suffix(".expected.json").read_text())
    assert json.loads(cli("inspect", archive(name), "--format", "json").stdout)["nodes"] == expected["nodes"]
    text = cli("inspect", archive(name)).stdout
    assert all(
        name in text for name in [*expected["weights"], *(port["name"] for port in expected["inputs"])]
    )


def test_a_file_that_is_no_model_exits_with_1(cli, spec):
    for arguments in (["inspect", spec], ["init", spec], ["plan", spec, "--model", spec]):
        result = cli(*arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "not-a-model" in result.stderr


@pytest.mark.parametrize("path", [*ARCHIVES, CUDA, EXAMPLE], ids=lambda path: path.stem)
def test_a_starter_spec_validates_cleanly_against_its_model(cli, path):
    starter = cli("init", path).stdout
    assert "input_sets" in starter
    result = cli("validate", "-", "--model", path, "--format", "json", input=starter)
    assert result.exit_code == 0
    assert {each["code"] for each in json.loads(result.stdout)} <= {"left-to-torch"}


@pytest.mark.parametrize("arguments", [(), (EXAMPLE,)])
def test_the_settings_that_a_starter_spec_comments_out_are_valid(cli, arguments):
    starter = cli("init", *arguments).stdout.replace("compute: float32", "compute: float16")
    for start in (
        "tolerance",
        "keep_fp32",
        "fusion",
        "profiles",
        "  blocklist",
        "  - name",
        "    input_",
        "      - ",
    ):
        starter = starter.replace(f"# {start}", start)
    checked = ("--model", *arguments) if arguments else ()
    assert cli("validate", "-", *checked, input=starter).exit_code == 0


def test_a_starter_spec_shows_how_to_name_its_model_and_to_quantise(cli, write):
    starter = cli("init", EXAMPLE).stdout.replace("# model:", "model:").replace("# quant", "quant")
    write(EXAMPLE.read_bytes(), "model.pt2")
    assert cli("validate", path := write(starter), "--strict").exit_code == 0
    assert compilespec.load(path).quantization.weights == "int8"


def test_a_starter_spec_keeps_odd_names_as_text(cli, tmp_path):
    def rename(program):
        program.update(json.loads(json.dumps(program).replace('"image"', json.dumps("a: [b]\n# c"))))

    path = edit_program(archive("cnn"), tmp_path / "m.pt2", rename)
    assert cli("validate", "-", "--model", path, "--strict", input=cli("init", path).stdout).exit_code == 0


def test_plan_gives_coverage_and_reasons(cli, spec):
    plan = json.loads(cli("plan", spec, "--model", EXAMPLE, "--format", "json").stdout)
    assert [(entry["name"], entry["path"]) for entry in plan["left_out"]] == [
        ("gelu", "fusion.blocklist[0]"),
        ("gelu_1", "fusion.blocklist[0]"),
    ]
    assert sum(map(len, plan["groups"])) == plan["compiled"] == plan["operators"] - 2
    text = cli("plan", spec, "--model", EXAMPLE).stdout
    assert f"{plan['compiled']} of {plan['operators']}" in text
    assert "aten::gelu" in text


def test_plan_refuses_a_selector_that_matches_nothing_at_its_line(cli, spec):
    spec.write_text(spec.read_text() + "    - {module: layres}\n")
    result = cli("plan", spec, "--model", EXAMPLE)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "spec.yaml:5" in result.stderr


@needs_graphviz
def test_plan_draws_each_group_in_its_own_colour(cli, spec):
    picture = ElementTree.fromstring(cli("plan", spec, "--model", EXAMPLE, "--format", "svg").stdout)
    assert len({path.get("fill") for path in picture.findall(".//*[@class='cluster']/{*}path")}) == 3


def test_svg_without_graphviz_is_an_error_and_dot_still_works(cli, spec, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("plan", spec, "--model", EXAMPLE, "--format", "svg")
    assert (result.exit_code, "graphviz-failed" in result.stderr) == (1, True)
    assert cli("plan", spec, "--model", EXAMPLE, "--format", "dot").stdout.startswith("digraph")


def render(length, module):
    net, value = Builder("x"), "x"
    for index in range(length):
        value = net.call("aten::gelu" if index % 10 == 5 else "aten::relu", value, module=module)
    traced = net.model(value)
    dot = draw_dot(make_plan(traced, Fusion.from_dynamic({"blocklist": ["aten::gelu"]})), traced)
    svg = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True).stdout
    return ElementTree.fromstring(svg)


@needs_graphviz
@pytest.mark.parametrize("length", [10, 100])
def test_a_module_s_name_stays_text_in_a_picture(length):
    name = '<b>"&amp;"</b>\\N é'
    assert any(name in text for text in render(length, name).itertext())


@needs_graphviz
def test_the_picture_of_500_operators_is_about_square_and_fits_a_large_screen():
    picture = render(500, "block")
    width, height = (float(picture.get(side).removesuffix("pt")) for side in ("width", "height"))
    assert max(width, height) < min(2000, 3 * min(width, height))


def test_inspect_shows_what_tracing_and_the_author_noted(cli):
    assert 'precision: "fp32"' in cli("inspect", archive("meta")).stdout
    noted = json.loads(cli("inspect", archive("meta"), "--format", "json").stdout)["metadata"]["linear"]
    assert noted["custom"] == {"precision": "fp32", "tags": ["a;b", 1]}
    assert "linear" in noted["source_functions"][-1].lower()
