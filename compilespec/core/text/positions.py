"""Where a key path stands in a file. A file is read this second time only as far as its faults."""

import abc
import bisect
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from compilespec.core.keypath import KeyPath
from compilespec.core.text.parsed import Duplicate, Position
from compilespec.core.text.yaml_reader import Loader

# A step of a path, with the key (None in a list) and the value that it names.
_Entry = tuple[str | int, Any, Any]


class Positions(abc.ABC):
    def __init__(self, root: Any) -> None:
        self._root = root
        self._indexed: dict[Any, tuple[dict[str | int, tuple[Any, Any]], Iterator[_Entry]]] = {}

    def find(self, path: KeyPath, at_key: bool) -> Position:
        """Follow `path` as far as the file goes. What is absent is placed at its parent's key."""
        key, value = None, self._root
        for step in path:
            if (child := self._child(value, step)) is None:
                at_key = True
                break
            key, value = child
        if key is not None and (at_key or self._is_block(value)):
            return self._position(key)
        return self._position(value)

    def _child(self, node: Any, step: str | int) -> tuple[Any, Any] | None:
        if node not in self._indexed:
            self._indexed[node] = {}, self._entries(node)
        seen, rest = self._indexed[node]
        while step not in seen and (entry := next(rest, None)):
            seen.setdefault(entry[0], entry[1:])
        return seen.get(step)

    @abc.abstractmethod
    def _entries(self, node: Any) -> Iterator[_Entry]: ...

    @abc.abstractmethod
    def _position(self, node: Any) -> Position: ...

    def _is_block(self, node: Any) -> bool:
        """Whether the value starts on a later line, where it would look like its own first entry."""
        return False


class _Node:
    __slots__ = ("children", "column", "is_block", "is_list", "is_plain", "line", "text")

    def __init__(self, event: Any) -> None:
        self.line, self.column = event.start_mark.line + 1, event.start_mark.column + 1
        self.text: Any = getattr(event, "value", None)
        self.is_plain = self.text is not None and not event.style
        self.is_block = self.text is None and not event.flow_style
        self.is_list = isinstance(event, yaml.SequenceStartEvent)
        self.children: Any = [] if self.text is None else ()


class YamlPositions(Positions):
    def __init__(self, text: str) -> None:
        self._events = iter(Loader(text).get_event, None)
        self._anchors: dict[str | None, _Node] = {}
        self._open: list[_Node] = []
        super().__init__(next(filter(None, map(self._take, self._events))))

    def _take(self, event: Any) -> _Node | None:
        if isinstance(event, yaml.CollectionEndEvent):
            self._open.pop()
        if not isinstance(event, yaml.NodeEvent):
            return None
        node = self._anchors[event.anchor] if isinstance(event, yaml.AliasEvent) else _Node(event)
        if event.anchor:
            self._anchors[event.anchor] = node
        if self._open:
            self._open[-1].children.append(node)
        if isinstance(event, yaml.CollectionStartEvent):
            self._open.append(node)
        return node

    def _children(self, node: _Node) -> Iterator[_Node]:
        for index in itertools.count():
            while index >= len(node.children) and node in self._open:
                self._take(next(self._events))
            if index >= len(node.children):
                return
            yield node.children[index]

    def _entries(self, node: _Node) -> Iterator[_Entry]:
        children = self._children(node)
        if node.is_list:
            yield from ((index, None, item) for index, item in enumerate(children))
            return
        merged: list[_Node] = []
        for key, value in zip(children, children, strict=True):
            if key.text == "<<":
                merged += self._children(value) if value.is_list else [value]
            yield key.text, key, value
        for source in dict.fromkeys(merged):
            yield from self._entries(source)

    def _position(self, node: _Node) -> Position:
        return Position(node.line, node.column, node.text if node.is_plain else None)

    def _is_block(self, node: _Node) -> bool:
        return node.is_block


class JsonPositions(Positions):
    """A node is the offset at which a value starts. The text is known to be valid."""

    _GAP = re.compile(r"[\s,:]*")
    _NUMBER = re.compile(r"[-+.eE0-9]+")

    def __init__(self, text: str) -> None:
        self._text = text
        self._line_starts = [0, *(newline.end() for newline in re.finditer("\n", text))]
        self._decode = json.JSONDecoder().raw_decode
        super().__init__(self._skip_gap(0))

    def duplicates(self, node: int | None = None, path: KeyPath = ()) -> Iterator[Duplicate]:
        seen = set()
        for step, key, value in self._entries(self._root if node is None else node):
            if step in seen:
                yield Duplicate((*path, step), self._position(key))
            else:
                seen.add(step)
                yield from self.duplicates(value, (*path, step))

    def _entries(self, node: int) -> Iterator[_Entry]:
        if self._text[node] not in "[{":
            return
        offset, index = self._skip_gap(node + 1), 0
        while self._text[offset] not in "]}":
            step, key = index, None
            if self._text[node] == "{":
                key = offset
                step, end = self._decode(self._text, offset)
                offset = self._skip_gap(end)
            yield step, key, offset
            offset, index = self._skip_gap(self._decode(self._text, offset)[1]), index + 1

    def _position(self, node: int) -> Position:
        line = bisect.bisect_right(self._line_starts, node)
        number = self._NUMBER.match(self._text, node)
        return Position(line, node - self._line_starts[line - 1] + 1, number[0] if number else None)

    def _skip_gap(self, offset: int) -> int:
        gap = self._GAP.match(self._text, offset)
        return gap.end() if gap else offset
