import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import click

from compilespec.cli import options
from compilespec.cli.terminal import print_json, print_lines, stages
from compilespec.core.diagnostics import SpecError, error


@options.spec_command
@options.held_out_inputs_option
@options.tolerance_option()
@options.metric_option
@click.option(
    "--budget", type=float, default=300, show_default=True, metavar="SECONDS", help="The time limit."
)
@options.vary_option
@click.option(
    "--dask", metavar="ADDRESS", help="Run trials on this Dask scheduler. Its workers must see the files."
)
@options.output_option(required=True, metavar="OUT.yaml", help="Where to write the best spec.")
@options.format_option
def command(
    spec: Any, model: str, inputs: Any, dask: str | None, output: str, output_format: str, **others: Any
) -> None:
    """Find the fastest spec whose error is within the tolerance.

    It tries backends, 16-bit floats, int8 and thread counts. Ctrl-C or SIGTERM writes the best so far. If
    none is accurate enough, it writes the most accurate and exits with 1.
    """
    from compilespec.api.running import search
    from compilespec.cli.bench_text import print_search
    from compilespec.cli.tune_text import held_out_shortfall

    options.check_spec_destination(output, spec, model, *inputs)
    with _interrupted_by_sigterm(), _executor(dask) as executor, stages(quiet=("candidates.timing",)):
        result = search(spec, model, inputs, executor=executor, **others)
        result.save(output)  # First, so that a closed pipe cannot cost the search.
    if output_format == "json":
        marks = ({"front": each in result.front, "winner": each == result.winner} for each in result.trials)
        print_json([each.to_dynamic() | mark for each, mark in zip(result.trials, marks, strict=True)])
    else:
        print_search(result)
    print_lines(f"Wrote {output}", err=output_format == "json")
    if not result.met:
        if (result.winner.error or 0) <= result.tolerance:
            raise SpecError(held_out_shortfall(result))
        message = (
            f"the most accurate spec has an error of {result.winner.error:.2g}, beyond {result.tolerance:g}"
        )
        raise SpecError(error("tolerance-exceeded", message, hint="raise the tolerance, or the budget"))


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, since that is how a scheduler or `timeout` ends a job."""
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(ValueError):  # Only the main thread has signals.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            restore.callback(signal.signal, signal.SIGTERM, before)
        yield


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        import distributed
    except ModuleNotFoundError:
        hint = "pip install 'compilespec[dask]'"
        raise SpecError(error("missing-package", "this needs Dask", hint=hint, file="--dask")) from None
    library: Any = distributed
    try:
        client = library.Client(address, set_as_default=False) if address.strip() else None
    except (OSError, ValueError) as fault:
        raise SpecError(
            error("search-failed", f"cannot reach the scheduler: {fault}", file="--dask")
        ) from None
    if client is None:  # Dask would start a cluster of its own.
        raise click.BadParameter("give the scheduler's address", param_hint="--dask")
    with client:
        yield client.get_executor(pure=False)
