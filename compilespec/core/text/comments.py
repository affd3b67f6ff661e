"""A YAML text's comments and blank lines, by the line that each belongs to."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence

import yaml

from compilespec.core.diagnostics import printable
from compilespec.core.text.yaml_reader import Loader

_NO_DATA = re.compile(r"\s*|%.*|---\s*|\.\.\.\s*")
_OF_THE_FILE = re.compile(r"\s*|%.*|---.*|#!.*|#\s*yaml-language-server.*")
_LEAD_WORDS = 5  # with the #. A new comment replaces one of an earlier run that starts the same.


class Comments:
    """Takes the comments of a text, and puts them back once its lines have moved."""

    def __init__(self, text: str) -> None:
        self._lines = text.removesuffix("\n").split("\n")
        self._aliases = _alias_lines(text)
        self.beside: dict[int, str] = {}
        self._above: dict[int, list[str]] = {}
        self._below: dict[int, list[str]] = {}
        waiting: list[str] = []
        inside = _scalar_spans(text)
        for number, line in enumerate(self._lines):
            spans = inside.get(number, ())
            marks = re.finditer(r"(?:^|\s+)(#)", line)
            mark = next(
                (m for m in marks if not any(start <= m.start(1) < end for start, end in spans)), None
            )
            code = line[: mark.start()] if mark else line
            if not spans and _NO_DATA.fullmatch(code):
                waiting.append(line)
                continue
            self._above[number], waiting = self._less_trailing(waiting, line), []
            self.beside[number] = line[len(code) :]
        self._footer = self._less_trailing(waiting, "")
        first = self._above[min(self._above)]
        # With nothing to set it apart, a comment at the very top is taken for the file's title.
        ends = (index + 1 for index, line in enumerate(first) if _OF_THE_FILE.fullmatch(line))
        end = max(ends, default=len(first))
        self._header, first[:] = first[:end], first[end:]

    def _less_trailing(self, comments: list[str], next_line: str) -> list[str]:
        """Takes off the comments that are indented further than the next line, for the line before them."""
        trailing = list(itertools.takewhile(lambda each: _indent(each) > _indent(next_line), comments))
        if not self.beside:
            return comments
        self._below[next(reversed(self.beside))] = trailing
        return comments[len(trailing) :]

    def put_into(
        self, text: str, moved: Mapping[int, Sequence[int]], added: Mapping[int, Sequence[str]]
    ) -> str:
        """Puts the comments into `text`. `moved` has each old line's new ones, `added` new comments."""
        lines, inside = text.removesuffix("\n").split("\n"), _scalar_spans(text)
        for name, new in _alias_lines(text).items():  # An alias is no node, so it cannot be traced.
            if len(new) == len(self._aliases.get(name, ())):
                moved = {**{was: [now] for was, now in zip(self._aliases[name], new, strict=True)}, **moved}
        old_lines = {number for numbers in moved.values() for number in numbers}
        above: dict[int, list[str]] = {}
        waiting: list[str] = []  # What stood by a line that is gone goes to the next.
        taken: set[int] = set()
        for old, beside in self.beside.items():
            waiting += self._above[old]
            if old not in moved:
                waiting += [_indent(self._lines[old]) + beside.lstrip()] if beside else []
                waiting += self._below.get(old, ())
                continue
            first = last = min(moved[old])
            while last + 1 in moved[old]:  # The others are copies that an alias has become.
                last += 1
            was, now = _indent(self._lines[old]), _indent(lines[first])
            is_open = any(end > len(lines[last]) for _, end in inside.get(last, ()))
            if beside and (is_open or last in taken):
                waiting.append(was + beside.lstrip())
            elif _bare(lines[last] + beside) == _bare(self._lines[old]) and not is_open:
                lines[last] = self._lines[old]
            else:
                lines[last] += beside
            taken.update([last] if beside else ())
            gap = list(itertools.takewhile(lambda line: not line.strip(), waiting))
            above.setdefault(_top_of_new_sections(lines, first, old_lines), []).extend(gap)
            del waiting[: len(gap)]
            shifted = (now + line[len(was) :] if line.startswith(f"{was}#") else line for line in waiting)
            above.setdefault(first, []).extend(shifted)
            waiting = []
            if is_open or any(not start and end > len(text) for start, end in inside.get(last + 1, ())):
                waiting += self._below.get(old, ())
            else:
                lines[last] += "".join(f"\n{line}" for line in self._below.get(old, ()))
        for number, comments in added.items():
            fresh = [f"{_indent(lines[number])}# {printable(each)}" for each in comments if each]
            leads = [each.split()[:_LEAD_WORDS] for each in fresh]
            kept = (each for each in above.get(number, ()) if each.split()[:_LEAD_WORDS] not in leads)
            above[number] = [*kept, *fresh]
        body = (each for number, line in enumerate(lines) for each in (*above.get(number, ()), line))
        return "".join(f"{line}\n" for line in (*self._header, *body, *waiting, *self._footer))


def _top_of_new_sections(lines: Sequence[str], number: int, old_lines: Collection[int]) -> int:
    """The first of the keys that were made to hold this line, or the line itself."""
    while number and number - 1 not in old_lines and lines[number - 1].endswith(":"):
        if _indent(lines[number - 1]) >= _indent(lines[number]):
            break
        number -= 1
    return number


def _scalar_spans(text: str) -> dict[int, list[tuple[int, int]]]:
    """For each line, the columns that are inside a scalar, where `#` starts no comment."""
    spans: dict[int, list[tuple[int, int]]] = {}
    lines, far = text.split("\n"), len(text) + 1
    for token in yaml.scan(text, Loader):
        if isinstance(token, yaml.ScalarToken):
            start, end = token.start_mark, token.end_mark
            is_block = token.style in ("|", ">")
            last = min(end.line - (is_block and end.column == 0), len(lines) - 1)
            while (
                is_block
                and last > start.line
                and not lines[last].strip()
                and not token.value.endswith("\n\n")
            ):
                last -= 1
            for number in range(start.line + is_block, last + 1):
                columns = (
                    start.column if number == start.line else 0,
                    end.column if number == end.line else far,
                )
                spans.setdefault(number, []).append(columns)
    return spans


def without_comments(text: str) -> str:
    """Strips comments and trailing space, keeping the line numbers. ruamel.yaml refuses a tab in either."""
    found, inside = Comments(text), _scalar_spans(text)
    lines = text.removesuffix("\n").split("\n")
    for number, line in enumerate(lines):
        if not any(end > len(line) for _, end in inside.get(number, ())):
            code = (
                line.removesuffix(found.beside[number])
                if number in found.beside
                else re.sub("#.*", "#", line.strip())
            )
            lines[number] = code.rstrip()
    return "\n".join(lines) + "\n"


def _alias_lines(text: str) -> dict[str, list[int]]:
    lines: dict[str, list[int]] = {}
    for token in yaml.scan(text, Loader):
        if isinstance(token, yaml.AliasToken):
            lines.setdefault(token.value, []).append(token.start_mark.line)
    return lines


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" "))]


def _bare(line: str) -> tuple[str, str]:
    """Splits a line into its indentation and its text, without the optional spaces around values."""
    return _indent(line), re.sub(r"(?<=[:,\[{]) +| +(?=[,\]}]|$)", "", line)
