"""Keeps secrets out of diagnostics, in a file that may not even parse.

A secret can stand under a misspelt key or in a comment. So each word is masked unless it is known to be none.
"""

import dataclasses
import re
from collections.abc import Collection

from compilespec.core.diagnostics import MASK, Diagnostic

_WORD = re.compile(r"""[^\s,:\[\]{}"']+""")
_SYNTAX = {"-", "#", "<<", "|", ">", "null", "true", "false"}
_ECHO = re.compile(r"""'[^']*'|"[^"]*"|(?<=got )\S+|(?<=convert )\S+|(?<=: )\[.*\]""")


def words_in(text: str) -> list[str]:
    return _WORD.findall(text)


def with_masks(diagnostic: Diagnostic, public: Collection[str]) -> Diagnostic:
    line = diagnostic.source_line or ""
    hidden = {word for word in words_in(line) if word not in public and word not in _SYNTAX}
    bare = hidden | {word.lstrip("*&!") for word in hidden}

    def without_echoes(text: str) -> str:
        return _ECHO.sub(lambda echo: MASK if bare.intersection(words_in(echo[0])) else echo[0], text)

    return dataclasses.replace(
        diagnostic,
        source_line=_WORD.sub(lambda word: "*" * len(word[0]) if word[0] in hidden else word[0], line),
        path=re.sub('"[^"]*"', lambda key: f'"{without_echoes(key[0]).strip(chr(34))}"', diagnostic.path),
        message=without_echoes(diagnostic.message),
        hint=diagnostic.hint and without_echoes(diagnostic.hint),
    )
