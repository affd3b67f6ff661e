"""What the shell offers for each kind of argument."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class

if TYPE_CHECKING:
    from compilespec.core.declare.forms import Form, Section


def known_codes() -> list[str]:
    return Path(__file__).with_name("codes.txt").read_text("utf-8").split()


def paths(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Leaves it to the shell, which knows how to quote them."""
    return [CompletionItem(typed, type="file")]


def codes(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return _starting_with(typed, known_codes())


def backends(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from compilespec.runtime.backends import backend_names

    return _starting_with(typed, backend_names())


def settings(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """Offers `KEY=`, and after that the setting's choices."""
    from compilespec.core.declare.types import section_of
    from compilespec.spec.compile_spec import CompileSpec

    forms = dict(_keys(section_of(context.params.get("cls") or CompileSpec).form))
    key, is_whole, value = typed.partition("=")
    if not is_whole or key not in forms:
        return _starting_with(typed, (f"{each}=" for each in forms))
    if key.rpartition(".")[2] == "backend" and not forms[key].choices:
        values = backends(context, parameter, value)
    else:
        values = ["true", "false"] if "boolean" in forms[key].marks else list(map(str, forms[key].choices))
    return _starting_with(typed, (f"{key}={each}" for each in values))


def _keys(form: "Form", above: "tuple[Section, ...]" = ()) -> "Iterator[tuple[str, Form]]":
    for section in form.sections:
        for key, field in section.fields.items():
            if not field.form.sections or section in above:  # A class may hold itself.
                yield key, field.form
            else:
                yield from ((f"{key}.{inner}", each) for inner, each in _keys(field.form, (*above, section)))


def _starting_with(typed: str, words: Iterable[str]) -> list[str]:
    return [word for word in words if word.startswith(typed)]


@add_completion_class
class _Bash(BashComplete):
    """bash splits KEY=VALUE and MODULE:CLASS into three words each, and replaces only the last."""

    source_template = BashComplete.source_template.replace(
        "    return 0", "    [[ ${COMPREPLY[0]} == *= ]] && compopt -o nospace\n    return 0"
    )

    def get_completion_args(self) -> tuple[list[str], str]:
        before, typed = super().get_completion_args()
        words = [""]
        for word in (*before, typed):
            if word in ("=", ":") or words[-1].endswith(("=", ":")):
                words[-1] += word
            else:
                words.append(word)
        return words[1:-1], words[-1]

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value.partition('=')[2] or item.value}"
