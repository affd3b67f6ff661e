import dataclasses
from typing import Any

import click

from compilespec.cli.options import cls_option, format_option, path_argument
from compilespec.cli.terminal import print_json, print_lines, print_table


@click.command()
@path_argument("old", metavar="OLD_SCHEMA")
@path_argument("new", metavar="[NEW_SCHEMA]", required=False)
@cls_option
@format_option
def command(old: str, new: str | None, cls: Any, output_format: str) -> None:
    """List the changes between two versions of a settings format, and which are breaking.

    OLD_SCHEMA is what `compilespec schema` printed at your last release. Compare it with NEW_SCHEMA, or with
    a class. Exits with 1 if a file that was valid could now fail or mean something else. With --cls, a change
    that one of the class's migrations covers does not count.
    """
    from compilespec.api.settings import compat
    from compilespec.core.text.writing import flow_yaml

    if (new is None) == (cls is None):
        raise click.UsageError("give either NEW_SCHEMA or --cls")
    changes = compat(old, new or cls)
    uncovered = [each for each in changes if each.breaking and not each.covered]
    if output_format == "json":
        print_json([dataclasses.asdict(change) for change in changes])
    elif changes:
        verdicts = (
            "covered" if each.covered else "breaking" if each.breaking else "safe" for each in changes
        )
        rows = [(verdict, c.path, c.kind, c.message) for verdict, c in zip(verdicts, changes, strict=True)]
        print_table(("verdict", "path", "kind", "change"), rows)
        for each in (each for each in uncovered if each.example is not None):
            print_lines(f"A file that shows {each.path}: {flow_yaml(each.example)}")
        if uncovered:
            click.echo("A breaking change needs a new bc_version, with a migration that covers it.")
    else:
        click.echo("no changes")
    click.get_current_context().exit(int(bool(uncovered)))
