"""Edits YAML text in place."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from compilespec.core.diagnostics import printable
from compilespec.core.keypath import KeyPath, value_at
from compilespec.core.text.writing import flow_yaml, to_yaml
from compilespec.core.text.yaml_reader import Loader


def rebased(text: str, old_folder: Path, new_folder: Path) -> str:
    """`extends` is relative to the file that says it."""
    old_folder, new_folder = old_folder.resolve(), new_folder.resolve()
    _, bases = _child(yaml.compose(text, Loader), "extends")
    if bases is None or old_folder == new_folder:
        return text
    for base in reversed(bases.value if isinstance(bases, yaml.SequenceNode) else [bases]):
        target = old_folder / base.value.replace("\\", "/")
        if target.is_file() and not Path(base.value).is_absolute():
            moved = Path(os.path.relpath(target.parent.resolve() / target.name, new_folder)).as_posix()
            text = text[: base.start_mark.index] + flow_yaml(moved) + text[base.end_mark.index :]
    return text


def assigned(text: str, path: KeyPath, old: Any, settings: Any, changed: Any) -> str:
    """The text with the value at `path` taken from `settings`. `changed` is those without the defaults."""
    # Only block collections are edited from within, as a flow collection has no room for comments.
    node, holder, depth = yaml.compose(text, Loader), None, 0
    for index, step in enumerate(path):
        if not _is_block(node):
            break
        if isinstance(node, yaml.MappingNode):
            holder, depth = node, index
        node = _child(node, step)[1]
    if holder is None:
        raise LookupError("the document is no block mapping")
    key, written = _child(holder, path[depth])
    here, new = path[: depth + 1], value_at(settings, path)

    is_list = here == path and _is_block(written) and isinstance(written, yaml.SequenceNode)
    if is_list and old and new[: len(old)] == old:
        dash = _line_at(text, written.value[0].start_mark.index)
        return _inserted(text, written, to_yaml(new[len(old) :]), len(dash) - len(dash.lstrip()))

    value = new if here == path else value_at(changed, here, {})
    if key is None and all(isinstance(step, str) for step in path[depth:]):
        value = new  # The rest of that section may come from a base, and is left there.
        for step in reversed(path[depth + 1 :]):
            value = {step: value}
    entry, column = to_yaml({path[depth]: value}), holder.value[0][0].start_mark.column
    if key is None:
        return _inserted(text, holder, entry, column)
    start, end = key.start_mark.index, _end(written)
    line_end = text.index("\n", end)
    first, _, rest = entry.partition("\n")
    return f"{text[:start]}{first}{text[end:line_end]}\n{_indented(rest, column)}{text[line_end + 1 :]}"


def commented(text: str, comments: Mapping[KeyPath, Sequence[str]]) -> str:
    root, newline = yaml.compose(text, Loader), "\r\n" if "\r\n" in text else "\n"
    above = {}
    for path, lines in comments.items():
        node: Any = root
        for step in path:
            node = _child(node, step)[1]
        above[text.rfind("\n", 0, node.start_mark.index) + 1] = lines
    for start in sorted(above, reverse=True):
        entry = _line_at(text, start)
        block = "".join(f"# {printable(line)}{newline}" for line in above[start] if line)
        text = text[:start] + _indented(block, len(entry) - len(entry.lstrip())) + text[start:]
    return text


def _child(node: Any, step: str | int) -> tuple[Any, Any]:
    """The key, which an item of a list lacks, and the value. Both are None for a step that is absent."""
    if isinstance(node, yaml.MappingNode):
        return next(((key, value) for key, value in node.value if key.value == step), (None, None))
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
        return None, node.value[step]
    return None, None


def _is_block(node: Any) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _end(node: Any) -> int:
    """Where the node's own text ends. Its mark would take in the comments and blank lines after it."""
    if _is_block(node):
        return _end(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])
    end: int = node.end_mark.index
    return end - 1 if node.end_mark.column == 0 else end  # a block scalar ends on the next line


def _inserted(text: str, after: Any, lines: str, column: int) -> str:
    position = text.index("\n", _end(after)) + 1
    return text[:position] + _indented(lines, column) + text[position:]


def _indented(lines: str, column: int) -> str:
    return textwrap.indent(lines, " " * column)


def _line_at(text: str, index: int) -> str:
    return text[text.rfind("\n", 0, index) + 1 : text.index("\n", index)]
