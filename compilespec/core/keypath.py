"""The address of a value in a document: a tuple in code, `profiles[0].precision.clip` for people."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

KeyPath = tuple[str | int, ...]

GONE: Any = object()
_PLAIN_KEY = r"[\w-]+"
_STEP = re.compile(rf'(?:^|\.)({_PLAIN_KEY})|\[([0-9]{{1,9}})\]|\[("(?:[^"\\]|\\.)*")\]')


def format_path(path: KeyPath | str) -> str:
    if isinstance(path, str):
        return path
    steps = (
        f".{step}"
        if isinstance(step, str) and re.fullmatch(_PLAIN_KEY, step)
        else f"[{json.dumps(step, ensure_ascii=False)}]"
        for step in path
    )
    return "".join(steps).removeprefix(".")


def parse_path(path: KeyPath | str) -> KeyPath:
    """The inverse of `format_path`. Raises ValueError for text that is no path."""
    if not isinstance(path, str):
        return path
    steps: list[str | int] = []
    position = 0
    while position < len(path):
        match = _STEP.match(path, position)
        if match is None:
            raise ValueError(f"{path!r} is not a key path")
        steps.append(match[1] or json.loads(match[2] or match[3]))
        position = match.end()
    return tuple(steps)


def is_within(path: KeyPath, ancestor: KeyPath) -> bool:
    return path[: len(ancestor)] == ancestor


def ancestors(path: KeyPath) -> list[KeyPath]:
    """The paths that hold this one, outermost first, without the root."""
    return [path[:length] for length in range(1, len(path))]


def overlaps(path: KeyPath, others: Iterable[KeyPath]) -> bool:
    """Whether the path is one of the others, lies in one, or holds one."""
    return any(is_within(path, each) or is_within(each, path) for each in others)


def has_step(container: Any, step: str | int) -> bool:
    if isinstance(container, Mapping):
        return step in container
    return isinstance(container, list | tuple) and isinstance(step, int) and 0 <= step < len(container)


def value_at(data: Any, path: KeyPath, default: Any = None) -> Any:
    for step in path:
        if not has_step(data, step):
            return default
        data = data[step]
    return data


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container) if isinstance(container, list | tuple) else ()


def edited(data: Any, changes: Mapping[KeyPath, Any]) -> Any:
    """A copy with these values put in, or taken out where they are GONE. What is unchanged is shared."""
    below: dict[str | int, dict[KeyPath, Any]] = {}
    for path, value in changes.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = value
        else:
            data = value
    if not below or data is GONE:
        return data
    copy = dict(entries(data))
    copy.update({step: edited(copy.get(step), inner) for step, inner in below.items()})
    kept = {step: value for step, value in copy.items() if value is not GONE}
    return list(kept.values()) if isinstance(data, list | tuple) else kept
