import click

from compilespec.cli.options import bases_of, check_destination, model_option, set_option, spec_and_model
from compilespec.cli.terminal import printable, progress


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@click.option(
    "--inputs",
    multiple=True,
    metavar="X.npz",
    help="A batch that comes out wrong. Default: the archive's samples.",
)
@click.option("-o", "--output", metavar="OUT.yaml", help="Write the spec with those operators blocklisted.")
@set_option
def command(
    spec_path: str, model: str | None, inputs: tuple[str, ...], output: str | None, overrides: tuple[str, ...]
) -> None:
    """Find the operators that the backend gets wrong.

    A result is wrong if it is beyond the spec's tolerance. Exits with 1 if the backend is not the cause.
    """
    from compilespec.api.running import bisect
    from compilespec.spec.file_names import require_spec_name

    spec, model = spec_and_model(spec_path, overrides, model)
    if output is not None:
        check_destination("--output", output, [*bases_of(spec, spec_path), model, *inputs])
        require_spec_name(output)
    with progress():
        result = bisect(spec, model, inputs or None)
    if output is not None:
        result.save(output)
    lines = []
    for culprit in result.culprits:
        for each, lead in (
            (culprit, f"{spec.backend} gets this wrong, by {culprit.error:.2g}:"),
            (culprit.partner, "but only together with"),
        ):
            if each is not None:
                lines.append(f"{lead} {each.node} ({each.op}{' in ' if each.module else ''}{each.module})")
                lines += [f"    {each.source}"] if each.source else []
    if result.selectors:
        lines.append(f"Add to fusion.blocklist: {', '.join(map(str, result.selectors))}")
        lines.append(f"The error goes from {result.error_before:.2g} to {result.error_after:.2g}.")
    else:
        lines.append(
            f"Nothing is wrong: the error is {result.error_before:.2g}, within {result.tolerance:g}."
        )
    for line in [*lines, *([f"Wrote {output}"] if output else [])]:
        click.echo(printable(line))
