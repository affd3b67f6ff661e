import click

from compilespec.cli.options import (
    format_option,
    model_option,
    no_cache_option,
    once,
    require_own_file,
    set_option,
    spec_and_model,
    strict_option,
)
from compilespec.cli.terminal import printable, progress


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@click.option(
    "--inputs",
    multiple=True,
    callback=once,
    metavar="X.npz",
    help="Arrays by input name. Default: those stored in the model, or seeded ones.",
)
@click.option("-o", "--output", metavar="Y.npz", help="Save the outputs.")
@strict_option
@no_cache_option
@format_option
@set_option
def command(
    spec_path: str,
    model: str | None,
    inputs: str | None,
    output: str | None,
    strict: bool,
    no_cache: bool,
    output_format: str,
    overrides: tuple[str, ...],
) -> None:
    """Launch a model, run it, and report what became of each setting.

    SPEC may be a build.
    """
    from compilespec.cli.report_text import print_report
    from compilespec.runtime.arrays import read_arrays, write_arrays
    from compilespec.runtime.builds.launching import run_once

    spec, model = spec_and_model(spec_path, overrides, model)
    if output is not None:
        require_own_file("--output", output, filter(None, (spec_path, model, inputs)))
    arrays = None if inputs is None else read_arrays(inputs)
    with progress():
        report, outputs, origins = run_once(spec, model, arrays, strict=strict, cache=not no_cache)
    if output is not None:
        write_arrays(output, outputs)
    print_report(report, output_format)

    lines = [f"ran on {origin}" for origin in origins or [str(inputs)]]
    lines += [f"{name}: {array.dtype}{list(array.shape)}" for name, array in outputs.items()]
    for line in ["", *lines] if output_format == "text" else lines:
        click.echo(printable(line), err=output_format == "json")
