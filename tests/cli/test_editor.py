"""The schema for editors, as jsonschema reads it. benchmarks/editor.py asks a real language server."""

import functools
import json
import random
import re
import sys

import jsonschema
import pytest
import yaml

import compilespec
from compilespec.api.editor import editor_schema
from compilespec.core.text.text_file import TextFile
from compilespec.model.readers.opening import read_model
from support.faults import ROOT
from support.sweeps import sample_sizes

MODEL = ROOT / "examples/model.pt2"
CASES = yaml.safe_load((ROOT / "benchmarks/editor_cases.yaml").read_text())
OPS = ["aten::gelu", "aten.linear.default", "torch.ops.aten.add", "aten::brand_new", "onnx.MatMul", "my::op"]
SELECTORS = [
    *OPS,
    *({"op": each} for each in OPS),
    *({"module": each} for each in ("layers", "layers.0.mlp", "layers.*", "**.mlp", "lay*.0", "**")),
    *({"module_class": each} for each in ("Linear", "torch.nn.Linear", "linear.Linear")),
    {"node": "linear*", "op": None},
]
INPUT = {"name": "input_ids", "dtype": "int64", "shape": ["batch", 8]}
VALUES = {
    "bc_version": [1],
    "backend": ["onnxruntime", "ONNX-Runtime", "open_vino", "eager", "Interpreter"],
    "backend_options": [{"intra_op_num_threads": 1}, {"session.new_entry": "1"}, {"gone": None}],
    "backend_options.providers": [["CPUExecutionProvider"], [{"CPUExecutionProvider": None}], ["Unheard"]],
    "extends": ["base.yaml", ["base.yaml"], []],
    "devices": [["cpu"], ["cpu:0"], ["cuda", "cuda:1"], ["any"], ["xpu:0"]],
    "replicas": [2, "0x2"],
    "lazy": [True, "yes", "off"],
    "tolerance": [0.01, "1e-2", 1],
    "metric": ["cosine", "top1"],
    "verify.outputs": [["output_0"], ["out*"]],
    "padding.mask": ["input_ids"],
    "precision.compute": ["float16", "fp16", "torch.half", "np.float32", "numpy.single"],
    "precision.keep_io_types": [False, "no"],
    "precision.keep_fp32": [[each] for each in SELECTORS],
    "quantization": [{"weights": "int8", "activations": "dynamic"}],
    "fusion.blocklist": [[each] for each in SELECTORS],
    "fusion.max_group_size": [5],
    "axes": [{"batch": {"min": 1, "max": 8}}],
    "profiles": [
        [{"input_sets": [[INPUT | other]], "axes": {"batch": {"typical": 2}}}]
        for other in ({}, {"name": "*"}, {"dtype": "torch.long"})
    ]
    + [[{"precision": {"compute": "half", "keep_io_types": "on"}, "devices": ["cpu"], "replicas": 2}]],
    "glow": [{"dump_glow_dag": "on", "available_devices": [0, 1]}],
}


@functools.cache
def validator(backend="onnxruntime", model=MODEL):
    schema = json.loads(json.dumps(editor_schema(backend, model and read_model(model))))
    return jsonschema.Draft202012Validator(schema)


def flagged(text):
    return not validator().is_valid(yaml.safe_load(re.sub(r": (yes|on)\b", r": '\1'", text)))  # as YAML 1.2


def errors(path, model=MODEL):
    return [each for each in compilespec.validate(path, model) if each.severity == "error"]


def test_it_flags_most_common_mistakes_and_no_other_spelling(write):
    write("backend: onnxruntime", "base.yaml")
    found = {}
    for kind, cases in CASES.items():
        texts = [
            each if re.search("(?m)^backend:", each) else f"backend: onnxruntime\n{each}" for each in cases
        ]
        assert {bool(errors(write(each))) for each in texts} == {kind == "mistakes"}
        found[kind] = list(map(flagged, texts))
    assert found == {"mistakes": [True] * 10 + [False] * 2, "spellings": [False] * 15}


def respelt(value, chance):
    if isinstance(value, dict):
        hyphens = {key: re.sub("_", lambda _: chance.choice("___-"), key) for key in value}
        return {hyphens[k]: None if chance.random() < 0.1 else respelt(v, chance) for k, v in value.items()}
    if isinstance(value, list):
        return [respelt(each, chance) for each in value]
    if isinstance(value, str):
        return chance.choice([value] * 4 + [value.upper(), value.title(), f" {value} "])
    return chance.choice([value] * 3 + [str(value)])


@sample_sizes(quick=150, swept=10_000)
def test_it_flags_nothing_that_loads_and_fits_the_backend_and_the_model(size, write):
    write("backend: onnxruntime", "base.yaml")
    chance, accepted = random.Random(0), 0
    for _ in range(size):
        data = {"backend": "onnxruntime"}
        for path in sorted(chance.sample(list(VALUES), 2)):
            section, _, key = path.partition(".")
            value = chance.choice(VALUES[path])
            data[section] = {key: value} if key else value
        data = respelt(data, chance)
        path = write(json.dumps(data), "spec.json")
        if not errors(path, None):
            accepted += 1
            validator("onnxruntime", None).validate(data)
            assert validator().is_valid(data) or errors(path), data
    assert accepted > size / 2


@sample_sizes(quick=1, swept=50)
def test_each_op_that_it_flags_without_a_model_fails_to_load(size):
    pattern = validator("eager", None).schema["$defs"]["Op"]["anyOf"][-1]["pattern"]
    groups = re.findall(r"(aten|onnx)::\(\?:[^|]*\|([\w|]+)\)", pattern)
    names = [f"{space}::{name}" for space, names in groups for name in names.split("|")[:size]]
    typos = [name for name in (*names, "aten::layernorm", "aten::GELU") if not re.search(pattern, name)]
    assert len(typos) > 15
    for name in typos:
        spec = compilespec.from_dynamic({"backend": "eager", "fusion": {"blocklist": [name]}})
        assert [each.code for each in compilespec.validate(spec)] == ["misspelt-op"], name


def test_fragments_the_examples_and_glows_documents_are_not_flagged():
    assert not flagged("precision: {clip: true}\nbackend_options: {intra_op_num_threads: 1}")
    for path in (*(ROOT / "examples").glob("*.yaml"), ROOT / "examples/glow.json"):
        validator("onnxruntime", None).validate(TextFile.read(path).parse()[0])


@pytest.mark.parametrize(
    ("backend", "model"), [(None, ROOT / "examples/model.onnx"), ("openvino", MODEL), ("executorch", None)]
)
def test_it_is_a_valid_schema_with_the_names_to_complete(backend, model):
    schema = validator(backend, model).schema
    jsonschema.Draft202012Validator.check_schema(schema)
    names = {"openvino": "NUM_STREAMS", "executorch": "per_op_mode", None: "onnx::MatMul"}[backend], "cpu"
    for name in (*names, *(("input_ids", "layers.*.mlp") if model else ("aten::gelu",))):
        assert f'"{name}"' in json.dumps(schema)


def test_a_plug_ins_options_and_devices_are_offered():
    class Options(compilespec.Settings):
        precision: compilespec.Precision = compilespec.Precision()

    members = dict.fromkeys(("requires", "precisions", "version", "find_devices", "compile"), ())
    members |= {"arrays": "numpy", "devices": ("local-task",), "options": Options}
    compilespec.register_backend("mine", type("Mine", (), members))
    check = validator("mine", None)
    assert check.is_valid({"devices": ["local-task"], "backend_options": {"precision": {"clip": "yes"}}})
    assert not check.is_valid({"backend": "mine", "devices": ["cpu"]})
    assert check.schema["$defs"]["Options"]["anyOf"][0]["title"] == "Options"


def test_a_backend_whose_options_cannot_be_listed_is_said_to_be_so(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "compilespec.runtime.torch.private", None)  # as without torch
    result = cli("schema", "--backend", "inductor")
    assert "[options-unchecked]" in result.stderr and "Options" not in json.loads(result.stdout)["$defs"]
    assert "did you mean" in cli("schema", "--backend", "onxruntime").stderr
    assert cli("schema", "build", "--backend", "eager").exit_code == 2


def test_init_writes_a_spec_that_points_at_its_schema_and_replaces_nothing(cli, tmp_path):
    spec = tmp_path / "my #1.yaml"
    assert cli("init", MODEL, "-o", spec, "--schema").exit_code == 0
    name = re.match(r"# yaml-language-server: \$schema=(\S+)\n", text := spec.read_text())[1]
    assert json.loads((tmp_path / name).read_text()) == validator().schema and not flagged(text)
    assert compilespec.load(spec).model == MODEL and compilespec.validate(tmp_path) == []
    spec.write_text("backend: eager")
    assert (cli("init", "-o", spec).exit_code, spec.read_text()) == (1, "backend: eager")
    assert [cli("init", *flags).exit_code for flags in (["--schema"], ["-o", tmp_path / "a.json"])] == [2, 2]
