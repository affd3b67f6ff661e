from typing import Any

import click

from compilespec.cli import completion, options
from compilespec.cli.terminal import print_json


@click.command()
@click.argument("name", type=click.Choice(["spec", "glow-loader", "glow-spec", "build"]), default="spec")
@click.option(
    "--backend",
    multiple=True,
    callback=options.once,
    metavar="NAME",
    shell_complete=completion.backends,
    help="For an editor: complete and check this backend's options and devices.",
)
@options.model_option(help="For an editor: complete and check this model's ops, modules and inputs.")
@options.cls_option
def command(name: str, backend: str | None, model: str | None, cls: Any) -> None:
    """Print the JSON Schema of a spec, for an editor or for `compat`.

    With --backend or --model, it is for an editor, and takes every spelling that loads. Without them, it
    describes the format: of a spec, of one of Glow's documents, of a build's manifest, or of your class.
    """
    from compilespec.core.settings import json_schema
    from compilespec.glow import CompilationSpec, LoaderSettings

    if cls is not None and name != "spec":
        raise click.UsageError(f"give {name} or --cls, and not both")
    if backend is not None or model is not None:
        if cls is not None or name != "spec":
            raise click.UsageError(
                f"--backend and --model are for a spec, and not for {'--cls' if cls else name}"
            )
        from compilespec.api.editor import editor_schema
        from compilespec.model.readers.opening import read_model

        print_json(editor_schema(backend, None if model is None else read_model(model)))
    elif name == "build":
        from compilespec.runtime.builds.manifest import manifest_schema

        print_json(manifest_schema())
    else:
        of_glow: dict[str, type] = {"glow-loader": LoaderSettings, "glow-spec": CompilationSpec}
        print_json(json_schema(of_glow.get(name) or options.class_or_spec(cls)))
