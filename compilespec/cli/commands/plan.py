"""`compilespec plan`."""

import click

from compilespec.cli.options import model_option, set_option, spec_and_model


@click.command()
@click.argument("spec_path", metavar="SPEC")
@model_option
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json", "dot", "svg"]),
    default="text",
    show_default=True,
    help="dot and svg draw the groups; svg needs Graphviz.",
)
@set_option
def command(spec_path: str, model: str | None, output_format: str, overrides: tuple[str, ...]) -> None:
    """Show what is compiled, what is not, and why."""
    from compilespec.cli.plan_drawing import draw_dot, draw_svg
    from compilespec.cli.plan_text import print_plan
    from compilespec.cli.terminal import print_json
    from compilespec.compiler.check import check
    from compilespec.core.diagnostics import raise_or_warn
    from compilespec.core.settings import locate
    from compilespec.model.summary import summarize_plan

    spec, model = spec_and_model(spec_path, overrides, model)
    checked = check(spec, model, "plan")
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
