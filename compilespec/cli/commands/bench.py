from typing import Any

import click

from compilespec.cli import options
from compilespec.cli.terminal import print_json, print_lines, stages


@click.command()
@options.path_argument("spec_paths", metavar="SPEC...", nargs=-1, required=True)
@options.model_option()
@options.inputs_option(
    help="An .npz file of inputs, or a folder of them. Default: the model's example inputs."
)
@options.vary_option
@click.option(
    "--rounds", type=click.IntRange(min=5), default=9, show_default=True, help="How many times each is timed."
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="How long each may take to build, to start, or to finish a call.",
)
@options.plot_option(help="Plot latency against error, as .png, .svg or .pdf.")
@options.format_option
@options.load_options
def command(
    spec_paths: Any, model: Any, inputs: Any, plot: Any, output_format: str, loading: Any, **others: Any
) -> None:
    """Benchmark specs or builds side by side: latency, throughput, error, size and memory.

    Each runs in a process of its own, and they take turns. Exits with 1 if none of them ran.
    """
    from compilespec.cli import plots
    from compilespec.cli.bench_text import print_measurements
    from compilespec.tuning.bench import bench

    named = [(path, *options.spec_and_model(path, loading, model)) for path in spec_paths]
    for _, spec, source in named:
        plots.require_drawable(plot, spec, source, *inputs)
    with stages(quiet=()):
        results = bench(named, inputs or None, **others)
    if output_format == "json":
        print_json([each.to_dynamic() for each in results])
    else:
        print_measurements(results)
    if plot is not None:
        plots.draw_measurements(results, plot)
        print_lines(f"Wrote {plot}", err=output_format == "json")
    if all(each.failure for each in results):
        raise click.exceptions.Exit(1)
