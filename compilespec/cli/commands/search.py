import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import click

from compilespec.cli.options import (
    bases_of,
    check_destination,
    format_option,
    held_out_inputs_option,
    model_option,
    set_option,
    spec_and_model,
    tolerance_option,
    vary_option,
)
from compilespec.cli.terminal import print_json, printable, stages
from compilespec.core.diagnostics import SpecError, error


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@held_out_inputs_option
@tolerance_option
@click.option("--budget", type=float, default=300, show_default=True, metavar="SECONDS", help="When to stop.")
@vary_option
@click.option(
    "--dask", metavar="ADDRESS", help="Send trials to this Dask scheduler. Its workers need the files."
)
@click.option("-o", "--output", required=True, metavar="OUT.yaml", help="Where to write the winning spec.")
@format_option
@set_option
def command(
    spec_path: str,
    model: str | None,
    inputs: tuple[str, ...],
    tolerance: float | None,
    budget: float,
    vary: dict[str, Any],
    dask: str | None,
    output: str,
    output_format: str,
    overrides: tuple[str, ...],
) -> None:
    """Find the fastest spec that is within the tolerance. Ctrl-C or SIGTERM writes the best so far.

    Exits with 1 if none is, having written the most accurate.
    """
    from compilespec.api.running import search
    from compilespec.cli.bench_text import print_search
    from compilespec.spec.file_names import require_spec_name

    spec, model = spec_and_model(spec_path, overrides, model)
    check_destination("--output", output, [*bases_of(spec, spec_path), model, *inputs])
    require_spec_name(output)
    with _interrupted_by_sigterm(), _executor(dask) as executor, stages(quiet=("candidates.timing",)):
        result = search(spec, model, inputs, tolerance=tolerance, budget=budget, vary=vary, executor=executor)
        result.save(output)  # First, so that a closed pipe cannot cost the search.
    if output_format == "json":
        marks = ({"front": each in result.front, "winner": each == result.winner} for each in result.trials)
        print_json([each.to_dynamic() | mark for each, mark in zip(result.trials, marks, strict=True)])
    else:
        print_search(result)
    click.echo(printable(f"Wrote {output}"), err=output_format == "json")
    if not result.met:
        message = (
            f"the most accurate spec has an error of {result.winner.error:.2g}, beyond {result.tolerance:g}"
        )
        raise SpecError(error("tolerance-exceeded", message, hint="raise the tolerance, or the budget"))


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """That is how a scheduler, or `timeout`, ends a job."""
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
        raise SpecError(error("missing-package", "this takes Dask", hint=hint, file="--dask")) from None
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
