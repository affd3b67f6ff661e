from typing import Any

import click

from compilespec.cli.options import cls_option
from compilespec.cli.terminal import print_json


@click.command()
@click.argument("name", type=click.Choice(["spec", "glow-loader", "glow-spec", "build"]), default="spec")
@cls_option
def command(name: str, cls: Any) -> None:
    """Print the JSON Schema of a spec, of one of Glow's documents, of a build's manifest, or of a class."""
    from compilespec.core.settings import json_schema
    from compilespec.glow import CompilationSpec, LoaderSettings
    from compilespec.spec.compile_spec import CompileSpec

    if cls is not None and name != "spec":
        raise click.UsageError(f"give {name} or --cls, and not both")
    if name == "build":
        from compilespec.runtime.builds.manifest import manifest_schema

        print_json(manifest_schema())
        return
    classes: dict[str, type] = {
        "spec": cls or CompileSpec,
        "glow-loader": LoaderSettings,
        "glow-spec": CompilationSpec,
    }
    print_json(json_schema(classes[name]))
