"""How large a document may be."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.keypath import entries

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_TOP_KEYS = 10_000
MAX_NUMBER_LENGTH = 100
MAX_FILES = 16
MAX_BASES = 256  # A file counts once for each section that extends it.
MAX_INTERPOLATED = 20_000  # characters, of one value with all that it refers to
MAX_DIAGNOSTICS = 1000
MAX_FAULTS_EXPLAINED = 50_000  # pydantic can only list all of its errors, at 2 KB each.
_LONG = 100

TOO_DEEP = error("over-limit", f"values are nested more than {MAX_DEPTH} deep")
TOO_MANY_VALUES = error("over-limit", f"there are more than {MAX_VALUES:,} values, with aliases expanded")
TOO_MANY_KEYS = error("over-limit", f"there are more than {MAX_TOP_KEYS:,} keys at the top")
MORE_FAULTS = error("over-limit", f"only the first {MAX_DIAGNOSTICS:,} faults are shown")
NUMBER_TOO_LONG = error("over-limit", f"a number has more than {MAX_NUMBER_LENGTH} characters")


def check_size(data: Any) -> None:
    """Refuse plain data that is too deep or too large, which includes data that contains itself."""
    for depth, count in enumerate(_running_counts(data)):
        if count > MAX_VALUES or depth >= MAX_DEPTH:
            raise SpecError(TOO_MANY_VALUES if count > MAX_VALUES else TOO_DEEP)


def size_of(data: Any) -> int:
    return max(_running_counts(data), default=1)


def window_of(data: Any, start: float, values: int) -> Any:
    """Cuts out about this many values, starting at the fraction `start` of the first long container."""
    budget = itertools.repeat(None, values)

    def cut(value: Any) -> Any:
        nonlocal start
        if type(value) not in (dict, list):
            return value
        skipped, start = (int(start * len(value)), 0) if len(value) > _LONG else (0, start)
        kept = zip(itertools.islice(entries(value), skipped, None), budget, strict=False)
        pairs = {step: cut(item) for (step, item), _ in kept}
        return pairs if type(value) is dict else list(pairs.values())

    return cut(data)


def until_too_many(diagnostics: Iterable[Diagnostic]) -> Iterator[Diagnostic]:
    """Stops at the thousandth error. Warnings go on, as an error may follow them."""
    errors = 0
    for diagnostic in diagnostics:
        errors += diagnostic.severity == "error"
        yield diagnostic if errors <= MAX_DIAGNOSTICS else MORE_FAULTS
        if errors > MAX_DIAGNOSTICS:
            return


def _running_counts(data: Any) -> Iterator[int]:
    """The number of values down to each level."""
    level, count = [data], 1
    while True:
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        if not containers:
            return
        count += sum(map(len, containers))
        yield count
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
