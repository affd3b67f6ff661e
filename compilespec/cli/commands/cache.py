from typing import TYPE_CHECKING

import click

from compilespec.core.diagnostics import printable

if TYPE_CHECKING:
    from compilespec.runtime.cache.upkeep import Usage


@click.group()
def command() -> None:
    """Inspect or empty the compile cache."""


@command.command()
def info() -> None:
    """Show where the cache is, and how much it holds."""
    from rich.filesize import decimal

    from compilespec.runtime.cache.upkeep import cache_limit, cache_usage

    click.echo(_describe(cache_usage()))
    click.echo(f"the limit is {decimal(cache_limit())}")


@command.command()
def clear() -> None:
    """Delete the cache's entries, and nothing else in its folder."""
    from compilespec.runtime.cache.upkeep import clear_cache

    click.echo(f"removed {_describe(clear_cache())}")


def _describe(usage: "Usage") -> str:
    from rich.filesize import decimal

    entries = "1 entry" if usage.entries == 1 else f"{usage.entries:,} entries"
    return printable(f"{entries}, {decimal(usage.size)}, in {usage.folder}")
