"""A YAML or JSON file: its data, and the line and column of each value."""

import dataclasses
import functools
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from compilespec.core import limits
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted
from compilespec.core.files import StrPath
from compilespec.core.keypath import KeyPath
from compilespec.core.text.json_reader import parse_json
from compilespec.core.text.parsed import BLANK, Duplicate, Parsed, Position, position_of
from compilespec.core.text.yaml_reader import parse_yaml

if TYPE_CHECKING:
    from compilespec.core.text.positions import Positions

STANDARD_INPUT = "-"
_PIECE = 2**16
# What a web page or a word processor leaves in a file.
_PASTED = {
    "```": "a Markdown fence; remove it",
    "\xa0": "a no-break space; type a plain one",
    "\u201c": "a curly quote; type a straight one",
}


class TextFile:
    def __init__(self, name: str, text: str, encoding: str = "utf-8") -> None:
        self.name = name
        self.text = text
        self.encoding = encoding
        self.public_words: set[str] | None = None  # If it may hold secrets, the words that can be shown.
        self.is_json = is_json_name(name)
        self._lines: list[str] = []
        self._unsplit: str | None = text

    @classmethod
    def read(cls, path: StrPath, public_words: set[str] | None = None) -> "TextFile":
        name = "<stdin>" if path == STANDARD_INPUT else os.fspath(path)
        try:
            if path == STANDARD_INPUT:
                content = _read_to_limit(sys.stdin.buffer)
            else:
                with Path(path).open("rb") as stream:
                    content = _read_to_limit(stream)
        except (OSError, ValueError) as fault:
            reason = getattr(fault, "strerror", None) or fault
            raise SpecError(error("cannot-read", f"cannot read this file: {reason}", file=name)) from None
        if len(content) > limits.MAX_BYTES:
            raise _refuse_whole(name, error("over-limit", f"the file is over {limits.MAX_BYTES >> 20} MiB"))
        if content.startswith(b"PK\x03\x04"):
            raise _refuse_whole(
                name, error("syntax", "this is a zip archive, such as a model, and not a spec")
            )
        try:
            encoding = json.detect_encoding(content)
            return cls(name, content.decode(encoding), encoding)
        except UnicodeDecodeError as fault:
            file = cls(name, fault.object.decode(fault.encoding, "replace"))
            file.public_words = public_words
            readable = fault.object[: fault.start].decode(fault.encoding)
            problem = error("syntax", f"this is not {fault.encoding.upper()} text", hint="save it as UTF-8")
            raise SpecError(file.place(problem, position_of(readable, len(readable)))) from None

    def parse(self, any_keys: bool = False) -> tuple[dict[str, Any], list[Diagnostic]]:
        """The file's mapping, and the faults that did not stop it from being read."""
        try:
            data, duplicates = self._parse(any_keys)
        except SpecError as refused:
            raise SpecError(map(self._place_refusal, refused.diagnostics)) from None
        if data is BLANK:
            raise SpecError(self.place(error("empty-file", "the file has no settings"), Position(1, 1)))
        if not isinstance(data, dict):
            problem = error("wrong-type", f"expected a mapping of settings, got {quoted(data)}")
            hint = (
                "a plain space must follow each key's colon"
                if isinstance(data, str) and ":" in data
                else None
            )
            raise SpecError(self.place(dataclasses.replace(problem, hint=hint), self.find(())))
        return data, [self._duplicate_error(duplicate) for duplicate in duplicates]

    @property
    def has_hyphenated_key(self) -> bool:
        """Whether some key may contain a hyphen. Searching the text is far quicker than walking the data."""
        return re.search(r"""-(?<=\w-)[\w-]*["']?\s*:""", self.text) is not None

    def find(self, path: KeyPath, at_key: bool = False) -> Position:
        return self._positions.find(path, at_key)

    def place(self, diagnostic: Diagnostic, position: Position) -> Diagnostic:
        line, column, _ = position
        placed = dataclasses.replace(
            diagnostic, file=self.name, line=line, column=column, source_line=self._line(line)
        )
        if self.public_words is None:
            return placed
        from compilespec.core.text.masking import with_masks

        return with_masks(placed, self.public_words)

    def _parse(self, any_keys: bool) -> Parsed:
        # Standard input has no extension to go by, and the YAML parser refuses some valid JSON.
        if self.name == "<stdin>" and re.match(r'\s*\{\s*"', self.text):
            self.is_json = True
        return parse_json(self.text) if self.is_json else parse_yaml(self.text, any_keys)

    def _place_refusal(self, refusal: Diagnostic) -> Diagnostic:
        placed = self.place(refusal, Position(refusal.line or 1, refusal.column or 1))
        if refusal.code != "syntax":
            return placed
        if not self.is_json and re.match(r" *\t", placed.source_line or ""):
            return dataclasses.replace(
                placed, hint="this line is indented with a tab; YAML takes only spaces"
            )
        return dataclasses.replace(placed, hint=placed.hint or self._pasting_hint())

    def _pasting_hint(self) -> str | None:
        for mark, hint in _PASTED.items():
            if mark in self.text:
                return f"line {position_of(self.text, self.text.index(mark)).line} has {hint}"
        return None

    def _duplicate_error(self, duplicate: Duplicate) -> Diagnostic:
        first = self.find(duplicate.path, at_key=True)
        message = f"this key is given twice, on line {first.line} and on line {duplicate.position.line}"
        return self.place(error("duplicate-key", message, duplicate.path), duplicate.position)

    @functools.cached_property
    def _positions(self) -> "Positions":
        from compilespec.core.text.positions import JsonPositions, YamlPositions

        return JsonPositions(self.text) if self.is_json else YamlPositions(self.text)

    def _line(self, number: int) -> str:
        if len(self._lines) < number and self._unsplit is not None:  # A huge file is split as far as needed.
            breaks = r"\r?\n" if self.is_json else "\r\n|[\r\n\x85\u2028\u2029]"
            pieces = re.split(breaks, self._unsplit, maxsplit=2 * number)
            self._unsplit = pieces.pop() if len(pieces) > 2 * number else None
            self._lines += pieces
        return self._lines[number - 1] if number <= len(self._lines) else ""


def is_json_name(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith(".json")


def _read_to_limit(stream: BinaryIO) -> bytes:
    # In pieces, as one read would reserve memory for the whole limit.
    pieces = iter(lambda: stream.read(_PIECE), b"")
    return b"".join(itertools.islice(pieces, limits.MAX_BYTES // _PIECE + 1))


def _refuse_whole(name: str, fault: Diagnostic) -> SpecError:
    return SpecError(dataclasses.replace(fault, file=name, line=1, column=1))
