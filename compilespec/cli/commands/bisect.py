from typing import Any

from compilespec.cli import options
from compilespec.cli.terminal import print_lines, progress


@options.spec_command
@options.inputs_option(help="An .npz file of inputs that give a wrong result. Default: the example inputs.")
@options.output_option(metavar="OUT.yaml", help="Write the spec with those operators in fusion.blocklist.")
def command(spec: Any, model: str, inputs: Any, output: str | None) -> None:
    """Find the operators for which the backend gives wrong results.

    A result is wrong if its error is above the spec's tolerance. Exits with 1 if the backend is not the
    cause.
    """
    from compilespec.api.running import bisect

    if output is not None:
        options.check_spec_destination(output, spec, model, *inputs)
    with progress():
        result = bisect(spec, model, inputs or None)
    if output is not None:
        result.save(output)
    lines = []
    for culprit in result.culprits:
        for each, lead in (
            (culprit, f"{spec.backend} gets this wrong, by {culprit.error:.2g}:"),
            (culprit.partner, "but only together with"),
        ):
            if each is not None:
                lines.append(f"{lead} {each.node} ({each.op}{' in ' if each.module else ''}{each.module})")
                lines += [f"    {each.source}"] if each.source else []
    if result.selectors:
        lines.append(f"Add to fusion.blocklist: {', '.join(map(str, result.selectors))}")
        lines.append(f"The error goes from {result.error_before:.2g} to {result.error_after:.2g}.")
    else:
        lines.append(
            f"Nothing is wrong: the error is {result.error_before:.2g}, within {result.tolerance:g}."
        )
    print_lines(*lines, *([f"Wrote {output}"] if output else []))
