import dataclasses
from typing import Any

import click

from compilespec.cli.options import cls_option, format_option, load_options, load_spec, path_argument
from compilespec.cli.terminal import print_json, print_table


@click.command()
@path_argument("old", metavar="A")
@path_argument("new", metavar="B")
@format_option
@click.option("--exit-code", is_flag=True, help="Exit with 1 when they differ.")
@load_options
@cls_option
def command(old: str, new: str, output_format: str, exit_code: bool, loading: Any, cls: Any) -> None:
    """List the settings that differ between two specs.

    Layout, spelling, format and version do not count. Either may be a build. --set applies to both.
    """
    from compilespec.core.effective import diff
    from compilespec.core.text.writing import flow_yaml

    differences = diff(load_spec(old, loading, cls), load_spec(new, loading, cls))
    if output_format == "json":
        print_json([dataclasses.asdict(each) for each in differences])
    elif differences:
        rows = [(each.path, flow_yaml(each.old), flow_yaml(each.new)) for each in differences]
        print_table(("setting", old, new), rows)
    else:
        click.echo("no differences")
    click.get_current_context().exit(int(exit_code and bool(differences)))
