from typing import Any

from compilespec.cli import options


@options.ignore_warnings_option
@options.spec_command
@options.inputs_option(required=True, help="Real inputs: an .npz file, or a folder of them.")
@options.metric_option
@options.tolerance_option(help="The largest error allowed. Default: the spec's `tolerance`.")
@options.plot_option(help="Plot each batch's error, as .png, .svg or .pdf.")
@options.no_cache_option
@options.format_option
def command(
    spec: Any, model: str, inputs: Any, plot: str | None, no_cache: bool, output_format: str, **others: Any
) -> None:
    """Measure the error of a spec or a build against the original model, on your data.

    If SPEC is a build, give the model that it was built from as --model. Exits with 1 if the error is above
    the tolerance.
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
