import dataclasses

import click

from compilespec.cli.options import format_option
from compilespec.cli.terminal import print_json, print_table


@click.command()
@click.argument("old", metavar="OLD_SCHEMA")
@click.argument("new", metavar="NEW_SCHEMA")
@format_option
def command(old: str, new: str, output_format: str) -> None:
    """Classify each change between two schemas.

    Exits with 1 when a file that was valid could break or change its meaning.
    """
    from compilespec.api import compat

    changes = compat(old, new)
    is_breaking = any(change.breaking for change in changes)
    if output_format == "json":
        print_json([dataclasses.asdict(change) for change in changes])
    elif changes:
        rows = [
            ("breaking" if each.breaking else "safe", each.path, each.kind, each.message) for each in changes
        ]
        print_table(("verdict", "path", "kind", "change"), rows)
        if is_breaking:
            click.echo("A breaking change needs a new bc_version, with a migration that covers it.")
    else:
        click.echo("no changes")
    click.get_current_context().exit(int(is_breaking))
