from pathlib import Path
from typing import ClassVar

import pytest

import compilespec
from compilespec import Settings, SpecWarning


class Service(Settings):
    bc_version = 2
    migrations: ClassVar = {1: lambda old: old.default("size", 8)}

    name: str
    size: int = 32


@pytest.mark.parametrize(("given", "upgraded"), [(".", ["base", "big", "top"]), ("base.yaml", ["base"])])
def test_a_folder_or_a_lone_base_is_upgraded_with_each_meaning_kept(write, monkeypatch, given, upgraded):
    write("name: a\n", "base.yaml")
    write("size: 64\n", "big.yaml")
    write("services: {}\n", "compose.yaml")
    top = write("extends: [big.yaml, base.yaml]\n", "top.yaml")
    monkeypatch.chdir(top.parent)
    with pytest.warns(SpecWarning, match="default-withheld"):
        assert compilespec.upgrade(given, cls=Service) == [Path(f"{each}.yaml") for each in upgraded]
    assert compilespec.load(top, cls=Service).size == 64
