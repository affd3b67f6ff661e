"""What the commands that read a spec share."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a setting. KEY+=VALUE appends to a list, and KEY=null resets.",
)
strict_option = click.option("--strict", is_flag=True, help="Treat warnings as errors.")
format_option = click.option(
    "--format", "output_format", type=click.Choice(["text", "json"]), default="text", show_default=True
)


def once(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """With `multiple=True`, refuses a repeat, of which click would silently keep the last."""
    if len(values) > 1:
        raise click.BadParameter("give it only once")
    return values[0] if values else None


model_option = click.option(
    "--model",
    required=True,
    multiple=True,
    callback=once,
    metavar="MODEL",
    help="A torch.export archive (.pt2).",
)


def require_own_file(option: str, path: str, others: Iterable[str]) -> None:
    if path == "-":
        raise click.BadParameter("name a file: standard output has the report", param_hint=option)
    if os.path.realpath(path) in map(os.path.realpath, others):
        raise click.BadParameter("this command needs that file for something else", param_hint=option)


def load_spec(path: str, overrides: Iterable[str]) -> "CompileSpec":
    from compilespec.api import load

    return load(path, overrides=overrides)
