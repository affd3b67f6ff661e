import click


@click.command()
@click.argument("model_path", metavar="[MODEL]", required=False)
def command(model_path: str | None) -> None:
    """Print a commented starter spec, with MODEL's inputs if one is given."""
    from compilespec.model.readers.opening import read_model
    from compilespec.model.starter import starter_spec

    model = None if model_path is None else read_model(model_path)
    click.echo(starter_spec(model).encode(), nl=False)  # as bytes: a spec is UTF-8, whatever the locale
