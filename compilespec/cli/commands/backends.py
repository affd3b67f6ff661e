from typing import Any

import click

from compilespec.cli import completion
from compilespec.cli.options import format_option, set_option
from compilespec.cli.terminal import print_json, print_lines, print_table
from compilespec.core.diagnostics import printable


@click.command()
@click.argument("name", required=False, shell_complete=completion.backends)
@click.option(
    "--test", "is_test", is_flag=True, help="Run the conformance tests on NAME, such as your plug-in."
)
@set_option(help="With --test: a setting to test it with.")
@format_option
def command(name: str | None, is_test: bool, overrides: tuple[str, ...], output_format: str) -> None:
    """List the backends, with their versions, devices and precisions.

    With NAME, also list what that backend takes in `backend_options`.
    """
    from compilespec.runtime.backends import backend_names
    from compilespec.runtime.backends.describing import describe, describe_with_options

    if (is_test and not name) or (overrides and not is_test):
        raise click.UsageError("--test needs NAME, and --set needs --test")
    if name and is_test:
        _test(name, overrides, output_format)
        return
    described = [describe_with_options(name)] if name else list(map(describe, backend_names()))
    if output_format == "json":
        print_json(described[0] if name else described)
        return
    print_table(("backend", "version", "devices", "precisions", "note"), map(_row, described))
    if name:
        _print_options(described[0]["options"])
        if listed := described[0]["also_listed"]:
            click.echo(f"\nThe installed library also has: {printable(', '.join(listed))}")


def _test(name: str, overrides: tuple[str, ...], output_format: str) -> None:
    from compilespec.testing import check_backend

    found = check_backend(name, overrides=overrides)
    if output_format == "json":
        print_json([each.to_dynamic() for each in found])
    else:
        print_lines(*(map(str, found) if found else [f"{name}: ok"]))
    if found:
        raise click.exceptions.Exit(1)


def _row(backend: dict[str, Any]) -> list[str]:
    present = backend["devices"]
    absent = [kind for kind in backend["device_kinds"] if not any(each.startswith(kind) for each in present)]
    devices = [*present, *([f"(absent: {', '.join(absent)})"] if present and absent else [])]
    int8 = ["int8"] if backend["quantisations"] else []
    note = backend["fault"] or ""
    return [
        backend["name"],
        backend["version"] or "-",
        " ".join(devices) or "-",
        " ".join([*backend["precisions"], *int8]),
        f"{note}: {backend['install']}" if backend["install"] else note,
    ]


def _print_options(options: list[dict[str, str]] | None) -> None:
    click.echo()
    if not options:
        click.echo(
            "Its options cannot be listed without its library." if options is None else "It has no options."
        )
        return
    if documented := [each for each in options if each["description"]]:
        print_table(
            ("option", "meaning", "takes"),
            ([each[key] for key in ("name", "description", "takes")] for each in documented),
        )
    if others := [each["name"] for each in options if not each["description"]]:
        lead = "\nOthers" if documented else "Options"
        click.echo(f"{lead}, which its own manual explains: {printable(', '.join(others))}")
