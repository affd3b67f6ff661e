"""Names with `*`, which stands for any text. No other character is special."""

from collections.abc import Container


def is_glob(name: str | None, real_names: Container[str] = ()) -> bool:
    """Whether the name is a pattern. One of `real_names` is not, even if it contains `*`."""
    return name is not None and "*" in name and name not in real_names


def name_covers(pattern: str, name: str) -> bool:
    """Whether the glob matches the name. Taking each piece at its first place makes this linear."""
    first, *pieces = pattern.split("*")
    if not pieces:
        return pattern == name
    last = pieces.pop()
    start, end = len(first), len(name) - len(last)
    if start > end or not (name.startswith(first) and name.endswith(last)):
        return False
    for piece in pieces:
        start = name.find(piece, start, end)
        if start < 0:
            return False
        start += len(piece)
    return True
