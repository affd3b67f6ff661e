import os
import re
from pathlib import Path

import click

from compilespec.cli import options
from compilespec.cli.terminal import print_lines
from compilespec.core.diagnostics import SpecError, error


@click.command()
@options.path_argument("model_path", metavar="[MODEL]", required=False)
@options.output_option(metavar="SPEC.yaml", help="Write the spec to this new file, with MODEL as its model.")
@click.option(
    "--schema", "with_schema", is_flag=True, help="Also write a schema beside it, and point editors at that."
)
def command(model_path: str | None, output: str | None, with_schema: bool) -> None:
    """Print a first spec to start from, with comments, and with MODEL's inputs."""
    from compilespec.core.save.saving import seen_from
    from compilespec.core.text.writing import to_json, write_text
    from compilespec.model.readers.opening import read_model
    from compilespec.model.starter import starter_backend, starter_spec

    if output is None and with_schema:
        raise click.UsageError("--schema needs --output, to know where the spec is")
    if output is not None and not output.lower().endswith((".yaml", ".yml")):
        raise click.BadParameter("end the name in .yaml", param_hint="--output")
    model = None if model_path is None else read_model(model_path)
    if output is None:
        click.echo(starter_spec(model).encode(), nl=False)  # as bytes: a spec is UTF-8, whatever the locale
        return
    spec = Path(output)
    named = model_path and seen_from(
        spec.parent.resolve(), Path(model_path).parent.resolve() / Path(model_path).name
    )
    files = {spec: starter_spec(model, named)}
    if with_schema:
        from compilespec.api.editor import editor_schema

        # The editor takes the name up to the first space, as a URI.
        schema = spec.with_name(re.sub(r"[^\w.-]", "-", spec.stem) + ".schema.json")
        pointer = f"# yaml-language-server: $schema={schema.name}\n"
        files = {schema: to_json(editor_schema(starter_backend(model), model)), spec: pointer + files[spec]}
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        hint = "delete it, or choose another name"
        raise SpecError(error("cannot-write", "this file exists", hint=hint, file=each) for each in taken)
    for path, text in files.items():
        write_text(path, text)
        print_lines(f"Wrote {path}")
