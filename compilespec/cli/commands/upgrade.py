from typing import Any

import click

from compilespec.cli.options import class_or_spec, cls_option
from compilespec.cli.terminal import print_lines


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if any file would change.")
@cls_option
def command(files: tuple[str, ...], check: bool, cls: Any) -> None:
    """Rewrite each FILE, or each spec in a folder, at the current version, in place.

    Comments and layers stay. Give a base together with the files that extend it: if any file would lose its
    meaning, none is written.
    """
    from compilespec.api.settings import upgrade

    changed = upgrade(files, cls=class_or_spec(cls), check=check)
    for path in changed:
        print_lines(f"{path}: {'out of date' if check else 'upgraded'}")
    if not changed:
        click.echo("nothing to upgrade")
    click.get_current_context().exit(int(check and bool(changed)))
