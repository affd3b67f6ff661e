"""Which words of a file are certainly no secret."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

from compilespec.core.declare.forms import Form, Section
from compilespec.core.diagnostics import MASK, Diagnostic
from compilespec.core.keypath import entries
from compilespec.core.text.masking import words_in


def public_words(section: Section, current: Any = None, as_written: Any = None) -> set[str]:
    """The names of settings, and if the file could be read, its keys and the values of harmless settings."""
    public = {"bc_version", "extends", *_setting_names(section), *_keys(as_written)}
    words: dict[bool, set[str]] = {True: set(), False: set()}
    for text, is_harmless in _values(section.form, current):
        words[is_harmless].update(words_in(text))
    version = section.version_of(as_written) if as_written and section.bc_version else ""
    return (public | words[True] | {str(version)}) - words[False]


def without_secrets(diagnostics: list[Diagnostic], root: Form, data: Any) -> list[Diagnostic]:
    """Masks secrets in messages and hints. A validator may quote one, and an interpolation may copy one."""
    given = (value for _, _, value in root.places(data, "secret") if type(value) is str and value.strip())
    pattern = "|".join(map(re.escape, sorted(set(given), key=len, reverse=True)))

    def hidden(text: Any) -> Any:
        return re.sub(rf"(?<!\w)(?:{pattern})(?!\w)", MASK, text) if text and pattern else text

    return [
        dataclasses.replace(each, message=hidden(each.message), hint=hidden(each.hint))
        for each in diagnostics
    ]


@functools.cache
def _setting_names(section: Section) -> frozenset[str]:
    return frozenset(
        name for each in section.form.sections_inside for name in (*each.fields, *each.deprecated)
    )


def _keys(data: Any) -> Iterator[str]:
    for step, entry in entries(data):
        if isinstance(step, str) and len(words_in(step)) == 1:
            yield step
        yield from _keys(entry)


def _values(form: Form | None, data: Any) -> Iterator[tuple[str, bool]]:
    form = form and form.of(data)
    if not isinstance(data, dict | list):
        yield str(data), form is not None and not form.holds("secret")
    for step, entry in entries(data):
        if form is not None and form.kind in ("text", "scalar") and form.holds("secret"):
            yield str(step), False
        yield from _values(form and form.child(step), entry)
