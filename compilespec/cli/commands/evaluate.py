from typing import Any

import click

from compilespec.cli import options


@options.ignore_warnings_option
@options.spec_command
@options.inputs_option(required=True, help="A batch of real inputs, or a folder of them.")
@options.metric_option
@options.tolerance_option(help="The error allowed, by the metric. Default: the spec's.")
@click.option("--plot", metavar="OUT.png", help="Draw the errors against the tolerance: .png, .svg or .pdf.")
@options.no_cache_option
@options.format_option
def command(
    spec: Any, model: str, inputs: Any, plot: str | None, no_cache: bool, output_format: str, **others: Any
) -> None:
    """Compare a spec, or a build, with its source model on your data.

    SPEC may be a build, and MODEL is then the one that it was built from. Exits with 1 beyond the tolerance.
    """
    from compilespec.api.running import evaluate
    from compilespec.cli import plots
    from compilespec.cli.evaluate_text import print_evaluation, shortfall
    from compilespec.cli.terminal import print_json, print_lines, stages
    from compilespec.core.diagnostics import SpecError

    plots.require_drawable(plot, spec, model, *inputs)
    with stages(quiet=("backends.compiling",)):
        result = evaluate(spec, model, inputs, cache=not no_cache, **others)
    if output_format == "json":
        print_json(result.to_dynamic())
    else:
        print_evaluation(result, spec.metric)
    if plot is not None:
        plots.draw_errors(result, plot)
        print_lines(f"Wrote {plot}", err=output_format == "json")
    if not result.met:
        raise SpecError(shortfall(result))
