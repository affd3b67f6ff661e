from typing import Any

import click

from compilespec.cli import options
from compilespec.cli.report_text import print_report
from compilespec.cli.terminal import progress


@options.ignore_warnings_option
@options.spec_command
@options.inputs_option(
    help="An .npz file with an array for each input, or a folder of them. Default: the model's example "
    "inputs, or random ones."
)
@options.output_option(
    "outputs", multiple=True, metavar="Y.npz", help="Save the outputs. Give one for each batch."
)
@options.strict_option
@options.no_cache_option
@options.format_option
@options.all_rows_option
def command(
    spec: Any,
    model: str,
    inputs: Any,
    outputs: Any,
    strict: bool,
    no_cache: bool,
    output_format: str,
    all_rows: bool,
) -> None:
    """Compile and run a model, and report whether each setting took effect.

    SPEC may be a build. The report lists the settings that you gave, and any that is not in force.
    """
    from compilespec.accuracy.arrays import numeric, write_arrays
    from compilespec.accuracy.batches import read_batches
    from compilespec.api.running import open_build
    from compilespec.core.settings import located
    from compilespec.runtime.running import run

    if outputs and len(outputs) != max(len(inputs), 1):
        raise click.BadParameter(
            "give one for each batch of --inputs, in the same order", param_hint="--output"
        )
    for index, output in enumerate(outputs):
        options.check_destination("--output", output, spec, model, *inputs, *outputs[:index])
    lines: list[str] = []
    saved: list[dict[str, Any]] = []

    def receive(name: str, results: dict[str, Any]) -> None:
        arrays = numeric(results)
        lines.append(f"ran on {name}")
        lines.extend(_describe(key, array, results[key]) for key, array in arrays.items())
        saved.extend([arrays] if outputs else [])

    # A file that cannot be read is found before the compile.
    for _ in read_batches(inputs) if inputs else ():
        pass
    with progress(), located(spec):
        report = run(spec, open_build(spec, model, strict, not no_cache), inputs, strict, receive)
    for output, arrays in zip(outputs, saved, strict=False):
        write_arrays(output, arrays)
    print_report(report, spec, output_format, all_rows, lines)


def _describe(name: str, array: Any, result: Any) -> str:
    """Describes an output as it is saved. Python gets an ONNX sequence or map as it is, so that is said."""
    line = f"{name}: {array.dtype}{list(array.shape)}"
    if not isinstance(result, list | dict):
        return line
    has_dicts = any(isinstance(each, dict) for each in result)
    return f"{line} (in Python, a {type(result).__name__}{' of dicts' * has_dicts})"
