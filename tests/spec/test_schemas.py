import json

import jsonschema
import pytest

from compilespec import CompileSpec, SpecError, glow
from compilespec.core.text.text_file import TextFile
from support.faults import ROOT


def validator(name):
    schema = json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text("utf-8"))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("name", ["spec", "glow-loader", "glow-spec"])
def test_the_schemas_are_up_to_date(cli, name):
    path = f"schemas/{name}.schema.json"
    assert (ROOT / path).read_text("utf-8") == cli("schema", name).stdout, (
        f"run: compilespec schema {name} > {path}"
    )


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_passes_the_schema(path):
    validator("spec").validate(TextFile.read(path).parse()[0])


@pytest.mark.parametrize(
    ("data", "is_valid"),
    [
        ({"precision": None, "replicas": None, "fusion": {"blocklist": None}}, True),
        ({"precision": {"compute": "fp16"}}, True),
        ({"fusion": {"blocklist": ["aten::add", {"module": "a"}]}}, True),
        ({"backend": None}, False),
        ({"bc_version": 2}, False),
        ({"replica": 1}, False),
        ({"replicas": 0}, False),
        ({"replicas": "one"}, False),
        ({"replicas": True}, False),
        ({"lazy": 1}, False),
        ({"devices": "cpu"}, False),
        ({"devices": [0]}, False),
        ({"precision": {"compute": "int8"}}, False),
        ({"fusion": {"blocklist": [{"modul": "a"}]}}, False),
        ({"fusion": {"blocklist": [{}]}}, False),
        ({"glow": {"dumpGlowDag": True}}, False),
        ({"profiles": [{"lazy": True}]}, False),
        ({"profiles": [{"precision": {"compute": 16}}]}, False),
        ({"profiles": [{"input_sets": [[{"dtype": "bool"}]]}]}, False),
        ({"profiles": [{"input_sets": [[{"dtype": "bool", "shape": [-1]}]]}]}, False),
    ],
)
def test_the_schema_and_the_loader_agree(data, is_valid):
    data = {"backend": "eager", **data}
    try:
        loads = bool(CompileSpec.from_dynamic(data))
    except SpecError:
        loads = False
    assert (validator("spec").is_valid(data), loads) == (is_valid, is_valid)


def test_the_backend_is_required_unless_a_base_can_give_it():
    assert [validator("spec").is_valid(data) for data in ({}, {"extends": "base.yaml"})] == [False, True]


@pytest.mark.parametrize(
    ("name", "cls"), [("glow-loader", "GlowPyTorchLoaderSettings"), ("glow-spec", "CompilationSpec")]
)
def test_glows_schemas_agree_with_glow(name, cls):
    cases = map(json.loads, (ROOT / "tests/data/glow/vectors.jsonl").read_text("utf-8").splitlines())
    check = validator(name)
    differing = [
        c["id"]
        for c in cases
        if c["class"] == cls and "quirk" not in c and check.is_valid(c["input"]) != c["accepted"]
    ]
    # JSON Schema cannot tell 1.0 from 1, nor count a list's entries in pairs.
    beyond = ("maxFusionMergeSize", "replicationCount", "apl_num_parallel_chunks", "map/odd")
    assert [case for case in differing if not case.endswith(beyond)] == []


@pytest.mark.parametrize("cls", [CompileSpec, glow.LoaderSettings, glow.CompilationSpec])
def test_every_setting_is_described(cls):
    def undescribed(schema):
        if isinstance(schema, dict):
            for key, entry in schema.get("properties", {}).items():
                if not key.startswith("_") and "description" not in entry:
                    yield key
        for inner in (
            schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
        ):
            yield from undescribed(inner)

    assert list(undescribed(cls.json_schema())) == []
