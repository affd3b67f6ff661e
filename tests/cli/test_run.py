import contextlib
import json
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import compilespec
from support.launching import assert_close, launch
from support.models import EXAMPLE, archive

IDS = np.arange(24).reshape(3, 8)


def test_run_reads_inputs_by_name_or_position_and_saves_the_outputs(cli, write, tmp_path):
    np.savez(tmp_path / "named.npz", input_ids=IDS)
    np.savez(tmp_path / "placed.npz", IDS)
    for name in ("named.npz", "placed.npz"):
        arguments = ("--inputs", tmp_path / name, "-o", tmp_path / "out.npz")
        assert cli("run", write("backend: eager"), "--model", EXAMPLE, *arguments).exit_code == 0
        assert_close(dict(np.load(tmp_path / "out.npz")), {"output_0": launch(EXAMPLE)(IDS)})


def test_each_of_several_inputs_is_run_and_has_its_own_output(cli, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", IDS)
    np.savez("b.npz", IDS[:2] + 1)
    command = ("run", write("backend: eager"), "--model", EXAMPLE, "--inputs", "a.npz", "--inputs", "b.npz")
    result = cli(*command, "-o", "x.npz", "-o", "y.npz")
    assert (
        "ran on a.npz\noutput_0: float32[3, 8, 16]\nran on b.npz\noutput_0: float32[2, 8, 16]"
        in result.stdout
    )
    runner = launch(EXAMPLE)
    for name, ids in (("x.npz", IDS), ("y.npz", IDS[:2] + 1)):
        assert_close(dict(np.load(name)), {"output_0": runner(ids)})
    assert [cli(*command, *flags).exit_code for flags in (("-o", "z.npz"), ("-o", "z.npz") * 2)] == [2, 2]

    np.savez("a.npz", IDS[0])
    np.savez("b.npz", wrong=IDS)
    faults = cli(*command).stderr
    assert "a.npz" in faults and "b.npz" in faults


def test_each_of_several_inputs_is_held_to_the_tolerance(cli, write, write_onnx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = write_onnx("net (float[2] x) => (float[2] y) { y = Sub(x, w) }", w=np.full(2, 1.1, np.float32))
    for name, value in (("good", 1025), ("fair", 1), ("bad", 1.101)):
        np.savez(name, x=np.full(2, value, np.float32))
    spec = write(
        f"{{backend: onnxruntime, model: {model}, tolerance: 0.01, precision: {{compute: float16}}}}"
    )

    def run(*names):
        return cli("run", spec, "--format", "json", *(f"--inputs={name}.npz" for name in names))

    rows = json.loads(run("good", "fair", "good").stdout)
    assert 1e-3 < next(row["actual"] for row in rows if row["path"] == "tolerance") < 0.01
    result = run("good", "bad")
    assert result.exit_code == 1 and "tolerance: on bad.npz, the error" in result.stderr


@pytest.fixture
def run_on_a_wrong_backend(cli, write, faulty, tmp_path):
    """Runs one batch, with no tolerance, on a backend that doubles the result of that batch alone."""

    def spoil(outputs, inputs, device):
        outputs[0] *= 2 if np.array_equal(inputs[-1], IDS) else 1

    faulty(spoil)
    np.savez(tmp_path / "real.npz", IDS)
    return lambda: cli("run", write("backend: faulty"), "--model", EXAMPLE, "--inputs", tmp_path / "real.npz")


def test_a_far_off_float32_result_fails_with_no_tolerance(run_on_a_wrong_backend):
    result = run_on_a_wrong_backend()
    assert result.exit_code == 1
    assert re.search(r"error: .*real\.npz.*\[wrong-result\]", result.stderr)


def test_a_far_off_result_of_an_ill_conditioned_model_only_warns(run_on_a_wrong_backend, monkeypatch):
    monkeypatch.setattr("compilespec.compiler.diagnosis.magnifies_rounding", lambda *_: "ill-conditioned")
    result = run_on_a_wrong_backend()
    assert result.exit_code == 0
    assert re.search(r"warning: .*real\.npz.*\[wrong-result\]", result.stderr)


def test_run_says_where_its_inputs_came_from_and_checks_every_input_set(cli, write):
    spec = write("""
        backend: eager
        lazy: true
        tolerance: 1e-6
        profiles:
          - input_sets: [[{dtype: int64, shape: [2, 8]}], [{dtype: int64, shape: [5, 8]}]]
    """)
    result = cli("run", spec, "--model", EXAMPLE)
    assert "sample inputs" in result.stdout
    assert "made-up" in result.stdout
    assert "pending" not in result.stdout


@pytest.mark.usefixtures("shared_cache")
def test_a_report_shows_what_was_set_and_all_shows_the_rest(cli, write, tmp_path):
    def settings(*command):
        table = cli(*command).stdout.partition("  note\n")[2]
        return re.findall(r"^(\S+)  ", table, re.MULTILINE)

    write("replicas: 1", "base.yaml")  # a default, but one that the user wrote
    spec = write(f"{{extends: base.yaml, backend: onnxruntime, model: {EXAMPLE}}}")
    threads = "backend_options.intra_op_num_threads"
    assert settings("run", spec, "--set", f"{threads}=1") == ["backend", threads, "model", "replicas"]
    assert "No tolerance is set: " in cli("run", spec).stdout
    assert settings("dump", spec, "-o", tmp_path / "m.onnx") == ["model", "--output"]
    assert settings("build", spec, "-o", tmp_path / "b") == ["backend", "replicas", "model"]
    assert settings("inspect", tmp_path / "b") == ["backend"]
    every = [row["path"] for row in json.loads(cli("run", spec, "--format", "json").stdout)]
    assert settings("run", spec, "--all") == every and len(every) > 20
    assert settings("inspect", tmp_path / "b", "--all") == [each for each in every if each != "model"]


def test_a_report_prints_in_python_as_on_the_terminal(cli, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = write(f"""
        backend: eager
        model: {EXAMPLE}
        profiles:
          - input_sets: [[{{dtype: int64, shape: [2, 8]}}], [{{dtype: int64, shape: [5, 8]}}]]
    """)
    report = pickle.loads(pickle.dumps(compilespec.dump(spec, output="m.pt2")))
    printed = cli("dump", spec, "-o", "m.pt2").stdout
    assert printed.replace("--all lists", "list(report) has").split() == str(report).split()
    assert report["profiles[0].input_sets[1]"].requested == "input_ids: int64[5, 8]"
    assert "\nbackend: the file is not tied to one" in printed and "precision.compute" not in printed


def test_json_is_alone_on_standard_output_and_no_library_writes_anywhere(write):
    spec = write("backend: onnxruntime\nprecision: {compute: float16}")
    command = "from compilespec.cli.main import main; main()"
    arguments = ["run", spec, "--model", archive("cond", "2.7"), "--format", "json", "--no-cache"]
    result = subprocess.run(
        [sys.executable, "-c", command, *arguments], capture_output=True, text=True, check=True
    )
    assert {"path": "devices", "status": "confirmed"}.items() <= json.loads(result.stdout)[2].items()
    assert "torch" not in result.stderr


def test_a_warning_has_its_line_and_fails_the_command_under_strict(cli, write):
    spec = write("backend: eager\nglow:\n  dump_glow_dag: true\n")
    for flags, status in (((), 0), (("--strict",), 1)):
        result = cli("run", spec, "--model", EXAMPLE, *flags)
        assert result.exit_code == status
        assert f"{spec}:3:" in result.stderr


@pytest.mark.parametrize("command", ["run -o out.npz", "build -o out", "dump -o out.pt2"])
def test_ignore_leaves_out_a_warning_also_under_strict_and_never_an_error(
    cli, write, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    spec = write(f"backend: eager\nmodel: {EXAMPLE}\nprecision: {{clip: true}}")
    command = [*command.split(), spec, "--ignore", "no-effect", "--ignore", "no-match"]
    result = cli(*command, "--strict", "--set", "fusion.blocklist+=aten::conv2d")
    assert (result.exit_code, re.findall(r"\[([a-z-]+)\]\n", result.stderr)) == (1, ["absent-op"])
    result = cli(*command, "--set", "fusion.blocklist+={module: absent}")
    assert (result.exit_code, "no-match is an error" in result.stderr) == (1, True)
    assert not list(tmp_path.glob("out*"))
    result = cli(*command, "--strict")
    assert (result.exit_code, result.stderr, "no-effect" in result.stdout) == (0, "", True)


def test_beyond_the_tolerance_run_fails_and_writes_nothing(cli, write, tmp_path):
    overrides = ("--set", "precision.compute=bfloat16", "--set", "tolerance=1e-6")
    result = cli("run", write("backend: eager"), "--model", EXAMPLE, *overrides, "-o", tmp_path / "out.npz")
    assert result.exit_code == 1
    assert "[tolerance-exceeded]" in result.stderr
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda path: None, "unreadable-inputs"),
        (lambda path: path.write_text("text"), "unreadable-inputs"),
        (lambda path: np.savez(path, input_ids=np.array([{}])), "unreadable-inputs"),
        (lambda path: np.savez(path, input_id=IDS), "call-mismatch"),
        (lambda path: np.savez(path, IDS, IDS), "call-mismatch"),
        (lambda path: np.savez(path, IDS.astype(np.int32)), "call-mismatch"),
        (lambda path: np.savez(path, IDS + 1000), "call-failed"),
    ],
)
def test_bad_inputs_get_a_diagnostic(cli, write, tmp_path, make, code):
    make(tmp_path / "x.npz")
    result = cli("run", write("backend: eager"), "--model", EXAMPLE, "--inputs", tmp_path / "x.npz")
    assert result.exit_code == 1
    assert f"[{code}]" in result.stderr


def test_the_output_may_not_replace_a_file_that_is_read(cli, write):
    spec = write("backend: eager")
    assert cli("run", spec, "--model", EXAMPLE, "-o", spec).exit_code == 2


def test_a_torch_cache_that_cannot_be_made_is_not_blamed_on_the_model(write, monkeypatch):
    spec = write("backend: eager")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(spec / "below a file"))
    command = [sys.executable, "-m", "compilespec", "run", spec, "--model", EXAMPLE]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "[cannot-write]" in result.stderr) == (1, True)


@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")
def test_a_cold_compile_shows_its_stages_on_a_terminal(write, tmp_path):
    import pty

    screen, terminal = pty.openpty()
    given = write(f"{{backend: onnxruntime, model: {EXAMPLE}}}")
    command = [sys.executable, "-m", "compilespec", "build", given, "-o", tmp_path / "b"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # as the terminal closes
            while part := os.read(screen, 4096):
                shown += part
        assert b"Wrote" in process.stdout.read()
    os.close(screen)
    assert b"Loading model.pt2" in shown and b"Exporting to ONNX" in shown


def test_run_says_that_a_zip_map_is_a_list_of_dicts_in_python(cli, write, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
        net (float[3, 2] x) => (seq(map(int64, float)) scores) {
        p = Softmax(x) scores = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(p) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", np.ones((3, 2), np.float32))
    arguments = "--model", tmp_path / "m.onnx", "--inputs", tmp_path / "x.npz"
    result = cli("run", write("backend: onnxruntime"), *arguments)
    assert "scores: float64[3, 2] (in Python, a list of dicts)" in result.stdout
