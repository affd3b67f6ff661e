"""The public functions that tie the layers together. Heavy layers are imported when they are used."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.files import StrPath
from compilespec.core.limits import until_too_many
from compilespec.core.load.building import run_rules
from compilespec.core.load.layers import Overrides, read_settings
from compilespec.core.settings import Settings, locate
from compilespec.core.text.text_file import TextFile, is_json_name
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import EMBEDDED, is_build, is_model_name, require_spec_name

if TYPE_CHECKING:
    import argparse
    from concurrent.futures import Executor
    from pathlib import Path

    from compilespec.core.compat import Change
    from compilespec.glow import CompilationSpec, LoaderSettings
    from compilespec.runtime.bench.comparing import Measurement
    from compilespec.runtime.bench.searching import Search
    from compilespec.runtime.report import Report
    from compilespec.runtime.runner import Runner
    from compilespec.runtime.tune.bisect import Bisection
    from compilespec.runtime.tune.result import Tuning

T = TypeVar("T")
S = TypeVar("S", bound=Settings)
G = TypeVar("G", "LoaderSettings", "CompilationSpec")


@overload
def load(
    path: StrPath | None, *, overrides: Overrides = (), env_prefix: str | None = None
) -> CompileSpec: ...
@overload
def load(
    path: StrPath | None, *, cls: type[S], overrides: Overrides = (), env_prefix: str | None = None
) -> S: ...
def load(
    path: StrPath | None,
    *,
    cls: type[Settings] = CompileSpec,
    overrides: Overrides = (),
    env_prefix: str | None = None,
) -> Any:
    """Read a YAML or JSON file with its layers, and check its rules.

    `-` is standard input, and None is no file. `overrides` are `KEY=VALUE` texts, or a mapping of values.
    Raises SpecError on errors, and passes warnings to `warnings.warn`.
    """
    settings, diagnostics = read_settings(cls, _spec_file(path), overrides=overrides, env_prefix=env_prefix)
    raise_or_warn(diagnostics)
    return settings


def save(settings: Settings, path: StrPath) -> None:
    """Write `bc_version` and what differs from the defaults, atomically: JSON to `*.json`, else YAML."""
    from compilespec.core.load.saving import saved_data
    from compilespec.core.text.writing import to_json, to_yaml, write_text

    require_spec_name(path)
    data = saved_data(settings, path)
    write_text(path, to_json(data) if is_json_name(path) else to_yaml(data))


def validate(
    spec: Settings | StrPath,
    model: Any = None,
    *,
    host: bool = False,
    overrides: Overrides = (),
    cls: type[Settings] = CompileSpec,
) -> list[Diagnostic]:
    """Everything that is wrong with a spec, or a spec file: alone, for its backend, and for `model`.

    `model` is a .pt2 or ONNX file, an ExportedProgram or a build, and by default the one that the spec names.
    `host` also checks this machine's packages and devices. `overrides` and `cls` apply to a file. Bad input
    raises nothing.
    """
    return validate_ignoring((), spec, model, host, overrides, cls)


def validate_ignoring(
    codes: Collection[str],
    spec: Settings | StrPath,
    model: Any,
    host: bool,
    overrides: Overrides,
    cls: type[Settings],
) -> list[Diagnostic]:
    """Not public. An error that leaves no settings to check is never ignored, or any file would pass."""

    def rules(settings: Settings) -> Iterable[Diagnostic]:
        return dict.fromkeys(
            until_too_many(each for each in run_rules(settings, rules_of) if each.code not in codes)
        )

    def rules_of(section: Settings) -> Iterable[Diagnostic]:
        if not isinstance(section, CompileSpec):
            return section.check()
        named: Any = section.model if model is None else model
        if is_build(named):
            from compilespec.runtime.builds.overriding import check_build

            return check_build(section, named, host)
        from compilespec.runtime.check import check

        return check(section, named, "validate", host=host).diagnostics

    if isinstance(spec, Settings):
        if overrides:
            raise TypeError("overrides apply to a file; pass them to load()")
        return [*spec._source.warnings, *locate(spec, rules(spec))]
    try:
        found = read_settings(cls, _spec_file(spec), overrides=overrides, rules=rules)[1]
    except SpecError as refused:
        return refused.diagnostics
    return [each for each in found if each.severity == "error" or each.code not in codes]


def to_glow(spec: CompileSpec, cls: type[G]) -> G:
    """The spec as one of Glow's root documents. Raises SpecError, naming each setting that would be lost."""
    from compilespec.glow import CompilationSpec, LoaderSettings
    from compilespec.spec.to_glow import to_compilation_spec, to_loader_settings

    writers: dict[type, Any] = {LoaderSettings: to_loader_settings, CompilationSpec: to_compilation_spec}
    if cls not in writers:
        raise TypeError("cls must be glow.LoaderSettings or glow.CompilationSpec")
    document: G = writers[cls](spec)
    return document


def compat(
    old: type[Settings] | Mapping[str, Any] | StrPath, new: type[Settings] | Mapping[str, Any] | StrPath
) -> "list[Change]":
    """Each change between two formats, given as classes, schemas or schema files.

    Where `new` is a class, its migrations are run on files made from `old`, to see which breaks they cover.
    """
    from compilespec.core.compat import compare

    return compare(old, new)


def upgrade(
    path: StrPath | Iterable[StrPath], *, cls: type[Settings] = CompileSpec, check: bool = False
) -> "list[Path]":
    """Rewrite a file, or several, at the current version and in place. Returns those that were out of date.

    Give a base together with the files that extend it. If any file would lose its meaning, none is written.
    With `check`, nothing is written.
    """
    from compilespec.core.load.upgrading import upgrade_files

    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    for each in paths:
        require_spec_name(each)
    return upgrade_files(cls, paths, check)


def add_arguments(parser: "argparse.ArgumentParser", *, cls: type[Settings] | None = None) -> None:
    """Add `--spec` and `--set` to a parser, for `load(args.spec, overrides=args.overrides)`.

    With `cls`, each of its settings also gets a flag, such as `--pool.size 4`, that adds to `args.overrides`.
    """
    from compilespec.core.arguments import add_flags

    add_flags(parser, cls)


def launch(
    spec: CompileSpec | StrPath, model: Any = None, *, strict: bool = False, cache: bool = True
) -> "Runner":
    """Compile `model` (a .pt2 or ONNX file, an ExportedProgram or an nn.Module), or serve a build.

    `model` defaults to the one that the spec names, and a build's folder is a spec that names itself. Under
    `strict`, a setting that does not take full effect is an error and not a warning.
    """
    from compilespec.runtime.builds import launching

    return launching.launch(*_with_model(spec, model), strict=strict, cache=cache)


def build(
    spec: CompileSpec | StrPath,
    model: Any = None,
    output: StrPath | None = None,
    *,
    batches: Iterable[Any] | None = None,
    strict: bool = False,
    cache: bool = True,
) -> "Report":
    """Write a folder that `launch` serves with no model, and with no torch where the backend needs none.

    `batches` are as for `tune`. They are stored with the reference's results, and each launch is checked
    against those. An input set that gets none has the model's samples, or seeded ones.
    """
    from compilespec.runtime.builds import writing

    return writing.build(*_with_model(spec, model), _needed("output", output), batches, strict, cache)


def dump(
    spec: CompileSpec | StrPath,
    model: Any = None,
    output: StrPath | None = None,
    *,
    batches: Iterable[Any] | None = None,
    profile: str | int | None = None,
    input_set: int = 0,
    prefer_traced_names: bool = False,
    output_names: Sequence[str] | None = None,
    randomize_weights: bool = False,
    strict: bool = False,
) -> "Report":
    """Write `model` to a .onnx or .pt2 file, as a static, device-neutral graph with the spec inside it.

    `profile` is a name or a position, and the first by default. Under `strict`, a warning is an error, such
    as one about a setting that a file cannot carry, and nothing is written. With `batches`, as for `tune`,
    the file is run and held to the tolerance.
    """
    from compilespec.runtime import dump as dumping

    spec, model = _with_model(spec, model)
    request = dumping.Request(
        spec=spec,
        output=_needed("output", output),
        batches=batches,
        profile=profile,
        input_set=input_set,
        prefer_traced_names=prefer_traced_names,
        output_names=output_names,
        randomize_weights=randomize_weights,
    )
    return dumping.dump(request, model, strict)


def tune(
    spec: CompileSpec | StrPath,
    model: Any = None,
    batches: Iterable[Any] | None = None,
    *,
    tolerance: float | None = None,
) -> "Tuning":
    """Extend `keep_fp32`, or `keep_float`, until the model is within `tolerance` on these batches.

    A batch is a mapping by input name, a sequence by position, or the path of an .npz file. The tolerance
    defaults to the spec's, or else 0.01. Missing it raises nothing: see `Tuning.met`.
    """
    from compilespec.runtime.tune import steps

    return steps.tune(*_with_model(spec, model), batches, tolerance)


def bisect(
    spec: CompileSpec | StrPath, model: Any = None, batches: Iterable[Any] | None = None
) -> "Bisection":
    """Find the operators that the backend gets wrong, and add them to `fusion.blocklist`.

    Batches are as for `tune`, and default to the model's sample inputs. Raises SpecError if the result is
    wrong even with no operator on the backend, as when the precision is at fault.
    """
    from compilespec.runtime.tune.bisect import bisect

    return bisect(*_with_model(spec, model), batches)


def bench(
    specs: CompileSpec | StrPath | Iterable[CompileSpec | StrPath],
    model: Any = None,
    batches: Iterable[Any] | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    rounds: int = 9,
    timeout: float = 600,
) -> "list[Measurement]":
    """Build each spec, with each combination of the values in `vary`, and measure them side by side.

    Batches are as for `tune`, and default to the model's samples. A candidate that fails, or gives no answer
    in `timeout` seconds, raises nothing: see `Measurement.failure`.
    """
    from compilespec.runtime.bench import comparing

    listed = [specs] if isinstance(specs, CompileSpec | str | os.PathLike) else list(specs)
    named = [
        (f"specs[{index}]" if isinstance(each, CompileSpec) else os.fspath(each), *_with_model(each, model))
        for index, each in enumerate(listed)
    ]
    return comparing.bench(named, batches, vary or {}, rounds, timeout)


def search(
    spec: CompileSpec | StrPath,
    model: Any = None,
    batches: Iterable[Any] | None = None,
    *,
    tolerance: float | None = None,
    budget: float = 300,
    vary: Mapping[str, Sequence[Any]] | None = None,
    executor: "Executor | None" = None,
) -> "Search":
    """Find the fastest spec within `tolerance`, in `budget` seconds. An interrupt gives the best so far.

    Batches and the tolerance are as for `tune`. Trials go to `executor`, whose workers need the same files.
    """
    from compilespec.runtime.bench import searching

    return searching.search(*_with_model(spec, model), batches, tolerance, budget, vary or {}, executor)


def _needed(name: str, value: T | None) -> T:
    if value is None:
        raise TypeError(f"{name} is required")
    return value


def _with_model(given: CompileSpec | StrPath, model: Any) -> tuple[CompileSpec, Any]:
    spec = given if isinstance(given, CompileSpec) else read_spec(given)
    if model is None and (model := model_of(spec)) is None:
        raise SpecError(
            error("not-a-model", "no model was given, and the spec names none", hint="set `model`")
        )
    return spec, model


def model_of(spec: CompileSpec) -> StrPath | None:
    """Not public. The one that it names, or else the dump that it was read from."""
    names = (layer.name or "" for layer in spec._source.layers)
    return spec.model or next(
        (each.removesuffix(EMBEDDED) for each in names if each.endswith(EMBEDDED)), None
    )


def read_spec(path: StrPath, overrides: Overrides = ()) -> CompileSpec:
    """Not public. `load`, for a step that runs the rules itself, in one pass with its other checks."""
    spec, diagnostics = read_settings(CompileSpec, _spec_file(path), overrides=overrides, defer_rules=True)
    if spec is None:
        raise SpecError(diagnostics)
    raise_or_warn(spec._source.warnings)
    return spec


def _spec_file(path: StrPath | None) -> StrPath | TextFile | None:
    if path is not None and os.path.isdir(path):  # noqa: PTH112 (Path's version raises)
        from compilespec.runtime.builds.folder import SPEC, Folder

        Folder(path).file(SPEC)
        return os.path.join(path, SPEC)  # noqa: PTH118
    if path is None or not is_model_name(path):
        return path
    from compilespec.model.reader import read_embedded_spec

    return TextFile(os.fspath(path) + EMBEDDED, read_embedded_spec(path))
