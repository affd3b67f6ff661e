"""`compilespec build`."""

import click

from compilespec.cli.options import (
    format_option,
    ignore_warnings_option,
    model_option,
    no_cache_option,
    set_option,
    spec_and_model,
    strict_option,
)
from compilespec.cli.terminal import printable, progress


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@click.option(
    "-o", "--output", required=True, metavar="DIR", help="The folder to write. Only a build is replaced."
)
@click.option(
    "--inputs",
    multiple=True,
    metavar="X.npz",
    help="A batch to store, which each launch is checked on. Default: the archive's samples, or seeded ones.",
)
@strict_option
@ignore_warnings_option
@no_cache_option
@format_option
@set_option
def command(
    spec_path: str,
    model: str | None,
    output: str,
    inputs: tuple[str, ...],
    strict: bool,
    no_cache: bool,
    output_format: str,
    overrides: tuple[str, ...],
) -> None:
    """Compile a model into a folder, which `run` and `launch` serve."""
    from compilespec.api.running import build
    from compilespec.cli.build_text import needs, size_of
    from compilespec.cli.report_text import print_report
    from compilespec.runtime.builds.folder import Folder

    spec, model = spec_and_model(spec_path, overrides, model)
    with progress():
        report = build(spec, model, output, batches=inputs or None, strict=strict, cache=not no_cache)
    print_report(report, output_format)
    folder = Folder(output)
    lines = [f"Wrote {output}, {size_of(folder)}", *needs(folder.manifest)]
    for line in ["", *lines] if output_format == "text" else lines:
        click.echo(printable(line), err=output_format == "json")
