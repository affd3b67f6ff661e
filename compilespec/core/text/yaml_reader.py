"""YAML 1.2 text to plain data.

Data is built straight from the parser's events. That is several times faster than a node tree, and lets
the limits stop an alias bomb or a deep file before it costs anything.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from compilespec.core import limits
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.core.text.parsed import BLANK, Duplicate, NumberKey, Parsed, Position, position_of, refusal

Loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader

NUMBER = re.compile(
    r"(?:(?P<decimal>[-+]?[0-9]+)|(?P<prefixed>0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?"
    r"|(?P<named>[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)))\Z"
)
NUMBER_STARTS = frozenset("-+.0123456789")
_WORDS: dict[str, Any] = {
    "": BLANK,
    **dict.fromkeys(("~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_SCALARS_REMEMBERED = 20_000
_NO_ALIAS = "put text that starts with '*' in quotes"
_MERGE = object()  # The key `<<`.
_EXPECT_KEY = object()
_IN_LIST = object()


def parse_yaml(text: str, any_keys: bool = False) -> Parsed:
    """Parses YAML text. With `any_keys`, a key such as 1 is read as the text that spells it."""
    if len(text) > 2 * limits.MAX_VALUES and _has_too_many_keys(text):
        raise refusal(limits.TOO_MANY_VALUES, Position(1, 1))
    try:
        return _build(iter(Loader(text).get_event, None), any_keys)
    except yaml.MarkedYAMLError as fault:
        raise _syntax_error(fault) from None
    except UnicodeDecodeError:
        raise refusal(error("syntax", "a tag has an escape that is not UTF-8"), Position(1, 1)) from None
    except yaml.reader.ReaderError as fault:
        character = chr(fault.character)
        message = f"the character {character!r} cannot stand in a YAML file"
        raise refusal(error("syntax", message), position_of(text, max(text.find(character), 0))) from None


def plain_scalar(text: str) -> Any:
    """What text means when it stands without quotes."""
    is_number = len(text) <= limits.MAX_NUMBER_LENGTH and NUMBER.match(text)
    return parse_yaml(text).data if is_number else _WORDS.get(text, text)


def _has_too_many_keys(text: str) -> bool:
    """Counts keys without parsing. A file that is all keys is the slowest to refuse by parsing it."""

    def keys(text: str) -> int:
        return sum(map(text.count, (": ", ":\n", ":\r")))

    quoted_or_comment = r""""[^"\n]*"|'[^'\n]*'|#.*"""
    return keys(text) > limits.MAX_VALUES and keys(re.sub(quoted_or_comment, "", text)) > limits.MAX_VALUES


def _build(events: Iterator[Any], any_keys: bool) -> Parsed:
    """Builds the data from the parser's events. It is one loop with local state, as it runs per token."""
    scalar, alias = yaml.ScalarEvent, yaml.AliasEvent
    mapping_start, list_start = yaml.MappingStartEvent, yaml.SequenceStartEvent
    mapping_end, list_end = yaml.MappingEndEvent, yaml.SequenceEndEvent
    anchors: dict[str, tuple[Any, int, int] | None] = {}  # Value, size and height; None while it is open.
    duplicates: list[Duplicate] = []
    documents: list[Any] = []
    stack: list[tuple[Any, Any, Any, int, int]] = []
    container: Any = documents
    key: Any = _IN_LIST
    count = deepest = 0
    resolved = dict(_WORDS)
    expect_key, in_list, next_check = _EXPECT_KEY, _IN_LIST, limits.MAX_TOP_KEYS

    for event in events:
        kind = type(event)
        if kind is scalar:
            value = event.value
            if event.tag is not None:
                _check_tag(event)
            elif event.style:
                pass
            elif value in resolved:
                value = resolved[value]
            elif value == "<<":
                value = _MERGE if key is expect_key else value
            else:
                if value[0] in NUMBER_STARTS:
                    value = _number_or_text(event)
                if count < _SCALARS_REMEMBERED:
                    resolved[event.value] = value
            if event.anchor is not None:
                _open_anchor(anchors, event)
                anchors[event.anchor] = (value, 1, 0)
        elif kind is mapping_start or kind is list_start:
            if event.tag is not None:
                _check_tag(event)
            if event.anchor is not None:
                _open_anchor(anchors, event)
            stack.append((container, key, event, count, deepest))
            deepest = len(stack)
            if deepest > limits.MAX_DEPTH:
                raise _refuse(limits.TOO_DEEP, event)
            container, key = ({}, _EXPECT_KEY) if kind is mapping_start else ([], _IN_LIST)
            continue
        elif kind is mapping_end or kind is list_end:
            value = container
            container, key, event, count_before, deepest_before = stack.pop()
            if kind is mapping_end and _MERGE in value:
                value = _merged(value, event)
            if event.anchor is not None:
                anchors[event.anchor] = (value, count - count_before + 1, deepest - len(stack))
            if deepest_before > deepest:
                deepest = deepest_before
        elif kind is alias:
            value, size, height = _anchored(anchors, event)
            count += size - 1
            deepest = max(deepest, len(stack) + height)
            if deepest > limits.MAX_DEPTH:
                raise _refuse(limits.TOO_DEEP, event)
        elif kind is yaml.DocumentStartEvent and documents:
            raise _refuse(error("syntax", "a second document starts here; a file holds one"), event)
        else:
            continue

        if key is expect_key:
            if type(value) is not str and value is not _MERGE:
                if not (any_keys and kind is scalar and isinstance(value, int | float)):
                    raise _refuse(_key_is_not_text(value), event)
                value = NumberKey(event.value)
            if value in container and len(duplicates) < limits.MAX_DIAGNOSTICS:
                duplicates.append(Duplicate(_path(stack, value), _position(event.start_mark)))
            key = value
            continue
        count += 1
        if count > next_check:
            if count > limits.MAX_VALUES:
                raise _refuse(limits.TOO_MANY_VALUES, event)
            if len(stack) == 1 and key is not in_list and len(container) >= limits.MAX_TOP_KEYS:
                raise _refuse(limits.TOO_MANY_KEYS, event)
            next_check = min(count + limits.MAX_TOP_KEYS, limits.MAX_VALUES)
        if key is in_list:
            container.append(None if value is BLANK and stack else value)
        else:
            if key not in container:
                container[key] = value
            key = expect_key
    return Parsed(documents[0] if documents else BLANK, duplicates)


def _number_or_text(event: Any) -> Any:
    text = event.value
    if text.isdigit() and text.isascii() and len(text) <= limits.MAX_NUMBER_LENGTH:
        return int(text)
    number = NUMBER.match(text)
    if number is None:
        return text
    if len(text) > limits.MAX_NUMBER_LENGTH:
        raise _refuse(limits.NUMBER_TOO_LONG, event)
    if number["decimal"] or number["prefixed"]:
        return int(text, 10 if number["decimal"] else 0)
    return float(text.replace(".", "") if number["named"] else text)


def _check_tag(event: Any) -> None:
    if not (isinstance(event, yaml.ScalarEvent) and event.tag == "tag:yaml.org,2002:str"):
        tag = event.tag.replace("tag:yaml.org,2002:", "!!")
        hint = "put text that starts with '!' in quotes; to include another file, use `extends`"
        raise _refuse(error("syntax", f"the tag {quoted(tag)} is not supported", hint=hint), event)


def _open_anchor(anchors: dict[str, Any], event: Any) -> None:
    if event.anchor in anchors:
        raise _refuse(error("syntax", f"the anchor {quoted(event.anchor)} is defined twice"), event)
    anchors[event.anchor] = None


def _anchored(anchors: dict[str, tuple[Any, int, int] | None], event: Any) -> tuple[Any, int, int]:
    found = anchors.get(event.anchor)
    if found is None:
        problem = "contains itself" if event.anchor in anchors else "is not defined above"
        message = f"the anchor {quoted(event.anchor)} {problem}"
        raise _refuse(error("syntax", message, hint=_NO_ALIAS), event)
    return found


def _merged(mapping: dict[Any, Any], event: Any) -> dict[str, Any]:
    sources = mapping.pop(_MERGE)
    merged: dict[str, Any] = {}
    for source in reversed(sources if isinstance(sources, list) else [sources]):
        if not isinstance(source, dict):
            raise _refuse(error("syntax", "'<<' takes a mapping, or a list of mappings"), event)
        merged.update(source)
    merged.update((key, value) for key, value in mapping.items() if value is not BLANK or key not in merged)
    return merged


def _key_is_not_text(key: Any) -> Diagnostic:
    hint = None if isinstance(key, dict | list) else "put the key in quotes"
    return error("syntax", f"a key must be text, not {'nothing' if key is BLANK else quoted(key)}", hint=hint)


def _path(stack: list[tuple[Any, Any, Any, int, int]], last_key: Any) -> KeyPath:
    steps = [len(container) if key is _IN_LIST else key for container, key, *_ in stack[1:]] + [last_key]
    return tuple(step if isinstance(step, str | int) else "<<" for step in steps)


def _syntax_error(fault: yaml.MarkedYAMLError) -> SpecError:
    message = str(fault.problem)
    if "depth" in message:  # libyaml looks ahead, and may reach a limit of its own first.
        return refusal(limits.TOO_DEEP, _position(fault.problem_mark))
    if fault.context and fault.context_mark:
        message += f" ({fault.context}, from line {fault.context_mark.line + 1})"
    hint = _NO_ALIAS if "alias" in (fault.context or "") else None
    return refusal(error("syntax", message, hint=hint), _position(fault.problem_mark))


def _refuse(fault: Diagnostic, event: Any) -> SpecError:
    return refusal(fault, _position(event.start_mark))


def _position(mark: Any) -> Position:
    return Position(mark.line + 1, mark.column + 1)
