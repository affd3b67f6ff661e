"""Gives a YAML text new data, and keeps what its author wrote: comments, order, anchors and spellings.

ruamel.yaml reads and writes the nodes. It ties a comment to the value before it, which strands the comment
when a key moves. So comments are taken out by line, and put back where that line's key has gone.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.anchor import Anchor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from compilespec.core.diagnostics import SpecError
from compilespec.core.keypath import GONE, KeyPath, entries, value_at
from compilespec.core.text.comments import Comments, without_comments
from compilespec.core.text.parsed import BLANK, is_mapping
from compilespec.core.text.text_file import TextFile
from compilespec.core.text.writing import to_yaml

# Where a path of the new data stood in the old, or None if it is new.
Origins = Callable[[KeyPath], KeyPath | None]


def with_data(
    file: TextFile,
    data: dict[str, Any],
    origins: Origins = lambda path: path,
    comments: Mapping[KeyPath, Sequence[str]] | None = None,
) -> str | None:
    """The file's text with this data in it, or None if that cannot be done. `comments` go above entries."""
    if not file.is_json and re.search("[\x85\u2028\u2029]", file.text):
        return None  # YAML counts these as line breaks, so comments would be looked for on the wrong lines.
    old, text = file.parse(any_keys=True)[0], re.sub("\r\n?", "\n", file.text)
    line_end = next((each for each in ("\r\n", "\n", "\r") if each in file.text), "\n")
    try:
        edited = _edited(text, old, data, origins, file.is_json, comments or {}).replace("\n", line_end)
        return edited if _is_spelt_alike(TextFile(file.name, edited).parse(any_keys=True)[0], data) else None
    except (YAMLError, SpecError):  # The two libraries do not take quite the same YAML.
        return None


def _edited(
    text: str, old: Any, data: Any, origins: Origins, is_json: bool, comments: Mapping[KeyPath, Sequence[str]]
) -> str:
    if is_json:
        indent = re.search(r"\n([ \t]+)", text)
        ordered = _in_old_order(data, old, origins, ())
        return json.dumps(ordered, indent=indent[1] if indent else None, ensure_ascii=False) + "\n"
    root = _composed(without_comments(text))
    tree = _Tree(root, old, origins)
    new_root = tree.unshared(tree.node_for((), _in_old_order(data, old, origins, ())), {})
    yaml, stream = YAML(), StringIO()
    yaml.width = 2**30
    yaml.indent(*_indentation(root))
    yaml.serialize(new_root, stream)
    written = _composed(stream.getvalue())
    lines: dict[int, list[int]] = {}
    tree.trace(new_root, written, lines, set())
    above: dict[int, list[str]] = {}
    for path, remarks in comments.items():
        above.setdefault(_line_of(written, path), []).extend(remarks)
    return Comments(text).put_into(stream.getvalue(), lines, above)


def _in_old_order(value: Any, old: Any, origins: Origins, path: KeyPath) -> Any:
    """Orders the keys as their values stood in the old file. New ones go last, and the version first."""

    def place(key: str) -> list[float]:
        origin, holder, ranks = origins((*path, key)), old, []
        if origin is None or value_at(old, origin, GONE) is GONE:
            return [-1 if key == "bc_version" else math.inf]
        for step in origin:
            if id(holder) not in indices:
                indices[id(holder)] = (
                    {each: n for n, each in enumerate(holder)} if isinstance(holder, dict) else {}
                )
            ranks.append(indices[id(holder)].get(step, step))
            holder = holder[step]
        return ranks

    indices: dict[int, dict[Any, Any]] = {}
    if isinstance(value, list | tuple):
        return [_in_old_order(item, old, origins, (*path, index)) for index, item in enumerate(value)]
    if not is_mapping(value):
        return value
    return {key: _in_old_order(value[key], old, origins, (*path, key)) for key in sorted(value, key=place)}


class _Tree:
    """Builds the YAML nodes of the new data, reusing the old ones wherever the data is unchanged."""

    def __init__(self, root: Any, old: Any, origins: Origins) -> None:
        self._root, self._old, self._origins = root, old, origins
        self._lines: dict[Any, int] = {}  # in the old text
        self._remade: dict[Any, tuple[Any, Any]] = {}  # for an old node, its new data and node
        self._indexed: dict[Any, dict[Any, tuple[Any, Any]]] = {}
        self._tidy(root)

    def node_for(self, path: KeyPath, value: Any) -> Any:
        origin = self._origins(path)
        old: Any = None if origin is None else self._entry(origin)[1]
        if origin is not None and old is not None and _is_spelt_alike(value_at(self._old, origin), value):
            self._keep(old, value)
            return old
        if old in self._remade and _is_spelt_alike(self._remade[old][0], value):
            return self._remade[old][1]  # An alias follows its anchor.
        if is_mapping(value):
            node: Any = MappingNode("tag:yaml.org,2002:map", self._pairs(path, value, old))
        elif isinstance(value, list) and isinstance(old, SequenceNode):
            items = [self.node_for((*path, index), item) for index, item in enumerate(value)]
            node = SequenceNode("tag:yaml.org,2002:seq", items)
        else:
            node = _fresh(value)
        if type(old) is type(node) and old not in self._remade:
            node.anchor, self._lines[node] = old.anchor, self._lines[old]
            self._remade[old] = value, node
        if type(old) is type(node) and not isinstance(node, ScalarNode):
            node.flow_style = bool(old.flow_style and old.value) and not any(
                each is BLANK for _, each in entries(value)
            )
        return node

    def trace(self, node: Any, written: Any, lines: dict[int, list[int]], seen: set[Any]) -> None:
        """Fill `lines` with the new lines that each old one has become."""
        if node in seen:
            return
        seen.add(node)
        if node in self._lines and (node.value if isinstance(node, ScalarNode) else node.flow_style):
            lines.setdefault(self._lines[node], []).append(written.start_mark.line)
        for child, twin in zip(_children(node), _children(written), strict=True):
            self.trace(child, twin, lines, seen)

    def unshared(self, node: Any, anchored: dict[str, Any]) -> Any:
        """Copies the tree so that only aliases share a node. An anchor stays with its first node."""
        name = getattr(node.anchor, "value", None)
        if name is not None and anchored.get(name) is not None and anchored[name][0] is node:
            return anchored[name][1]
        twin = copy.copy(node)
        if name is None or anchored.setdefault(name, (node, twin))[0] is not node:
            twin.anchor = None
        if node in self._lines:
            self._lines[twin] = self._lines.pop(node)
        if isinstance(node, MappingNode):
            twin.value = [tuple(self.unshared(each, anchored) for each in pair) for pair in node.value]
        elif isinstance(node, SequenceNode):
            twin.value = [self.unshared(each, anchored) for each in node.value]
        return twin

    def _keep(self, node: Any, value: Any) -> None:
        if node not in self._remade:
            self._remade[node] = value, node
            for step, (_, child) in self._index(node).items():
                self._keep(child, value_at(value, (step,)))

    def _pairs(self, path: KeyPath, value: dict[str, Any], old: Any) -> list[tuple[Any, Any]]:
        pairs, inherited = [], {}
        own = {key.value: (key, node) for key, node in old.value} if isinstance(old, MappingNode) else {}
        if "<<" in own:
            key_node, given = own["<<"]
            sources = [
                self._remade.get(each)
                for each in (given.value if isinstance(given, SequenceNode) else [given])
            ]
            merged = [
                each
                for each in sources
                if each and isinstance(each[0], dict) and each[0].keys() <= value.keys()
            ]
            if len(merged) == len(sources):
                nodes = [node for _, node in merged]
                pairs.append(
                    (key_node, SequenceNode(given.tag, nodes, flow_style=True) if nodes[1:] else nodes[0])
                )
                inherited = {key: item for data, _ in reversed(merged) for key, item in data.items()}
        for key, item in value.items():
            origin = self._origins((*path, key))
            old_key: Any = None if origin is None else self._entry(origin)[0]
            is_own = old_key is not None and own.get(old_key.value, (None,))[0] is old_key
            if is_own or not _is_spelt_alike(inherited.get(key, GONE), item):
                is_same = old_key is not None and old_key.value == key
                node = ScalarNode(old_key.tag, key, style=old_key.style) if is_same else _fresh(key)
                # A mapping made around a value leaves the comments to that value's own key.
                is_wrapper = isinstance(item, dict) and any(
                    self._origins((*path, key, k)) == origin for k in item
                )
                if old_key is not None and (is_same or not is_wrapper) and (is_own or not inherited):
                    self._lines[node] = self._lines[old_key]
                pairs.append((node, self.node_for((*path, key), item)))
        return pairs

    def _entry(self, path: KeyPath) -> tuple[Any, Any]:
        key, node = None, self._root
        for step in path:
            key, node = self._index(node).get(step, (None, None))
        return key, node

    def _index(self, node: Any) -> dict[Any, tuple[Any, Any]]:
        if node not in self._indexed:
            found: dict[Any, tuple[Any, Any]] = {}
            if isinstance(node, SequenceNode):
                found = {index: (None, item) for index, item in enumerate(node.value)}
            elif isinstance(node, MappingNode):
                found = {key.value: (key, value) for key, value in node.value}
                _, merged = found.pop("<<", (None, None))
                for source in merged.value if isinstance(merged, SequenceNode) else filter(None, [merged]):
                    found = self._index(source) | found
            self._indexed[node] = found
        return self._indexed[node]

    def _tidy(self, node: Any, is_in_flow: bool = False) -> None:
        if node in self._lines:
            return
        self._lines[node], node.comment = node.start_mark.line, None
        name = getattr(node.anchor, "value", node.anchor)
        node.anchor = Anchor()
        node.anchor.value, node.anchor.always_dump = name, name is not None
        if not isinstance(node, ScalarNode) and not is_in_flow and node.start_mark.line != node.end_mark.line:
            node.flow_style = False  # It would be written on one line, with no room for its comments.
        if (
            isinstance(node, MappingNode)
            and not is_in_flow
            and any(v.value == "" and not v.style for _, v in node.value)
        ):
            node.flow_style = False  # In brackets, a blank would be written as text.
        if isinstance(node, ScalarNode) and node.style == ">" and "\n" in node.value.rstrip("\n"):
            node.style, node.value = "|", node.value.replace("\a", "")  # ruamel.yaml would fold it wrongly.
        for child in _children(node):
            self._tidy(child, is_in_flow or bool(node.flow_style))


def _composed(text: str) -> Any:
    return YAML().compose(text)


def _fresh(value: Any) -> Any:
    if value is BLANK:
        return ScalarNode("tag:yaml.org,2002:null", "")
    return _composed(to_yaml({"key": value})).value[0][1]


def _children(node: Any) -> list[Any]:
    if isinstance(node, MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if isinstance(node, SequenceNode) else []


def _line_of(node: Any, path: KeyPath) -> int:
    """Gives the line of an entry or its key. For one that is not written, that of its nearest parent."""
    line = node.start_mark.line
    for step in path:
        pairs = (
            {key.value: (key, value) for key, value in node.value} if isinstance(node, MappingNode) else {}
        )
        pairs |= {
            n: (each, each) for n, each in enumerate(node.value if isinstance(node, SequenceNode) else ())
        }
        if step not in pairs:
            break
        line, node = pairs[step][0].start_mark.line, pairs[step][1]
    return int(line)


def _indentation(root: Any) -> tuple[int, int, int]:
    """Detects the file's indentation of a mapping, of a list's entry and of its dash."""
    steps: dict[type, int] = {}
    pending, seen = [root], {root}
    for node in pending:
        for key, value in node.value if isinstance(node, MappingNode) else ():
            is_plain_block = not isinstance(value, ScalarNode) and not value.flow_style
            if is_plain_block and value not in seen and value.start_mark.line > key.start_mark.line:
                steps.setdefault(type(value), value.start_mark.column - key.start_mark.column)
        pending += (child for child in _children(node) if child not in seen)
        seen.update(_children(node))
    dash = max(steps.get(SequenceNode, 0), 0)
    return max(steps.get(MappingNode, 2), 2), dash + 2, dash


def _is_spelt_alike(one: Any, other: Any) -> bool:
    if is_mapping(one) and is_mapping(other):
        return one.keys() == other.keys() and all(_is_spelt_alike(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_spelt_alike, one, other))
    return type(one) is type(other) and one == other
