"""The `compilespec` command: finds the subcommands, and turns errors into exit statuses."""

import importlib
import io
import os
import pkgutil
import sys
import warnings
from typing import Any

import click

import compilespec
from compilespec.cli import commands, completion  # noqa: F401 (it registers the completion for bash)
from compilespec.cli.terminal import print_diagnostics
from compilespec.core.diagnostics import SpecError, SpecWarning

_INTERRUPTED = 130
_JOBS = {
    "Write and check specs": "init validate show diff convert",
    "Look at a model": "inspect plan",
    "Run and ship": "run build dump",
    "Accuracy and speed": "evaluate tune bisect bench search",
    "Schemas and versions": "schema docs compat upgrade",
    "This machine": "backends cache",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        command.name = cmd_name
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        found = {name: self.get_command(ctx, name) for name in self.list_commands(ctx)}
        width = max(map(len, found))
        jobs = {job: names.split() for job, names in _JOBS.items()}
        for job, names in {**jobs, "Other": list(found)}.items():
            listed = ((name, found.pop(name, None)) for name in names)
            if rows := [(name.ljust(width), each.get_short_help_str(200)) for name, each in listed if each]:
                with formatter.section(job):
                    formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        _prepare_streams()
        try:
            with warnings.catch_warnings():
                _render_spec_warnings()
                return super().invoke(ctx)
        except SpecError as refused:
            print_diagnostics(refused.diagnostics, err=True)
            ctx.exit(1)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            raise  # click ends quietly.
        except OSError as fault:
            # Python would try to flush the unwritable output again on exit.
            sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
            raise click.ClickException(str(fault)) from None


def _prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
        elif name != "stdin" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A narrow encoding must not lose a diagnostic.


def _render_spec_warnings() -> None:
    show_other = warnings.showwarning
    shown = set()

    def show(message: Warning | str, *details: Any, **named: Any) -> None:
        if not isinstance(message, SpecWarning):
            show_other(message, *details, **named)
        elif message.diagnostic not in shown:  # Loading and launching both run the rules.
            shown.add(message.diagnostic)
            print_diagnostics([message.diagnostic], err=True)

    warnings.simplefilter("always", SpecWarning)
    warnings.showwarning = show


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(compilespec.__version__, prog_name="compilespec")
def main() -> None:
    """Check a spec (a YAML or JSON file of compiler settings) against a model, and run it on a backend.

    Exit status: 0 for success, 1 for a problem with the input, 2 for wrong usage.
    """
