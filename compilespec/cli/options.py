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


def load_spec(path: str, overrides: Iterable[str]) -> "CompileSpec":
    from compilespec.api import load

    return load(path, overrides=overrides)
