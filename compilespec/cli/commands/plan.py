from typing import Any

import click

from compilespec.cli import options


@options.spec_command
@options.formats_option(
    type=click.Choice(["text", "json", "dot", "svg"]), help="dot and svg draw the graph; svg needs Graphviz."
)
def command(spec: Any, model: str, output_format: str) -> None:
    """Show which operators the backend would compile, which would fall back, and why.

    Nothing is compiled or run.
    """
    from compilespec.cli.plan_drawing import draw_dot, draw_svg
    from compilespec.cli.plan_text import print_plan
    from compilespec.cli.terminal import print_json
    from compilespec.compiler.check import Checked
    from compilespec.core.diagnostics import raise_or_warn
    from compilespec.core.settings import locate
    from compilespec.model.summary import summarize_plan

    (checked := Checked(spec, "plan")).read_model(model)
    raise_or_warn(locate(spec, checked.diagnostics))
    assert checked.plan is not None and checked.program is not None  # or there was an error
    plan, described = checked.plan, checked.program.model
    if output_format == "text":
        print_plan(plan)
    elif output_format == "json":
        print_json(summarize_plan(plan))
    else:
        click.echo(
            draw_dot(plan, described).encode() if output_format == "dot" else draw_svg(plan, described),
            nl=False,
        )
