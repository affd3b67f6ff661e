"""`launch`. It stands apart from `api/` so that serving a build imports nothing else above `runtime/`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from compilespec.runtime import forks
from compilespec.spec.file_names import is_build

if TYPE_CHECKING:
    from compilespec.core.files import StrPath
    from compilespec.runtime.runner import Runner
    from compilespec.spec.compile_spec import CompileSpec


def launch(
    spec: CompileSpec | StrPath, model: Any = None, *, strict: bool = False, cache: bool = True
) -> Runner:
    """Compile `model` (a .pt2 or ONNX file, an ExportedProgram or an nn.Module), or serve a build.

    `model` defaults to the one that the spec names, and a build's folder is a spec that names itself. Under
    `strict`, a setting that does not take full effect is an error and not a warning.
    """
    return forks.guarded(forks.COMPILING, _launch, spec, model, strict, cache)


def _launch(spec: CompileSpec | StrPath, model: Any, strict: bool, cache: bool) -> Runner:
    if model is None and isinstance(spec, str | os.PathLike) and is_build(spec):
        from compilespec.runtime.builds.serving import serve

        return serve(spec, None, strict, cache)
    from compilespec.api.running import launch_spec

    return launch_spec(spec, model, strict, cache)
