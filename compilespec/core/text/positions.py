"""Where a key path stands in a file. Only a file with something to report is read this second time."""

import abc
import bisect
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
        self._indexed: dict[Any, dict[str | int, tuple[Any, Any]]] = {}

    def find(self, path: KeyPath, at_key: bool) -> Position:
        """Follow `path` as far as the file goes. What is absent is placed at its parent's key."""
        key, value = None, self._root
        for step in path:
            children = self._children(value)
            if step not in children:
                at_key = True
                break
            key, value = children[step]
        if key is not None and (at_key or self._is_block(value)):
            return self._position(key)
        return self._position(value)

    def _children(self, node: Any) -> dict[str | int, tuple[Any, Any]]:
        if node not in self._indexed:
            children = self._indexed[node] = {}
            for step, key, value in self._entries(node):
                children.setdefault(step, (key, value))
        return self._indexed[node]

    @abc.abstractmethod
    def _entries(self, node: Any) -> Iterator[_Entry]: ...

    @abc.abstractmethod
    def _position(self, node: Any) -> Position: ...

    def _is_block(self, node: Any) -> bool:
        """Whether the value starts on a later line, where it would look like its own first entry."""
        return False


class YamlPositions(Positions):
    def __init__(self, text: str) -> None:
        super().__init__(yaml.compose(text, Loader))

    def _entries(self, node: Any) -> Iterator[_Entry]:
        if isinstance(node, yaml.SequenceNode):
            yield from ((index, None, item) for index, item in enumerate(node.value))
        elif isinstance(node, yaml.MappingNode):
            yield from ((key.value, key, value) for key, value in node.value)
            for merged in (value for key, value in node.value if key.value == "<<"):
                for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                    yield from ((step, *entry) for step, entry in self._children(source).items())

    def _position(self, node: Any) -> Position:
        is_plain = isinstance(node, yaml.ScalarNode) and not node.style
        return Position(
            node.start_mark.line + 1, node.start_mark.column + 1, node.value if is_plain else None
        )

    def _is_block(self, node: Any) -> bool:
        return isinstance(node, yaml.CollectionNode) and not node.flow_style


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
