"""Inputs that are numbered alike, as the layers of a cache are, and the globs that stand for them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from compilespec.spec.globs import name_covers

_NUMBER = re.compile("[0-9]+")


def stem_of(name: str) -> str:
    """Gives the part of a name before its first number."""
    return _NUMBER.split(name, maxsplit=1)[0]


def stem_glob(name: str) -> str:
    """Turns `past_3_key` into `past_*`."""
    return name if stem_of(name) == name else f"{stem_of(name)}*"


def family_globs(kinds: Mapping[str, Hashable]) -> dict[str, str]:
    """A glob for each input that shares one with others of its kind. No two globs match one input."""
    numbered = [name for name in kinds if _NUMBER.search(name) and "*" not in name]
    families = _alike(numbered, lambda name: (kinds[name], re.split("[^A-Za-z]", name, maxsplit=1)[0]))
    globs: dict[str, str] = {}
    covered: set[str] = set()

    def claim(glob: str, members: list[str]) -> bool:
        """Takes this glob. Any other inputs that it matches then have to be named exactly."""
        matched = {name for name in kinds if name_covers(glob, name)}
        is_free = glob not in kinds and covered.isdisjoint(members) and matched.isdisjoint(globs)
        if is_claimed := is_free and len(matched) - len(members) <= 1 + len(members) // 4:
            globs.update(dict.fromkeys(members, glob))
            covered.update(matched)
        return is_claimed

    for family in sorted(families, key=len, reverse=True):
        if not claim(os.path.commonprefix(list(map(stem_of, family))) + "*", family):  # noqa: RUF071 (no paths)
            for part in _alike(family, _any_layer):
                claim(_any_layer(part[0]), part)
    return globs if len(globs) - len(set(globs.values())) > 1 else {}  # One line saved is not worth it.


def _any_layer(name: str) -> str:
    return _NUMBER.sub("*", name, count=1)


def _alike(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return [group for group in groups.values() if group[1:]]
