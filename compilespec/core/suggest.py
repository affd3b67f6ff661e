"""The "did you mean" of a misspelt name."""

from collections.abc import Iterable

_LONGEST_NAME = 200


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The choice that `word` most likely meant. Letter case and separators do not count."""
    import difflib

    if len(word) > _LONGEST_NAME:
        return None
    by_letters: dict[str, list[str]] = {}
    for choice in choices:
        by_letters.setdefault(_letters(choice), []).append(choice)
    matches = difflib.get_close_matches(_letters(word), by_letters, n=1, cutoff=cutoff)
    if not matches:
        return None
    return difflib.get_close_matches(word, by_letters[matches[0]], n=1, cutoff=0)[0]


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    match = nearest(word, choices)
    return None if match is None else f"did you mean {match!r}?"


def _letters(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "").replace(" ", "")
