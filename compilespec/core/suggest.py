"""The "did you mean" of a misspelt name."""

from collections.abc import Iterable

_LONGEST_NAME = 200


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.65) -> str | None:
    """The choice that `word` most likely meant. Letter case and separators do not count."""
    import difflib

    if len(word) > _LONGEST_NAME:
        return None
    by_letters: dict[str, list[str]] = {}
    for choice in choices:
        by_letters.setdefault(_letters(choice), []).append(choice)
    letters = _letters(word)
    matches = difflib.get_close_matches(letters, by_letters, n=5, cutoff=cutoff)
    if not matches:
        return None
    # Two letters swapped is the commonest slip, and difflib rates it below a letter left out.
    best = min(matches, key=lambda match: sorted(match) != sorted(letters))
    return max(
        by_letters[best], key=lambda name: difflib.SequenceMatcher(None, word.lower(), name.lower()).ratio()
    )


def is_near_miss(word: str, name: str) -> bool:
    """Whether `word` is within a typo or two of `name`."""
    import difflib

    typed, meant = _letters(word), _letters(name)
    shared = sum(block.size for block in difflib.SequenceMatcher(None, typed, meant).get_matching_blocks())
    return max(len(typed), len(meant)) - shared <= (1 if len(meant) <= 6 else 2)


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    match = nearest(word, choices)
    return None if match is None else f"did you mean {match!r}?"


def _letters(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "").replace(" ", "")
