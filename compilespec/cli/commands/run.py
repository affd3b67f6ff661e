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
    from compilespec.accuracy.arrays import write_arrays
    from compilespec.accuracy.batches import read_batches
    from compilespec.api.running import open_build
    from compilespec.cli.report_text import print_report
    from compilespec.core.settings import located
    from compilespec.runtime.running import run

    if outputs and len(outputs) != max(len(inputs), 1):
        raise click.BadParameter("give one for each --inputs, in the same order", param_hint="--output")
    spec, model = spec_and_model(spec_path, overrides, model)
    for index, output in enumerate(outputs):
        check_destination("--output", output, [spec_path, model, *inputs, *outputs[:index]])
    lines: list[str] = []
    saved: list[dict[str, Any]] = []

    def receive(name: str, arrays: dict[str, Any]) -> None:
        lines.append(f"ran on {name}")
        lines.extend(f"{key}: {array.dtype}{list(array.shape)}" for key, array in arrays.items())
        saved.extend([arrays] if outputs else [])

    for _ in (
        read_batches(inputs) if inputs else ()
    ):  # A file that cannot be read is found before the compile.
        pass
    with progress(), located(spec):
        report = run(spec, open_build(spec, model, strict, not no_cache), inputs, strict, receive)
    for output, arrays in zip(outputs, saved, strict=False):
        write_arrays(output, arrays)
    print_report(report, output_format)
    for line in ["", *lines] if output_format == "text" else lines:
        click.echo(printable(line), err=output_format == "json")
