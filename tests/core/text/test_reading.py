import json
import subprocess
import sys

import pytest

import compilespec
from compilespec import CompileSpec, Precision
from support.faults import brief, faults

CLEAN = "backend: eager\nprecision:\n  compute: float16\nbackend_options: {note: café}\n"
CLEAN_SPEC = CompileSpec(
    backend="eager", precision=Precision(compute="float16"), backend_options={"note": "café"}
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["spec.yaml", "SPEC.JSON"])
def test_encodings_and_line_ends_change_nothing(write, encoding, newline, name):
    text = (
        CLEAN
        if name.endswith("yaml")
        else json.dumps(CLEAN_SPEC.to_dynamic(), indent="\t", ensure_ascii=False)
    )
    assert compilespec.load(write(text.replace("\n", newline).encode(encoding), name)) == CLEAN_SPEC
    [fault] = faults(write(text.replace("float16", "flaot16").replace("\n", newline).encode(encoding), name))
    assert fault.source_line[fault.column - 1 :].strip('",') == "flaot16"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1e-4", 1e-4),
        ("010", 10),
        ("0o10", 8),
        ("0x10", 16),
        ("-.5", -0.5),
        ("TRUE", True),
        *((text, text) for text in ("no", "on", "1:30", "0:1", "1_000", "2024-01-01", "${HOME}/x", "<<")),
        ("'1'", "1"),
        ("!!str 1", "1"),
    ],
)
def test_scalars_follow_yaml_1_2(write, typed, value):
    loaded = compilespec.load(write(f"backend: x\nbackend_options:\n  key: {typed}")).backend_options["key"]
    assert (loaded, type(loaded)) == (value, type(value))


@pytest.mark.parametrize(("word", "value"), [("yes", True), ("On", True), ("NO", False), ("off", False)])
def test_boolean_words_are_booleans_only_in_a_boolean_setting(write, word, value):
    spec = compilespec.load(write(f"backend: {word}\nlazy: {word}"))
    assert (spec.backend, spec.lazy) == (word, value)


def test_an_empty_section_sets_nothing(write):
    text = "backend: eager\nprecision:\n  # clip: true\nfusion:\n  blocklist:\nbackend_options:\n  a:\n"
    assert compilespec.load(write(text)) == CompileSpec(backend="eager")


def test_anchors_and_merge_keys_work_and_a_fault_points_at_the_definition(write):
    text = """
        backend: eager
        profiles:
          - input_sets:
              - [&x {dtype: int64, shape: [1]}]
              - [{<<: *x, shape: [2]}]
              - [{<<: [{shape: [3]}, *x]}]
        """
    sets = compilespec.load(write(text)).profiles[0].input_sets
    assert [(inputs[0].dtype, inputs[0].shape) for inputs in sets] == [
        ("int64", (size,)) for size in (1, 2, 3)
    ]
    assert {(each.line, each.column) for each in faults(write(text.replace("int64", "int46")))} == {(4, 21)}


@pytest.mark.parametrize(
    ("text", "code", "line", "column", "hint"),
    [
        ("replica: 2", "unknown-key", 2, 1, "'replicas'"),
        ("Replicas: 2", "unknown-key", 2, 1, "'replicas'"),
        ("precison:", "unknown-key", 2, 1, "'precision'"),
        ("compute: fp16", "unknown-key", 2, 1, "'precision.compute'"),
        ("convertToFP16: true", "unknown-key", 2, 1, "'precision.compute'"),
        ("fusion:\n  op_blacklist: []", "unknown-key", 3, 3, "'fusion.blocklist'"),
        ("glow: {dumpGlowDag: true}", "unknown-key", 2, 8, "'dump_glow_dag'"),
        ("precision.clip: true", "unknown-key", 2, 1, ""),
        ("precision: {compute: flaot16}", "bad-value", 2, 22, "'float16'"),
        ("replicas: 1:30", "wrong-type", 2, 11, ""),
        ("replicas: true", "wrong-type", 2, 11, ""),
        ("replicas: 1.5", "wrong-type", 2, 11, ""),
        ("replicas: '2'", "wrong-type", 2, 11, "without quotes"),
        ("replicas: 0", "bad-value", 2, 11, ""),
        ("lazy: 1", "wrong-type", 2, 7, ""),
        ("tolerance: .nan", "bad-value", 2, 12, ""),
        ("tolerance: 0,01", "wrong-type", 2, 12, "decimal point"),
        ("backend_options: {a: .inf}", "bad-value", 2, 22, ""),
        ("profiles: [{name: 1.10}]", "wrong-type", 2, 19, '"1.10"'),
        ("devices: cpu", "wrong-type", 2, 10, "[cpu]"),
        ("profiles:\n  - input_sets: [[{dtype: bool}]]", "missing-key", 3, 19, ""),
        ("profiles:\n  -", "wrong-type", 3, 4, ""),
        ("precision:\n\tclip: true", "syntax", 3, 1, "tab"),
        ("lazy:\xa0true\nreplicas: 1", "syntax", 3, 1, "line 2 has a no-break space"),
        ("```", "syntax", 2, 1, "Markdown"),
        ("---\nlazy: true", "syntax", 2, 1, ""),
        ("backend_options: {1: a}", "syntax", 2, 19, "quotes"),
        ("backend_options: {[a]: b}", "syntax", 2, 19, ""),
        ("lazy: !!python/object:os.path {}", "syntax", 2, 7, ""),
        ("backend_options: &a {b: *a}", "syntax", 2, 25, ""),
        ("backend_options: {<<: 1}", "syntax", 2, 18, ""),
        ("lazy: \x07", "syntax", 2, 7, ""),
        ("replicas: " + "9" * 5000, "over-limit", 2, 11, ""),
        ("bc_version: one", "unsupported-version", 2, 13, "bc_version: 1"),
        ("bc_version: true", "unsupported-version", 2, 13, ""),
    ],
)
def test_a_yaml_fault_is_reported_once_and_in_its_place(write, text, code, line, column, hint):
    path = write(f"backend: eager\n{text}\n".encode())
    [fault] = faults(path)
    assert (fault.code, fault.file, fault.line, fault.column) == (code, str(path), line, column)
    assert hint in (fault.hint or "")


@pytest.mark.parametrize(
    ("text", "code", "column"),
    [
        ('"lazy": 1}', "wrong-type", 9),
        ('"lazy"\n:\ttrue, "lzay": true}', "unknown-key", 9),
        ("// note\n}", "syntax", 1),
        ('"tolerance": NaN}', "bad-value", 14),
        ('"tolerance": 1e999}', "bad-value", 14),
        ('"replicas": ' + "9" * 5000 + "}", "over-limit", 13),
        ('"glow": {"onnx_file_name_prefix": "\\ud83d"}}', "syntax", 36),
        ('"backend_options": {"\\ud83d\\ude00": "\\\\ud83d"}, "lazy": 2}', "wrong-type", 57),
    ],
)
def test_a_json_fault_is_reported_once_and_in_its_place(write, text, code, column):
    [fault] = faults(write(f'{{"backend": "eager",\n{text}', "spec.json"))
    assert (fault.code, fault.column) == (code, column)


def test_a_trailing_comma_is_no_json(write):
    [fault] = faults(write('{"backend": "eager",}', "spec.json"))
    assert (fault.code, fault.line) == ("syntax", 1)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("backend: eager\nprecision: {}\nlazy: 3\nprecision: {}\n", "spec.yaml"),
        ('{"backend": "eager",\n"precision": {},\n"lazy": 3,\n"precision": {}}', "spec.json"),
    ],
)
def test_a_duplicate_key_gives_both_lines_and_hides_no_other_fault(write, text, name):
    duplicate, other = faults(write(text, name))
    assert (duplicate.code, duplicate.line, other.path) == ("duplicate-key", 4, "lazy")
    assert "line 2" in duplicate.message


@pytest.mark.parametrize(
    ("content", "name", "code", "line"),
    [
        (b"", "a.yaml", "empty-file", 1),
        (b"# nothing\n", "a.yaml", "empty-file", 1),
        (b" ", "a.json", "empty-file", 1),
        (b"- backend\n", "a.yaml", "wrong-type", 1),
        (b"backend: eager\n# caf\xe9\n", "a.yaml", "syntax", 2),
        (b"lazy: !%ed%a0%80 a\n", "a.yaml", "syntax", 1),
        (b"lazy: true\n", "a.yaml", "missing-key", 1),
        (b"bakend: eager\n", "a.yaml", "unknown-key", 1),
    ],
)
def test_a_file_that_is_no_spec_says_why(write, content, name, code, line):
    assert [(each.code, each.line) for each in faults(write(content, name))] == [(code, line)]


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        assert [(each.code, each.file) for each in faults(path)] == [("cannot-read", str(path))]


def test_a_newer_version_gets_one_error_that_names_both(write):
    [fault] = faults(write("bc_version: 7\nunheard_of: 1\nreplicas: many"))
    assert fault.code == "unsupported-version"
    assert {"7,", "1"} <= set(fault.message.split())


def test_faults_of_types_and_of_rules_come_in_one_pass(write):
    text = """
        backend: eager
        lazzy: true
        devices: [gpu:1, cpu, cpu]
        precision: {compute: flaot16, clip: true}
        fusion: {blocklist: [7, aten::gleu]}
        """
    assert sorted(brief(faults(write(text))), key=lambda fault: fault[1]) == [
        ("bad-device", "devices[0]"),
        ("repeated-device", "devices[2]"),
        ("wrong-type", "fusion.blocklist[0]"),
        ("misspelt-op", "fusion.blocklist[1]"),
        ("unknown-key", "lazzy"),
        ("bad-value", "precision.compute"),
    ]


def test_text_output_has_the_source_line_and_a_caret_but_no_control_codes(write):
    [fault] = faults(write('{"backend": "eager", "\\u001b[2J": 1, "lazy": true}', "spec.json"))
    _, source, caret, _ = str(fault).splitlines()
    assert source[caret.index("^") :].startswith('"\\u001b')
    assert "\x1b" not in str(fault)


def bomb(entry):
    levels = [f"  a{n}: &a{n} {entry.replace('X', f'*a{n - 1}')}" for n in range(1, 12)]
    return "\n".join(["backend: x", "backend_options:", "  a0: &a0 {k: v}", *levels])


OVERSIZED = {
    "aliases.yaml": lambda: bomb("[X, X, X, X, X, X, X, X, X]"),
    "merges.yaml": lambda: bomb("{<<: [X, X, X, X, X, X, X, X, X]}"),
    "deep-aliases.yaml": lambda: bomb("[[[[[[[[X]]]]]]]]"),
    "deep.yaml": lambda: "a: " + "[" * 100_000,
    "deep.json": lambda: "[" * 100_000,
    "just-too-deep.json": lambda: '{"a":' + "[" * 64 + "]" * 64 + "}",
    "many.json": lambda: '{"a": [' + "{}," * 5_000_000 + "0]}",
    "many.yaml": lambda: "a: [" + "0," * 1_000_001 + "]",
    "many-keys.yaml": lambda: "a:\n" + "".join(f" k{n}: 0\n" for n in range(1_000_001)),
    "top-keys.yaml": lambda: "".join(f"k{n}: 0\n" for n in range(10_001)),
    "large.yaml": lambda: "#" * (16 * 2**20 + 1),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_the_limits_hold_under_a_memory_cap(write):
    paths = [write(make().encode(), name) for name, make in OVERSIZED.items()]
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)); import compilespec\n"
        "for path in sys.argv[1:]: print(*(f'{d.code}:{bool(d.line)}' for d in compilespec.validate(path)))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["over-limit:True"] * len(paths)


def test_data_that_contains_itself_is_refused():
    data = {"backend": "x"}
    data["backend_options"] = data
    with pytest.raises(compilespec.SpecError, match="over-limit"):
        CompileSpec.from_dynamic(data)


def test_a_flood_of_faults_is_cut_short(write):
    found = faults(write("backend: x\nfusion: {blocklist: [" + "1," * 3000 + "]}"))
    assert (len(found), found[-1].code) == (1001, "over-limit")
    found = faults(write("backend: x\nfusion: {blocklist: [" + "1," * 60_000 + "]}"))
    assert brief(found) == [("over-limit", "")]


def test_a_huge_file_stops_at_its_thousandth_fault_and_is_not_refused_when_sound(write):
    def found(sound, faulty):
        return faults(
            write("backend: x\nglow:\n  available_devices:\n" + "  - 1\n" * sound + "  - x\n" * faulty)
        )

    assert [(each.code, each.line) for each in found(0, 200_000)[999:]] == [
        ("wrong-type", 1003),
        ("over-limit", 1),
    ]
    assert brief(found(20_000, 180_000)) == [("over-limit", "glow.available_devices")]
    assert [each.line for each in found(120_000, 1) if each.code == "wrong-type"] == [120_004]
