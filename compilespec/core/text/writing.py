"""Plain data to YAML or JSON text that reads back equal, under YAML 1.1 and 1.2 alike."""

import json
from typing import Any

import yaml

from compilespec.core import limits
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath, write_atomic
from compilespec.core.text.parsed import NumberKey
from compilespec.core.text.text_file import TextFile
from compilespec.core.text.yaml_reader import NUMBER, NUMBER_STARTS, plain_scalar

_LONGEST_FLOW_LIST = 80
_NEVER_WRAP = 2**30


class _Dumper(yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        # Only double quotes can escape a line break or a control character.
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')

    def represent_items(self, items: list[Any]) -> Any:
        is_flow = self.default_flow_style or _fits_a_line(items)
        node = self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flow)
        for item, item_node in zip(items, node.value, strict=True):
            if isinstance(item, dict) and all(map(_fits_a_line, item.values())):
                item_node.flow_style = True  # A flat entry, such as an input, reads best on one line.
        return node


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(NumberKey, lambda dumper, key: dumper.represent_data(plain_scalar(str(key))))
_Dumper.add_representer(list, _Dumper.represent_items)
# PyYAML knows only YAML 1.1's numbers, and would leave text such as 1e-4 or 09 unquoted.
_Dumper.add_implicit_resolver("tag:compilespec:number", NUMBER, list(NUMBER_STARTS))


def to_yaml(data: Any) -> str:
    return _dump(data, flow=False)


def flow_yaml(value: Any) -> str:
    """The value on one line, fit to stand after a key or inside brackets."""
    return _dump([value], flow=True).strip()[1:-1]


def to_json(data: Any, sort_keys: bool = False) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False, sort_keys=sort_keys) + "\n"


def write_text(path: StrPath, text: str) -> None:
    """Write a document, unless it could not be read back."""
    file = TextFile(str(path), text)
    try:
        content = text.encode()
    except UnicodeEncodeError as fault:
        raise SpecError(
            error("cannot-write", f"a value is not valid text: {fault}", file=file.name)
        ) from None
    if len(content) > limits.MAX_BYTES:
        raise SpecError(
            error("over-limit", f"the file would be over {limits.MAX_BYTES >> 20} MiB", file=file.name)
        )
    file.parse(any_keys=True)
    write_atomic(path, content)


def _dump(data: Any, flow: bool) -> str:
    try:
        return yaml.dump(
            data,
            Dumper=_Dumper,
            default_flow_style=flow,
            sort_keys=False,
            allow_unicode=True,
            width=_NEVER_WRAP,
        )
    except UnicodeEncodeError as fault:
        raise SpecError(error("cannot-write", f"a value is not valid text: {fault}")) from None


def _fits_a_line(value: Any) -> bool:
    if not isinstance(value, list):
        return not isinstance(value, dict)
    # Inside brackets, a name with a colon would need quotes.
    is_simple = not any(isinstance(item, dict | list) or ":" in str(item) for item in value)
    return is_simple and sum(len(str(item)) + 2 for item in value) <= _LONGEST_FLOW_LIST
