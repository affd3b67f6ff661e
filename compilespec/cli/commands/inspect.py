import click

from compilespec.cli.options import all_rows_option, format_option, path_argument


@click.command()
@path_argument("model_path", metavar="MODEL")
@format_option
@all_rows_option
def command(model_path: str, output_format: str, all_rows: bool) -> None:
    """Show a model's inputs, outputs, ops, modules and weights.

    MODEL is a .pt2 or ONNX file. For a build, it shows what the build holds and the report from building it.
    """
    from compilespec.cli.model_text import print_model
    from compilespec.cli.terminal import print_json
    from compilespec.model.readers.opening import read_model
    from compilespec.model.summary import summarize
    from compilespec.spec.file_names import is_build

    if is_build(model_path):
        _inspect_build(model_path, output_format, all_rows)
        return
    if all_rows:
        raise click.UsageError("--all is for a build's report, and this is a model")
    model = read_model(model_path)
    if output_format == "json":
        print_json(summarize(model))
    else:
        print_model(model)


def _inspect_build(path: str, output_format: str, all_rows: bool) -> None:
    from compilespec.cli.build_text import print_build
    from compilespec.cli.terminal import print_json
    from compilespec.model.summary import summarize
    from compilespec.runtime.builds.folder import Folder

    folder = Folder(path)
    folder.verify()
    if output_format == "text":
        print_build(folder, all_rows)
        return
    manifest = folder.manifest
    signature = summarize(manifest.signatures[0].model)
    print_json(
        {key: signature[key] for key in ("inputs", "outputs", "ranges")}
        | {key: getattr(manifest, key) for key in ("version", "tools", "needs", "files")}
        | {"report": [row.to_dynamic() for row in manifest.report]}
    )
