"""`compilespec tune`."""

import click

from compilespec.cli.options import bases_of, check_destination, model_option, set_option, spec_and_model


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@click.option(
    "--inputs",
    required=True,
    multiple=True,
    metavar="X.npz",
    help="One batch of real inputs. Give several: the last third is held out, to check the result.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0, min_open=True),
    metavar="T",
    help="The error allowed, by the spec's metric. Default: the spec's, or else 0.01.",
)
@click.option("-o", "--output", required=True, metavar="OUT.yaml", help="Where to write the tuned spec.")
@click.option("--plot", metavar="OUT.png", help="Draw each layer's peak magnitude: .png, .svg or .pdf.")
@set_option
def command(
    spec_path: str,
    model: str | None,
    inputs: tuple[str, ...],
    tolerance: float | None,
    output: str,
    plot: str | None,
    overrides: tuple[str, ...],
) -> None:
    """Find what must stay in float32, and write a spec that keeps it there.

    Exits with 1 if the tolerance is not met, having written the best spec found.
    """
    from compilespec.api import tune
    from compilespec.cli import tune_plot
    from compilespec.cli.terminal import printable
    from compilespec.cli.tune_text import print_tuning, shortfall, stages
    from compilespec.core.diagnostics import SpecError
    from compilespec.spec.file_names import require_spec_name

    if plot is not None:
        tune_plot.require_drawable(plot)
    spec, model = spec_and_model(spec_path, overrides, model)
    bases = bases_of(spec, spec_path)
    check_destination("--output", output, [*bases, model, *inputs])
    require_spec_name(output)
    if plot is not None:
        check_destination("--plot", plot, [spec_path, *bases, model, *inputs, output])

    with stages():
        result = tune(spec, model, inputs, tolerance=tolerance)
    try:
        result.save(output)  # First, so that a closed pipe cannot cost the search.
    finally:
        print_tuning(result)
    click.echo(printable(f"Wrote {output}" + ("" if result.met else ", the best spec found")))
    if plot is not None:
        tune_plot.draw_peaks(result, plot)
        click.echo(printable(f"Wrote {plot}"))
    if not result.met:
        raise SpecError(shortfall(result))
