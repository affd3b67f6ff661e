"""Names with `*`, which stands for any text. No other character is special."""

from collections.abc import Container


def is_glob(name: str | None, real_names: Container[str] = ()) -> bool:
    """A name that something really bears is no glob, whatever it holds."""
    return name is not None and "*" in name and name not in real_names


def name_covers(pattern: str, name: str) -> bool:
    """In linear time: each piece is taken at its first place, which never rules out a match."""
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
