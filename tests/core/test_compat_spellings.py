from typing import Literal

import pytest

import compilespec
from support.formats import format_with, section_with

MODE = Literal["fast", "slow"], "slow"


@pytest.mark.parametrize("is_inside_what_moved", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "right", "wrong"),
    [
        (MODE, (bool, False), lambda mode: mode.lower() == "fast", lambda mode: mode == "fast"),
        (
            (bool, False),
            MODE,
            lambda a: "fast" if a in (True, "on") else "slow",
            lambda a: "fast" if a else "slow",
        ),
    ],
)
def test_a_conversion_must_know_each_spelling(old, new, right, wrong, is_inside_what_moved):
    before, after = section_with({"a": old}), section_with({"b": new})
    home = "moved" if is_inside_what_moved else "part"

    def uncovered(convert):
        migrations = {1: lambda old: old.move("part.a", "part.b", convert).move("part", home)}
        cls = format_with({home: (after, after())}, bc_version=2, migrations=migrations)
        found = compilespec.compat(format_with({"part": (before, before())}), cls)
        return [each.path for each in found if each.breaking and not each.covered]

    assert (uncovered(right), uncovered(wrong)) == ([], ["part.a"])
