"""The gate. At each release: compilespec schema --cls settings:App > schemas/vN.json"""

from pathlib import Path

import pytest
from settings import App

import compilespec


@pytest.mark.parametrize("released", sorted(Path(__file__).with_name("schemas").glob("*.json")), ids=str)
def test_the_files_of_every_release_keep_their_meaning(released):
    assert [each for each in compilespec.compat(released, App) if each.breaking and not each.covered] == []
