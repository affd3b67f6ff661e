from typing import Any

from compilespec.cli import options
from compilespec.cli.report_text import print_report
from compilespec.cli.terminal import progress


@options.ignore_warnings_option
@options.spec_command
@options.output_option(required=True, metavar="DIR", help="The folder to write. It may hold an older build.")
@options.inputs_option(
    help="An .npz file of inputs, or a folder of them, to store in the build. Each launch checks its results "
    "on them. Default: the model's example inputs."
)
@options.strict_option
@options.no_cache_option
@options.format_option
@options.all_rows_option
def command(
    spec: Any, model: str, inputs: Any, no_cache: bool, output_format: str, all_rows: bool, **others: Any
) -> None:
    """Compile a model ahead of time into a folder, called a build.

    Serve the folder with `compilespec run` or `compilespec.launch`.
    """
    from compilespec.api.running import build
    from compilespec.cli.build_text import needs, size_of
    from compilespec.runtime.builds.folder import Folder

    with progress():
        report = build(spec, model, batches=inputs or None, cache=not no_cache, **others)
    folder = Folder(others["output"])
    notes = [f"Wrote {folder.name}, {size_of(folder)}", *needs(folder.manifest)]
    print_report(report, spec, output_format, all_rows, notes)
