"""`compilespec tune`."""

import click

from compilespec.cli.options import (
    bases_of,
    check_destination,
    held_out_inputs_option,
    model_option,
    set_option,
    spec_and_model,
    tolerance_option,
)


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@held_out_inputs_option
@tolerance_option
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
    """Find what must stay in float32, of a spec in 16 bits or in int8, and write a spec that keeps it there.

    Exits with 1 if the tolerance is not met, having written the best spec found.
    """
    from compilespec.api.running import tune
    from compilespec.cli import plots
    from compilespec.cli.terminal import printable, stages
    from compilespec.cli.tune_text import print_tuning, shortfall
    from compilespec.core.diagnostics import SpecError
    from compilespec.spec.file_names import require_spec_name

    if plot is not None:
        plots.require_drawable(plot)
    spec, model = spec_and_model(spec_path, overrides, model)
    if plot is not None and spec.quantization.weights:
        raise click.BadParameter(
            "it shows the limit of float16, and this spec is in int8", param_hint="--plot"
        )
    bases = bases_of(spec, spec_path)
    check_destination("--output", output, [*bases, model, *inputs])
    require_spec_name(output)
    if plot is not None:
        check_destination("--plot", plot, [spec_path, *bases, model, *inputs, output])

    with stages(quiet=(".trials", ".quantized_cut", ".quantizer", "backends.compiling")):
        result = tune(spec, model, inputs, tolerance=tolerance)
    try:
        result.save(output)  # First, so that a closed pipe cannot cost the search.
    finally:
        print_tuning(result)
    click.echo(printable(f"Wrote {output}" + ("" if result.met else ", the best spec found")))
    if plot is not None:
        plots.draw_peaks(result, plot)
        click.echo(printable(f"Wrote {plot}"))
    if not result.met:
        raise SpecError(shortfall(result))
