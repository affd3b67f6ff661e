"""`compilespec plan`."""

import click

from compilespec.cli.options import load_spec, set_option


@click.command()
@click.argument("spec_path", metavar="SPEC")
@click.option("--model", "model_path", required=True, metavar="MODEL", help="A torch.export archive (.pt2).")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json", "dot", "svg"]),
    default="text",
    show_default=True,
    help="dot and svg draw the groups; svg needs Graphviz.",
)
@set_option
def command(spec_path: str, model_path: str, output_format: str, overrides: tuple[str, ...]) -> None:
    """Show what is compiled, what is not, and why."""
    from compilespec.cli.plan_drawing import draw_dot, draw_svg
    from compilespec.cli.plan_text import print_plan
    from compilespec.cli.terminal import print_json
    from compilespec.core.diagnostics import raise_or_warn
    from compilespec.core.settings import locate
    from compilespec.model.checks.fusion import check_fusion
    from compilespec.model.plan import make_plan
    from compilespec.model.reader import read_model
    from compilespec.model.summary import summarize_plan

    spec = load_spec(spec_path, overrides)
    model = read_model(model_path)
    raise_or_warn(locate(spec, list(check_fusion(spec.fusion, model))))
    plan = make_plan(model, spec.fusion)
    if output_format == "text":
        print_plan(plan)
    elif output_format == "json":
        print_json(summarize_plan(plan))
    else:
        click.echo(
            draw_dot(plan, model).encode() if output_format == "dot" else draw_svg(plan, model), nl=False
        )
