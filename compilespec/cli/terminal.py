"""Prints tables, diagnostics and progress. Users' text is never read as markup or as control codes."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from compilespec.core.diagnostics import Diagnostic, printable

if TYPE_CHECKING:
    from logging import LogRecord

_COLOURS = {"error": "red", "warning": "yellow"}
_UNLIMITED_WIDTH = 10_000


def print_diagnostics(diagnostics: Iterable[Diagnostic], err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout  # While a spinner turns, it stands in for standard error.
    for diagnostic in diagnostics:
        label = f"{diagnostic.severity}:"
        styled = click.style(label, fg=_COLOURS[diagnostic.severity], bold=True)
        click.echo(str(diagnostic).replace(label, styled, 1), file=stream)


def print_lines(*lines: str, err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(printable(header)), overflow="fold") for header in headers), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # In a pipe, a row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Shows the library's log of long steps beside a spinner, when standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")
    with (
        following_log(lambda record: spinner.update(text=Text(printable(record.getMessage())))),
        Live(spinner, console=Console(file=sys.stderr), transient=True, redirect_stdout=False),
    ):
        yield


def stages(quiet: tuple[str, ...]) -> contextlib.AbstractContextManager[None]:
    """Shows each step beside a spinner, or in a pipe as a line, unless its logger is among `quiet`."""

    def print_stage(record: "LogRecord") -> None:
        if not record.name.endswith(quiet):
            click.echo(printable(record.getMessage()), err=True)

    return progress() if sys.stderr.isatty() else following_log(print_stage)


@contextlib.contextmanager
def following_log(show: "Callable[[LogRecord], None]") -> Iterator[None]:
    import logging

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record)

    logger, handler = logging.getLogger("compilespec"), Handler(logging.INFO)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
