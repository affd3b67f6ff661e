"""What the commands that read a spec share."""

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


def load_spec(path: str, overrides: Iterable[str]) -> "CompileSpec":
    from compilespec.api import load

    return load(path, overrides=overrides)
