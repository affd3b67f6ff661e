"""JSON text to plain data."""

import itertools
import json
import re
from typing import Any

from compilespec.core import limits
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.text.parsed import BLANK, Parsed, position_of, refusal

_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_LONG_NUMBER = rf"(?<![-+.eE0-9])[-+.eE0-9]{{{limits.MAX_NUMBER_LENGTH + 1}}}"
# Whole pairs and other escapes are consumed first, so that the group takes only half a pair.
_ESCAPE = r"(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\."


def parse_json(text: str) -> Parsed:
    if not text.strip():
        return Parsed(BLANK, [])
    _check_before_parsing(text)
    has_duplicates = False

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_duplicates
        result = dict(pairs)
        if len(result) == len(pairs):
            return result
        has_duplicates = True
        return dict(reversed(pairs))  # The first value stands, as it does in YAML.

    try:
        data = json.loads(text, object_pairs_hook=mapping)
        limits.check_size(data)
    except json.JSONDecodeError as fault:
        raise _syntax_error(fault) from None
    except (RecursionError, SpecError):
        raise refusal(limits.TOO_DEEP, position_of(text, _offset_of_excess_depth(text))) from None
    if isinstance(data, dict) and len(data) > limits.MAX_TOP_KEYS:
        raise refusal(limits.TOO_MANY_KEYS, position_of(text, 0))
    if not has_duplicates:
        return Parsed(data, [])
    from compilespec.core.text.positions import JsonPositions

    return Parsed(data, list(itertools.islice(JsonPositions(text).duplicates(), limits.MAX_DIAGNOSTICS)))


def _check_before_parsing(text: str) -> None:
    if sum(map(text.count, ",[{")) >= limits.MAX_VALUES and _count_values(text) > limits.MAX_VALUES:
        raise refusal(limits.TOO_MANY_VALUES, position_of(text, 0))
    if re.search(_LONG_NUMBER, text):
        for token in re.finditer(f"{_STRING}|({_LONG_NUMBER})", text):
            if token[1]:
                raise refusal(limits.NUMBER_TOO_LONG, position_of(text, token.start()))
    if "\\u" in text:
        for escape in re.finditer(_ESCAPE, text):
            if escape[1]:
                message = f"the escape {escape[1]} is half of a surrogate pair"
                raise refusal(error("syntax", message), position_of(text, escape.start()))


def _count_values(text: str) -> int:
    bare = re.sub(_STRING, "0", text).translate(dict.fromkeys(b" \t\r\n"))
    return 1 + sum(map(bare.count, ",[{")) - bare.count("[]") - bare.count("{}")


def _offset_of_excess_depth(text: str) -> int:
    depth = 0
    for token in re.finditer(rf"{_STRING}|([\[{{])|([\]}}])", text):
        depth += bool(token[1]) - bool(token[2])
        if depth > limits.MAX_DEPTH:
            return token.start()
    return 0


def _syntax_error(fault: json.JSONDecodeError) -> SpecError:
    before, after = fault.doc[: fault.pos].rstrip(), fault.doc[fault.pos :]
    hint = None
    if after.startswith(("/", "#")):
        hint = "JSON has no comments; YAML has"
    elif before.endswith(",") and after.startswith(("]", "}")):
        hint = "remove the comma before this bracket"
    elif after.startswith("'"):
        hint = "JSON takes double quotes"
    message = f"this is not valid JSON: {fault.msg.removesuffix(' at')}"
    return refusal(error("syntax", message, hint=hint), position_of(fault.doc, fault.pos))
