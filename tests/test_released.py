"""What a release stored or promised keeps working."""

import json

import pytest

import compilespec
from compilespec import CompileSpec, glow
from support.faults import ROOT

RELEASED = ROOT / "tests/data/released"
ADVICE = """This change breaks files that users have stored. Undo it, or raise bc_version, add a
migration from the old version, and add a folder for the new one to tests/data/released.
See docs/versions.md."""


def contains(whole, part):
    """Later releases may add settings."""
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("expected", sorted(RELEASED.glob("*/*.expected.json")), ids=lambda path: path.name)
def test_released_files_load_with_their_meaning(expected):
    [path] = set(expected.parent.glob(expected.name.replace("expected.json", "*"))) - {expected}
    spec, recorded = compilespec.load(path), json.loads(expected.read_text())
    assert spec == CompileSpec.from_dynamic(recorded), ADVICE
    assert recorded["bc_version"] != CompileSpec.bc_version or contains(spec.to_dynamic(), recorded), ADVICE


@pytest.mark.parametrize(
    ("name", "cls"),
    [("spec", CompileSpec), ("glow-loader", glow.LoaderSettings), ("glow-spec", glow.CompilationSpec)],
)
def test_no_class_breaks_its_released_schema(name, cls):
    schema = RELEASED / f"v{cls.bc_version}" / f"{name}.schema.json"
    assert schema.exists(), f"copy schemas/{name}.schema.json and some specs to {schema.parent}"
    assert [change for change in compilespec.compat(schema, cls) if change.breaking] == [], ADVICE


def test_each_version_has_its_folder():
    assert {path.name for path in RELEASED.glob("v*")} == {f"v{n}" for n in range(CompileSpec.bc_version + 1)}


def test_a_released_fingerprint_stays():
    assert (
        compilespec.load(RELEASED / "v1/every_key.yaml").fingerprint()
        == "a67f321079a35939693bece58df0f3263a5d8c4d46b467b598b307968e529bff"
    )
