"""What is wrong with an input, and where."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal

from compilespec.core.keypath import KeyPath, format_path, parse_path

MASK = "**********"  # what stands for a secret
_EXCERPT_WIDTH = 100
_QUOTED_WIDTH = 60
_ignored: ContextVar[Collection[str]] = ContextVar("ignored", default=())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Diagnostic:
    """One fault. `code` is stable across releases; the wording of `message` and `hint` is not."""

    severity: Literal["error", "warning"]
    code: str
    message: str
    path: str = ""
    file: str | None = None
    line: int | None = None
    column: int | None = None
    hint: str | None = None
    source_line: str | None = dataclasses.field(default=None, compare=False, repr=False)

    def to_dynamic(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.compare}

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        heading = ": ".join(part for part in (place, self.severity, self.path, self.message) if part)
        lines = [printable(f"{heading} [{self.code}]")]
        if self.source_line is not None and self.column is not None:
            lines += _excerpt(self.source_line, self.line, self.column)
        if self.hint:
            lines.append(printable(f"  hint: {self.hint}"))
        return "\n".join(lines)


class SpecError(ValueError):
    """The input is at fault. `diagnostics` has every fault that was found."""

    def __init__(self, diagnostics: Diagnostic | Iterable[Diagnostic]) -> None:
        self.diagnostics = [diagnostics] if isinstance(diagnostics, Diagnostic) else list(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class SpecWarning(UserWarning):
    """A warning's `diagnostic`, as passed to `warnings.warn`."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        self.diagnostic = diagnostic
        super().__init__(diagnostic)


def error(
    code: str, message: str, path: KeyPath | str = (), *, hint: str | None = None, file: str | None = None
) -> Diagnostic:
    """An error about the setting at `path`. Its file and line are filled in later."""
    path = format_path(path)
    return Diagnostic(severity="error", code=code, message=message, path=path, hint=hint, file=file)


def warning(
    code: str, message: str, path: KeyPath | str = (), *, hint: str | None = None, file: str | None = None
) -> Diagnostic:
    """A warning about the setting at `path`. Its file and line are filled in later."""
    return dataclasses.replace(error(code, message, path, hint=hint, file=file), severity="warning")


def under(prefix: KeyPath, diagnostic: Diagnostic) -> Diagnostic:
    return at(prefix + parse_path(diagnostic.path), diagnostic) if prefix else diagnostic


def at(path: KeyPath, diagnostic: Diagnostic) -> Diagnostic:
    return dataclasses.replace(diagnostic, path=format_path(path))


def placed(refusal: SpecError, locate: Callable[[list[Diagnostic]], list[Diagnostic]]) -> SpecError:
    """Gives each fault the file and line of the setting that it is about, if there is one."""
    return SpecError(locate([each])[0] if each.path else each for each in refusal.diagnostics)


def has_errors(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.severity == "error" for diagnostic in diagnostics)


@contextlib.contextmanager
def ignoring_warnings(codes: Collection[str]) -> Iterator[None]:
    """In this block, a warning with one of these codes is neither passed on nor made an error."""
    token = _ignored.set(codes)
    try:
        yield
    finally:
        _ignored.reset(token)


def _heeded(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [each for each in diagnostics if each.severity == "error" or each.code not in _ignored.get()]


def as_errors(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [dataclasses.replace(diagnostic, severity="error") for diagnostic in _heeded(diagnostics)]


def raise_or_warn(diagnostics: Iterable[Diagnostic], strict: bool = False) -> None:
    """Raise if there is an error, else pass each warning on. `strict` makes warnings errors."""
    found = as_errors(diagnostics) if strict else _heeded(diagnostics)
    if has_errors(found):
        raise SpecError(found)
    for diagnostic in found:
        warnings.warn(SpecWarning(diagnostic), stacklevel=3)


def quoted(value: object) -> str:
    """A user's value, short enough for a one-line message."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    if isinstance(value, str):
        return repr(value if len(value) <= _QUOTED_WIDTH else value[:_QUOTED_WIDTH] + "...")
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return f"a {type(value).__name__}"


def printable(text: str) -> str:
    """Text with control characters spelt out, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _excerpt(source_line: str, line: int | None, column: int) -> list[str]:
    start = max(0, column - 1 - _EXCERPT_WIDTH * 2 // 3) if len(source_line) > _EXCERPT_WIDTH else 0
    before = ("..." if start else "") + printable(source_line[start : column - 1])
    after = printable(source_line[column - 1 : start + _EXCERPT_WIDTH])
    if len(source_line) > start + _EXCERPT_WIDTH:
        after += "..."
    gutter = f"{line:>4}"
    return [f"{gutter} | {before}{after}", f"{' ' * len(gutter)} | {' ' * len(before)}^"]
