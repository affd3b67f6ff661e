"""Prints a build, for `inspect`."""

from collections.abc import Iterator

import click
from rich.filesize import decimal

from compilespec.api.sources import read_spec
from compilespec.cli.model_text import print_signature
from compilespec.cli.report_text import print_report
from compilespec.cli.terminal import print_lines, print_table
from compilespec.core.keypath import format_path
from compilespec.core.report import Report
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.manifest import Manifest


def size_of(folder: Folder) -> str:
    return decimal(sum((folder.root / name).stat().st_size for name in folder.manifest.files))


def needs(manifest: Manifest) -> Iterator[str]:
    yield f"Serving it needs {', '.join(['compilespec', *manifest.needs])}"
    yield from (f"  {module}, as {cause}" for module, causes in manifest.needs.items() for cause in causes)


def print_build(folder: Folder, all_rows: bool) -> None:
    manifest = folder.manifest
    tools = ", ".join(f"{name} {version}" for name, version in manifest.tools.items())
    for line in (f"A build of {size_of(folder)}, from {tools}", *needs(manifest)):
        print_lines(line)
    print_signature(manifest.signatures[0].model)
    click.echo()
    print_table(
        ("input set", "devices", "steps", "checked on"),
        (
            (
                format_path(job.path) if job.path[1:] else "the model's own",
                ", ".join(job.devices),
                len(job.steps.groups),
                f"{job.origin} ({len(job.samples)})" if job.samples else f"nothing, as {job.origin}",
            )
            for job in manifest.jobs
        ),
    )
    click.echo()
    print_report(Report(manifest.report), read_spec(folder.root), "text", all_rows)
