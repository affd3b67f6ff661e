"""The `check` stage for a build: what a spec may change about it."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from compilespec.accuracy.batches import files_in
from compilespec.core.diagnostics import Diagnostic, SpecError, error, warning
from compilespec.core.effective import diff
from compilespec.core.files import sha256_of
from compilespec.core.keypath import KeyPath, parse_path
from compilespec.core.load.building import run_rules
from compilespec.core.report import Outcome, show, untold
from compilespec.model.outputs import output_faults
from compilespec.runtime.backends import find_backend
from compilespec.runtime.backends.rules import fit, own_rules
from compilespec.runtime.builds.host import HostCheck
from compilespec.runtime.builds.manifest import SPEC
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.devices import ANY, split_device

# Every group is compiled from its portable form when it is served, so no option is fixed.
_AT_RUN_TIME = ("backend_options", "devices", "replicas", "lazy", "tolerance", "metric", "verify", "padding")
# What was said of these no longer holds once that has changed.
_DEPENDENTS = {"tolerance": ("metric", "verify", "padding"), "verify": ("padding",)}
_CALIBRATION = ("quantization", "calibration")
_REBUILD = "build it again, from the model"


class OverrideCheck(HostCheck):
    def _of_spec(self) -> list[Diagnostic]:
        spec, built = self._spec, self._folder.loaded_spec
        changes = {} if spec == built else {parse_path(each.path): each for each in diff(built, spec)}
        # The spec that it was built from names these files, where its own has none.
        calibrations = [path for path in changes if path[-2:] == _CALIBRATION]
        changes = {path: each for path, each in changes.items() if path not in calibrations}
        self._changed = {_key_of(path) for path in changes} - {"model"}
        self._changed |= {each for key in self._changed for each in _DEPENDENTS.get(str(key), ())}
        skips = spec.padding.skip or built.padding.skip  # which is part of the graph
        free = [key for key in _AT_RUN_TIME if key != "padding" or not skips]
        refused = [
            self._needs_new_build(path, f"the build has {show(change.old)}")
            for path, change in changes.items()
            if _key_of(path) not in (*free, "model") and path[0] in CompileSpec._section.fields
        ]
        compared = [each for path in calibrations for each in self._other_calibration(path)]
        if refused := refused + [each for each in compared if each.severity == "error"]:
            return refused
        found = dict.fromkeys([*self._rules(), *self._other_kinds(), *self._unchecked()])
        return [*found, *untold(compared, found)]

    def _stored_outcomes(self) -> list[Outcome]:
        return [each for each in self._manifest.outcomes if _key_of(each.path) not in self._changed]

    def _other_calibration(self, path: KeyPath) -> Iterator[Diagnostic]:
        """Unless the files named at `path` are shown to be those that the build was calibrated on."""
        spec = self._spec
        jobs = [
            job
            for job in self._manifest.jobs
            if job.steps.calibration and spec.path_in_force(job.profile, *_CALIBRATION) == path
        ]
        if not jobs:
            yield warning("no-effect", "this has no effect, as it calibrates nothing in this build", path)
            return
        entries, built = spec.value_in_force(jobs[0].profile, *_CALIBRATION), jobs[0].steps.calibration
        files = [file for entry in entries for file in _files_or_folder(entry)]
        absent = [file for file in files if not (os.access(file, os.R_OK) and file.is_file())]
        digests = [sha256_of(file) for file in files if file not in absent]
        may_be_more = any(file.suffix.lower() != ".npz" for file in absent)  # It may have been a folder.
        if (
            len(files) > len(built)
            or (len(files) < len(built) and not may_be_more)
            or Counter(digests) - Counter(built)
        ):
            yield self._needs_new_build(path, "the build has others")
        elif absent:
            message = f"this has no effect, as {absent[0].name} cannot be read: the build's own ranges apply"
            yield warning("no-effect", message, path, hint="leave it out; a build needs no calibration files")

    def _rules(self) -> Iterator[Diagnostic]:
        """Gives the build's own warnings, and runs the rules again for the settings that have changed."""
        stale = self._changed
        yield from (each for each in self._manifest.warnings if _key_of(parse_path(each.path)) not in stale)
        if stale:
            found = list(run_rules(self._spec))
            found += (
                each for one in self._manifest.signatures for each in output_faults(self._spec, one.model)
            )
            with contextlib.suppress(SpecError):  # Whether this host has the backend is another check.
                backend = find_backend(self._spec.backend)
                found += [*fit(self._spec, backend), *own_rules(self._spec, backend, None)]
            yield from (each for each in found if _key_of(parse_path(each.path)) in stale)

    def _other_kinds(self) -> Iterator[Diagnostic]:
        for job in self._manifest.jobs:
            path = self._spec.path_in_force(job.profile, "devices")
            for index, device in enumerate(self._spec.value_in_force(job.profile, "devices")):
                if split_device(device)[0] not in (ANY, *job.kinds):
                    yield self._needs_new_build((*path, index), f"the build is for {', '.join(job.kinds)}")

    def _unchecked(self) -> Iterator[Diagnostic]:
        for job in self._manifest.jobs:
            if self._spec.tolerance and not job.samples:
                message = f"a build holds no reference to check this against, as {job.origin}"
                hint = "leave the tolerance out, or build with --inputs that give one result"
                yield error("bad-reference", message, ("tolerance",), hint=hint)
            elif self._spec.tolerance and self._spec.verify.every and not job.reference:
                message = "this needs a new build: the build holds no reference to compare calls with"
                yield error(
                    "needs-new-build", message, ("verify", "every"), hint=f"{_REBUILD}, with this key"
                )

    def _needs_new_build(self, path: KeyPath, has: str) -> Diagnostic:
        is_left_out = self._spec.origin_of(path) is None
        hint = f"to keep what it has, extend its {SPEC}" if is_left_out else _REBUILD
        return error("needs-new-build", f"this needs a new build: {has}", path, hint=hint)


def _files_or_folder(entry: Path) -> list[Path]:
    try:
        return list(map(Path, files_in(entry)))
    except SpecError:
        return [entry]


def _key_of(path: KeyPath) -> object:
    """The key at the top, or the one that a profile overrides."""
    return path[2] if path[:1] == ("profiles",) and path[2:] else path[0] if path else None
