from typing import Any

import click

from compilespec.cli.options import class_or_spec, cls_option


@click.command()
@cls_option
def command(cls: Any) -> None:
    """Print a Markdown reference of every setting."""
    from compilespec.core.reference import markdown
    from compilespec.core.settings import json_schema

    click.echo(markdown(json_schema(class_or_spec(cls))).encode(), nl=False)
