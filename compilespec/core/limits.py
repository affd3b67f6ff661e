"""How large a document may be."""

from typing import Any

from compilespec.core.diagnostics import SpecError, error

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_NUMBER_LENGTH = 100
MAX_FILES = 16
MAX_DIAGNOSTICS = 1000
MAX_FAULTS_EXPLAINED = 50_000  # pydantic can only list all of its errors, at 2 KB each.

TOO_DEEP = error("over-limit", f"values are nested more than {MAX_DEPTH} deep")
TOO_MANY_VALUES = error("over-limit", f"there are more than {MAX_VALUES:,} values, with aliases expanded")
MORE_FAULTS = error("over-limit", f"only the first {MAX_DIAGNOSTICS:,} faults are shown")
NUMBER_TOO_LONG = error("over-limit", f"a number has more than {MAX_NUMBER_LENGTH} characters")


def check_size(data: Any) -> None:
    """Refuse plain data that is too deep or too large, which includes data that contains itself."""
    level, count = [data], 1
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        if not containers:
            return
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            raise SpecError(TOO_MANY_VALUES)
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise SpecError(TOO_DEEP)
