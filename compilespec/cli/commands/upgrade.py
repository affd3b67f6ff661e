from typing import Any

import click

from compilespec.cli.options import class_or_spec, cls_option, path_argument
from compilespec.cli.terminal import print_lines


@click.command()
@path_argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if any file would change.")
@click.option("--changed", is_flag=True, help="For a commit hook: skip each FILE that is not a spec.")
@cls_option
def command(files: tuple[str, ...], check: bool, changed: bool, cls: Any) -> None:
    """Migrate files, or the specs in a folder, to the current version, in place.

    Comments and `extends` are kept. Give a base together with the files that extend it: if any file would
    change its meaning, none is written.
    """
    from compilespec.api.upgrading import upgrade_paths

    outdated = upgrade_paths(class_or_spec(cls), files, check, only_specs=changed)
    for path in outdated:
        print_lines(f"{path}: {'out of date' if check else 'upgraded'}")
    if not outdated:
        click.echo("nothing to upgrade")
    click.get_current_context().exit(int(check and bool(outdated)))
