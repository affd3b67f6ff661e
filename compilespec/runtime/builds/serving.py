"""Launches a build: from its folder alone, and again from a runner's pickle."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compilespec.core.diagnostics import SpecError, placed
from compilespec.core.files import StrPath, stamp_of
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.stored import StoredBuild
from compilespec.runtime.runner import Runner
from compilespec.runtime.verifier import Verifier
from compilespec.spec.file_names import MANIFEST

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

_ATTEMPTS, _MOST_KEPT = 3, 8
# A forked worker takes the launch that it inherited, as it may be unable to make another.
_launched: weakref.WeakValueDictionary[bytes, Verifier] = weakref.WeakValueDictionary()
# A pool unpickles a runner for each task, and must not launch it for each.
_unpickled: dict[bytes, Verifier] = {}


def serve(path: StrPath, spec: CompileSpec | None, strict: bool, cache: bool) -> Runner:
    """Launches a build, by default with its own spec. If it is replaced meanwhile, this tries the new one."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        stamp = stamp_of(manifest := Path(path, MANIFEST))
        try:
            verifier = _launch(folder := Folder(path), spec, strict, cache)
            break
        except SpecError:
            if not attempts_left or stamp_of(manifest) == stamp:
                raise
    again = _Relaunch(os.fspath(folder.root), folder.manifest.checksum, spec, strict, cache)
    _launched[again.token] = verifier
    return Runner(verifier, again)


def _launch(folder: Folder, given: CompileSpec | None, strict: bool, cache: bool) -> Verifier:
    spec = given or folder.spec()
    try:
        return Verifier(spec, StoredBuild(spec, folder, strict, cache), strict)
    except SpecError as refusal:
        raise placed(refusal, spec._source.locate) from refusal.__cause__


@dataclasses.dataclass(frozen=True)
class _Relaunch:
    root: str
    checksum: str
    spec: CompileSpec | None
    strict: bool
    cache: bool
    token: bytes = dataclasses.field(default_factory=lambda: os.urandom(16))
    process: int = dataclasses.field(default_factory=os.getpid)

    def __call__(self, state: Mapping[str, Any]) -> Verifier:
        is_elsewhere = os.getpid() != self.process
        for known in filter(None, (_launched.get(self.token), _unpickled.get(self.token))):
            if is_elsewhere and not known.is_closed and not known.dispatcher.build.state():
                return known
        if (folder := Folder(self.root)).manifest.checksum != self.checksum:
            message = "this build was replaced after the runner that was pickled had been launched"
            raise folder.refusal("model-not-loadable", message, "launch again")
        verifier = _launch(folder, self.spec, self.strict, self.cache)
        verifier.dispatcher.restore(state)
        if is_elsewhere:
            _unpickled[self.token] = verifier
            for token in list(_unpickled)[:-_MOST_KEPT]:
                _unpickled.pop(token, None)
        return verifier
