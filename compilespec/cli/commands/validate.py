from collections.abc import Collection
from typing import Any

import click

from compilespec.cli import options
from compilespec.cli.terminal import print_diagnostics, print_json, print_lines
from compilespec.core.diagnostics import Diagnostic, as_errors, has_errors, printable


@click.command()
@options.path_argument("specs", metavar="SPEC...", nargs=-1)
@options.model_option()
@click.option(
    "--changed",
    is_flag=True,
    help="For a commit hook: check the specs that these files, or files deleted in git, affect.",
)
@click.option("--host", is_flag=True, help="Also check that this machine has the packages and devices.")
@options.strict_option
@options.ignore_option
@options.formats_option(
    type=click.Choice(["text", "json", "github"]), help="github annotates a pull request."
)
@options.load_options
@options.cls_option
def command(
    specs: tuple[str, ...],
    model: str | None,
    changed: bool,
    host: bool,
    strict: bool,
    ignore: tuple[str, ...],
    output_format: str,
    loading: Any,
    cls: Any,
) -> None:
    """Check specs, or folders of them, and report every problem with its file and line.

    Each is checked against its backend and its model. Nothing is compiled or run. In a folder, a file that
    others extend is checked as a part of them.
    """
    from compilespec.api.repository import Repository
    from compilespec.api.validating import Validator
    from compilespec.model.wording import count_of

    if not specs and not changed:
        raise click.UsageError("Missing argument 'SPEC...'.")
    repository = Repository(options.class_or_spec(cls))
    if changed:
        repository.add_changed(specs, loading, model)
    else:
        repository.add(specs)
    validator = Validator(model, host, options.class_or_spec(cls), ignore, **loading)
    reported: dict[Diagnostic, None] = {}  # Specs that share a base or a model share its faults.
    checked = 0
    for name, found, through in repository.verdicts(validator.check_file):
        found = _in_reading_order(as_errors(found) if strict else found)
        if output_format == "text":
            print_diagnostics(each for each in found if each not in reported)
            way = f"checked through {count_of(through, 'spec')}" if through else ""
            print_lines(f"{name}: {', '.join(filter(None, (way, _counts(found)))) or 'ok'}")
        reported.update(dict.fromkeys(found))
        checked += 1
    for name, why in sorted(repository.skipped.items()):
        print_lines(f"skipped {name}: {why}", err=True)
    if output_format == "text" and checked > 1 and repository.is_searched:
        click.echo(f"{checked:,} checked, {len(repository.skipped):,} skipped: {_counts(reported) or 'ok'}")
    elif output_format == "json":
        print_json([each.to_dynamic() for each in reported])
    elif output_format == "github":
        for each in reported:
            click.echo(_annotation(each))
    click.get_current_context().exit(int(has_errors(reported)))


def _in_reading_order(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    files = list(dict.fromkeys(each.file for each in diagnostics))
    return sorted(diagnostics, key=lambda each: (files.index(each.file), each.line or 0, each.column or 0))


def _counts(diagnostics: Collection[Diagnostic]) -> str:
    counts = {name: sum(each.severity == name for each in diagnostics) for name in ("error", "warning")}
    return ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)


def _annotation(diagnostic: Diagnostic) -> str:
    """Formats a diagnostic as a GitHub Actions workflow command."""
    properties = {"file": diagnostic.file, "line": diagnostic.line, "col": diagnostic.column}
    parts = [diagnostic.path, diagnostic.message]
    if diagnostic.line is None:  # A flag, a variable or a model has no line to annotate.
        properties, parts = {}, [diagnostic.file or "", *parts]
    properties["title"] = diagnostic.code
    message = ": ".join(filter(None, parts)) + (f" ({diagnostic.hint})" if diagnostic.hint else "")
    listed = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items())
    return f"::{diagnostic.severity} {listed}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    return printable(text.translate({ord(char): f"%{ord(char):02X}" for char in f"%\r\n{also}"}))
