from typing import Any

import click

from compilespec.cli.options import cls_option, load_options, load_spec, output_option, path_argument


@click.command()
@path_argument("spec")
@click.option(
    "--to",
    "target",
    type=click.Choice(["yaml", "json", "glow-loader", "glow-spec"]),
    required=True,
    help="The format to write.",
)
@output_option(metavar="OUT", default="-", help="The file to write. Default: standard output.")
@load_options
@cls_option
def command(spec: str, target: str, output: str, loading: Any, cls: Any) -> None:
    """Write a spec as one YAML or JSON file of the current version, or in Glow's format.

    The files that it extends, and any overrides, are merged in.
    """
    from compilespec.api.settings import to_glow
    from compilespec.core.save.saving import saved_data
    from compilespec.core.text.text_file import is_json_name
    from compilespec.core.text.writing import to_json, to_yaml, write_text
    from compilespec.glow import CompilationSpec, LoaderSettings
    from compilespec.spec.file_names import require_format_name

    if target == "yaml" and is_json_name(output):
        raise click.UsageError("YAML in a .json file could not be read back")
    if cls is not None and target.startswith("glow"):
        raise click.UsageError("only a spec can be written as Glow's documents")
    require_format_name(output)
    loaded = load_spec(spec, loading, cls)
    if target == "glow-loader":
        text = to_json(to_glow(loaded, LoaderSettings).to_dynamic(), sort_keys=True)
    elif target == "glow-spec":
        text = to_json(to_glow(loaded, CompilationSpec).to_dynamic(), sort_keys=True)
    else:
        text = (to_json if target == "json" else to_yaml)(saved_data(loaded, output))
    if output == "-":
        click.echo(text.encode(), nl=False)
    else:
        from compilespec.compiler.read_files import files_read, require_unread, spec_files

        # In place, a file would lose its `extends`.
        require_unread(output, files_read(loaded, in_place=len(spec_files(loaded)) == 1))
        write_text(output, text)
