"""`compilespec dump`."""

import click

from compilespec.cli.options import (
    format_option,
    ignore_warnings_option,
    model_option,
    set_option,
    spec_and_model,
    strict_option,
)
from compilespec.cli.terminal import progress


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="The file to write: .onnx, .pt2, or for executorch .pte.",
)
@click.option(
    "--inputs",
    multiple=True,
    metavar="X.npz",
    help="A batch to run the file on, to hold it to the tolerance.",
)
@click.option("--profile", metavar="NAME", help="A profile's name or position. Default: the first.")
@click.option("--input-set", type=int, default=0, metavar="N", help="Which of its input sets, from 0.")
@click.option("--prefer-traced-names", is_flag=True, help="Keep the inputs' traced names, not the spec's.")
@click.option("--output-names", metavar="A,B", multiple=True, help="Name the outputs, in order.")
@click.option("--randomize-weights", is_flag=True, help="Redraw weights; drop samples and stack traces.")
@strict_option
@ignore_warnings_option
@format_option
@set_option
def command(
    spec_path: str,
    model: str | None,
    output: str,
    inputs: tuple[str, ...],
    profile: str | None,
    input_set: int,
    prefer_traced_names: bool,
    output_names: tuple[str, ...],
    randomize_weights: bool,
    strict: bool,
    output_format: str,
    overrides: tuple[str, ...],
) -> None:
    """Write a model as a static, device-neutral graph, with the spec inside it."""
    from compilespec.api.running import dump
    from compilespec.cli.report_text import print_report

    spec, model = spec_and_model(spec_path, overrides, model)
    with progress():
        report = dump(
            spec,
            model,
            output,
            batches=inputs or None,
            profile=profile,
            input_set=input_set,
            prefer_traced_names=prefer_traced_names,
            output_names=[name.strip() for names in output_names for name in names.split(",")] or None,
            randomize_weights=randomize_weights,
            strict=strict,
        )
    print_report(report, output_format)
