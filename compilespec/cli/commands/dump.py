from typing import Any

import click

from compilespec.cli import options
from compilespec.cli.report_text import print_report
from compilespec.cli.terminal import progress


@options.ignore_warnings_option
@options.spec_command
@options.output_option(required=True, metavar="OUT", help="The file: .onnx, .pt2, or for executorch .pte.")
@options.inputs_option(help="A batch to run the file on, to check it against the tolerance.")
@click.option("--profile", metavar="NAME", help="A profile's name or position. Default: the first.")
@click.option("--input-set", type=int, default=0, metavar="N", help="Which of its input sets, from 0.")
@click.option("--prefer-traced-names", is_flag=True, help="Keep the inputs' traced names, not the spec's.")
@click.option("--output-names", metavar="A,B", multiple=True, help="Name the outputs, in order.")
@click.option("--randomize-weights", is_flag=True, help="Redraw weights; drop samples and stack traces.")
@options.strict_option
@options.format_option
@options.all_rows_option
def command(
    spec: Any, model: str, inputs: Any, output_names: Any, output_format: str, all_rows: bool, **others: Any
) -> None:
    """Write a model as a static, device-neutral graph, with the spec inside it."""
    from compilespec.api.running import dump

    names = [name.strip() for listed in output_names for name in listed.split(",")]
    with progress():
        report = dump(spec, model, batches=inputs or None, output_names=names or None, **others)
    print_report(report, spec, output_format, all_rows)
