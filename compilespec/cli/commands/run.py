from collections.abc import Mapping
from typing import Any

import click

from compilespec.cli.options import (
    check_destination,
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
    "--inputs",
    multiple=True,
    metavar="X.npz",
    help="A batch to run: arrays by input name. Default: those stored in the model, or seeded ones.",
)
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    metavar="Y.npz",
    help="Save the outputs. Give one for each --inputs.",
)
@strict_option
@ignore_warnings_option
@no_cache_option
@format_option
@set_option
def command(
    spec_path: str,
    model: str | None,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    strict: bool,
    no_cache: bool,
    output_format: str,
    overrides: tuple[str, ...],
) -> None:
    """Launch a model, run it, and report what became of each setting.

    SPEC may be a build.
    """
    from compilespec.cli.report_text import print_report
    from compilespec.runtime.arrays import write_arrays
    from compilespec.runtime.builds.launching import run

    if inputs[1:] and outputs and len(outputs) != len(inputs):
        raise click.BadParameter("give one for each --inputs, in the same order", param_hint="--output")
    if outputs[1:] and not inputs[1:]:
        click.echo("--output: there is one call to save, and the last name is used", err=True)
        outputs = outputs[-1:]
    spec, model = spec_and_model(spec_path, overrides, model)
    for index, output in enumerate(outputs):
        check_destination("--output", output, [spec_path, model, *inputs, *outputs[:index]])
    with progress():
        report, made = run(spec, model, inputs, strict=strict, cache=not no_cache)
    for output, (_, arrays) in zip(outputs, made, strict=False):
        write_arrays(output, arrays)
    print_report(report, output_format)

    def shapes(arrays: Mapping[str, Any]) -> list[str]:
        return [f"{name}: {array.dtype}{list(array.shape)}" for name, array in arrays.items()]

    if inputs:
        lines = [line for file, arrays in made for line in (f"ran on {file}", *shapes(arrays))]
    else:
        lines = [*(f"ran on {origin}" for origin, _ in made), *shapes(made[0][1])]
    for line in ["", *lines] if output_format == "text" else lines:
        click.echo(printable(line), err=output_format == "json")
