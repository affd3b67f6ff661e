import dataclasses
from typing import Any

import click

from compilespec.cli.options import cls_option, format_option, load_options, load_spec, path_argument
from compilespec.cli.terminal import print_json, print_table


@click.command()
@path_argument("spec")
@format_option
@load_options
@cls_option
def command(spec: str, output_format: str, loading: Any, cls: Any) -> None:
    """List every setting's value, and the file, flag or variable that it came from.

    SPEC may be a build, or a model that `dump` wrote.
    """
    from compilespec.core.effective import show
    from compilespec.core.text.writing import flow_yaml

    rows = show(load_spec(spec, loading, cls))
    if output_format == "json":
        print_json([dataclasses.asdict(row) for row in rows])
        return
    shown = [row for row in rows if row.origin != "default" or ".glow." not in f".{row.path}"]
    print_table(
        ("setting", "value", "origin"), [(row.path, flow_yaml(row.value), row.origin) for row in shown]
    )
    if len(shown) < len(rows):
        click.echo("The other glow settings have their defaults; --format json lists them.")
