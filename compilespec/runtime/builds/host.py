"""The `check` stage for a build whose spec is its own: what a host needs to serve it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors
from compilespec.core.report import Outcome, ruled_out
from compilespec.runtime.backends import find_backend, is_installed
from compilespec.runtime.backends.devices import check_devices, resolve_devices
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.manifest import StoredJob

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec


class HostCheck:
    """Its diagnostics have no lines yet. With `host` off, it leaves this machine out of account."""

    def __init__(self, spec: CompileSpec, folder: Folder, host: bool) -> None:
        folder.verify()
        self._spec, self._folder, self._manifest = spec, folder, folder.manifest
        self._present: Sequence[str] = ()
        self.diagnostics = self._of_spec()
        if host and not has_errors(self.diagnostics):
            self.diagnostics += self._of_host()

    def devices_of(self, job: StoredJob) -> tuple[str, ...]:
        return resolve_devices(self._spec.value_in_force(job.profile, "devices"), self._present, job.kinds)

    def outcomes(self) -> Iterator[Outcome]:
        yield from self._stored_outcomes()
        yield from ruled_out(self.diagnostics)
        model = self._spec.model
        if model is not None and Path(model).resolve() == self._folder.root:
            yield Outcome(("model",), model, "read-back")
        else:
            yield Outcome(("model",), None, "set-aside", "another model was given")

    def _of_spec(self) -> list[Diagnostic]:
        return list(self._manifest.warnings)

    def _stored_outcomes(self) -> list[Outcome]:
        return self._manifest.outcomes

    def _of_host(self) -> Iterator[Diagnostic]:
        name, needs = self._spec.backend, self._manifest.needs
        try:
            backend = find_backend(name)
        except SpecError as refusal:
            yield from refusal.diagnostics
            return
        if missing := [module for module in needs if not is_installed(module)]:
            message = f"this build cannot be served here, for lack of {', '.join(missing)}"
            message += "".join(f"; it needs {each} as {needs[each][0]}" for each in missing if needs[each])
            yield error("backend-unavailable", message, ("backend",), hint=f"pip install {' '.join(missing)}")
            return
        self._present, lacking = check_devices(self._spec, backend)
        yield from lacking
        for job in (each for each in self._manifest.jobs if not lacking and not self.devices_of(each)):
            path = self._spec.path_in_force(job.profile, "devices")
            yield error(
                "device-absent", f"the build is for {', '.join(job.kinds)}, and there is none here", path
            )
