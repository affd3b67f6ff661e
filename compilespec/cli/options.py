"""The options and arguments that several commands share."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from compilespec.cli import completion
from compilespec.cli.terminal import print_lines
from compilespec.core.diagnostics import SpecError, error, ignoring_warnings, printable, quoted
from compilespec.core.files import require_one_name
from compilespec.core.suggest import is_near_miss, nearest
from compilespec.spec.file_names import require_format_name

if TYPE_CHECKING:
    from compilespec.core.load.layers import LoadOptions
    from compilespec.core.settings import Settings
    from compilespec.spec.compile_spec import CompileSpec

path_argument = functools.partial(click.argument, shell_complete=completion.paths)
path_option = functools.partial(click.option, shell_complete=completion.paths)
set_option = functools.partial(
    click.option, "--set", "overrides", metavar="KEY=VALUE", multiple=True, shell_complete=completion.settings
)
_LOAD_OPTIONS = (
    click.option("--interpolate", is_flag=True, help="Resolve ${...} and ??? as OmegaConf does."),
    click.option("--env-prefix", metavar="PREFIX", help="Read environment variables, like PREFIX_REPLICAS."),
    set_option(help="Override a setting. KEY+=VALUE appends to a list, and KEY=null restores the default."),
)


def load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --set, --env-prefix and --interpolate, which the command gets as `loading`."""

    @functools.wraps(command)
    def gathering(**options: Any) -> None:
        loading = {name: options.pop(name) for name in ("overrides", "env_prefix", "interpolate")}
        command(loading=loading, **options)

    return functools.reduce(lambda function, option: option(function), _LOAD_OPTIONS, gathering)


strict_option = click.option("--strict", is_flag=True, help="Treat warnings as errors.")
formats_option = functools.partial(
    click.option, "--format", "output_format", default="text", show_default=True, help="The output format."
)
format_option = formats_option(type=click.Choice(["text", "json"]))
all_rows_option = click.option(
    "--all", "all_rows", is_flag=True, help="Also list the settings that are at their defaults."
)


def once(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Refuses a repeated option, where click would silently keep the last. It needs `multiple=True`."""
    if len(values) > 1:
        raise click.BadParameter("give it only once")
    return values[0] if values else None


def _known_codes(
    context: click.Context, parameter: click.Parameter, codes: tuple[str, ...]
) -> tuple[str, ...]:
    """Points out a code that we do not have. It is no error, as it may be another release's."""
    from compilespec.spec.plug_ins import plug_ins

    known = completion.known_codes() if codes else []
    for code in (each for each in dict.fromkeys(codes) if each not in known):
        meant = nearest(code[:100], known, 0) or ""
        # A plug-in, or the user's class, may have codes of its own.
        if is_near_miss(code, meant) or not (plug_ins() or context.params.get("cls")):
            print_lines(f"--ignore: there is no code {quoted(code)}; the nearest is {meant}", err=True)
    return codes


_ignore = functools.partial(
    click.option,
    "--ignore",
    metavar="CODE",
    multiple=True,
    callback=_known_codes,
    shell_complete=completion.codes,
)
ignore_option = _ignore(help="Hide errors and warnings with this code, such as no-effect.")


def ignore_warnings_option(command: click.Command) -> click.Command:
    """Adds --ignore to a command that runs the model. It cannot go on past an error, so those stay."""

    def ignoring(callback: Any, ignore: tuple[str, ...], **options: Any) -> None:
        try:
            with ignoring_warnings(ignore):
                callback(**options)
        except SpecError as refusal:
            for code in dict.fromkeys(each.code for each in refusal.diagnostics if each.code in ignore):
                print_lines(f"--ignore: {code} is an error here; only warnings are left out", err=True)
            raise

    command.callback = functools.partial(ignoring, command.callback)
    return _ignore(help="Hide warnings with this code, also under --strict.")(command)


model_option = functools.partial(
    path_option,
    "--model",
    multiple=True,
    callback=once,
    metavar="MODEL",
    help="A .pt2 file from torch.export, an ONNX file or a build. Default: the spec's `model`.",
)
no_cache_option = click.option("--no-cache", is_flag=True, help="Neither read nor write the compile cache.")


def _files(context: click.Context, parameter: click.Parameter, paths: tuple[str, ...]) -> list[str]:
    """Lists each folder's files at once, so that no output can be written over one of them."""
    from compilespec.accuracy.batches import files_in

    return [file for path in paths for file in files_in(path)]


inputs_option = functools.partial(
    path_option, "--inputs", multiple=True, callback=_files, metavar="X.npz|DIR"
)
output_option = functools.partial(path_option, "-o", "--output")
plot_option = functools.partial(path_option, "--plot", metavar="OUT.png")
held_out_inputs_option = inputs_option(
    required=True,
    help="Real inputs: an .npz file, or a folder of them. The last third is held out to test the result.",
)
tolerance_option = functools.partial(
    click.option,
    "--tolerance",
    type=click.FloatRange(min=0, min_open=True),
    metavar="T",
    help="The largest error allowed. Default: the spec's `tolerance`, or else 0.01.",
)


def _lists(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    from compilespec.core.text.text_file import TextFile

    lists: dict[str, Any] = {}
    for text in texts:
        key, _, values = (each.strip() for each in text.partition("="))
        if not key or not values or key in lists:
            raise click.BadParameter("write KEY=A,B, once for each key")
        try:
            lists[key] = TextFile("--vary", f"values: [{values}]").parse()[0]["values"]
        except SpecError:
            # They may be secrets, so they are not quoted.
            raise click.BadParameter(printable(f"the values of {key} are not valid YAML")) from None
    return lists


vary_option = click.option(
    "--vary",
    multiple=True,
    callback=_lists,
    metavar="KEY=A,B",
    shell_complete=completion.settings,
    help="Try each of these values of a setting.",
)


def spec_and_model(path: str, loading: "LoadOptions", model: str | None) -> "tuple[CompileSpec, str]":
    """Reads the spec and finds its model. The command runs the spec's rules, with its other checks."""
    from compilespec.api.sources import model_of, read_spec

    spec = read_spec(path, **loading)
    if (named := model_of(spec) if model is None else model) is None:
        raise click.UsageError("Missing option '--model': the spec names no model.")
    return spec, os.fspath(named)


def spec_command(command: Callable[..., None]) -> click.Command:
    """Makes a command that takes SPEC, --model and --set, of a function that takes `spec` and `model`."""

    @functools.wraps(command)
    def reading(spec_path: str, model: str | None, loading: "LoadOptions", **options: Any) -> None:
        command(*spec_and_model(spec_path, loading, model), **options)

    return click.command()(path_argument("spec_path", metavar="SPEC")(model_option()(load_options(reading))))


def _imported(name: str, form: str) -> Any:
    """Imports MODULE:NAME, where MODULE may be a .py file. `form` is an example of that."""
    import importlib
    import pkgutil

    home, _, attribute = name.rpartition(":")
    if not home or not attribute:
        raise click.BadParameter(f"write {form}")
    is_file = home.endswith(".py")
    # As `python -m` would. A script's own folder is searched, as when it runs.
    sys.path.insert(0, str(Path(home).parent.resolve() if is_file else Path.cwd()))
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(f"{Path(home).stem if is_file else home}:{attribute}")
    except Exception as fault:  # The user's module may raise anything.
        raise click.BadParameter(printable(f"{type(fault).__name__}: {fault}")) from None


def _imported_metric(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> Any:
    if (name := once(context, parameter, names)) is None:
        return None
    function = _imported(name, "MODULE:FUNCTION; for a built-in metric, use --set metric=NAME")
    if not callable(function):
        raise click.BadParameter(printable(f"{name} is not a function"))
    return function


metric_option = path_option(
    "--metric",
    multiple=True,
    callback=_imported_metric,
    metavar="MODULE:FUNCTION",
    help="Your own error metric: function(got, expected, inputs). MODULE is a module or a .py file.",
)


def _imported_class(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> Any:
    if (name := once(context, parameter, names)) is None:
        return None
    from compilespec.core.declare.types import section_of
    from compilespec.core.load.migrating.migration import check_declaration

    cls = _imported(name, "MODULE:CLASS, as in my_launcher.settings:App")
    try:
        check_declaration(section := section_of(cls))
    except TypeError as fault:
        raise click.BadParameter(printable(str(fault))) from None
    if section.bc_version == 0:
        raise click.BadParameter("Glow's documents are read as specs: leave this option out")
    return cls


cls_option = path_option(
    "--cls",
    is_eager=True,  # --ignore asks for it
    multiple=True,
    callback=_imported_class,
    metavar="MODULE:CLASS",
    help="Use your own settings class, such as a dataclass. MODULE is a module or a .py file.",
)


def class_or_spec(cls: type | None) -> type:
    from compilespec.spec.compile_spec import CompileSpec

    return cls or CompileSpec


def load_spec(path: str, loading: "LoadOptions", cls: type | None = None) -> Any:
    from compilespec.api.settings import load

    return load(path, cls=class_or_spec(cls), **loading)


def check_destination(option: str, path: str, spec: "Settings", *given: Any, in_place: bool = False) -> None:
    """Refuses an output path before minutes of work. `given` are the models, batches and other outputs."""
    from compilespec.compiler.read_files import files_read, is_among

    if path == "-":
        raise click.BadParameter("name a file: standard output has the report", param_hint=option)
    if is_among(path, files_read(spec, *given, in_place=in_place)):
        raise click.BadParameter("this command needs that file for something else", param_hint=option)
    if Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK):
        why = "it is a folder" if Path(path).is_dir() else "its folder is missing or read-only"
        raise SpecError(error("cannot-write", f"cannot write this file: {why}", file=path))


def check_spec_destination(path: str, spec: "Settings", *given: Any) -> None:
    """Checks the path for a spec, which may be that of the input, to edit it in place."""
    check_destination("--output", path, spec, *given, in_place=True)
    require_format_name(path)
    require_one_name(path)
