from typing import Any

import click

from compilespec.cli.options import class_or_spec, cls_option


@click.command()
@cls_option
def command(cls: Any) -> None:
    """Print a Markdown reference of every setting."""
    from compilespec.core.reference import markdown

    click.echo(markdown(class_or_spec(cls).json_schema()).encode(), nl=False)
