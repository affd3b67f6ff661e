import click

from compilespec.cli.terminal import print_json


@click.command()
@click.argument("name", type=click.Choice(["spec", "glow-loader", "glow-spec"]), default="spec")
def command(name: str) -> None:
    """Print the JSON Schema of a spec, or of one of Glow's documents."""
    from compilespec.core.settings import Settings
    from compilespec.glow import CompilationSpec, LoaderSettings
    from compilespec.spec.compile_spec import CompileSpec

    classes: dict[str, type[Settings]] = {
        "spec": CompileSpec,
        "glow-loader": LoaderSettings,
        "glow-spec": CompilationSpec,
    }
    print_json(classes[name].json_schema())
