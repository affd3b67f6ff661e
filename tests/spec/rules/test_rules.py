import runpy

import pytest

from compilespec import CompileSpec
from support.faults import ROOT, faults

X = "{dtype: float32, shape: [1]}"


@pytest.fixture
def found(write):
    def check(text):
        diagnostics = faults(write(text if text.startswith("backend:") else f"backend: eager\n{text}"))
        assert all(each.line and each.column for each in diagnostics)
        return [f"{each.severity} {each.code} {each.path}" for each in diagnostics]

    return check


@pytest.mark.parametrize(
    "text",
    [
        "fusion: {blocklist: [aten::add, aten::add_, aten::mul.Tensor, mylib::op, _operator.mul]}",
        "fusion: {blocklist: [{module: a.b}, {module: a.bc}, {op: aten::add, module: a}, {module: '*.c'}]}",
        "fusion: {start_index: 3, end_index: 4, min_group_size: 2, max_group_size: 2}",
        "precision: {compute: BF16, keep_fp32: [aten::add]}",
        "precision: {clip: true}\nprofiles: [{precision: {compute: torch.float16}}]",
        "precision: {compute: half, clip: true}\nprofiles: [{precision: {compute: float32}}]",
        "devices: [CPU, cuda, cuda:1, ' xpu:0', mps, npu:0]",
        "backend: mine\ndevices: [fpga:1]",
        "backend: CPU\nprofiles: [{}, {}]",
        "profiles: [{input_sets: [[{dtype: int8, shape: [a, a]}], [{dtype: int8, shape: [a, b]}]]}]",
        "glow: {write_to_onnx: true, randomize_constants: true}",
        "glow: {num_devices: 4, available_devices: [0, 3], saturate_host: true, saturate_k_devices: 2}",
    ],
)
def test_sound_settings_get_no_diagnostic(found, text):
    assert found(text) == []


@pytest.mark.parametrize(
    ("entry", "code", "hint"),
    [
        ("aten::gleu", "misspelt-op", "aten::gelu?"),
        ("aten::GELU", "misspelt-op", "aten::gelu?"),
        ("aten::layernorm", "misspelt-op", "aten::layer_norm?"),
        ("aten::add.tensor", "misspelt-op", "aten::add.Tensor?"),
        ("atne::add", "misspelt-op", "aten::add?"),
        ("aten::hyperbolic_widget", "unfamiliar-op", ""),
        ("aten::gelu.Widget", "unfamiliar-op", "default"),
        ("gelu", "bad-op-name", "aten::gelu"),
        ("aten:gelu", "bad-op-name", "aten::gelu"),
        ("torch.nn.functional.gelu", "bad-op-name", "aten::gelu"),
        ("nn.LayerNorm", "bad-op-name", "module_class: LayerNorm"),
        ("encoder.layer", "bad-op-name", "module:"),
        ("'aten::*'", "bad-op-name", "wildcard"),
        ("{}", "bad-selector", ""),
        ("{module: 'layers[0]'}", "bad-selector", "dots"),
        ("{module_class: 'T5*'}", "bad-selector", ""),
    ],
)
@pytest.mark.parametrize(
    "where", ["fusion: {blocklist: [E]}", "profiles: [{precision: {compute: half, keep_fp32: [E]}}]"]
)
def test_a_bad_selector_is_told_what_to_write(write, where, entry, code, hint):
    [fault] = faults(write("backend: eager\n" + where.replace("E", entry)))
    assert (fault.code, fault.severity) == (code, "warning" if code == "unfamiliar-op" else "error")
    assert hint in (fault.hint or "")


@pytest.mark.parametrize(
    ("entries", "code"),
    [
        ("aten::add, torch.ops.aten.add", "repeated"),
        ("aten::add, aten::add.Tensor", "covered"),
        ("aten::add, {op: aten::add, module: a}", "covered"),
        ("{module: a}, {module: a.b, node: c}", "covered"),
        ("{module: 'a.*'}, {module: a.b.c}", "covered"),
        ("{module: a}, {module: 'a.**.c'}", "covered"),
        ("{node: 'add*'}, {node: add_1}", "covered"),
        ("{module_class: A}, {module_class: lib.A}", "covered"),
    ],
)
def test_an_entry_that_adds_nothing_is_a_warning(found, entries, code):
    assert found(f"fusion: {{blocklist: [{entries}]}}") == [f"warning {code}-selector fusion.blocklist[1]"]


@pytest.mark.parametrize(
    ("device", "hint"),
    [
        ("gpu:1", "cuda:1"),
        ("GPU", "cuda:0"),
        ("0", "cuda:0"),
        ("cuda0", "cuda:0"),
        ("cuda: 0", "cuda:0"),
        ("cuda:00", "cuda:0"),
        ("cuda:256", "127"),
        ("cuda:-1", "127"),
        ("cpu:3", "cpu"),
        ("'cuda:0,1'", "own entry"),
        ("auto", "any"),
        ("cdua:0", "cuda"),
        ("''", ""),
    ],
)
def test_a_bad_device_is_told_what_to_write(write, device, hint):
    [fault] = faults(write(f"backend: eager\ndevices:\n  - {device}"))
    assert (fault.code, fault.path, fault.line) == ("bad-device", "devices[0]", 3)
    assert hint in fault.hint


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fusion: {start_index: 3, end_index: 3}", "error empty-index-range fusion.end_index"),
        ("fusion: {end_index: 0}", "error empty-index-range fusion.end_index"),
        ("fusion: {min_group_size: 3, max_group_size: 2}", "error min-above-max fusion.min_group_size"),
        ("precision: {clip: true}", "warning no-effect precision.clip"),
        ("precision: {compute: bf16, clip: true}", "warning no-effect precision.clip"),
        ("precision: {keep_fp32: [aten::add]}", "warning no-effect precision.keep_fp32"),
        ("precision: {keep_io_types: false}", "warning no-effect precision.keep_io_types"),
        ("profiles: [{precision: {clip: true}}]", "warning no-effect profiles[0].precision.clip"),
        (
            "precision: {compute: half, keep_fp32: [{module: '**'}]}",
            "warning contradiction precision.keep_fp32[0]",
        ),
        ("glow: {convert_fused_to_fp16: true}", "warning no-effect glow.convert_fused_to_fp16"),
        ("glow: {convert_constants_to_fp16: false}", "warning no-effect glow.convert_constants_to_fp16"),
        (
            "precision: {compute: half}\nglow: {convert_placeholders_to_fp16: false}",
            "warning no-effect glow.convert_placeholders_to_fp16",
        ),
        (
            "precision: {compute: half}\n"
            "glow: {convert_fused_to_fp16: on, enable_convert_8bit_fused_to_fp32: on}",
            "warning contradiction glow.enable_convert_8bit_fused_to_fp32",
        ),
        ("devices: [cuda, cuda:0]", "error repeated-device devices[1]"),
        ("devices: []", "error bad-value devices"),
        ("profiles: [{devices: [cpu, any]}]", "error any-with-devices profiles[0].devices[1]"),
        ("replicas: 5000", "error too-many-replicas replicas"),
        ("glow: {num_devices: 0}", "error glow-devices glow.num_devices"),
        ("glow: {num_devices: 2, scan_devices: true}", "warning no-effect glow.num_devices"),
        ("glow: {num_devices: 2, available_devices: [0, 2]}", "error glow-devices glow.available_devices[1]"),
        ("glow: {available_devices: [1]}", "warning glow-devices glow.available_devices[0]"),
        ("glow: {available_devices: [0, 0]}", "warning repeated-device glow.available_devices[1]"),
        ("glow: {saturate_k_devices: 2}", "warning no-effect glow.saturate_k_devices"),
        (
            "glow: {num_devices: 2, saturate_host: true}\nprofiles: [{glow: {saturate_k_devices: 3}}]",
            "warning glow-devices profiles[0].glow.saturate_k_devices",
        ),
        ("glow: {write_to_onnx: true}", "error dumps-true-weights glow.write_to_onnx"),
        ("backend: CPU\nglow: {enable_debug_fuser: true}\nprofiles: [{}]", "warning no-effect profiles"),
        (
            f"profiles: [{{name: a}}, {{name: a, input_sets: [[{X}]]}}]",
            "error repeated-profile profiles[1].name",
        ),
        ("profiles: [{}, {}]", "error repeated-signature profiles[1]"),
        (
            "profiles: [{input_sets: [[{dtype: int8, shape: [a]}]]},"
            " {input_sets: [[{dtype: int8, shape: [b]}]]}]",
            "error repeated-signature profiles[1].input_sets[0]",
        ),
        (
            f"profiles: [{{input_sets: [[{X}], [{X}, {X}]]}}]",
            "error unequal-input-sets profiles[0].input_sets[1]",
        ),
    ],
)
def test_each_rule_reports_its_fault_alone(found, text, expected):
    assert found(text) == [expected]


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ("dtype: qint8, shape: [], offset: 0", "error bad-quantisation .scale"),
        ("dtype: qint8, shape: [], scale: 1", "error bad-quantisation .offset"),
        ("dtype: quint8, shape: [], scale: 1, offset: -1", "error bad-quantisation .offset"),
        ("dtype: qint8, shape: [], scale: 0, offset: 0", "error bad-value .scale"),
        ("dtype: float32, shape: [], scale: 1", "error bad-quantisation .scale"),
        ("dtype: float23, shape: []", "error bad-value .dtype"),
        ("dtype: int, shape: []", "error bad-value .dtype"),
        ("dtype: bool, shape: 1x3", "error wrong-type .shape"),
        ("dtype: bool, shape: [0]", "warning bad-shape .shape"),
        *(
            (f"dtype: bool, shape: [1, {size}]", "error bad-shape .shape[1]")
            for size in ("-1", "~", "true", "2.0", "'3x'")
        ),
    ],
)
def test_a_bad_input_is_reported_at_its_key(found, tensor, expected):
    reported = found(f"profiles: [{{input_sets: [[{{{tensor}}}]]}}]")
    assert [each.replace("profiles[0].input_sets[0][0]", "") for each in reported] == [expected]


def test_a_profile_overrides_sections_by_key_and_the_rest_whole():
    top = {"backend": "x", "backend_options": {"a": 1}, "precision": {"compute": "half", "clip": True}}
    profile = {"backend_options": {"b": 2}, "precision": {"clip": False}}
    applied = CompileSpec.from_dynamic({**top, "profiles": [profile]}).for_profile(0)
    assert (applied.backend_options, applied.precision.compute, applied.precision.clip) == (
        {"b": 2},
        "float16",
        False,
    )


def test_the_catalogue_is_what_the_script_makes_from_torch():
    torch = pytest.importorskip("torch")
    shipped = (ROOT / "compilespec/spec/aten_ops.txt").read_text("utf-8")
    if f"torch {torch.__version__.partition('+')[0]}," not in shipped.splitlines()[0]:
        pytest.skip("the catalogue is of another torch")
    assert runpy.run_path(str(ROOT / "scripts/generate_op_catalogue.py"))["catalogue_text"]() == shipped


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        (
            "glow: {apl_num_parallel_chunks: 2, apl_parallelization_alg: X}",
            ["glow.apl_parallelization_alg", "glow.apl_num_parallel_chunks"],
        ),
        ("glow: {apl_num_parallel_chunks: 2, use_dag_optimizer: true}", []),
        ("glow: {backend_options_file: a.yaml}\nbackend_options: {a: b}", ["backend_options"]),
        (
            "glow: {backend_options_file: a.yaml}\nbackend_options: {a: b}\nprofiles: [{}]",
            ["glow.backend_options_file"],
        ),
        ("glow: {backend_options_file: a.yaml}", []),
    ],
)
def test_glow_reads_one_source_of_options_and_apl_settings_only_with_its_optimiser(found, text, paths):
    assert found(f"backend: NNPI\n{text}") == [f"warning no-effect {path}" for path in paths]


def test_options_over_a_glow_spec_whose_profiles_all_replace_them_have_no_effect(write):
    write((ROOT / "tests/data/released/v0/compilation_spec.json").read_bytes(), "glow.json")
    path = write("extends: glow.json\nbackend_options:\n  mine: '1'")
    found = [each for each in faults(path) if each.path == "backend_options"]
    assert [(each.code, each.file, each.line) for each in found] == [("no-effect", str(path), 2)]
