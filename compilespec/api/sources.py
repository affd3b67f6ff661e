"""Where a spec is read from, and which model it stands for."""

import os
from typing import Any, Unpack

from compilespec.core.declare.classes import untracked
from compilespec.core.diagnostics import SpecError, error, raise_or_warn
from compilespec.core.files import StrPath
from compilespec.core.load.layers import LoadOptions, read_settings
from compilespec.core.text.text_file import TextFile
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import EMBEDDED, is_model_name


def spec_file(path: StrPath | None) -> StrPath | TextFile | None:
    if path is not None and os.path.isdir(path):  # noqa: PTH112 (Path's version raises)
        from compilespec.runtime.builds.folder import Folder
        from compilespec.runtime.builds.manifest import SPEC

        Folder(path).file(SPEC)
        return os.path.join(path, SPEC)  # noqa: PTH118
    if path is None or not is_model_name(path):
        return path
    from compilespec.model.readers.opening import read_embedded_spec

    return TextFile(os.fspath(path) + EMBEDDED, read_embedded_spec(path))


def read_spec(path: StrPath, **options: Unpack[LoadOptions]) -> CompileSpec:
    """Loads a spec without its rules, for a step that runs them in one pass with its other checks."""
    spec, diagnostics = read_settings(CompileSpec, spec_file(path), defer_rules=True, **options)
    if spec is None:
        raise SpecError(diagnostics)
    raise_or_warn(spec._source.warnings)
    return spec


def model_of(spec: CompileSpec) -> StrPath | None:
    """Gives the model that the spec names, or else the dump that it was read from."""
    names = (layer.name or "" for layer in spec._source.layers)
    return spec.model or next(
        (each.removesuffix(EMBEDDED) for each in names if each.endswith(EMBEDDED)), None
    )


def spec_of(given: CompileSpec | StrPath) -> CompileSpec:
    return given if isinstance(given, CompileSpec) else read_spec(given)


def with_model(given: CompileSpec | StrPath, model: Any) -> tuple[CompileSpec, Any]:
    """Gives the spec, untracked, and the model that was given or else the one that it names."""
    spec = spec_of(given)
    if model is None and (model := spec.model or model_of(untracked(spec))) is None:
        raise SpecError(
            error("not-a-model", "no model was given, and the spec names none", hint="set `model`")
        )
    return untracked(spec), model
