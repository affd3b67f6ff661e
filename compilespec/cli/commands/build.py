from typing import Any

from compilespec.cli import options
from compilespec.cli.report_text import print_report
from compilespec.cli.terminal import progress


@options.ignore_warnings_option
@options.spec_command
@options.output_option(required=True, metavar="DIR", help="The folder to write. Only a build is replaced.")
@options.inputs_option(help="A batch to store, and to check each launch on. Default: the model's samples.")
@options.strict_option
@options.no_cache_option
@options.format_option
@options.all_rows_option
def command(
    spec: Any, model: str, inputs: Any, no_cache: bool, output_format: str, all_rows: bool, **others: Any
) -> None:
    """Compile a model into a folder, which `run` and `launch` serve."""
    from compilespec.api.running import build
    from compilespec.cli.build_text import needs, size_of
    from compilespec.runtime.builds.folder import Folder

    with progress():
        report = build(spec, model, batches=inputs or None, cache=not no_cache, **others)
    folder = Folder(others["output"])
    notes = [f"Wrote {folder.name}, {size_of(folder)}", *needs(folder.manifest)]
    print_report(report, spec, output_format, all_rows, notes)
