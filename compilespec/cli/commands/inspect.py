"""`compilespec inspect`."""

import click

from compilespec.cli.options import format_option


@click.command()
@click.argument("model_path", metavar="MODEL")
@format_option
def command(model_path: str, output_format: str) -> None:
    """Show a model's signature, ops and weights."""
    from compilespec.cli.model_text import print_model
    from compilespec.cli.terminal import print_json
    from compilespec.model.reader import read_model
    from compilespec.model.summary import summarize

    model = read_model(model_path)
    if output_format == "json":
        print_json(summarize(model))
    else:
        print_model(model)
