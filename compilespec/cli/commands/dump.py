from typing import Any

import click

from compilespec.cli import options
from compilespec.cli.report_text import print_report
from compilespec.cli.terminal import progress


@options.ignore_warnings_option
@options.spec_command
@options.output_option(
    required=True, metavar="OUT", help="The file to write: .onnx, .pt2, or .pte for ExecuTorch."
)
@options.inputs_option(help="An .npz file of inputs, or a folder of them, to check the file's accuracy on.")
@click.option(
    "--profile", metavar="NAME", help="The profile to export, by name or index. Default: the first."
)
@click.option("--input-set", type=int, default=0, metavar="N", help="The index of its input set. Default: 0.")
@click.option(
    "--prefer-traced-names", is_flag=True, help="Name inputs as the model does, not as the spec does."
)
@click.option("--output-names", metavar="A,B", multiple=True, help="Name the outputs, in order.")
@click.option(
    "--randomize-weights", is_flag=True, help="Use random weights, and drop example inputs and stack traces."
)
@options.strict_option
@options.format_option
@options.all_rows_option
def command(
    spec: Any, model: str, inputs: Any, output_names: Any, output_format: str, all_rows: bool, **others: Any
) -> None:
    """Export a model as one .onnx, .pt2 or .pte file, with the spec applied and stored inside it.

    The file is for one input set, and is tied to no device.
    """
    from compilespec.api.running import dump

    names = [name.strip() for listed in output_names for name in listed.split(",")]
    with progress():
        report = dump(spec, model, batches=inputs or None, output_names=names or None, **others)
    print_report(report, spec, output_format, all_rows)
