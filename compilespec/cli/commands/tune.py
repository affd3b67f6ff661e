from typing import Any

import click

from compilespec.cli import options


@options.spec_command
@options.held_out_inputs_option
@options.tolerance_option()
@options.metric_option
@options.output_option(required=True, metavar="OUT.yaml", help="Where to write the tuned spec.")
@options.plot_option(help="Plot each layer's largest activation, as .png, .svg or .pdf.")
def command(spec: Any, model: str, inputs: Any, output: str, plot: str | None, **others: Any) -> None:
    """Make a float16, bfloat16 or int8 spec accurate enough, by keeping some operators in float32.

    If the tolerance cannot be met, it writes the best spec found and exits with 1.
    """
    from compilespec.api.running import tune
    from compilespec.cli import plots
    from compilespec.cli.terminal import print_lines, stages
    from compilespec.cli.tune_text import print_tuning, shortfall
    from compilespec.core.diagnostics import SpecError

    if plot is not None and spec.quantization.weights:
        raise click.BadParameter("it shows the limit of float16, and this spec is int8", param_hint="--plot")
    options.check_spec_destination(output, spec, model, *inputs)
    plots.require_drawable(plot, spec, model, *inputs, output)

    with stages(quiet=(".trials", ".quantize", "backends.compiling")):
        result = tune(spec, model, inputs, **others)
    try:
        result.save(output)  # First, so that a closed pipe cannot cost the search.
    finally:
        print_tuning(result)
    print_lines(f"Wrote {output}" + ("" if result.met else ", the best spec found"))
    if plot is not None:
        plots.draw_peaks(result, plot)
        print_lines(f"Wrote {plot}")
    if not result.met:
        raise SpecError(shortfall(result))
