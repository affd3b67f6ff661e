import copy
import os
import pickle

import jsonschema
import pytest
import yaml
from hypothesis import given

import compilespec
from compilespec import CompileSpec, Precision, PrecisionOverrides, Profile
from compilespec.core.load.layers import read_settings
from compilespec.core.text.writing import flow_yaml
from compilespec.core.text.yaml_reader import parse_yaml
from support import strategies
from support.faults import brief, refusal

SCHEMA = jsonschema.Draft202012Validator(CompileSpec.json_schema())
SPEC = CompileSpec(backend="eager")


@given(strategies.specs)
def test_a_spec_survives_plain_data_pickle_and_copying(spec):
    for twin in (
        CompileSpec.from_dynamic(spec.to_dynamic()),
        pickle.loads(pickle.dumps(spec)),
        copy.deepcopy(spec),
    ):
        assert (twin, hash(twin), twin.fingerprint()) == (spec, hash(spec), spec.fingerprint())
    SCHEMA.validate(spec.to_dynamic())


@pytest.mark.parametrize("name", ["spec.yaml", "spec.json"])
@given(spec=strategies.specs)
def test_what_save_writes_loads_back_equal_and_passes_the_schema(tmp_path, name, spec):
    compilespec.save(spec, tmp_path / name)
    loaded, _ = read_settings(CompileSpec, tmp_path / name, rules=lambda _: ())
    assert (loaded, loaded.fingerprint()) == (spec, spec.fingerprint())
    if name.endswith("yaml"):  # Tools that read YAML 1.1 see the same data.
        as_1_1 = yaml.safe_load((tmp_path / name).read_bytes())
        assert CompileSpec.from_dynamic(as_1_1) == spec
        SCHEMA.validate(as_1_1)


@given(strategies.values)
def test_a_value_on_one_line_stays_that_value(value):
    line = flow_yaml(value)
    assert len(line.splitlines()) == 1
    assert parse_yaml(f"a: {line}  # note").data == {"a": value}


def test_only_the_version_and_what_differs_is_saved(tmp_path):
    profile = Profile(precision=PrecisionOverrides(compute="float32"), backend_options={})
    spec = CompileSpec(backend="eager", precision=Precision(compute="half"), profiles=(profile,))
    compilespec.save(spec, tmp_path / "spec.yaml")
    assert yaml.safe_load((tmp_path / "spec.yaml").read_text()) == {
        "bc_version": 1,
        "backend": "eager",
        "precision": {"compute": "float16"},
        "profiles": [{"precision": {"compute": "float32"}, "backend_options": {}}],
    }


def test_a_failed_write_leaves_the_old_file_and_nothing_else(write, monkeypatch):
    path = write("backend: old\n")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert brief(refusal(compilespec.save, SPEC, path)) == [("cannot-write", "")]
    assert (path.read_text(), list(path.parent.iterdir())) == ("backend: old\n", [path])


def test_saving_keeps_links_and_permissions(write, tmp_path):
    target, link = write("backend: old\n"), tmp_path / "link with é.yaml"
    target.chmod(0o600)
    link.symlink_to(target)
    compilespec.save(SPEC, link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, compilespec.load(target)) == (True, 0o600, SPEC)


def test_a_place_that_takes_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "absent" / "spec.yaml", tmp_path / "pipe"):
        assert brief(refusal(compilespec.save, SPEC, path)) == [("cannot-write", "")]


@pytest.mark.parametrize("name", ["spec.yaml", "spec.json"])
@pytest.mark.parametrize("value", [10**200, "\ud800"])
def test_what_could_not_be_read_back_is_not_written(tmp_path, name, value):
    refusal(lambda: compilespec.save(CompileSpec(backend="x", backend_options={"a": value}), tmp_path / name))
    assert list(tmp_path.iterdir()) == []


def test_glows_documents_are_saved_as_glow_writes_them(tmp_path):
    spec = CompileSpec.from_dynamic(
        {"backend": "x", "profiles": [{"input_sets": [[{"dtype": "bool", "shape": []}]]}]}
    )
    document = compilespec.to_glow(spec, compilespec.glow.CompilationSpec)
    compilespec.save(document, tmp_path / "spec.json")
    assert compilespec.load(tmp_path / "spec.json", cls=type(document)) == document
