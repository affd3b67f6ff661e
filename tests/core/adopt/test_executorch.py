"""ExecuTorch's own settings class and files, as they are installed. OmegaConf is the judge."""

import copy
import dataclasses
import importlib.util
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import compilespec
from support.faults import brief, faults

config = pytest.importorskip("executorch.extension.llm.export.config.llm_config")
HOME = Path(importlib.util.find_spec("executorch").submodule_search_locations[0])
FILES = sorted(HOME.glob("examples/models/*/config/*.yaml"))


def test_there_are_files_to_judge_by():
    assert len(FILES) > 10


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("error::compilespec.SpecWarning")
def test_each_file_gives_what_omegaconf_gives(path, monkeypatch, tmp_path):
    for name in ("LORA_ADAPTER_CHECKPOINT", "LORA_ADAPTER_CONFIG"):
        monkeypatch.setenv(name, name.lower())
    # OmegaConf refuses a section with nothing in it.
    given = {key: each for key, each in OmegaConf.load(path).items() if each is not None}
    try:
        expected = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(config.LlmConfig), given))
    except (KeyError, ValueError):  # Some have `=` for a colon.
        assert faults(path, config.LlmConfig, interpolate=True)[0].path.startswith("base")
        return
    loaded = compilespec.load(path, cls=config.LlmConfig, interpolate=True)
    assert repr(loaded) == repr(expected)
    compilespec.save(loaded, tmp_path / "out.yaml")
    assert len((tmp_path / "out.yaml").read_text().splitlines()) <= len(path.read_text().splitlines())
    assert compilespec.load(tmp_path / "out.yaml", cls=config.LlmConfig) == expected


def test_its_own_checks_are_located(write):
    found = faults(write("debug: {verbose: true}\nexport: {max_seq_length: 512}"), config.LlmConfig)
    assert (brief(found), found[0].line) == ([("bad-value", "export")], 2)


def test_the_gate_passes_a_bare_bump_and_finds_a_changed_default():
    class Bumped(config.LlmConfig):
        bc_version = 2
        migrations = {1: copy.copy}  # noqa: RUF012

    @dataclasses.dataclass
    class CoreML(config.CoreMLConfig):
        ios: int = 17

    @dataclasses.dataclass
    class Backends(config.BackendConfig):
        coreml: CoreML = dataclasses.field(default_factory=CoreML)

    @dataclasses.dataclass
    class Planted(Bumped):
        backend: Backends = dataclasses.field(default_factory=Backends)

    released = compilespec.json_schema(config.LlmConfig)
    for cls, expected in (Bumped, []), (Planted, [("backend.coreml.ios", "changed-default")]):
        breaks = [each for each in compilespec.compat(released, cls) if each.breaking and not each.covered]
        assert [(each.path, each.kind) for each in breaks] == expected
