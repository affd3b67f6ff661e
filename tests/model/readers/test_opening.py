import json
import pickle
import random
import struct
import zipfile

import pytest

from compilespec.core.diagnostics import SpecError
from compilespec.model.checks import check_model
from compilespec.model.readers.opening import read_model
from compilespec.model.readers.pt2 import container
from compilespec.model.starter import starter_spec
from compilespec.model.summary import summarize
from compilespec.spec.compile_spec import CompileSpec
from support.models import DATA, archive, edit_program, repack


def refusal(path):
    with pytest.raises(SpecError) as caught:
        summarize(read_model(path))
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.file == str(path)
    return diagnostic


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\x14\0\0\0ORTM", ".ort format"),
        (pickle.dumps({"weight": 1}, protocol=2), "pickle"),
        (struct.pack("<Q", 64) + b'{"weight": {}}', "safetensors"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"backend: eager\n", "text"),
        (bytes(range(256)), "unknown"),
        (["net/data.pkl", "net/constants.pkl", "net/code/__torch__.py"], "TorchScript"),
        (["net/data.pkl", "net/data/0"], "state dict"),
        (["net/archive_format", "net/data/aotinductor/model/a.so"], "AOTInductor"),
        (["net/archive_format", "net/models/encoder.json", "net/models/decoder.json"], "decoder, encoder"),
        (["holiday.jpg"], "zip"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(content, what, tmp_path):
    path = tmp_path / "model.pt2"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        with zipfile.ZipFile(path, "w") as packed:
            for name in content:
                packed.writestr(name, "")
    diagnostic = refusal(path)
    assert diagnostic.code == "not-a-model"
    assert what in diagnostic.message


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert refusal(tmp_path / "absent.pt2").code == "unreadable-model"
    assert refusal(tmp_path).code == "not-a-model"


@pytest.mark.parametrize("version", ["2.1", "2.3"])
def test_an_archive_from_before_torch_2_4_is_too_old(version):
    assert refusal(DATA / "pt2-legacy" / f"torch{version}_linear.pt2").code == "model-version"


def test_a_later_minor_schema_is_read_and_a_later_major_is_not(tmp_path):
    def versioned(**version):
        return edit_program(
            archive("cnn"), tmp_path / "m.pt2", lambda program: program["schema_version"].update(version)
        )

    assert read_model(versioned(minor=99)).graph.nodes
    assert refusal(versioned(major=9)).code == "model-version"


@pytest.mark.parametrize("version", ["2.4", "2.8", "2.13"])
@pytest.mark.parametrize("share", [0.001, 0.3, 0.6, 0.999])
def test_a_truncated_archive_is_damaged(version, share, tmp_path):
    content = archive("dtypes", version).read_bytes()
    path = tmp_path / "m.pt2"
    path.write_bytes(content[: int(len(content) * share)])
    assert refusal(path).code == "damaged-model"


def test_a_short_weight_is_found_only_when_it_is_read(tmp_path):
    path = repack(
        archive("cnn"), tmp_path / "m.pt2", lambda name, data: data[:4] if "weight_0" in name else data
    )
    assert read_model(path).weights
    assert refusal(path).code == "damaged-model"


def test_an_oversized_graph_is_refused_from_its_declared_size(tmp_path):
    path = tmp_path / "m.pt2"
    with zipfile.ZipFile(path, "w") as packed:
        packed.writestr("serialized_exported_program.json", "{}")
        packed.filelist[0].file_size = container.MAX_DOCUMENT_BYTES + 1
    assert refusal(path).code == "model-too-large"


@pytest.mark.parametrize(
    "change",
    [
        {"target": "getitem"},
        {"inputs": [{"name": "self", "arg": {"as_tensor": {"name": "add"}}}]},
        {"outputs": [{"as_tensor": {"name": "x"}}]},
    ],
)
def test_a_graph_that_could_not_run_is_damaged(change, tmp_path):
    def edit(program):
        program["graph_module"]["graph"]["nodes"][0].update(change)

    assert refusal(edit_program(archive("cond"), tmp_path / "m.pt2", edit)).code == "damaged-model"


def test_json_nested_without_end_is_damage(tmp_path):
    path = repack(
        archive("cnn"), tmp_path / "m.pt2", lambda name, data: "[" * 10**6 if "models/" in name else data
    )
    assert refusal(path).code == "damaged-model"


ODD_VALUES = [None, True, -1, 0, 2**40, 10**400, 1.5, "", "x", "s0**s0**s0", [], {}, [[]], {"as_int": -3}]
SPEC = {"backend": "eager", "precision": {"compute": "float16"}, "fusion": {"blocklist": ["aten::add"]}}


def spoil(data, rng):
    places = []
    pending = [data]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])
    holder, key = rng.choice(places)
    holder[key] = rng.choice(ODD_VALUES)


@pytest.mark.parametrize(
    ("name", "version"), [("cond", "2.13"), ("dynamic", "2.7"), ("views", "2.9"), ("views", "2.8")]
)
def test_spoilt_archives_give_a_result_or_a_spec_error(name, version, tmp_path):
    rng = random.Random(0)
    spec = CompileSpec.from_dynamic(SPEC)

    def change(member, data):
        if member.endswith(".json") and rng.random() < 0.6:
            document = json.loads(data)
            spoil(document, rng)
            return json.dumps(document)
        if member.endswith(".pt") and data:
            position = rng.randrange(len(data))
            return data[:position] + rng.randbytes(1) + data[position + 1 :]
        return data

    outcomes = set()
    for _ in range(100):
        try:
            model = read_model(repack(archive(name, version), tmp_path / "m.pt2", change))
            json.dumps(summarize(model), allow_nan=False)
            check_model(spec, model)
            starter_spec(model)
            outcomes.add("read")
        except SpecError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
