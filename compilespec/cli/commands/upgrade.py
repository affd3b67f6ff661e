from typing import Any

import click

from compilespec.cli.options import class_or_spec, cls_option
from compilespec.cli.terminal import print_lines


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if any file would change.")
@click.option("--changed", is_flag=True, help="Take the arguments as changed files, and skip other tools'.")
@cls_option
def command(files: tuple[str, ...], check: bool, changed: bool, cls: Any) -> None:
    """Rewrite each FILE, or each spec in a folder, at the current version, in place.

    Comments and layers stay. Give a base together with the files that extend it: if any file would lose its
    meaning, none is written.
    """
    from compilespec.api.upgrading import upgrade_paths

    outdated = upgrade_paths(class_or_spec(cls), files, check, only_specs=changed)
    for path in outdated:
        print_lines(f"{path}: {'out of date' if check else 'upgraded'}")
    if not outdated:
        click.echo("nothing to upgrade")
    click.get_current_context().exit(int(check and bool(outdated)))
